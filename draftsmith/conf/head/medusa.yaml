_target_: draftsmith.heads.medusa.Medusa
