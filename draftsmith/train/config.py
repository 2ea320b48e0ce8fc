"""The `train.*` and `track.*` settings."""

from dataclasses import dataclass, field, replace

from draftsmith.errors import UserError, require_at_least, require_choice

LOSS_TERMS = ("soft", "hard", "tv", "lk_log", "lk_hybrid", "features")


@dataclass
class LossConfig:
    """The weight of each term, and of each depth."""

    soft: float = 1.0
    hard: float = 0.0
    tv: float = 0.0
    lk_log: float = 0.0
    lk_hybrid: float = 0.0
    features: float = 0.0
    confidence: float = 1.0
    lk_eta: float = 3.0
    temperature: float = 0.5
    depth_decay: float = 0.8
    depth_weights: list[float] | None = None

    def __post_init__(self) -> None:
        require_at_least(0, {f"train.loss.{name}": getattr(self, name) for name in (*LOSS_TERMS, "confidence")})
        require_at_least(0, {"train.loss.depth_weights": min(self.depth_weights or [0])})
        require_at_least(0.01, {f"train.loss.{name}": getattr(self, name) for name in ("temperature", "depth_decay")})
        if not any(getattr(self, name) for name in LOSS_TERMS):
            raise UserError(f"Every loss has weight 0. Set one of train.loss.{{{','.join(LOSS_TERMS)}}}.")

    def weight_at(self, depth: int) -> float:
        weights = self.depth_weights
        return weights[min(depth, len(weights) - 1)] if weights else self.depth_decay**depth


@dataclass
class TrainConfig:
    max_steps: int | None = None
    max_epochs: float = 20.0
    save_every: int | None = None
    evaluations: int = 3
    batch_tokens: int | None = None
    accumulation: int = 1
    optimizer: str = "auto"
    lr: float | None = None
    weight_decay: float = 0.1
    warmup: float = 0.02
    clip: float = 1.0
    precision: str = "auto"
    anchor_share: float = 1.0
    depth_keep: float = 0.5
    feature_noise: float = 0.0
    softmax_size: int | None = None
    fitted_start: bool = True
    freeze_output: bool | None = None
    init_from: str | None = None
    lora_rank: int | None = None
    fsdp: bool = False
    loss: LossConfig = field(default_factory=LossConfig)

    def __post_init__(self) -> None:
        counts = ("max_steps", "save_every", "evaluations", "batch_tokens", "accumulation", "softmax_size", "lora_rank")
        require_at_least(1, {f"train.{name}": getattr(self, name) for name in counts})
        require_at_least(0, {f"train.{name}": getattr(self, name) for name in ("lr", "weight_decay", "warmup")})
        require_at_least(
            0.001, {f"train.{n}": getattr(self, n) for n in ("max_epochs", "clip", "anchor_share", "depth_keep")}
        )
        require_choice("train.optimizer", self.optimizer, ["auto", "muon", "adamw"])
        require_choice("train.precision", self.precision, ["auto", "float32", "bfloat16", "int16"])
        if self.lora_rank and not self.init_from:
            raise UserError("train.lora_rank adapts a trained head. Name one with train.init_from=<head folder>.")

    def sized_for(self, device_type: str, fastest_precision: str, width: int, fitted: bool) -> "TrainConfig":
        """Fill in what depends on the machine and the target. `fitted` says that the head starts as a forecast."""
        small, precision = device_type == "cpu", fastest_precision if self.precision == "auto" else self.precision
        if precision == "int16" and not small:
            raise UserError("train.precision=int16 is for CPUs. Use auto or bfloat16.")
        # Muon learns more from each token, but on a CPU without bfloat16 its own arithmetic takes back the gain.
        muon = self.optimizer == "muon" or (self.optimizer == "auto" and (precision == "bfloat16" or not small))
        # Wider layers need smaller steps, and so do weights that are already trained or fitted.
        head_start = 1 if self.lora_rank else 4 if self.init_from else 2 if fitted else 1
        lr = (4e-3 if muon else 1.5e-3) * min(1.0, 576 / width) / head_start
        return replace(
            self,
            optimizer="muon" if muon else "adamw",
            precision=precision,
            batch_tokens=self.batch_tokens or ((768 if muon else 256) if small else 8192),
            softmax_size=self.softmax_size or (1024 if small else 32_000),
            lr=lr if self.lr is None else self.lr,
        )


@dataclass
class TrackConfig:
    wandb: bool = False
    project: str = "draftsmith"
    tensorboard: bool = False
