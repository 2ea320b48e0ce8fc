"""The time budget: what it buys on this machine, and how it is split between making data and training."""

from dataclasses import dataclass

import torch

from draftsmith.conf.schema import Config
from draftsmith.data.manifest import Finished
from draftsmith.heads.base import Head, readouts_of
from draftsmith.target.config import SLOW_DEVICES
from draftsmith.target.spec import TargetSpec
from draftsmith.timing import best_seconds
from draftsmith.train.batches import draft_chances
from draftsmith.train.checkpoints import Checkpoint
from draftsmith.train.config import ResolvedTrainConfig
from draftsmith.train.plan import Progress
from draftsmith.train.precision import computing_in, matmul

#: Stands in for a `data.share` that is unset and not yet measured.
USUAL_DATA_SHARE = 0.7
#: Data ends when the time that is left would train on it this often.
PLANNED_EPOCHS = 2
#: How often `train.max_steps` goes over the data. Nothing is measured then, so it leans to a short wait for data.
EPOCHS_BY_STEPS = 3
LEAST_DATA_SHARE = 0.15
MOST_DATA_SHARE = 0.8

# The parts of a bare matmul's speed that a training step and the writing of answers reach, as measured on a CPU.
TRAINING_EFFICIENCY = 0.45
WRITING_EFFICIENCY = 0.85
#: The sampled softmax covers about this many times `train.softmax_size`.
SOFTMAX_GROWTH = 3
MOST_TOKENS_PER_SECOND = 30_000
FEW_STEPS = 200
PROBE_SECONDS = 0.2
MOST_PROBES = 20


@dataclass(frozen=True)
class TimeBudget:
    """All times are in seconds, and None is no limit."""

    total: float | None
    #: `data.share`. Unset, it is measured while the data is made.
    data_share: float | None = None
    #: The total at the newest checkpoint.
    earlier: float | None = None

    @classmethod
    def of(cls, config: Config, checkpoint: Checkpoint | None = None, for_training: bool = True) -> "TimeBudget":
        """The default budget does not hold for the `data` command, unless its prompts are endless."""
        data = config.data
        ends_by_itself = data.rows or any(source.path for source in data.sources)
        is_unlimited = not for_training and config.budget is None and ends_by_itself
        earlier = checkpoint.settings["budget"] if checkpoint else None
        return cls(None if is_unlimited else config.seconds, data.share, earlier)

    def data_deadline(self, seconds_before: float = 0.0, share: float | None = None) -> float | None:
        """When a store has had its time. Files that it took in after `seconds_before` get an allowance of their own."""
        if self.total is None:
            return None
        share = share or self.data_share or USUAL_DATA_SHARE
        allowance = self.total - self.earlier if self.earlier and self.earlier < self.total else self.total
        return max(self.total * share, seconds_before + allowance * share)

    def as_planned(self, deadline: float | None, last: Finished | None) -> float | None:
        """With the share that the `last` filling measured. Measuring again would reopen the store for a little more."""
        if self.total and self.data_share is None and last and last.planned_seconds and last.budget:
            return last.planned_seconds * self.total / last.budget
        return deadline

    def training_seconds(self, data_seconds: float) -> float | None:
        return self.total and self._left(self.total, data_seconds)

    def extended_seconds(self, planned: float | None, progress: Progress, data_seconds: float) -> float | None:
        """All of training's time in a run whose total has changed. It had `planned`, and has made `progress`."""
        if self.total is None:
            return None
        added = self.total - (self.earlier or progress.seconds)
        if added <= 0:
            return (planned or progress.seconds) + added
        # A last step overruns, and a run that ended early has no claim to the time that it left.
        before = progress.seconds if planned is None or progress.share >= 1 else planned
        return before + self._left(added, data_seconds)

    def _left(self, seconds: float, data_seconds: float) -> float:
        """Data may overrun, but training keeps at least half of its own share."""
        return max(seconds - data_seconds, seconds * (1 - (self.data_share or USUAL_DATA_SHARE)) / 2)


