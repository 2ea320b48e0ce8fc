_target_: draftsmith.heads.dflash.DFlash
