# @package _global_
# One process, with the target spread over four 80 GB GPUs. The first is left free for the head.
target:
  name: meta-llama/Llama-3.3-70B-Instruct
  device_map: balanced_low_0
budget: 12h
data:
  batch_size: 32
head:
  steps: 5
train:
  batch_tokens: 16384
  accumulation: 8
  depth_keep: 0.8
output_dir: runs/llama-3.3-70b
