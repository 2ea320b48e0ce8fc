"""The time to prepare one row, against its number of messages. Each has 110 words."""

import itertools
import time

from common import SMALL, print_table

from draftsmith.data.config import DataConfig
from draftsmith.data.prepare import Preparer
from draftsmith.data.readers.formats import Conversation
from draftsmith.data.remarks import Remarks
from draftsmith.target.config import TargetConfig
from draftsmith.target.info import TargetInfo
from draftsmith.target.source import ModelSource

COUNTS = (6, 60, 600)
REPEATS = 5


def seconds(preparer: Preparer, messages: int) -> float:
    roles = itertools.islice(itertools.cycle(["user", "assistant"]), messages)
    row = Conversation([{"role": role, "content": f"Turn {n}." + " ferry" * 108} for n, role in enumerate(roles)])
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        if preparer.config.regenerate:
            preparer.prompt(row, Remarks())
        else:
            preparer.documents(row, 0, Remarks())
        times.append(time.perf_counter() - start)
    return min(times)


target = TargetInfo.read(ModelSource.find(TargetConfig(SMALL, device="cpu", dtype="float32")))
rows = []
for regenerate, max_length in itertools.product((True, False), (1024, 8192)):
    config = DataConfig(regenerate=regenerate, max_length=max_length).sized_for("cpu", target.spec.context)
    times = [1000 * seconds(Preparer(target, config), count) for count in COUNTS]
    rows.append([regenerate, max_length, *times, max(more / fewer for fewer, more in itertools.pairwise(times))])
print_table(["data.regenerate", "data.max_length", *(f"{count} messages, ms" for count in COUNTS), "Worst ratio"], rows)
