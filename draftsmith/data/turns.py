"""Every turn of a conversation is answered: which turns those are, and the documents that their answers make."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import xxhash

from draftsmith.data.document import Document
from draftsmith.data.readers.formats import Conversation, Dropped
from draftsmith.data.render import asked_turns
from draftsmith.data.report import DataReport
from draftsmith.engine.params import SamplingParams
from draftsmith.target.signals import TargetSignals


def without_repeats(conversation: Conversation, seen: set[int]) -> Conversation | Dropped:
    """Each request in a log repeats its history. A turn whose prompt is among those `seen` is not answered again."""
    turns = asked_turns(conversation)
    if conversation.follow_ups or not turns:
        return conversation
    history = xxhash.xxh3_64(replace(conversation, messages=[]).as_bytes())
    prompts = {}
    for turn, message in enumerate(conversation.messages, start=1):
        history.update(Conversation([message]).as_bytes())
        prompts[turn] = history.intdigest()
    repeated = {turn for turn in turns if prompts[turn] in seen}
    seen.update(prompts[turn] for turn in turns)
    return Dropped("duplicate") if len(repeated) == len(turns) else replace(conversation, repeated_turns=repeated)


@dataclass
class RowUnderWay:
    """Its turns are answered one after another, so that each finds the one before in the prefix cache."""

    digest: int | None
    report: DataReport = field(default_factory=DataReport)
    prompts: Iterator[list[int]] = field(default_factory=lambda: iter(()))
    constraint: SamplingParams | None = None
    documents: list[Document] = field(default_factory=list)

    def add(self, document: Document) -> None:
        """A turn that goes on from the very tokens of the last answer shares its document."""
        if self.documents and document.tokens[: len(self.documents[-1].tokens)] == self.documents[-1].tokens:
            document = _joined(self.documents.pop(), document)
        self.documents.append(document)


def _joined(earlier: Document, later: Document) -> Document:
    signals = later.signals
    if earlier.signals and signals:
        signals = TargetSignals.join([earlier.signals, signals.rows(len(earlier.tokens) - 1)])
    return replace(later, loss_mask=earlier.loss_mask + later.loss_mask[len(earlier.tokens) :], signals=signals)
