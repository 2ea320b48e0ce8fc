# @package _global_
head:
  _target_: draftsmith.heads.eagle.Eagle
  shape: auto
train:
  feature_noise: 0.1
  loss:
    features: 1.0
    soft: 0.1
