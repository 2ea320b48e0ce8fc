# @package _global_
head:
  _target_: draftsmith.heads.eagle3.Eagle3
