_target_: draftsmith.heads.mtp.Mtp
