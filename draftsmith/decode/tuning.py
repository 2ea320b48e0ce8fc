"""`tuning.json`: costs and a tree size, valid for one machine, target and set of drafters."""

import itertools
import math
import platform
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch

from draftsmith.decode.config import MAX_NODES
from draftsmith.decode.costs import Costs
from draftsmith.errors import UserError
from draftsmith.files import read_json, write_json
from draftsmith.target.target import Target

FORMAT_VERSION = 1


def hardware(device: torch.device) -> str:
    """Names the machine, as far as speed depends on it."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.processor() or platform.machine()
    processor = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return processor if device.type == "cpu" else f"{device.type} with {processor}"


def setting(target: Target, drafters: str) -> dict[str, str]:
    """What costs depend on. It is stored as `valid_for`, so any change to it discards every stored tuning."""
    return {
        "hardware": hardware(target.device),
        "target": target.spec.fingerprint,
        "dtype": str(target.dtype),
        "runtime": target.runtime,
        "drafters": drafters,
    }


def save_tuning(path: Path, valid_for: dict[str, str], costs: Costs, trials: list[dict[str, Any]]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "valid_for": valid_for, **asdict(costs), "trials": trials})


def find_costs(paths: list[Path], valid_for: dict[str, str]) -> Costs | None:
    """The costs in the first of these files that exists and was made for this setting."""
    for path in paths:
        if not path.exists():
            continue
        stored = read_json(path, FORMAT_VERSION)
        if "valid_for" not in stored:
            raise _damaged(path, "it has no valid_for")
        if stored["valid_for"] == valid_for:
            return _read_costs(stored, path)
    return None


def _read_costs(stored: dict[str, Any], path: Path) -> Costs:
    keys = [field.name for field in fields(Costs)]
    missing = [key for key in keys if key not in stored]
    if missing:
        raise _damaged(path, f"it has no {', '.join(missing)}")

    costs = Costs(**{key: stored[key] for key in keys})
    if not _is_size(costs.nodes):
        raise _damaged(path, f"nodes must be a whole number from 1 to {MAX_NODES}, not {costs.nodes!r}")
    if not _are_rising_sizes(costs.sizes):
        raise _damaged(path, f"sizes must be a rising list of whole numbers from 1 to {MAX_NODES}")
    if not _are_pass_times(costs.verify) or len(costs.verify) != len(costs.sizes):
        raise _damaged(path, "verify must list a positive number of seconds for each of sizes")
    if not _is_seconds(costs.level):
        raise _damaged(path, f"level must be a number of seconds, not {costs.level!r}")
    return costs


def _is_size(value: object) -> bool:
    return type(value) is int and 1 <= value <= MAX_NODES


def _is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _are_rising_sizes(values: object) -> bool:
    if not isinstance(values, list) or not values or not all(map(_is_size, values)):
        return False
    return all(smaller < larger for smaller, larger in itertools.pairwise(values))


def _are_pass_times(values: object) -> bool:
    return isinstance(values, list) and all(_is_seconds(value) and value > 0 for value in values)


def _damaged(path: Path, problem: str) -> UserError:
    return UserError(f"{path} is damaged: {problem}. Delete it, or write it again with draftsmith tune.")
