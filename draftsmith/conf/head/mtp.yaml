# @package _global_
head:
  _target_: draftsmith.heads.mtp.Mtp
