"""The command that serves an export, and what it needs: a draft length, a version, and flags for a LoRA and tools."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from draftsmith.eval.report.wording import one_line
from draftsmith.eval.results import ChainEntry, Results
from draftsmith.files import read_json
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.integrations.base import Integration, ServerIntegration
from draftsmith.integrations.target import ExportTarget, local_file
from draftsmith.paths import without_folders
from draftsmith.serve.response_format import markup_family
from draftsmith.target.adapter import ADAPTER_CONFIG

#: What each drafted token is taken to add to a round, in plain steps, until `eval.engine` has measured the engine.
DRAFT_COST = 0.1


@dataclass(frozen=True)
class Export:
    """An exported head."""

    folder: Path
    #: What serves it: the fastest command that `eval.engine` measured with it, if it did.
    command: str
    #: What the command needs, such as the engine's version, and what to add for a LoRA or for tool calls.
    notes: list[str]
    #: What is known of its speed in that engine.
    advice: str = ""
    #: Whether it was measured to pay there. None if it was not measured.
    use_head: bool | None = None

    def __str__(self) -> str:
        return "\n".join([*(f"# {one_line(note)}" for note in self.notes), self.command])


def with_comment(command: str, remarks: list[str | None]) -> str:
    comment = one_line(". ".join(filter(None, remarks)))
    return f"{command}  # {comment}" if comment else command


def best_chain(adapter: Adapter[Head], evaluations: list[Results]) -> ChainEntry | None:
    """Of the newest evaluation, the draft length whose acceptance best repays it. A block head has only one."""
    if not adapter.unrolls or not evaluations or evaluations[0].faults:
        return None
    chains = [chain for chain in evaluations[0].chain if chain.depth == chain.drafted]
    return max(chains, key=lambda chain: chain.acceptance_length / (1 + DRAFT_COST * chain.drafted), default=None)


def how_to_serve(
    adapter: Adapter[Head], integration: Integration, target: ExportTarget, folder: Path, shared: bool = False
) -> Export:
    """With the usual command. One that is to be `shared` has no path of this machine."""
    show: Callable[[str], str] = without_folders if shared else str
    target = replace(target, merged=None) if shared else target
    model = one_line(target.shared) if shared else target.served
    model_note = target.note(show)
    if adapter.head.ships_with_target:
        model, model_note = str(folder), None
    argument, argument_note = integration.model_argument(model)
    remarks = [argument_note, model_note, adapter.caveats.get(integration.format)]
    command = with_comment(integration.serve_command(adapter, target, argument, folder), remarks)
    notes = integration.requirements(adapter, target)
    if not isinstance(integration, ServerIntegration):
        return Export(folder, command, notes)

    lora = target.settings.adapter
    if lora and not target.merged and not adapter.head.ships_with_target:
        config = local_file(lora, ADAPTER_CONFIG)
        settings = read_json(config) if config else {}
        rank = max([settings.get("r", 1), *(settings.get("rank_pattern") or {}).values()])
        flags, remark = integration.lora_flags(Path(lora).name, show(lora), rank)
        if local_file(lora, "chat_template.jinja"):
            flags += [integration.template_flag, f"{show(lora)}/chat_template.jinja"]
        notes.append(f"To keep the LoRA unmerged, serve {show(target.name)} and add: {shlex.join(flags)}")
        notes.append(f"{remark} draftsmith has not run these flags.")
    family = target.chat and markup_family(target.chat)
    if family in integration.tool_parsers:
        notes.append(f"For tool calls, add: {integration.tool_flag} {integration.tool_parsers[family]}")
    return Export(folder, command, notes)
