"""The `export` command."""

from pathlib import Path

from draftsmith.cli.config import Request
from draftsmith.cli.workspace import chosen_head
from draftsmith.errors import UserError
from draftsmith.export import exporter
from draftsmith.heads.folder import load_head
from draftsmith.target.source import read_config
from draftsmith.target.spec import TargetSpec


def _destination(request: Request) -> Path:
    """An `output_dir` that is for this export alone takes the files itself."""
    config = request.config
    if config.export.path:
        return Path(config.export.path).expanduser()
    own = "output_dir" in request.given and exporter.is_free(config.folder, config.export.format)
    return config.folder if own else config.folder / "export" / str(config.export.format)


def export(request: Request) -> None:
    config, named = request.config, request.config.target.name
    if (source := chosen_head(request)) is None:
        raise UserError(f"There is no head in {config.folder}. Name one with drafter.head=<folder>.")
    head = load_head(source, TargetSpec.from_config(named, read_config(config.target)) if named else None)
    folder = _destination(request)
    command = exporter.export(head, source, config.target, config.export, folder)
    print(f"Exported to {folder}, reloaded, and found equal to its source. Serve it with:\n\n{command}")
