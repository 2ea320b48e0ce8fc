"""The head that a server drafts with, and its replacement while requests run."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from draftsmith.engine.engine import Engine
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError, first_line
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head, weights_digest
from draftsmith.layout import RunFolder
from draftsmith.serve.metrics import ServerMetrics
from draftsmith.serve.worker import Worker
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.terminal import log

#: A new head must draft this many tokens before it serves.
TRIAL_TOKENS = 4


class LiveHead:
    """Only drafts depend on the head, so a swap changes no text."""

    def __init__(self, llm: LLM, new_engine: Callable[[LLM], Engine], worker: Worker, metrics: ServerMetrics) -> None:
        self.llm = llm
        self.new_engine = new_engine
        self.worker = worker
        self.metrics = metrics
        #: Whoever swaps holds it.
        self.lock = threading.RLock()
        #: Its costs hold for a head of the same shape.
        self._measured = llm
        self._serve(llm, llm.weights.named.head_folder if "head" in llm.names else None)

    def expect(self, head: Head) -> None:
        """Measure now what a head of this shape costs, so that no request waits for that when one comes."""
        self._measured = self._with_head(replace(self.llm.weights.named, head=head))
        if self._measured.costs and self.worker.engine.limits.sequences > 1:
            self._measured.batch_costs()

    def swap(self, find: Callable[[], Path]) -> bool:
        """Serve the head in the folder that is found, or else warn. It is for any thread but the engine's."""
        with self.lock:
            try:
                folder = find()
                named = self._open(folder)
                self._serve(self.worker.call(partial(self._start, named)).result(), folder)
            except Exception as error:  # No head is worth the server.
                log.warning("The head was not swapped, and serving goes on as it was. %s", first_line(error))
                self.metrics.swaps.labels("refused").inc()
                return False
            log.info("Now drafting with the head in %s.", folder)
            self.metrics.swaps.labels("swapped").inc()
            return True

    def _open(self, folder: Path) -> NamedDrafters:
        source = self.llm.target.source
        head = load_head(folder, source.spec, source.settings.trust_remote_code)
        if not all(tensor.isfinite().all() for tensor in head.state_dict().values()):
            raise UserError(f"The head in {folder} has weights that are not finite. Restore or retrain it.")
        named = self.llm.weights.named
        tunings = [RunFolder.around(folder).tuning]
        return replace(named, head=head, head_folder=folder, tunings=tunings)

    def _with_head(self, named: NamedDrafters) -> LLM:
        old = self.llm
        weights = DrafterWeights(old.target, replace(named, model_is_optional=False))
        if "model" in old.names:
            weights.model = old.weights.model
        return LLM(weights, old.tree, [name for name in named.names if name in ("head", *old.names)], self._measured)

    def _start(self, named: NamedDrafters) -> LLM:
        """On the engine's thread, between two steps."""
        llm = self._with_head(named)
        trial = llm.new_sequence([0, 1], SamplingParams(TRIAL_TOKENS, ignore_eos=True))
        engine = Engine(llm.target.backend, llm.new_proposer(llm.costs), llm.limits_for(1, trial.stop.max_length))
        list(engine.run([trial]))
        del engine  # Its memory is for the next.
        self.worker.change_engine(partial(self.new_engine, llm))
        self._measured = llm
        return llm

    def _serve(self, llm: LLM, folder: Path | None) -> None:
        self.llm = llm
        #: A link may point elsewhere tomorrow.
        self.folder = folder and folder.resolve()
        name = digest = "none"
        if self.folder:
            run = RunFolder.around(self.folder)
            name = run.root.name if self.folder == run.head else self.folder.name
            digest = weights_digest(self.folder)
        self.metrics.head.info({"name": name, "digest": digest})
