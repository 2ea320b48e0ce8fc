_target_: draftsmith.heads.eagle3.Eagle3
