"""The `train.*` and `track.*` settings."""

from dataclasses import dataclass, field

from draftsmith.errors import UserError, require_at_least, require_at_most, require_choice

LOSS_TERMS = ("soft", "hard", "tv", "lk_log", "lk_hybrid", "features")
MOST_ACCUMULATION = 4096
#: Far beyond any use for a weight or a rate, and still finite in all that is computed from it.
MOST_FACTOR = 1_000_000
MOST_DEPTH_DECAY = 10


@dataclass
class LossConfig:
    """The weight of each loss term, and of each depth. A head may bring other defaults."""

    soft: float = 1.0
    """Cross-entropy against the teacher's distribution."""
    hard: float = 0.0
    """Cross-entropy against the stored token."""
    tv: float = 0.0
    """Total variation from the teacher: 1 - overlap."""
    lk_log: float = 0.0
    """Negative log of that overlap."""
    lk_hybrid: float = 0.0
    """KL divergence, blending into total variation as the overlap grows."""
    features: float = 0.0
    """Distance to the target's final hidden state."""
    confidence: float = 1.0
    """A confidence head's loss."""
    lk_eta: float = 3.0
    """How fast `lk_hybrid` leaves KL divergence."""
    temperature: float = 0.5
    """The teacher's temperature. Below 1 it favours the greedy token."""
    depth_decay: float = 0.8
    """Each depth's weight, relative to the one before."""
    depth_weights: list[float] | None = None
    """Weights by depth, in place of `depth_decay`. The last repeats."""
    survival: float = 0.0
    """How far a draft's weight follows the chance that its earlier tokens are accepted, from 0 to 1."""

    def __post_init__(self) -> None:
        require_at_least(0, _keyed("train.loss", self, *LOSS_TERMS, "confidence", "lk_eta"))
        require_at_most(MOST_FACTOR, _keyed("train.loss", self, *LOSS_TERMS, "confidence", "lk_eta", "temperature"))
        require_at_least(0.01, _keyed("train.loss", self, "temperature", "depth_decay"))
        require_at_most(MOST_DEPTH_DECAY, _keyed("train.loss", self, "depth_decay"))
        require_at_least(0, _keyed("train.loss", self, "survival"))
        require_at_most(1, _keyed("train.loss", self, "survival"))
        if not any(getattr(self, name) for name in LOSS_TERMS):
            raise UserError(f"Every loss has weight 0. Set one of train.loss.{{{','.join(LOSS_TERMS)}}}.")
        if self.depth_weights:
            for weight in self.depth_weights:
                require_at_least(0, {"train.loss.depth_weights": weight})
                require_at_most(MOST_FACTOR, {"train.loss.depth_weights": weight})
            if not any(self.depth_weights):
                raise UserError("Every depth has weight 0. Raise one of train.loss.depth_weights.")

    def weight_at(self, depth: int) -> float:
        if not self.depth_weights:
            return self.depth_decay**depth
        return self.depth_weights[min(depth, len(self.depth_weights) - 1)]


