"""`data.validation_path`: the user's own held-out prompts. Their answers lie in the store, apart from its rows."""

import itertools
from dataclasses import replace

from draftsmith.data.build import Builder, needs_weights
from draftsmith.data.config import DataConfig
from draftsmith.data.key import as_in_store
from draftsmith.data.parts import Backlog, Inputs
from draftsmith.data.report import reasons_in_words
from draftsmith.data.shards import Entry, read_index, write_shard
from draftsmith.data.store import SHARDS, Store
from draftsmith.errors import UserError
from draftsmith.files import atomic, digest
from draftsmith.run.workspace import Workspace
from draftsmith.target.info import TargetInfo
from draftsmith.terminal import log
from draftsmith.train.best_head import MOST_DOCUMENTS


def validation_rows(data: DataConfig) -> Backlog | None:
    """Making it reads the files, so a bad one shows before any long work."""
    if not data.validation_path:
        return None
    inputs = Inputs(replace(data, path=data.validation_path, split=None, subset=None, mix=[]))
    return Backlog(inputs, [inputs.first_part()], store=None)


def validation_entries(workspace: Workspace, store: Store) -> list[Entry]:
    """Entries that `store` can read. Their rows count down from -1. The first call answers the prompts."""
    config = workspace.config
    backlog = validation_rows(config.data)
    if backlog is None:
        return []
    name = f"validation-{digest(backlog.inputs.identity())}"
    workspace.processes.on_main(lambda: _answer_once(workspace, store, backlog, name))

    trained_on = {store.digests.get(entry.row) for entry in store.split()[0]}
    entries, dropped = [], []
    for path in sorted((store.folder / name).glob(SHARDS)):
        written, notes = read_index(path)
        seen = {row for row, content in notes.digests.items() if content in trained_on}
        dropped += [*notes.dropped.values(), *["in the training data"] * len(seen)]
        entries += [
            one._replace(row=-1 - one.row, shard=f"{name}/{one.shard}") for one in written if one.row not in seen
        ]
    left_out = reasons_in_words({reason: dropped.count(reason) for reason in dropped}) or "none"
    if not entries:
        raise UserError(f"No row of data.validation_path can be used (left out: {left_out}). Give it other prompts.")
    log.info("Validation: %d rows. Left out: %s.", len({entry.row for entry in entries}), left_out)
    return sorted(entries)


def _answer_once(workspace: Workspace, store: Store, backlog: Backlog, name: str) -> None:
    if (store.folder / name).exists():
        return
    config = workspace.config
    data = replace(workspace.resolve_data(config), path=config.data.validation_path, mix=[], rows=MOST_DOCUMENTS)
    data = replace(as_in_store(data, config.data, store.key), top_k=store.key["data"]["top_k"])
    target = workspace.target if needs_weights(data, store.layers) else TargetInfo.read(workspace.source)
    builder = Builder(target, data, 0, store.layers)
    log.info("Answering up to %d rows of data.validation_path, once for this store.", MOST_DOCUMENTS)
    with atomic(store.folder / name) as scratch:
        scratch.mkdir()
        for documents in builder.rows(itertools.islice(backlog.rows(seed=0), MOST_DOCUMENTS), lambda: False):
            write_shard(scratch, documents, {}, rank=0, seconds=0.0)
        if builder.dropped:
            write_shard(scratch, [], builder.dropped, rank=0, seconds=0.0)
