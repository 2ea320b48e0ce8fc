"""Write an export, reload it, and keep it only if it computes what its source does."""

from dataclasses import replace
from pathlib import Path

import huggingface_hub

from draftsmith.errors import UserError, explained
from draftsmith.eval.outputs import evaluations_of
from draftsmith.export.card import model_card
from draftsmith.export.command import Export, best_chain, how_to_serve
from draftsmith.export.config import FORMATS, ExportConfig
from draftsmith.export.merged import merged_folder, record_files, recorded_files, save_model, write_patched
from draftsmith.export.portability import portable_adapter
from draftsmith.export.verify import verify
from draftsmith.files import atomic
from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head
from draftsmith.heads.foreign import CARD_FILE
from draftsmith.integrations import INTEGRATIONS
from draftsmith.integrations.base import Integration, PrecisionError
from draftsmith.integrations.target import ExportTarget
from draftsmith.layout import RunFolder
from draftsmith.ownership import holds_only, is_ours
from draftsmith.terminal import log

#: Every file that an export may hold.
OWN_FILES = {CARD_FILE, *(file for integration in INTEGRATIONS.values() for file in integration.files)}


def export(
    head: Head, source: Path, target: ExportTarget, config: ExportConfig, folder: Path, *runs: RunFolder
) -> Export:
    """Export `head`, which was loaded from `source`, to `folder`. Its own run or `runs` may have evaluated it."""
    integration, adapter = _check(head, target, config, folder)
    if chain := best_chain(adapter, evaluations_of(source, None, *runs)):
        adapter.draft_tokens = chain.drafted
    if config.merge_adapter and not head.ships_with_target:  # whose export holds the whole model anyway
        if target.settings.adapter or target.loaded:
            target.merged = merged_folder(folder)
        else:
            log.warning("export.merge_adapter has nothing to write, as %s has no adapter.", target.name)

    with atomic(folder) as scratch:
        _write_verified(integration, adapter, target, config.dtype, scratch)
        if target.merged:
            with atomic(target.merged) as model_folder:
                save_model(target, head, model_folder)
                record_files(model_folder)
            log.info("Wrote the model to serve to %s.", target.merged)
        # The card's reader has the export on the hub, or stands in its folder.
        place = Path(config.push_to) if config.push_to and integration.reads_hub else Path()
        command = str(how_to_serve(adapter, integration, target, place, shared=True))
        card = model_card(adapter, target, integration, source, evaluations_of(source, target.fingerprint), command)
        (scratch / CARD_FILE).write_text(card, encoding="utf-8")
    if config.push_to:
        _push(folder, config.push_to, config.private)

    note = None if head.ships_with_target else target.note()
    if note and (target.settings.adapter or target.loaded):
        log.warning("%s. Add export.merge_adapter=true to have that model written, and named in the command.", note)
    elif note:
        log.warning("%s. Save that model, and export with target.name=<its folder>.", note)
    advice = ""
    if chain:
        figure = f"Its acceptance length was {chain.acceptance_length:.2f} with {chain.drafted} drafted"
        advice = f"{figure}, which the command takes: no other length repays its drafts as well.\n"
    return replace(how_to_serve(adapter, integration, target, folder.resolve()), folder=folder, advice=advice)


def write_head(head: Head, target: ExportTarget, config: ExportConfig, folder: Path) -> None:
    """Write and verify only the files that the engine reads."""
    integration, adapter = _check(head, target, config, folder)
    with atomic(folder) as scratch:
        _write_verified(integration, adapter, target, config.dtype, scratch)


def is_free(folder: Path, engine: str | None = None) -> bool:
    """Whether an export may take the place of `folder`: it is empty, or an earlier export, for `engine` if given."""
    if not folder.exists():
        return True
    # An export replaces the folder as a whole, which cannot be done to a mount point, or under a shell's feet.
    if not folder.is_dir() or folder.is_mount() or folder.resolve() == Path.cwd():
        return False
    is_card = is_ours(folder / CARD_FILE, f"the `{engine}` format" if engine else "")
    return holds_only(folder, *(OWN_FILES | recorded_files(folder) if is_card else ()))


def _check(head: Head, target: ExportTarget, config: ExportConfig, folder: Path) -> tuple[Integration, Adapter[Head]]:
    """Refuse all that can be refused before anything is written."""
    if config.format is None:
        raise UserError(f"Choose a format with export.format={'|'.join(FORMATS)}.")
    integration = INTEGRATIONS[config.format]
    if head.may_hold_copies:
        head.attach(target.info.frozen)  # which leaves it only the matrices that are its own
    adapter = portable_adapter(head, integration, config.dtype, config.check_target)
    if not is_free(folder):
        raise UserError(f"{folder} holds files that are not an earlier export. Choose an empty export.path.")
    return integration, adapter


def _write_verified(
    integration: Integration, adapter: Adapter[Head], target: ExportTarget, dtype: str, folder: Path
) -> None:
    """The precision `auto` is the engine's first choice that passes the check."""
    folder.mkdir()
    target.export_dtype = dtype
    write = write_patched if adapter.head.ships_with_target else integration.write
    choices = integration.auto_dtypes(target) if dtype == "auto" else [dtype]
    for choice in choices:
        try:
            write(adapter, target, choice, folder)
            verify(adapter, integration.read_back(adapter, target, folder), choice)
            break
        except PrecisionError:
            if choice == choices[-1]:
                raise
            log.info("%s would change what this head computes, so a finer precision is tried.", choice)
    log.info("The head's weights are in %s.", choice)


def _push(folder: Path, repository: str, private: bool) -> None:
    with explained(f"The export is in {folder}, but the upload failed", "Try `hf auth login`."):
        api = huggingface_hub.HfApi()
        repo_id = api.create_repo(repository, private=private, exist_ok=True).repo_id
        # The hub applies `private` only to a repository that it creates.
        if private and not api.repo_info(repo_id).private:
            raise UserError(
                f"The export is in {folder}, and was not uploaded, as {repo_id} is public. "
                "Make it private, choose another export.push_to, or add export.private=false."
            )
        files = sorted(OWN_FILES | recorded_files(folder))
        api.upload_folder(repo_id=repo_id, folder_path=folder, allow_patterns=files)
    log.info("Uploaded to %s.", repository)
