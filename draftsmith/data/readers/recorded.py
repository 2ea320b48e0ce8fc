"""The prompts in a store, or in a server's recording."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from draftsmith.data.document import Document
from draftsmith.data.manifest import MANIFEST, Manifest
from draftsmith.data.readers.formats import Conversation, to_conversation
from draftsmith.data.readers.images import IMAGE_TAG
from draftsmith.data.readers.rows import Dropped, Record
from draftsmith.data.shards import read_images, read_index, read_spans
from draftsmith.data.store import SHARDS, Store
from draftsmith.errors import UserError
from draftsmith.files import digest
from draftsmith.ownership import is_ours
from draftsmith.target.chat import ANSWERED, ASKED, Chat, Message
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import recorded_target
from draftsmith.target.template import ANSWER, PROBE, QUESTION
from draftsmith.target.vision.image import Image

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
    arguments = {name: manifest.key["target"].get(name, {}) for name in ("template_args", "processor_args")}
    chat = _chat(recorded_target(dict(manifest), path.parent).model, json.dumps(arguments))
    if digest(chat.tokenizer.get_vocab()) != manifest.key["target"]["vocabulary"]:
        raise UserError(f"{path} holds tokens of a tokenizer that has changed since. Give data.path the first prompts.")
    entries, _ = read_index(path)
    for entry, (tokens, loss_mask) in zip(entries, read_spans(path.parent, entries, ()), strict=True):
        start = Document(entry.row, [], loss_mask.tolist()).last_answer.start
        text = chat.decode(tokens[: start if start > 1 else None].tolist(), special=True)
        where = f"{path}, row {entry.row}"
        if entry.images:
            images = [span.image for span in read_images(path.parent, entry).values() if span.first == 0]
            yield where, _with_images(chat, text, images)
        else:
            yield where, _as_messages(chat, text) or {"text": text}


@functools.lru_cache(maxsize=1)
def _chat(model: str, arguments: str) -> Chat:
    try:
        return ModelSource.find(TargetConfig(model, **json.loads(arguments))).chat
    except UserError as error:
        raise UserError(f"The store holds tokens of {model}. Put that model back. {error}") from error


def _with_images(chat: Chat, text: str, images: list[Image]) -> dict[str, Any] | Dropped:
    """A row with a tag in place of all that the template and the processor wrote for each image."""
    tagged = text
    for image in images:
        probe = chat.probe([ASKED | {"content": [PROBE, {"type": "image", "image": image}, ANSWER]}])
        tagged = tagged.replace(probe.partition(PROBE)[2].partition(ANSWER)[0], IMAGE_TAG, 1)
    # SmolVLM's template leaves out the space before a message that starts with an image.
    for candidate in (tagged, tagged.replace(f":{IMAGE_TAG}", f": {IMAGE_TAG}")):
        row = {"messages": _as_messages(chat, candidate), "images": images}
        read = row["messages"] and to_conversation("", row, {})
        if isinstance(read, Conversation) and chat.probe(read.messages) == text:
            return row
    return Dropped("images, in a prompt that cannot be taken apart")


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
