# @package _global_
# One 80 GB GPU, or several under torchrun. Train at the reasoning effort that you will serve.
target:
  name: openai/gpt-oss-20b
  template_args:
    reasoning_effort: medium
budget: 6h
head:
  steps: 5
train:
  batch_tokens: 16384
  accumulation: 2
  depth_keep: 0.8
output_dir: runs/gpt-oss-20b
