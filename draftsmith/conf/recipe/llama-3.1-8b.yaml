# @package _global_
# One 80 GB GPU, or several under torchrun.
target:
  name: meta-llama/Llama-3.1-8B-Instruct
budget: 4h
head:
  steps: 5
train:
  batch_tokens: 16384
  accumulation: 2
  depth_keep: 0.8
output_dir: runs/llama-3.1-8b
