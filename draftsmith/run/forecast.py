"""The tokens, steps and hours that `dry_run` foretells, for this machine or for a GPU that it does not have."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from draftsmith.conf.schema import Config
from draftsmith.data.answers import MAX_GPU_BATCH
from draftsmith.data.config import ResolvedDataConfig
from draftsmith.engine.limits import SHARE_OF_FREE_MEMORY
from draftsmith.errors import require_choice
from draftsmith.run.budget import EPOCHS_BY_STEPS, MOST_TOKENS_PER_SECOND, Pace, flops_per_token
from draftsmith.target.spec import TargetSpec
from draftsmith.train.config import ResolvedTrainConfig

#: From the makers' data sheets: dense bfloat16 TFLOP/s, GB/s of memory, and its GB.
GPUS = {
    "a100": (312, 2039, 80),
    "b200": (2250, 8000, 180),
    "h100": (989, 3350, 80),
    "h200": (989, 4800, 141),
    "l4": (121, 300, 24),
    "l40s": (362, 864, 48),
    "rtx4090": (165, 1008, 24),
    "rtx5090": (209, 1792, 32),
}
#: The part of a GPU's bandwidth and arithmetic that a step of decoding is taken to reach.
DECODING_EFFICIENCY = 0.6


class Gpu(NamedTuple):
    """One or more cards of a kind, with a process on each."""

    name: str
    cards: int
    flops: float
    bandwidth: float
    memory: float

    @classmethod
    def named(cls, text: str) -> "Gpu":
        """As in `h100` or `8xh100`."""
        count = re.match(r"([1-9]\d{0,3})x", text.lower())
        name = text.lower()[count.end() if count else 0 :]
        require_choice("dry_run", name, ["true", "false", *GPUS])
        teraflops, bandwidth, memory = GPUS[name]
        return cls(name.upper(), int(count[1]) if count else 1, teraflops * 1e12, bandwidth * 1e9, memory * 2**30)

    def writing_rate(self, spec: TargetSpec, data: ResolvedDataConfig, weight_bytes: float) -> float:
        """A step of a full batch reads the weights and each sequence's cache, and computes a token for each."""
        token_bytes = 2 * 2 * spec.num_layers * spec.num_kv_heads * spec.head_dim  # keys and values, in 16 bits
        cache_bytes = token_bytes * min(data.max_new_tokens, data.max_length)
        room = SHARE_OF_FREE_MEMORY * (self.memory - weight_bytes)
        batch = max(1, min(data.batch_size or MAX_GPU_BATCH, room // cache_bytes))
        # On average, a sequence is half written.
        seconds = (weight_bytes + batch * cache_bytes / 2) / self.bandwidth + batch * flops_per_token(spec) / self.flops
        return min(MOST_TOKENS_PER_SECOND, DECODING_EFFICIENCY * batch / seconds)


class Forecast(NamedTuple):
    """Supervised tokens, and the seconds to write them and to train."""

    tokens: float
    data_seconds: float
    steps: float
    training_seconds: float

    @classmethod
    def of(cls, config: Config, train: ResolvedTrainConfig, pace: Pace, most_tokens: float | None) -> "Forecast":
        """`pace` is that of all processes together, and `most_tokens` what the rows would yield."""
        total = config.seconds or math.inf
        share = config.data.share or pace.data_share(pace.writing)
        tokens = min(most_tokens or math.inf, total * share * pace.writing)
        if train.max_steps and not config.data.rows:
            tokens = min(tokens, train.max_steps * train.batch_tokens / EPOCHS_BY_STEPS)
        planned = train.max_steps * train.batch_tokens if train.max_steps else train.max_epochs * tokens
        trained = min(planned, (total - tokens / pace.writing) * pace.training)
        return cls(tokens, tokens / pace.writing, trained / train.batch_tokens, trained / pace.training)

    def lines(self, batch_tokens: int) -> Iterator[str]:
        epochs = self.steps * batch_tokens / self.tokens
        yield f"Data: {roughly(self.tokens)} supervised tokens, in {_duration(self.data_seconds)} (estimate)"
        yield (
            f"Training: {roughly(self.steps)} steps, or {epochs:.1f} epochs, in {_duration(self.training_seconds)} "
            "(estimate)"
        )


def roughly(count: float) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"
