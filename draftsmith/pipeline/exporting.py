"""The stage that writes a head in a serving engine's format."""

from dataclasses import dataclass, replace
from pathlib import Path

from draftsmith.errors import UserError
from draftsmith.export import exporter
from draftsmith.export.config import ExportConfig
from draftsmith.heads.folder import load_head
from draftsmith.paths import anchored
from draftsmith.pipeline.workspace import Workspace
from draftsmith.target.source import read_config
from draftsmith.target.spec import TargetSpec


@dataclass(frozen=True)
class Export:
    """An exported head."""

    folder: Path
    #: What serves it.
    command: str


def export(workspace: Workspace, config: ExportConfig) -> Export:
    head_folder = workspace.chosen_head()
    if head_folder is None:
        raise UserError(f"There is no head in {workspace.folder.root}. Name one with drafter.head=<folder>.")
    # A head of ours knows its target's shapes, so the model need not be at hand unless it was named.
    named = workspace.settings.config.target
    spec = (
        TargetSpec.from_config(named.name, read_config(named))
        if named.name and workspace.typed("target.name")
        else None
    )
    head = load_head(head_folder, spec)
    target = workspace.target_settings()
    target = replace(target, name=anchored(target.name), adapter=anchored(target.adapter))
    folder = _destination(workspace, config)
    return Export(folder, exporter.export(head, head_folder, target, config, folder))


def _destination(workspace: Workspace, config: ExportConfig) -> Path:
    """An `output_dir` that is for this export alone takes the files itself."""
    if config.path:
        return Path(config.path).expanduser()
    folder = workspace.folder
    if "output_dir" in workspace.settings.given and exporter.is_free(folder.root, config.format):
        return folder.root
    return folder.export(str(config.format))
