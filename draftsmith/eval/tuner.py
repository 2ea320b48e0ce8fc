"""Fit the tree to this machine and these drafters."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.data.answers import Answerer
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.store import Store
from draftsmith.decode.engine import Engine
from draftsmith.decode.replay import replay
from draftsmith.decode.tuning import save_tuning
from draftsmith.target.target import Target
from draftsmith.terminal import progress

DOCUMENTS, TOKENS_EACH = 8, 64


@dataclass
class Tuning:
    """The best tree size, and its estimated speed-up over plain decoding."""

    nodes: int
    speedup: float


def tuning_documents(target: Target, store: Store | None, seed: int) -> list[Document]:
    """The store's held-out rows, which resemble the user's traffic, or else invented ones. Never a benchmark's."""
    if store and store.entries and store.spec.fingerprint == target.spec.fingerprint:
        return [store.read(entry, annotated=False) for entry in store.split()[1][:DOCUMENTS]]
    config = DataConfig(rows=DOCUMENTS, max_new_tokens=TOKENS_EACH).sized_for("cpu", target.spec.context)
    jobs = ((-row, None) for row in range(1, DOCUMENTS + 1))
    return list(Answerer(target, config, (), seed).answer(jobs, lambda: False))


@torch.inference_mode()
def tune(engine: Engine, documents: list[Document], path: Path) -> Tuning:
    """Replay answers at each tree size: drafting is really timed, and verifying is priced from measured passes."""
    costs, taps = engine.measure_costs(repeats=9), engine.new_drafting(None).taps
    texts = [document.tokens[: document.loss_mask.index(True) + TOKENS_EACH] for document in documents]
    features = [engine.target.session(taps).prefill(text).features for text in texts]
    trials: list[dict[str, Any]] = []
    with progress("tune") as show:
        for index, size in enumerate(sizes := costs.sizes[1:] or [1]):
            drafting = engine.new_drafting(replace(costs, nodes=size))
            rounds = [
                one
                for document, tapped in zip(documents, features, strict=True)
                for one in replay(drafting, document.tokens, document.first_answer[:TOKENS_EACH], tapped)
            ]
            tokens = sum(len(one.tokens) for one in rounds)
            seconds = sum(one.draft_seconds + costs.verifying(len(one.tree.tokens)) for one in rounds)
            speed, acceptance = (tokens / seconds, tokens / len(rounds)) if rounds else (1 / costs.verify[0], 1.0)
            trials.append({"nodes": size, "acceptance_length": acceptance, "speedup": speed * costs.verify[0]})
            show((index + 1) / len(sizes), f"{size} nodes")
    best = max(trials, key=lambda trial: trial["speedup"])
    save_tuning(path, engine.setting(), replace(costs, nodes=best["nodes"]), trials)
    return Tuning(best["nodes"], best["speedup"])
