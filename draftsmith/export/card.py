"""The model card of an export. It is made to be shared, so it holds no path of the machine that wrote it."""

import json
import re
import shlex
from pathlib import Path

from huggingface_hub import ModelCardData

from draftsmith.eval.report.wording import as_markdown, one_line, shared
from draftsmith.eval.results import UNCHECKED_PROMPTS, Results
from draftsmith.files import read_json
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.integrations import SERVERS
from draftsmith.integrations.base import Integration
from draftsmith.integrations.target import ExportTarget
from draftsmith.paths import without_folders
from draftsmith.target.spec import UNNAMED


def model_card(
    adapter: Adapter[Head],
    target: ExportTarget,
    integration: Integration,
    source: Path,
    evaluations: list[Results],
    command: str,
) -> str:
    """The card of the head in the folder `source`, which `command` serves. The newest evaluation comes first."""
    on_hub = not Path(target.name).is_absolute() and target.name != UNNAMED
    tags = ["speculative-decoding", adapter.method, "draftsmith"]
    header = ModelCardData(base_model=target.name if on_hub else None, tags=tags)
    model = as_markdown(target.in_words(without_folders))
    training = read_json(source / "config.json").get("training") or {}
    recipe = {"head": adapter.head.options, "train": training.get("recipe"), "steps": training.get("step"), "data": {}}
    for store in training.keys() & {"data", "proxy_data"}:
        recipe[store] = {key: value for key, value in training[store].items() if key != "folder"}

    sections = [
        f"---\n{header.to_yaml()}\n---\n# {adapter.method} draft head for {model}",
        f"It drafts tokens for {model} to verify, which keeps the output. It is in the `{integration.format}` format.",
    ]
    if origin := as_markdown(adapter.head.options.get("embedding_from") or ""):
        sections.append(f"It was moved here from {origin}, whose embedding it holds under that model's licence.")
    sections += [
        f"## Speed in {integration.engine}",
        *_engine_speed(evaluations, integration.engine),
        "## Serve",
        _code_block(command),
        "## Figures in draftsmith's own decoder",
        *_figures(evaluations, adapter.draft_tokens),
    ]
    if "acceptance_length" in training:
        held_out = training["acceptance_length"]
        sections.append(f"Held-out acceptance length, head alone, in draftsmith's trees of 16 nodes: {held_out:.2f}.")
    sections += ["## Recipe", _code_block(shared(json.dumps(recipe, indent=1)), "json")]
    return "\n\n".join(sections) + "\n"


def measured_in(engine: str, evaluations: list[Results]) -> Results | None:
    """The first evaluation in that engine, unless its figures do not hold."""
    for results in evaluations:
        if [advice.engine for advice in results.engine_advice] == [engine]:
            return None if results.faults else results
    return None


def unknown_speed(engine: str) -> str:
    how = "Measure it with your own serve command and prompts:" if engine in SERVERS else "Time it with and without."
    return f"Speed in {engine} is unknown, and a head can slow an engine down. {how}"


def where_measured(results: Results) -> str:
    """A sentence on what an engine's figures hold for, without paths."""
    (advice,) = results.engine_advice
    if advice.plain_command is None:
        return "That was measured on two running servers, of which one was taken to serve this head."
    files = [Path(word).name for word in shlex.split(advice.plain_command) if word.endswith(".gguf")]
    serving = f", serving {files[0]}" if files else ""
    # The count of threads is draftsmith's, and not the engine's.
    hardware = results.environment.machine
    return (
        f"That was measured on a machine with {hardware}{serving}, "
        f"and with export.dtype={advice.export_dtype}. Other hardware or precisions can reverse it."
    )


def _engine_speed(evaluations: list[Results], engine: str) -> list[str]:
    results = measured_in(engine, evaluations)
    if results is None:
        command = f"draftsmith eval target.name=TARGET drafter.head=HEAD eval.engine={engine} 'eval.engine_command=...'"
        return [unknown_speed(engine), _code_block(command)] if engine in SERVERS else [unknown_speed(engine)]
    (advice,) = results.engine_advice
    paragraphs = [as_markdown(advice.summary), as_markdown(where_measured(results))]
    if advice.use_head:
        paragraphs.append("For that speed, use these draft flags, with this export's path, in place of those below:")
        paragraphs.append(_code_block(one_line(shlex.join(advice.draft_flags))))
    return paragraphs


def _figures(evaluations: list[Results], draft_tokens: int) -> list[str]:
    if not evaluations:
        return ["This head has not been evaluated with this model. `draftsmith eval` measures it."]
    results = evaluations[0]
    if results.faults:
        return ["The figures of its newest evaluation do not hold, and are left out.", as_markdown(results.faults[0])]

    table = ["| Drafter | Acceptance length | Speed-up over plain decoding | Prompts |", "|---|---|---|---|"]
    for entry in results.own:
        speedup = f"{entry.speedup:.2f}x" if entry.speedup else "not measured"
        table.append(f"| {as_markdown(entry.name)} | {entry.acceptance_length:.2f} | {speedup} | {entry.prompts} |")

    where = as_markdown(f"on {results.environment.hardware}, in {results.environment.dtype}")
    drafts = "chains" if results.config.tree.kind == "chain" else "trees"
    how = f"Measured by draftsmith with {drafts} of drafts, {where}. Engines draft chains, with the head alone."
    figures = ["\n".join(table), how]
    if results.draft_model:
        figures.append(f"The drafter `model` is {as_markdown(without_folders(results.draft_model))}.")
    if UNCHECKED_PROMPTS in results.warnings:
        figures.append(UNCHECKED_PROMPTS)
    for chain in results.chain:
        if chain.drafted == draft_tokens:
            figures.append(
                f"Acceptance length of the head alone, in greedy chains of {draft_tokens} drafted tokens as it is "
                f"served: {chain.acceptance_length:.2f}."
            )
    return figures


def _code_block(code: str, language: str = "") -> str:
    """The fence is longer than any run of backticks in `code`, which therefore cannot close it."""
    longest = max((len(run) for run in re.findall("`+", code)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}{language}\n{code}\n{fence}"
