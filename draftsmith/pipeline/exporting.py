"""The stage that writes a head in a serving engine's format."""

from dataclasses import dataclass, replace
from pathlib import Path

from draftsmith.data.store import Store
from draftsmith.errors import UserError
from draftsmith.export import exporter
from draftsmith.export.config import ExportConfig
from draftsmith.export.target import ExportTarget
from draftsmith.files import read_json
from draftsmith.heads.base import Head
from draftsmith.heads.folder import load_head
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
    head, head_folder, target = _open(workspace)
    folder = _destination(workspace, config)
    return Export(folder, exporter.export(head, head_folder, target, config, folder))


def write_for_engine(workspace: Workspace, engine: str, dtype: str, folder: Path) -> Path:
    """Write the run's head into the new or empty `folder`, with no card. Returns the path to give the engine.

    `engine` is a value of `eval.engine` or of `export.format`, and `dtype` one of `export.dtype`.
    """
    head, _, target = _open(workspace)
    export_format = "gguf" if engine == "llama.cpp" else engine
    config = replace(workspace.settings.config.export, format=export_format, dtype=dtype)
    return exporter.write_head(head, target, config, folder)


def _open(workspace: Workspace) -> tuple[Head, Path, ExportTarget]:
    """The head to export, its folder, and its target."""
    head_folder = workspace.chosen_head()
    if head_folder is None:
        raise UserError(f"There is no head in {workspace.folder.root}. Name one with drafter.head=<folder>.")
    settings = workspace.target_settings()
    if workspace._model is not None:
        head = load_head(head_folder, workspace.source.spec)
        return head, head_folder, ExportTarget.of(head.target, settings, workspace.source)

    # A head of ours knows its target's shapes, so the model need not be at hand unless it was named.
    spec = None
    if settings.name and workspace.typed("target.name"):
        spec = TargetSpec.from_config(settings.name, read_config(settings))
    head = load_head(head_folder, spec)
    target = ExportTarget.of(head.target, settings)
    target.was_in_memory = target.name == head.target.model and _trained_on_loaded_model(head_folder)
    return head, head_folder, target


def _trained_on_loaded_model(head_folder: Path) -> bool:
    """The store that the head was trained on says so, if it is still there."""
    training = read_json(head_folder / "config.json").get("training") or {}
    relative = training.get("data", {}).get("folder")
    if not relative or not Store.exists(head_folder / relative):
        return False
    return bool(Store(head_folder / relative).manifest.get("target_in_memory"))


def _destination(workspace: Workspace, config: ExportConfig) -> Path:
    """An `output_dir` that is for this export alone takes the files itself."""
    if config.path:
        return Path(config.path).expanduser()
    folder = workspace.folder
    if "output_dir" in workspace.settings.given and exporter.is_free(folder.root, config.format):
        return folder.root
    return folder.export(str(config.format))
