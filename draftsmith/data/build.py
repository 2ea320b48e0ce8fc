"""Turn rows into documents."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from draftsmith.data.answers import Answerer, NumberedPrompt
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import Document, add_turn
from draftsmith.data.extraction import Extractor
from draftsmith.data.prepare import MOST_SEPARATE_ANSWERS, NO_ANSWER, Preparer
from draftsmith.data.readers.formats import Dropped
from draftsmith.data.report import DataReport
from draftsmith.data.server import ServerAnswerer
from draftsmith.data.sources import Row, row_digest
from draftsmith.engine.grammar import Grammar, compiler_for
from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo
from draftsmith.target.signals import TargetSignals
from draftsmith.target.target import Target
from draftsmith.terminal import log
from draftsmith.transfers import to_host

NumberedRows = Iterator[tuple[int, Row]]
OutOfTime = Callable[[], bool]

#: However short the budget, the search for a first usable row may take this long.
FIRST_ROW_SECONDS = 2.0
#: The log names this many dropped rows. The others are only counted.
ROWS_NAMED = 5


def needs_weights(config: ResolvedDataConfig, layers: tuple[int, ...]) -> bool:
    """Whether making rows runs the target here. If not, its memory is left to a server on the same GPU."""
    return bool(layers) or (config.generates and not config.server.url)


@dataclass
class _RowUnderWay:
    """Its turns are answered one after another, so that each finds the one before in the prefix cache."""

    number: int
    constraint: SamplingParams
    digest: int | None = None
    report: DataReport = field(default_factory=DataReport)
    #: That of the turn which is to be answered. None is synthetic.
    prompt: list[int] | None = None
    later_prompts: Iterator[list[int]] = field(default_factory=lambda: iter(()))
    documents: list[Document] = field(default_factory=list)


class _Waiting(Iterator[NumberedPrompt]):
    """The prompts to answer. Later turns come first, and may still come after the last row has begun."""

    def __init__(self, new_rows: Iterator[_RowUnderWay]) -> None:
        self.new_rows = new_rows
        self.later_turns: deque[_RowUnderWay] = deque()
        #: The rows that have all their answers, as some have from their file.
        self.finished: list[_RowUnderWay] = []

    def __next__(self) -> NumberedPrompt:
        if self.later_turns:
            row = self.later_turns.popleft()
        else:
            while (row := next(self.new_rows)).documents:
                self.finished.append(row)
        return row.number, row.prompt


class Builder:
    """Makes the documents of rows. `layers` are the hidden states to keep with them."""

    def __init__(self, target: TargetInfo, config: ResolvedDataConfig, seed: int, layers: tuple[int, ...]) -> None:
        """`target` is a whole `Target` if the work `needs_weights`."""
        self.target = target
        self.config = config
        self.seed = seed
        self.layers = layers
        self.preparer = Preparer(target, config)
        #: For each row that gave no document and is in no shard yet, the reason.
        self.dropped: dict[int, str] = {}
        #: On the rows that were yielded and are in no shard yet.
        self.report = DataReport()
        self._under_way: dict[int, _RowUnderWay] = {}
        self._rows_named = 0
        self.constraint = config.constraint
        self._grammar(self.constraint, [])  # A wrong one shows at once.

    @property
    def rows_under_way(self) -> int:
        return len(self._under_way)

    @property
    def writes_in_int8(self) -> bool:
        writes = self.config.generates and not self.config.server.url
        return writes and self.config.may_use_int8 and isinstance(self.target, Target) and self.target.data_in_int8

    def rows(self, rows: NumberedRows, out_of_time: OutOfTime) -> Iterator[list[Document]]:
        """The documents of each row that is kept, as they are finished. A long text comes in several lists."""
        begun = self._begin_each(rows, out_of_time)
        for row in self._answer_each(begun, out_of_time) if self.config.generates else begun:
            del self._under_way[row.number]
            documents = [replace(one, digest=row.digest) for one in row.documents if one.supervised_tokens]
            if not documents:
                self._drop(row.number, Dropped(NO_ANSWER))
                continue
            self.report.add(row.report, rows=1)
            # Only answers that the local target writes come with their signals.
            if self.layers and documents[0].signals is None:
                yield from self._with_signals(documents, out_of_time)
            else:
                yield documents
            if not self.config.generates and out_of_time():
                return

    def _begin_each(self, rows: NumberedRows, out_of_time: OutOfTime) -> Iterator[_RowUnderWay]:
        patient_until = time.monotonic() + FIRST_ROW_SECONDS
        for number, content in rows:
            try:
                self._under_way[number] = self._begin(number, content)
            except Dropped as dropped:
                self._drop(number, dropped)
                if out_of_time() and time.monotonic() > patient_until:
                    return
            else:
                patient_until = 0.0
                yield self._under_way[number]

    def _begin(self, number: int, content: Row) -> _RowUnderWay:
        """With its first prompt, or with the documents of the file's own answers."""
        if isinstance(content, Dropped):
            raise content
        row = _RowUnderWay(number, self.constraint)
        if content is None:
            row.report.note("the prompt is synthetic")
            return row
        row.digest = row_digest(content, self.config)
        if not self.config.regenerate:
            row.documents = self.preparer.documents(content, number, row.report)
            tokens = row.documents[-1].tokens
            if content.text is None and len(tokens) == self.config.max_length and tokens[-1] not in self.preparer.stops:
                row.report.note(self._cut_by_length)
            return row
        if content.constraint and self.preparer.follows_constraint(content):
            try:
                row.constraint = SamplingParams(**content.constraint)
                self._grammar(row.constraint, [])
            except UserError as error:
                raise Dropped("a schema or regex that is not supported", str(error)) from error
        row.later_prompts = self.preparer.prompts(content, row.report, row.documents)
        row.prompt = next(row.later_prompts)
        return row

    def _answer_each(self, rows: Iterator[_RowUnderWay], out_of_time: OutOfTime) -> Iterator[_RowUnderWay]:
        waiting = _Waiting(rows)
        for document in self._answerer().answer(waiting, out_of_time):
            row = self._under_way[document.row]
            self._note_ending(document, row.report)
            add_turn(row.documents, document)
            row.prompt = None if document.cut else next(row.later_prompts, None)
            (waiting.later_turns if row.prompt else waiting.finished).append(row)
            while waiting.finished:
                yield waiting.finished.pop()
        yield from waiting.finished
        # The time ran out between two turns of these.
        for row in [row for row in self._under_way.values() if row.documents]:
            yield replace(row, documents=[replace(document, cut=True) for document in row.documents])

    def _answerer(self) -> Answerer | ServerAnswerer:
        if self.config.server.url:
            return ServerAnswerer(self.target, self.config, self.seed, self._drop)
        assert isinstance(self.target, Target)
        return Answerer(self.target, self.config, self.layers, self.seed, self._grammar_of)

    def _grammar_of(self, row: int, prompt: list[int]) -> Grammar | None:
        return self._grammar(self._under_way[row].constraint, prompt)

    def _grammar(self, constraint: SamplingParams, prompt: list[int]) -> Grammar | None:
        return compiler_for(self.target).grammar(constraint, prompt) if constraint.is_constrained else None

    def _with_signals(self, documents: list[Document], out_of_time: OutOfTime) -> Iterator[list[Document]]:
        assert isinstance(self.target, Target)
        extractor = Extractor(self.target, self.layers, self.config.top_k)
        finished: list[Document] = []
        for document in documents:
            if finished and out_of_time():
                self.report.note("the time ran out before the row's end")
                break
            if len(finished) == MOST_SEPARATE_ANSWERS:
                yield finished
                finished = []
            (document,) = extractor.extract([document])
            assert document.signals is not None
            finished.append(replace(document, signals=TargetSignals(*to_host(*document.signals))))
        yield finished

    def _note_ending(self, document: Document, report: DataReport) -> None:
        """An answer that the model did not end met a limit."""
        if document.cut:
            return
        prompt, answer = document.last_turn
        if self.preparer.reasoning.ends_inside(prompt, answer):
            report.note("the answer ends inside its reasoning")
        if document.tokens[-1] in self.preparer.stops:
            return
        if len(answer) >= self.config.max_new_tokens:
            report.note(f"the answer ends at data.max_new_tokens={self.config.max_new_tokens}")
        elif len(document.tokens) >= self.config.max_length:
            report.note(self._cut_by_length)
        else:
            report.note("the server cut the answer short")

    @property
    def _cut_by_length(self) -> str:
        length = self.config.max_length
        is_context = length == self.target.spec.context
        limit = f"the model's context of {length:,} tokens" if is_context else f"data.max_length={length}"
        return f"the answer was cut by {limit}"

    def _drop(self, row: int, dropped: Dropped) -> None:
        self.dropped[row] = str(dropped)
        self._under_way.pop(row, None)
        if dropped.detail and self._rows_named < ROWS_NAMED:
            self._rows_named += 1
            last = " Further ones are only counted." if self._rows_named == ROWS_NAMED else ""
            log.warning("A row is left out: %s%s", dropped.detail, last)
