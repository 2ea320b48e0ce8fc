# @package _global_
head:
  _target_: draftsmith.heads.dflash.DFlash
  shape: auto
train:
  anchor_share: 0.5
  loss:
    features: 5.0
