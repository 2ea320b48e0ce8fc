"""The stage that writes a head in a serving engine's format."""

import itertools
import json
import shlex
from dataclasses import replace
from pathlib import Path

from draftsmith.conf.schema import within
from draftsmith.data.manifest import Manifest
from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.eval.outputs import evaluations_of
from draftsmith.eval.results import HEAD_PLACEHOLDER
from draftsmith.export import exporter
from draftsmith.export.card import measured_in, unknown_speed, where_measured
from draftsmith.export.command import Export, with_comment
from draftsmith.export.config import ExportConfig
from draftsmith.files import read_json
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head
from draftsmith.integrations import INTEGRATIONS
from draftsmith.integrations.base import ServerIntegration
from draftsmith.integrations.target import ExportTarget
from draftsmith.redaction import HIDDEN
from draftsmith.run.record import with_absolute_paths
from draftsmith.run.workspace import Workspace
from draftsmith.target.source import read_config
from draftsmith.target.spec import TargetSpec


def export(workspace: Workspace, config: ExportConfig) -> Export:
    head, head_folder, target = open_for_export(workspace)
    folder = _destination(workspace, config)
    usual = exporter.export(head, head_folder, target, config, folder, workspace.folder)
    integration = INTEGRATIONS[str(config.format)]
    if not isinstance(integration, ServerIntegration):
        return replace(usual, advice=unknown_speed(integration.engine))
    # The draft flags end the usual command.
    usual_words = shlex.split(usual.command, comments=True)
    plain_command = shlex.join(itertools.takewhile(lambda word: not integration.is_draft_flag(word), usual_words))
    results = measured_in(integration.engine, evaluations_of(head_folder, target.fingerprint, workspace.folder))
    if results is None:
        return replace(usual, advice=usual.advice + _how_to_measure(workspace, integration.engine, plain_command))

    (advice,) = results.engine_advice
    # If the engine is faster without the head, its command for that is the one to show.
    lines = [advice.summary if advice.use_head else advice.text, where_measured(results)]
    if advice.export_dtype not in (None, config.dtype):
        lines.append(f"This export has export.dtype={config.dtype}, so its speed may differ.")
    notes = [None if advice.use_head else f"As measured, do not use this head in {advice.engine} here"]
    if advice.plain_command is None:  # How the running servers were started is not known.
        notes.append(usual.command.partition("  # ")[2])
    elif HIDDEN in advice.plain_command:
        notes.append(f"{HIDDEN} stands for a secret that was not stored")
    flags = _with_head_path(advice.draft_flags, str(integration.head_path(folder.resolve())))
    command = with_comment(f"{advice.plain_command or plain_command} {shlex.join(flags)}", notes)
    return replace(usual, command=command, advice="\n".join(lines), use_head=advice.use_head)


def _with_head_path(flags: list[str], path: str) -> list[str]:
    """The placeholder is a word of its own, or a string in JSON."""
    in_json = json.dumps(HEAD_PLACEHOLDER)
    return [path if flag == HEAD_PLACEHOLDER else flag.replace(in_json, json.dumps(path)) for flag in flags]


def _how_to_measure(workspace: Workspace, engine: str, plain_command: str) -> str:
    words = ["draftsmith", "eval", f"output_dir={workspace.folder.root.resolve()}"]
    given = within(workspace.settings.overrides, "drafter.head", "target.name", "target.adapter", "export.dtype")
    words += [f"{key}={value or 'null'}" for key, value in with_absolute_paths(given).items()]
    words += [f"eval.engine={engine}", f"eval.engine_command={plain_command}"]
    return f"{unknown_speed(engine)}\n\n{shlex.join(words)}"


def open_for_export(workspace: Workspace) -> tuple[Head, Path, ExportTarget]:
    """The head to export, its folder, and its target."""
    head_folder = workspace.chosen_head()
    if head_folder is None:
        raise UserError(f"There is no head in {workspace.folder.root}. Name one with drafter.head=<folder>.")
    settings = workspace.target_settings()
    if workspace.has_loaded_model:
        head = load_head(head_folder, workspace.source.spec, settings.trust_remote_code)
        return head, head_folder, ExportTarget.of(head.target, settings, workspace.source)

    # A head of ours knows its target's shapes, so the model need not be at hand unless it was named.
    spec = None
    if settings.name and workspace.settings.is_set("target.name"):
        spec = TargetSpec.from_config(settings.name, read_config(settings))
    head = load_head(head_folder, spec, settings.trust_remote_code)
    target = ExportTarget.of(head.target, settings)
    target.was_in_memory = target.name == head.target.model and _trained_on_loaded_model(head_folder)
    return head, head_folder, target


def _trained_on_loaded_model(head_folder: Path) -> bool:
    """The store that the head was trained on says so, if it is still there."""
    training = read_json(head_folder / "config.json").get("training") or {}
    relative = training.get("data", {}).get("folder")
    if not relative or not Store.exists(head_folder / relative):
        return False
    return Manifest.read(head_folder / relative).target_in_memory


def _destination(workspace: Workspace, config: ExportConfig) -> Path:
    """An `output_dir` that is for this export alone takes the files itself."""
    if config.path:
        return Path(config.path).expanduser()
    folder = workspace.folder
    if workspace.settings.is_set("output_dir") and exporter.is_free(folder.root, config.format):
        return folder.root
    return folder.export(str(config.format))
