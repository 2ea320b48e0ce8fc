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
    record = folder / RECORD_FILE
    written = [RECORD_FILE, *read_json(record).get("files", [])] if record.exists() else []
    return all(path.name in written for path in folder.iterdir())


def write_merged(target: ExportTarget, folder: Path) -> None:
    """Save the model with its tokenizer, in the precision of its base model."""
    source = target.source
    model = replace(source, settings=replace(source.settings, dtype=target.stored_dtype)).load_model()
    with atomic(folder) as scratch:
        model.save_pretrained(scratch)
        source.tokenizer.save_pretrained(scratch)
        write_json(scratch / RECORD_FILE, {"files": sorted(path.name for path in scratch.iterdir())})
    log.info("Wrote the model to serve to %s.", folder)
