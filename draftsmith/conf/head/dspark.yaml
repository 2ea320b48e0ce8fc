# @package _global_
head:
  _target_: draftsmith.heads.dspark.DSpark
