_target_: draftsmith.heads.dflash2.DFlash2
