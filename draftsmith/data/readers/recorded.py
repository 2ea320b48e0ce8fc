"""The prompts in a store, or in a server's recording."""

import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from draftsmith.data.document import Document
from draftsmith.data.manifest import MANIFEST, Manifest
from draftsmith.data.readers.rows import Record
from draftsmith.data.shards import read_index, read_spans
from draftsmith.data.store import SHARDS, Store
from draftsmith.errors import UserError, explained
from draftsmith.files import digest
from draftsmith.ownership import is_ours
from draftsmith.target.chat import ANSWERED, ASKED, Chat, Message
from draftsmith.target.spec import recorded_target
from draftsmith.target.template import ANSWER, PROBE, QUESTION

#: Holds a numbered store for each of a recording's earlier targets.
EARLIER = "earlier"


def stores_in(recording: Path) -> list[Path]:
    """Oldest first. The last is the recording's own folder."""
    earlier = sorted(recording.glob(f"{EARLIER}/{'[0-9]' * 4}"))
    return [*filter(Store.exists, earlier), recording]


def prompts_beside(shard: Path) -> Path:
    return shard.with_suffix(".jsonl")


def recorded_files(folder: Path) -> list[Path] | None:
    """For each shard the prompts beside it, or without those itself. None unless `folder` is a store."""
    if not is_ours(folder / MANIFEST):
        return None
    shards = [shard for store in stores_in(folder) for shard in sorted(store.glob(SHARDS))]
    if not shards:
        raise UserError(f"{folder} holds no conversation yet. Read it when it has some.")
    return [prompts_beside(shard) if prompts_beside(shard).exists() else shard for shard in shards]


def read_shard(path: Path) -> Iterator[Record]:
    """Each document up to its last answer. One that has no prompt is a plain text."""
    manifest = Manifest.read(path.parent)
    chat = Chat(_tokenizer(recorded_target(dict(manifest), path.parent).model), manifest.key["target"]["template_args"])
    if digest(chat.tokenizer.get_vocab()) != manifest.key["target"]["vocabulary"]:
        raise UserError(f"{path} holds tokens of a tokenizer that has changed since. Give data.path the first prompts.")
    entries, _ = read_index(path)
    for entry, (tokens, loss_mask) in zip(entries, read_spans(path.parent, entries, ()), strict=True):
        start = Document(entry.row, [], loss_mask.tolist()).last_answer.start
        text = chat.decode(tokens[: start if start > 1 else None].tolist(), special=True)
        yield f"{path}, row {entry.row}", _as_messages(chat, text) or {"text": text}


@functools.lru_cache(maxsize=1)
def _tokenizer(model: str) -> PreTrainedTokenizerBase:
    with explained(f"The store holds tokens of {model}, whose tokenizer cannot be read", "Put that model back."):
        return AutoTokenizer.from_pretrained(model, trust_remote_code=False)


def _as_messages(chat: Chat, text: str) -> list[Message] | None:
    """Those that the template renders as `text`, if cutting it at the template's marks finds them."""
    probe = chat.probe([{"role": "system", "content": PROBE}, ASKED, ANSWERED, ASKED])
    marks = re.split("|".join(map(re.escape, (PROBE, QUESTION, ANSWER))), probe)
    if len(marks) != 5 or not all(marks[1:]):
        return None
    before_system, before_user, before_answer, after_answer, ending = marks
    opening = chat.probe([ASKED]).partition(QUESTION)[0]
    messages: list[Message] = []
    if not text.startswith(opening):
        system = text.removeprefix(before_system).partition(before_user)[0]
        opening = before_system + system + before_user
        messages.append({"role": "system", "content": system})
    turns = re.split(f"{re.escape(before_answer)}|{re.escape(after_answer)}", text[len(opening) :].removesuffix(ending))
    messages += ({"role": role, "content": turn} for role, turn in zip(itertools.cycle(("user", "assistant")), turns))
    return messages if chat.probe(messages) == text else None
