"""The `export` command."""

from pathlib import Path

from draftsmith.cli.config import Request
from draftsmith.cli.workspace import chosen_head
from draftsmith.errors import UserError
from draftsmith.export import exporter
from draftsmith.heads.folder import load_head
from draftsmith.target.loading import read_config
from draftsmith.target.spec import TargetSpec


def export(request: Request) -> None:
    config, named = request.config, request.config.target.name
    if (source := chosen_head(request)) is None:
        raise UserError(f"There is no head in {config.folder}. Name one with drafter.head=<folder>.")
    head = load_head(source, TargetSpec.from_config(named, read_config(config.target)) if named else None)
    folder = (
        Path(config.export.path).expanduser()
        if config.export.path
        else config.folder / "export" / str(config.export.format)
    )
    command = exporter.export(head, source, config.target, config.export, folder)
    print(f"Exported to {folder}, reloaded, and found equal to its source. Serve it with:\n\n{command}")
