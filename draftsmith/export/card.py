"""The model card of an export."""

import json
from pathlib import Path

from huggingface_hub import ModelCardData

from draftsmith.export.common import Job
from draftsmith.files import read_json
from draftsmith.heads.folder import weights_digest


def _measured(source: Path) -> list[str]:
    """Figures from the evaluation beside the head, if that was of these very weights."""
    path = source.parent / "results.json"
    results = read_json(path) if path.exists() else {}
    if results.get("environment", {}).get("head") != weights_digest(source):
        return ["This head has not been evaluated. `draftsmith eval` measures it."]
    lines = ["| Drafter | Acceptance length | Speed-up over plain decoding | Prompts |", "|---|---|---|---|"]
    lines += [
        f"| {e['name']} | {e['acceptance_length']:.2f} | {e['speedup'] or 0:.2f}x | {e['prompts']} |"
        for e in results["results"]
    ]
    where = f"{results['environment']['hardware']}, in {results['environment']['dtype']}"
    return [
        *lines,
        "",
        f"Measured by draftsmith's tree decoder on {where}. An engine that drafts chains without lookup accepts less.",
    ]


def model_card(job: Job, engine: str, source: Path, command: str) -> str:
    local = Path(job.model).exists()
    target = Path(job.model).resolve().name if local else job.model
    header = ModelCardData(
        base_model=None if local else target, tags=["speculative-decoding", job.method, "draftsmith"]
    )
    training = read_json(source / "config.json").get("training") or {}
    data = {key: value for key, value in training.get("data", {}).items() if key != "folder"}
    recipe = {"head": job.head.options, "train": training.get("recipe"), "steps": training.get("step"), "data": data}
    lines = [f"---\n{header.to_yaml()}\n---", f"# {job.method} draft head for {target}", ""]
    lines += [f"It makes {target} generate faster with the same output. It is in the `{engine}` format.", ""]
    lines += ["## Serve", "", "```", command, "```", "", "## Figures", "", *_measured(source), ""]
    if "acceptance_length" in training:
        lines += [
            f"Held-out acceptance length, head alone, 16 nodes: {training['acceptance_length']:.2f}.",
            "",
        ]
    return "\n".join([*lines, "## Recipe", "", "```json", json.dumps(recipe, indent=1), "```", ""])
