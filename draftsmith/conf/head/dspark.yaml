_target_: draftsmith.heads.dspark.DSpark
