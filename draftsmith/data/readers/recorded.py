"""The prompts in a server's recording."""

import functools
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from draftsmith.data.manifest import Manifest
from draftsmith.data.readers.rows import Record
from draftsmith.data.shards import read_index, read_spans
from draftsmith.data.store import SHARDS, Store
from draftsmith.errors import UserError, explained
from draftsmith.ownership import is_ours
from draftsmith.target.spec import recorded_target

#: The entry in a store's key that makes it a recording.
MARK = "recorded"
#: Holds a numbered store for each of a recording's earlier targets.
EARLIER = "earlier"


def stores_in(recording: Path) -> list[Path]:
    """Oldest first. The last is the recording's own folder."""
    earlier = sorted(recording.glob(f"{EARLIER}/{'[0-9]' * 4}"))
    return [*filter(Store.exists, earlier), recording]


def prompts_beside(shard: Path) -> Path:
    return shard.with_suffix(".jsonl")


def recorded_files(folder: Path) -> list[Path] | None:
    """For each shard its prompts, or if those were never written, itself. None unless `folder` is a recording."""
    if not is_ours(folder / "manifest.json") or not Manifest.read(folder).key.get(MARK):
        return None
    shards = [shard for store in stores_in(folder) for shard in sorted(store.glob(SHARDS))]
    if not shards:
        raise UserError(f"{folder} has recorded no conversation yet. Read it when it has served some.")
    return [prompts_beside(shard) if prompts_beside(shard).exists() else shard for shard in shards]


def read_shard(path: Path) -> Iterator[Record]:
    """Its prompts as the chat template rendered them, which suits any model with that template."""
    tokenizer = _tokenizer(recorded_target(dict(Manifest.read(path.parent)), path.parent).model)
    entries, _ = read_index(path)
    for entry, (tokens, loss_mask) in zip(entries, read_spans(path.parent, entries, ()), strict=True):
        yield f"{path}, row {entry.row}", {"text": tokenizer.decode(tokens[~loss_mask].tolist())}


@functools.lru_cache(maxsize=1)
def _tokenizer(model: str) -> PreTrainedTokenizerBase:
    with explained(f"The recording holds tokens of {model}, whose tokenizer cannot be read", "Put that model back."):
        return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
