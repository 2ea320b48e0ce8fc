"""All that is decided about a run: its schedule, and the settings that were `auto` or unset. Checkpoints carry it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.kernel import matmul
from draftsmith.target.config import SLOW_DEVICES
from draftsmith.target.devices import fast_bfloat16
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import TOY_WIDTH
from draftsmith.train.config import LossConfig, ResolvedTrainConfig, TrainConfig

LONGEST_WARMUP_STEPS = 100
#: The best rates for a random start at SmolLM2-135M's width. Wider layers get smaller steps, by this power of
#: the ratio of the widths.
PEAK_LR = {"muon": 4e-3, "adamw": 1.5e-3}
PEAK_LR_WIDTH = 576
WIDTH_EXPONENT = {"muon": 0.5, "adamw": 1.0}
WARM_START_LR_FACTOR = 0.25

CPU_BATCH_TOKENS = {"muon": 768, "adamw": 256}  # a Muon step costs more, so it is spread over more tokens
GPU_BATCH_TOKENS = 8192
CPU_SOFTMAX_SIZE = 1024
GPU_SOFTMAX_SIZE = 32_000
#: Compiling should take about a minute, which a shorter run would not win back.
COMPILED_SECONDS = 600
COMPILED_STEPS = 2000


@dataclass
class Progress:
    """What a run has done so far."""

    step: int = 0
    #: Documents drawn from the shuffled stream of the data in use.
    documents: int = 0
    #: Time spent on training.
    seconds: float = 0.0
    #: The part of it that had passed when the first step ended: fitting the start, and compiling.
    setup_seconds: float = 0.0
    #: How much of the schedule is done, from 0 to 1.
    share: float = 0.0
    #: How many of `train.evaluations` are done.
    evaluations: int = 0
    #: The best held-out acceptance length, in chains.
    best: float = 0.0
    #: For `data.features=stream`, as ranges: the rows of this round of the store, with and without the turn's own.
    rows_reached: list[tuple[int, int]] = field(default_factory=list)
    rows_before_turn: list[tuple[int, int]] = field(default_factory=list)
    #: The steps at which the turn began and will end. None is with the run.
    turn_start: int = 0
    turn_end: int | None = None


@dataclass(frozen=True)
class Schedule:
    """The limits of a run. With `max_steps` it follows steps, and `seconds` only cuts it short."""

    seconds: float | None
    max_steps: int | None
    max_epochs: float
    #: Where the run was last made longer. The learning rate warms up again from there.
    restart_step: int = 0
    restart_share: float = 0.0

    def share_done(self, progress: Progress, epoch_documents: float) -> float:
        time_share = 0.0
        if self.seconds:
            if progress.seconds >= self.seconds:
                return 1.0
            # The learning rate must not fall while no step is taken.
            time_share = (progress.seconds - progress.setup_seconds) / (self.seconds - progress.setup_seconds)
        if self.max_steps:
            return min(1.0, progress.step / self.max_steps)
        epoch_share = progress.documents / epoch_documents / self.max_epochs
        return min(1.0, max(time_share, epoch_share))

    def learning_rate(self, progress: Progress, peak: float, warmup: float) -> float:
        """A short rise, then a straight fall to zero at the end of the run."""
        rise = 1.0
        if warmup:
            by_share = (progress.share - self.restart_share) / warmup
            by_steps = (progress.step - self.restart_step + 1) / LONGEST_WARMUP_STEPS
            rise = min(1.0, max(by_share, by_steps))
        return peak * rise * (1 - progress.share)


@dataclass(frozen=True)
class TrainingPlan:
    """A resumed run follows its plan, whatever has become of the defaults, the machine or the store since."""

    head_options: dict[str, Any]
    config: ResolvedTrainConfig
    schedule: Schedule
    seed: int

    @property
    def compiles(self) -> bool:
        """Whether training on CUDA does. A sharded head's weights are other tensors in each step."""
        is_long = (self.schedule.seconds or 0) >= COMPILED_SECONDS or (self.schedule.max_steps or 0) >= COMPILED_STEPS
        return not self.config.fsdp and (is_long if self.config.compile is None else self.config.compile)

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "TrainingPlan":
        config = content["config"] | {"loss": LossConfig(**content["config"]["loss"])}
        schedule = Schedule(**content["schedule"])
        return cls(content["head_options"], ResolvedTrainConfig(**config), schedule, content["seed"])


def resolve_training(
    config: TrainConfig,
    device: torch.device,
    target: TargetSpec,
    head_type: type[Head] = Head,
    supervised_tokens: int | None = None,
) -> ResolvedTrainConfig:
    """`supervised_tokens` is None before the data is made."""
    precision = choose_precision(config.precision, device, target)
    optimizer = "muon" if config.optimizer == "auto" else config.optimizer
    is_slow = device.type in SLOW_DEVICES
    width_factor = min(1.0, PEAK_LR_WIDTH / target.hidden_size) ** WIDTH_EXPONENT[optimizer]
    defaults = {
        "batch_tokens": CPU_BATCH_TOKENS[optimizer] if is_slow else GPU_BATCH_TOKENS,
        "softmax_size": CPU_SOFTMAX_SIZE if is_slow else GPU_SOFTMAX_SIZE,
        "lr": PEAK_LR[optimizer] * width_factor * _lr_factor(config, head_type),
        "freeze_output": head_type.freezes_output(supervised_tokens),
    }
    unset = {name: default for name, default in defaults.items() if getattr(config, name) is None}
    settings: dict[str, Any] = vars(config) | unset | {"precision": precision, "optimizer": optimizer}
    return ResolvedTrainConfig(**settings)


def choose_precision(precision: str, device: torch.device, target: TargetSpec) -> str:
    """`auto` is the fastest that this machine has."""
    on_cpu = device.type == "cpu"
    if precision == "int16" and not on_cpu:
        raise UserError("train.precision=int16 is for CPUs. Use auto or bfloat16.")
    if precision != "auto":
        return precision
    if fast_bfloat16(device):
        return "bfloat16"
    if on_cpu and target.hidden_size >= TOY_WIDTH and matmul.available():
        return "int16"
    return "float32"


def _lr_factor(config: TrainConfig, head_type: type[Head]) -> float:
    """Weights that are already trained or fitted need smaller steps than random ones."""
    if config.lora_rank:
        return 1.0  # the adapters are new
    if config.init_from:
        return WARM_START_LR_FACTOR
    if config.fitted_start:
        return head_type.fitted_lr_factor
    return 1.0
