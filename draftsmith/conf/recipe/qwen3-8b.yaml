# @package _global_
# One 80 GB GPU, or several under torchrun. Train in the thinking mode that you will serve.
target:
  name: Qwen/Qwen3-8B
  template_args:
    enable_thinking: false
budget: 4h
head:
  steps: 5
train:
  batch_tokens: 16384
  accumulation: 2
  depth_keep: 0.8
output_dir: runs/qwen3-8b
