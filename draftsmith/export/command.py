"""What an engine's command needs beyond the head's path: a draft length, a version, and flags for a LoRA and tools."""

import shlex
from collections.abc import Callable
from pathlib import Path

from draftsmith.eval.results import ChainEntry, Results
from draftsmith.files import read_json
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.integrations.base import Integration, ServerIntegration
from draftsmith.integrations.target import ExportTarget, local_file
from draftsmith.serve.response_format import markup_family
from draftsmith.target.adapter import ADAPTER_CONFIG

#: What each drafted token is taken to add to a round, in plain steps, until `eval.engine` has measured the engine.
DRAFT_COST = 0.1


def best_chain(adapter: Adapter[Head], evaluations: list[Results]) -> ChainEntry | None:
    """Of the newest evaluation, the draft length whose acceptance best repays it. A block head has only one."""
    if not adapter.unrolls or not evaluations or evaluations[0].faults:
        return None
    chains = [chain for chain in evaluations[0].chain if chain.depth == chain.drafted]
    return max(chains, key=lambda chain: chain.acceptance_length / (1 + DRAFT_COST * chain.drafted), default=None)


def command_notes(
    adapter: Adapter[Head], integration: Integration, target: ExportTarget, show: Callable[[str], str] = str
) -> list[str]:
    """`show` gives the form in which a name or a path appears."""
    notes = integration.requirements(adapter, target)
    if not isinstance(integration, ServerIntegration):
        return notes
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
    return notes
