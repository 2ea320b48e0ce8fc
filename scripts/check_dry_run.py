"""What `dry_run=true` foretells, against a real run of `data` and then `train` with the same settings.

python scripts/check_dry_run.py runs/foretold target.name=HuggingFaceTB/SmolLM2-360M-Instruct data.rows=48
"""

import argparse
import functools
from pathlib import Path

from common import draftsmith, print_table

from draftsmith.conf.loader import load_settings
from draftsmith.conf.values import from_command_line
from draftsmith.pipeline.estimate import estimate
from draftsmith.pipeline.training import sketch_head
from draftsmith.pipeline.workspace import Workspace

#: Enough for the optimizer's state, a scoring and two checkpoints.
SHORT = ["train.max_steps=3", "train.save_every=1"]


def gigabytes(*folders: Path) -> float:
    return sum(file.stat().st_size for folder in folders for file in folder.rglob("*") if file.is_file()) / 1e9


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("settings", nargs="+", help="with target.name and data.rows")
options = parser.parse_args()
folder = options.folder
words = [*SHORT, *options.settings, f"output_dir={folder}"]

settings = load_settings(from_command_line(words))
workspace = Workspace(settings, frozenset(settings.given))
needs = estimate(workspace, functools.partial(sketch_head, workspace))
draftsmith("data", *words)
_, peak = draftsmith("train", *words)
figures = {
    "Memory for training": (needs.training_memory / 1e9, peak),
    "Disk for data": ((needs.disk_for_rows + needs.shared_matrices) / 1e9, gigabytes(folder / "data")),
    "Disk for the head": (needs.disk_for_head / 1e9, gigabytes(folder / "head", folder / "checkpoints")),
}
print_table(["GB", "Foretold", "Real", "Ratio"], [[name, *pair, pair[0] / pair[1]] for name, pair in figures.items()])