@dataclass(frozen=True)
class Pace:
    """Supervised tokens a second in each process, estimated from a timed matmul."""

    training: float
    #: Only a first guess: while data is made, its own rate is measured.
    writing: float

    @classmethod
    def measure(cls, head: Head, config: ResolvedTrainConfig, device: torch.device, runs_target: bool) -> "Pace":
        """`runs_target` is whether training computes the target's features too."""
        return cls.at(_matmul_flops(head.target.hidden_size, config.precision, device), head, config, runs_target)

    @classmethod
    def at(cls, speed: float, head: Head, config: ResolvedTrainConfig, runs_target: bool) -> "Pace":
        """On a device whose matmuls make `speed` operations a second."""
        target_flops = flops_per_token(head.target)
        training_flops = _training_flops(head, config) + runs_target * target_flops
        return cls(TRAINING_EFFICIENCY * speed / training_flops, WRITING_EFFICIENCY * speed / target_flops)

    def data_share(self, data_rate: float) -> float:
        """The part of the budget for data that comes at `data_rate` supervised tokens a second."""
        share = self.training / (self.training + PLANNED_EPOCHS * data_rate)
        return min(MOST_DATA_SHARE, max(LEAST_DATA_SHARE, share))

    @property
    def token_seconds(self) -> float:
        """To write a token and to train on it. An accelerator's arithmetic outruns the steps that decoding takes."""
        return 1 / min(self.writing, MOST_TOKENS_PER_SECOND) + PLANNED_EPOCHS / self.training

    def forecast(self, seconds: float, batch_tokens: int) -> str:
        """What `seconds` of all processes buy, as a sentence for the user."""
        share = self.data_share(self.writing)
        tokens = float(f"{seconds * share * self.writing:.1g}")
        steps = float(f"{seconds * (1 - share) * self.training / batch_tokens:.1g}")
        forecast = f"Here this budget buys roughly {tokens:,.0f} supervised tokens and {steps:,.0f} training steps."
        return f"{forecast} That is too few for a good head: raise budget." if steps < FEW_STEPS else forecast


def flops_per_token(target: TargetSpec) -> float:
    """Of the target's pass, roughly."""
    width = target.hidden_size
    return 2 * width * (target.num_layers * (4 * width + 3 * target.intermediate_size) + target.vocab_size)


def drafts_per_token(head: Head, config: ResolvedTrainConfig) -> float:
    """How many predictions training makes for each supervised token."""
    return float(draft_chances(config.anchor_share, config.depth_keep, head.trained_depth).sum())


def _training_flops(head: Head, config: ResolvedTrainConfig) -> float:
    """For each supervised token. A trained weight takes six operations, and a frozen one four."""
    outputs = {id(parameter) for readout in readouts_of(head) for parameter in readout.parameters()}
    weights = sum(parameter.numel() for parameter in head.parameters() if id(parameter) not in outputs)
    is_trained = bool(outputs) and not config.freeze_output
    rows = len(head.vocabulary)
    if config.samples_softmax(rows, is_trained):
        rows = min(rows, SOFTMAX_GROWTH * config.softmax_size)
    readout = (6 if is_trained else 4) * head.target.hidden_size * rows
    return drafts_per_token(head, config) * (6 * weights + readout)


def _matmul_flops(width: int, precision: str, device: torch.device) -> float:
    """Operations a second in the fastest of a few matmuls, as training computes them."""
    is_slow = device.type in SLOW_DEVICES
    rows, width = (512, min(width, 1024)) if is_slow else (8192, width)
    left, right = torch.ones(rows, width, device=device), torch.ones(width, width, device=device)
    if precision == "bfloat16":
        left, right = left.bfloat16(), right.bfloat16()
    with computing_in(precision, torch.nn.Identity(), device):
        seconds = best_seconds(lambda: matmul(left, right), device, MOST_PROBES, PROBE_SECONDS)
    return 2 * rows * width * width / seconds
