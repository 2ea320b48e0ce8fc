"""What a store holds for each token, and whether the disk has room for it."""

import shutil
from pathlib import Path

from draftsmith.data.config import DataConfig, ResolvedDataConfig
from draftsmith.errors import UserError
from draftsmith.target.spec import TargetSpec


def stored_layers(spec: TargetSpec, config: DataConfig, taps: tuple[int, ...]) -> tuple[int, ...]:
    """Those of a new store: the head's own, and all that the other built-in heads read by default."""
    if config.features != "stored":
        return ()
    return tuple(sorted({*spec.default_taps, spec.num_layers, *taps}))


def bytes_per_token(spec: TargetSpec, layers: tuple[int, ...], top_k: int) -> int:
    token_and_mask = 4 + 1
    if not layers:
        return token_and_mask
    features = 2 * len(layers) * spec.hidden_size  # bfloat16
    teacher = (4 + 2) * top_k  # int32 ids and float16 log-probabilities
    return token_and_mask + features + teacher


def row_tokens(config: ResolvedDataConfig) -> int:
    """Of a typical row. Its prompt about makes up for an answer that ends early."""
    return min(config.max_new_tokens, config.max_length)


def size_in_words(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def free_disk(folder: Path) -> int:
    """In bytes. The folder need not exist yet."""
    existing = next(path for path in [folder, *folder.resolve().parents] if path.exists())
    return shutil.disk_usage(existing).free


def check_disk(folder: Path, needed: float) -> None:
    free = free_disk(folder)
    if needed > free:
        raise UserError(
            f"The data needs about {size_in_words(needed)} more, and {folder} has {size_in_words(free)} free. "
            "Use data.features=stream, fewer data.rows, or data.store=<folder on a larger disk>."
        )
