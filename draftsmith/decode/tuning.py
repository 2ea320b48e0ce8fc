"""`tuning.json`: costs and a tree size, valid for one machine, target and set of drafters."""

import platform
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from draftsmith.decode.pacing import Costs
from draftsmith.files import read_json, write_json
from draftsmith.target.target import Target

FORMAT_VERSION = 1


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    capabilities = torch.cpu.get_capabilities()
    name = capabilities.get("cpu_name") or platform.processor() or platform.machine()
    processor = f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return processor if device.type == "cpu" else f"{device.type} with {processor}"


def setting(target: Target, drafters: str) -> dict[str, str]:
    """What costs depend on."""
    model = {"target": target.spec.fingerprint, "dtype": str(target.dtype), "runtime": target.runtime}
    return {"hardware": hardware(target.device), **model, "drafters": drafters}


def save_tuning(path: Path, valid_for: dict[str, str], costs: Costs, trials: list[dict[str, Any]]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "valid_for": valid_for, **asdict(costs), "trials": trials})


def find_costs(paths: list[Path], valid_for: dict[str, str]) -> Costs | None:
    for stored in (read_json(path, FORMAT_VERSION) for path in paths if path.exists()):
        if stored["valid_for"] == valid_for:
            return Costs(stored["sizes"], stored["verify"], stored["level"], stored["nodes"])
    return None
