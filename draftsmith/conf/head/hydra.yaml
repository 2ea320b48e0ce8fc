_target_: draftsmith.heads.hydra.Hydra
