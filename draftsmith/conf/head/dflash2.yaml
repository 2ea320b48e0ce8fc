# @package _global_
head:
  _target_: draftsmith.heads.dflash2.DFlash2
