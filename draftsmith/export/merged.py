"""Write the whole target, with its adapter merged in, for an engine to serve."""

from dataclasses import replace
from pathlib import Path

from draftsmith.errors import UserError
from draftsmith.export.target import ExportTarget
from draftsmith.files import atomic, read_json, write_json
from draftsmith.terminal import log

#: Lists the files that were written, so that a later export can tell the folder from a user's own.
RECORD_FILE = "draftsmith-merged.json"


def merged_folder(export: Path) -> Path:
    """The folder beside `export` that is to hold the model. Refuses one that holds anything else."""
    export = export.resolve()
    folder = export.with_name(f"{export.name}-merged")
    if not _is_free(folder):
        raise UserError(
            f"{folder} holds files that export.merge_adapter did not write. Move them, or choose another export.path."
        )
    return folder


def _is_free(folder: Path) -> bool:
    if not folder.is_dir():
        return not folder.exists()
    written = recorded_files(folder)
    return all(path.name in written for path in folder.iterdir())


def record_files(folder: Path) -> None:
    write_json(folder / RECORD_FILE, {"files": sorted(path.name for path in folder.iterdir())})


def recorded_files(folder: Path) -> set[str]:
    record = folder / RECORD_FILE
    return {RECORD_FILE, *read_json(record).get("files", [])} if record.exists() else set()


def save_model(target: ExportTarget, folder: Path) -> None:
    """Save the model with its tokenizer, in the precision of its base model."""
    source = target.source
    model = replace(source, settings=replace(source.settings, dtype=target.stored_dtype)).load_model()
    model.save_pretrained(folder)
    source.tokenizer.save_pretrained(folder)


def write_merged(target: ExportTarget, folder: Path) -> None:
    with atomic(folder) as scratch:
        save_model(target, scratch)
        record_files(scratch)
    log.info("Wrote the model to serve to %s.", folder)
