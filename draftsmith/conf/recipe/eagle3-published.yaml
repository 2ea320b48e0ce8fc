# @package _global_
# The published EAGLE-3 recipe, for comparison. Its learning rate needs tuning for each budget.
head:
  steps: 7
  vocab_size: 32000
  shape: null
train:
  optimizer: adamw
  fitted_start: false
  freeze_output: false
  output_lr_factor: 1.0
  position_skip: 0
  depth_keep: 1.0
  loss:
    temperature: 1.0
