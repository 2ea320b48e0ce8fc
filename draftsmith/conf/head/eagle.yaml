_target_: draftsmith.heads.eagle.Eagle
