"""The least that a checkpoint of format version 1 holds."""

import torch
from safetensors.torch import save_file
from version_1 import write

from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.plan import Progress


def test_checkpoints(tmp_path):
    progress = {"step": 2, "documents": 5, "seconds": 1.0, "share": 0.5, "evaluations": 0, "best": 0.0}
    write(
        tmp_path / "checkpoints/step-000000002/state.json",
        progress=progress,
        data="d",
        settings={"seed": 0, "train": {}},
    )
    save_file({"fc.weight:momentum": torch.ones(1)}, tmp_path / "checkpoints/step-000000002/tensors.safetensors")
    loaded = Checkpoints(tmp_path / "checkpoints").newest()
    progress["setup_seconds"] = 0.0
    assert (loaded.progress, loaded.data, list(loaded.tensors())) == (Progress(**progress), "d", ["fc.weight:momentum"])
