"""How the files beside this one were made. They are format version 1, and are never written again.

    git worktree add ../released 910e6d2
    cp tests/subclassed.py ../released/tests
    cd tests/released && PYTHONPATH=../../../released:../../../released/tests python make.py

| Folder | Content |
|---|---|
| `model/`, `prompts/` | A random target, and two files of prompts |
| `finished/` | A whole `run`: head, store, checkpoint, tuning and results |
| `unfinished/` | The same training on that store, stopped after four of its eight steps |
| `subclass/` | A subclass of `Eagle3`, stopped alike; `end.safetensors` is where it ends |
"""

import os
import shutil
import signal
from pathlib import Path

from tiny import make_model, make_tokenizer, write_rows

from draftsmith.cli.main import main
from draftsmith.train.trainer import Trainer

TRAINING = [
    "target.name=model",
    "target.device=cpu",
    "target.dtype=float32",
    "train.precision=float32",
    "train.optimizer=muon",
    "train.max_steps=8",
    "train.batch_tokens=32",
]
DATA = ["data.path=prompts/*.jsonl", "data.max_new_tokens=12", "data.max_length=64", "data.top_k=4"]


def stop_after_four_steps(*words):
    real_step = Trainer._step

    def step(trainer, entries):
        if trainer.progress.step == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return real_step(trainer, entries)

    Trainer._step = step
    assert main(["train", *words]) == 130
    Trainer._step = real_step


make_model(tie_word_embeddings=True).bfloat16().save_pretrained("model")
make_tokenizer().save_pretrained("model")
Path("prompts").mkdir()
for day in (1, 3):
    write_rows(Path(f"prompts/day{day}.jsonl"), [{"prompt": f"{day}{letter * 3}"} for letter in "abcdef"])

assert main(["run", *TRAINING, *DATA, "eval.limit=2", "eval.max_new_tokens=6", "output_dir=finished"]) == 0
stop_after_four_steps(*TRAINING, "data.store=finished/data", "output_dir=unfinished")

subclass = [*TRAINING, "data.store=finished/data", "head._target_=subclassed.Subclassed"]
stop_after_four_steps(*subclass, "output_dir=subclass")
assert main(["train", *subclass, "output_dir=whole"]) == 0
shutil.copy("whole/checkpoints/step-000000008/tensors.safetensors", "subclass/end.safetensors")
for unneeded in ("whole", "subclass/head", "unfinished/head"):
    shutil.rmtree(unneeded)
for lock in Path().rglob(".lock"):
    lock.unlink()