@dataclass
class TrainConfig:
    """The `train.*` settings."""

    max_steps: int | None = None
    """Train for this many steps, not for a time. Raise it to continue a run."""
    max_epochs: float = 20.0
    """A time budget ends early after this many epochs."""
    save_every: int | None = None
    """Steps between checkpoints. By default, two minutes or 5% of the time so far, whichever is more."""
    evaluations: int = 3
    """Held-out evaluations in a run."""
    batch_tokens: int | None = None
    """Supervised tokens in a global batch. By default 8,192, or on a CPU 768 (256 with AdamW)."""
    accumulation: int = 1
    """Gradient accumulation steps. More save memory, with the same result."""
    optimizer: str = "auto"
    """`adamw` or `muon`. `auto` is Muon."""
    lr: float | None = None
    """The peak learning rate. By default it follows the optimizer, the width and the start."""
    weight_decay: float = 0.1
    """Applies to matrices."""
    warmup: float = 0.02
    """The share of the run for warm-up, at most 100 steps."""
    clip: float = 1.0
    """The largest gradient norm."""
    precision: str = "auto"
    """Of matmuls: `float32`, `bfloat16`, or on a CPU `int16`. `auto` is the fastest available."""
    compile: bool | None = None
    """On CUDA, compile the head for one shape of batch. By default, from 10 minutes or 2,000 steps."""
    anchor_share: float = 1.0
    """The share of positions that start a draft."""
    depth_keep: float = 0.5
    """The share of drafts that go one step further."""
    feature_noise: float = 0.0
    """The size of uniform noise on the input features."""
    position_skip: int = 0
    """The most positions that training skips inside a prompt, to teach long distances. `eagle3` has 2,048."""
    softmax_size: int | None = None
    """Frequent tokens in the sampled softmax. By default 32,000, or on a CPU 1,024."""
    fitted_start: bool = True
    """Fit a new head's starting weights to the data, if it can."""
    freeze_output: bool | None = None
    """Do not train the output matrix. By default, the amount of data decides."""
    output_lr_factor: float = 1.0
    """A trained output matrix's share of the learning rate. `eagle3` has 0.1."""
    init_from: str | None = None
    """A trained head to start from: a folder or a hub id. That of another model with the same tokenizer is moved."""
    proxy: str | None = "auto"
    """A small model with the same tokenizer, on which the head trains first. `auto` takes the family's where that
    should pay, and `null` none. With `train.init_from`, it only names that head's own model."""
    lora_rank: int | None = None
    """Train only LoRA adapters of this rank on `train.init_from`."""
    fsdp: bool = False
    """Shard the head and its optimizer."""
    loss: LossConfig = field(default_factory=LossConfig)

    def __post_init__(self) -> None:
        counts = ("max_steps", "save_every", "evaluations", "batch_tokens", "accumulation", "softmax_size", "lora_rank")
        require_at_least(1, _keyed("train", self, *counts))
        require_at_least(0, _keyed("train", self, "lr", "weight_decay", "warmup", "feature_noise"))
        require_at_least(0, _keyed("train", self, "output_lr_factor", "position_skip"))
        require_at_least(0.001, _keyed("train", self, "max_epochs", "clip", "anchor_share", "depth_keep"))
        require_choice("train.optimizer", self.optimizer, ["auto", "muon", "adamw"])
        require_choice("train.precision", self.precision, ["auto", "float32", "bfloat16", "int16"])
        require_at_most(MOST_ACCUMULATION, _keyed("train", self, "accumulation"))
        require_at_most(
            MOST_FACTOR, _keyed("train", self, "weight_decay", "feature_noise", "lora_rank", "output_lr_factor")
        )
        if self.lora_rank and not self.init_from:
            raise UserError("train.lora_rank adapts a trained head. Name one with train.init_from=<head folder>.")


@dataclass(kw_only=True)
class ResolvedTrainConfig(TrainConfig):
    """The `train.*` settings with all that was `auto` or unset filled in, by `resolve_training`."""

    batch_tokens: int
    lr: float
    softmax_size: int
    freeze_output: bool

    def samples_softmax(self, vocab_size: int, trains_output: bool) -> bool:
        """A trained matrix is updated whole in any case, so it must be larger for sampling to pay."""
        return vocab_size > (8 if trains_output else 2) * self.softmax_size


@dataclass
class TrackConfig:
    """The `track.*` settings."""

    wandb: bool = False
    """Log to Weights & Biases."""
    project: str = "draftsmith"
    """The wandb project."""
    name: str | None = None
    """The wandb run's name. Unset, that of its folder."""
    group: str | None = None
    """Its group. In a sweep, by default the name of the sweep's folder."""
    tags: list[str] = field(default_factory=list)
    """Its tags."""
    tensorboard: bool = False
    """Log for TensorBoard. Needs `draftsmith[tensorboard]`."""


def _keyed(prefix: str, section: object, *names: str) -> dict[str, float | None]:
    return {f"{prefix}.{name}": getattr(section, name) for name in names}
