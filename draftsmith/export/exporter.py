"""Write an export, reload it, and keep it only if it computes what its source does."""

from pathlib import Path

import torch

from draftsmith.errors import UserError, first_line
from draftsmith.export.card import CARD_FILE, is_our_card, model_card, shared_model
from draftsmith.export.config import FORMATS, ExportConfig
from draftsmith.export.engines import ENGINES
from draftsmith.export.engines.base import Engine
from draftsmith.export.job import Job
from draftsmith.export.portability import obstacles
from draftsmith.export.verify import verify
from draftsmith.files import atomic
from draftsmith.heads.adapters import adapter_for
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.target.config import TargetConfig
from draftsmith.terminal import log

#: Every file that an export may hold.
OWN_FILES = {CARD_FILE, *(file for engine in ENGINES.values() for file in engine.files)}


def export(head: Head, source: Path, settings: TargetConfig, config: ExportConfig, folder: Path) -> str:
    """Export `head`, which was loaded from `source`, to `folder`. Returns the command that serves it."""
    if config.format is None:
        raise UserError(f"Choose a format with export.format={'|'.join(FORMATS)}.")
    engine = ENGINES[config.format]
    job = Job(_servable(head, engine.name), settings, getattr(torch, config.dtype))
    if not is_free(folder):
        raise UserError(f"{folder} holds files that are not an earlier export. Choose an empty export.path.")
    if settings.adapter:
        log.warning("The head was made for %s. Serve that model with the adapter merged in.", head.target.name)

    # The card's reader has the export on the hub, or stands in its folder.
    shared_export = Path(config.push_to) if config.push_to and engine.reads_hub else Path()
    shared_command = _serve_command(engine, job.adapter, shared_model(job.model), shared_export)
    with atomic(folder) as scratch:
        scratch.mkdir()
        engine.write(job, scratch)
        verify(job, engine.read_back(job, scratch))
        (scratch / CARD_FILE).write_text(model_card(job, engine.name, source, shared_command), encoding="utf-8")
    if config.push_to:
        _push(folder, config.push_to, config.private)
    return _serve_command(engine, job.adapter, job.model, folder.resolve())


def is_free(folder: Path, engine: str | None = None) -> bool:
    """Whether an export may take the place of `folder`: it is empty, or an earlier export, for `engine` if given."""
    if not folder.exists():
        return True
    # An export replaces the folder as a whole, which cannot be done to a mount point, or under a shell's feet.
    if not folder.is_dir() or folder.is_mount() or folder.resolve() == Path.cwd():
        return False
    present = {path.name for path in folder.iterdir()}
    if not present:
        return True
    if CARD_FILE not in present or not present <= OWN_FILES:
        return False
    return is_our_card((folder / CARD_FILE).read_text(encoding="utf-8", errors="replace"), engine)


def _servable(head: Head, engine: str) -> Adapter[Head]:
    """The head's adapter, if `engine` would run the head as it was trained."""
    adapter = adapter_for(head)
    found = obstacles(head, engine)
    if adapter and not found:
        return adapter
    others = [other for other in FORMATS if not obstacles(head, other)]
    fix = f"Export to {' or '.join(others)}, or train" if others else "Train"
    raise UserError(f"{engine} would not run this head as trained: {'; '.join(found)}. {fix} a head that fits.")


def _serve_command(engine: Engine, adapter: Adapter[Head], model: str, export: Path) -> str:
    command = engine.serve_command(adapter, model, export)
    caveat = adapter.caveats.get(engine.name)
    return f"{command}  # {caveat}" if caveat else command


def _push(folder: Path, repository: str, private: bool) -> None:
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        created = api.create_repo(repository, private=private, exist_ok=True)
        api.upload_folder(repo_id=created.repo_id, folder_path=folder, allow_patterns=sorted(OWN_FILES))
    except Exception as error:  # The hub client raises many kinds.
        raise UserError(
            f"The export is in {folder}, but the upload failed ({first_line(error)}). Try `hf auth login`."
        ) from error
    log.info("Uploaded to %s.", repository)
