"""Turn rows into documents."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from draftsmith.data.answers import Answerer, NumberedPrompt
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import Document
from draftsmith.data.extraction import Extractor
from draftsmith.data.prepare import Preparer
from draftsmith.data.readers.formats import Dropped
from draftsmith.data.render import MOST_SEPARATE_ANSWERS, NO_ANSWER
from draftsmith.data.report import DataReport
from draftsmith.data.server import ServerAnswerer
from draftsmith.data.sources import Row, row_digest
from draftsmith.data.turns import RowUnderWay
from draftsmith.engine.grammar import Grammar, compiler_for
from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError
from draftsmith.target.info import TargetInfo
from draftsmith.target.reasoning import Reasoning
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


class _Waiting(Iterator[NumberedPrompt]):
    """The prompts to answer. Later turns come first, and may still come after the last row has begun."""

    def __init__(self, first_turns: Iterator[NumberedPrompt]) -> None:
        self.first_turns = first_turns
        self.later_turns: deque[NumberedPrompt] = deque()

    def __next__(self) -> NumberedPrompt:
        return self.later_turns.popleft() if self.later_turns else next(self.first_turns)


class Builder:
    """Makes the documents of rows. `layers` are the hidden states to keep with them."""

    def __init__(self, target: TargetInfo, config: ResolvedDataConfig, seed: int, layers: tuple[int, ...]) -> None:
        """`target` is a whole `Target` if the work `needs_weights`."""
        self.target = target
        self.config = config
        self.seed = seed
        self.layers = layers
        self.preparer = Preparer(target, config)
        self.stops = target.stop_tokens
        self.reasoning = Reasoning(target.chat)
        #: For each row that gave no document and is in no shard yet, the reason.
        self.dropped: dict[int, str] = {}
        #: On the rows that were yielded and are in no shard yet.
        self.report = DataReport()
        self._under_way: dict[int, RowUnderWay] = {}
        self._rows_named = 0
        self.constraint = config.constraint
        self._grammar(self.constraint, [])  # A wrong one shows at once.

    @property
    def rows_under_way(self) -> int:
        return len(self._under_way)

    def rows(self, rows: NumberedRows, out_of_time: OutOfTime) -> Iterator[list[Document]]:
        """The documents of each row that is kept, as they are finished. A long text comes in several lists."""
        for documents in self._documents(rows, out_of_time):
            first = documents[0]
            row = self._under_way.pop(first.row)
            documents = [replace(one, digest=row.digest) for one in documents if one.supervised_tokens]
            if not documents:
                self._drop(first.row, Dropped(NO_ANSWER))
                continue
            self.report.add(row.report, rows=1)
            if self.layers and first.signals is None:
                yield from self._with_signals(documents, out_of_time)
            else:
                yield documents

    @property
    def writes_in_int8(self) -> bool:
        writes = self.config.generates and not self.config.server.url
        return writes and self.config.may_use_int8 and isinstance(self.target, Target) and self.target.data_in_int8

    def _with_signals(self, documents: list[Document], out_of_time: OutOfTime) -> Iterator[list[Document]]:
        assert isinstance(self.target, Target)
        extractor = Extractor(self.target, self.layers, self.config.top_k)
        finished = []
        for count, document in enumerate(documents, 1):
            (document,) = extractor.extract([document])
            assert document.signals is not None
            finished.append(replace(document, signals=TargetSignals(*to_host(*document.signals))))
            if count == len(documents):
                break
            if out_of_time():
                self.report.note("the time ran out before the row's end")
                break
            if len(finished) == MOST_SEPARATE_ANSWERS:
                yield finished
                finished = []
        yield finished

    def _documents(self, rows: NumberedRows, out_of_time: OutOfTime) -> Iterator[list[Document]]:
        """Only answers that the local target writes come with their signals."""
        answered: list[list[Document]] = []
        prompts = self._prompts(rows, answered, out_of_time)
        if not self.config.generates:
            for _ in prompts:
                yield answered.pop()
                if out_of_time():
                    return
            return
        waiting = _Waiting(filter(None, prompts))
        for document in self._answer(waiting, out_of_time):
            self._note_ending(document)
            row = self._under_way[document.row]
            row.add(document)
            if not document.cut and (prompt := next(row.prompts, None)):
                waiting.later_turns.append((document.row, prompt))
            else:
                yield row.documents
            while answered:
                yield answered.pop()
        yield from answered
        # The time ran out between two turns of these.
        for row in [row for row in self._under_way.values() if row.documents]:
            yield [replace(document, cut=True) for document in row.documents]

    def _prompts(
        self, rows: NumberedRows, answered: list[list[Document]], out_of_time: OutOfTime
    ) -> Iterator[NumberedPrompt | None]:
        """The prompts to answer. A row that brings its own answers goes to `answered`, and yields None."""
        patient_until = time.monotonic() + FIRST_ROW_SECONDS
        for row, content in rows:
            try:
                prompt = self._start(row, content, answered)
            except Dropped as dropped:
                self._drop(row, dropped)
                if out_of_time() and time.monotonic() > patient_until:
                    return
            else:
                patient_until = 0.0
                yield prompt

    def _start(self, row: int, content: Row, answered: list[list[Document]]) -> NumberedPrompt | None:
        if isinstance(content, Dropped):
            raise content
        state = self._under_way[row] = RowUnderWay(row_digest(content, self.config) if content else None)
        report = state.report
        if content is None:
            report.note("the prompt is synthetic")
            return row, None
        if self.config.regenerate:
            state.prompts = self.preparer.prompts(content, report, state.documents)
            # A request with tools may be answered by a call, which its format does not allow for.
            if (
                content.constraint
                and self.config.may_constrain
                and not (content.tools or self.constraint.is_constrained)
            ):
                state.constraint = self._checked(content.constraint)
            return row, next(state.prompts)
        documents = self.preparer.documents(content, row, report)
        last = documents[-1]
        if content.text is None and len(last.tokens) == self.config.max_length and last.tokens[-1] not in self.stops:
            report.note(self._cut_by_length)
        answered.append(documents)
        return None

    def _answer(self, prompts: Iterator[NumberedPrompt], out_of_time: OutOfTime) -> Iterator[Document]:
        if self.config.server.url:
            return ServerAnswerer(self.target, self.config, self.seed, self._drop).answer(prompts, out_of_time)
        assert isinstance(self.target, Target)
        return Answerer(self.target, self.config, self.layers, self.seed, self._grammar_of).answer(prompts, out_of_time)

    def _grammar_of(self, row: int, prompt: list[int]) -> Grammar | None:
        return self._grammar(self._under_way[row].constraint or self.constraint, prompt)

    def _grammar(self, constraint: SamplingParams, prompt: list[int]) -> Grammar | None:
        return compiler_for(self.target).grammar(constraint, prompt) if constraint.is_constrained else None

    def _checked(self, fields: dict[str, Any]) -> SamplingParams:
        try:
            self._grammar(constraint := SamplingParams(**fields), [])
        except UserError as error:
            raise Dropped("a schema or regex that is not supported", str(error)) from error
        return constraint

    def _note_ending(self, document: Document) -> None:
        """An answer that the model did not end met a limit."""
        report = self._under_way[document.row].report
        answer_start = document.last_answer.start if any(document.loss_mask) else len(document.tokens)
        prompt, answer = document.tokens[:answer_start], document.tokens[answer_start:]
        if not document.cut and self.reasoning.ends_inside(prompt, answer):
            report.note("the answer ends inside its reasoning")
        if document.cut or document.tokens[-1] in self.stops:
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
