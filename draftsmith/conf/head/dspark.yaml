# @package _global_
head:
  _target_: draftsmith.heads.dspark.DSpark
  shape: auto
train:
  anchor_share: 0.5
  loss:
    soft: 0.0
    lk_hybrid: 1.0
    features: 5.0
