"""The head that a server drafts with, and its replacement while requests run."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from draftsmith.engine.engine import Engine
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError, first_line
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head, weights_digest
from draftsmith.layout import RunFolder
from draftsmith.serve.worker import Worker
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.target.source import ModelSource
from draftsmith.terminal import log

#: A new head must draft this many tokens before it serves.
TRIAL_TOKENS = 4


def with_head_in(folder: Path, drafters: NamedDrafters, source: ModelSource) -> NamedDrafters:
    """These drafters with another head, and its tuning."""
    head = load_head(folder, source.spec, source.settings.trust_remote_code)
    if not all(tensor.isfinite().all() for tensor in head.state_dict().values()):
        raise UserError(f"The head in {folder} has weights that are not finite. Restore or retrain it.")
    return replace(drafters, head=head, head_folder=folder, tunings=[RunFolder.around(folder).tuning])


def digest_of(head_folder: Path | None) -> str:
    return weights_digest(head_folder) if head_folder else "none"


class LiveHead:
    """Only drafts depend on the head, so a swap changes no text."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        #: Whoever swaps holds it.
        self.lock = threading.RLock()
        #: Its costs hold for a head of the same shape.
        self._measured = worker.llm
        self._announce(worker.llm.weights.named.head_folder if "head" in worker.llm.names else None)

    def expect(self, head: Head) -> None:
        """Measure now what a head of this shape costs, so that no request waits for that when one comes."""
        self._measured = self._llm_of(replace(self.worker.llm.weights.named, head=head))
        if self._measured.costs and self.worker.limits.sequences > 1:
            self._measured.batch_costs()

    def swap(self, find: Callable[[], Path]) -> bool:
        """Serve the head in the folder that is found, or else warn. It is for any thread but the engine's."""
        worker = self.worker
        with self.lock:
            try:
                folder = find()
                named = with_head_in(folder, worker.llm.weights.named, worker.llm.target.source)
                worker.change_llm(lambda: _tried(self._llm_of(named)))
                self._measured = worker.llm
                self._announce(folder)
            except Exception as error:  # No head is worth the server.
                log.warning("The head was not swapped, and serving goes on as it was. %s", first_line(error))
                worker.metrics.swaps.labels("refused").inc()
                return False
            log.info("Now drafting with the head in %s.", folder)
            worker.metrics.swaps.labels("swapped").inc()
            return True

    def _llm_of(self, named: NamedDrafters) -> LLM:
        old = self.worker.llm
        weights = DrafterWeights(old.target, replace(named, model_is_optional=False))
        if "model" in old.names:
            weights.model = old.weights.model
        return LLM(weights, old.tree, [name for name in named.names if name in ("head", *old.names)], self._measured)

    def _announce(self, folder: Path | None) -> None:
        #: A link may point elsewhere tomorrow.
        self.folder = folder and folder.resolve()
        name = "none"
        if self.folder:
            run = RunFolder.around(self.folder)
            name = run.root.name if self.folder == run.head else self.folder.name
        self.worker.metrics.head.info({"name": name, "digest": digest_of(self.folder)})


def _tried(llm: LLM) -> LLM:
    """Raises if it cannot draft."""
    trial = llm.new_sequence([0, 1], SamplingParams(TRIAL_TOKENS, ignore_eos=True))
    engine = Engine(llm.target.backend, llm.new_proposer(llm.costs), llm.limits_for(1, trial.stop.max_length))
    list(engine.run([trial]))
    return llm
