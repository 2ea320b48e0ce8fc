"""Write an export, reload it, and keep it only if it computes what its source does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from draftsmith.errors import UserError, first_line
from draftsmith.export import assistant, llama_cpp, sglang, speculators, vllm
from draftsmith.export.card import model_card
from draftsmith.export.common import Job
from draftsmith.export.config import FORMATS, ExportConfig
from draftsmith.export.portability import method_of, obstacles
from draftsmith.files import atomic
from draftsmith.heads.base import Head, TargetOutput
from draftsmith.heads.context import CachedContext, Memory
from draftsmith.heads.folder import build_head, load_head
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import SharedEmbeddings
from draftsmith.terminal import log

WRITERS: dict[str, Any] = {
    "vllm": vllm,
    "sglang": sglang,
    "speculators": speculators,
    "gguf": llama_cpp,
    "transformers": assistant,
}
OWN_FILES = {"README.md", "config.json", "model.safetensors", llama_cpp.FILE}
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
PROBED_POSITIONS = 12


@torch.no_grad()
def _probe(head: Head, like: Head, depth: int) -> list[Tensor]:
    """States, and logits where `like` owns its output matrix, for made-up inputs of the size that `like` expects."""
    chance, target, length = torch.Generator().manual_seed(0), head.target, PROBED_POSITIONS
    # Overlapping windows of one vector give every token its own embedding in little memory.
    table = torch.randn(target.vocab_size + target.hidden_size, generator=chance).unfold(0, target.hidden_size, 1)
    head.attach(SharedEmbeddings(table, table))
    features = torch.randn(length, len(head.taps), target.hidden_size, generator=chance)
    features /= getattr(like, "input_scale", torch.ones(features[0].numel()))[-features[0].numel() :].view_as(
        features[0]
    )
    tokens, memory = torch.randint(target.vocab_size, (length,), generator=chance), Memory()
    summary = head.remember(features, tokens, CachedContext(memory, torch.arange(length), length, True))[-1:]
    context, outputs = CachedContext(memory, torch.tensor([length - 1]), length, False), []
    carry = head.begin(summary, tokens[-1:], context)
    for step in range(depth):
        state, carry = head.step(carry, tokens[-1 - step, None], step, context)
        outputs.append(state)
        for index, linear in enumerate(like.readout(step)):
            if not isinstance(linear, TargetOutput):
                outputs.append(head.readout(step)[index](state[:, -linear.in_features :]))
    return outputs


def _check_reload(job: Job, engine: str, folder: Path) -> None:
    source = job.head
    if engine == "gguf":
        reloaded = build_head(source.target, source.options)
        reloaded.load_state_dict(dict(reloaded.named_buffers()) | llama_cpp.read_back(job, folder))
    else:
        reloaded = load_head(folder, source.target)
    same = reloaded.taps == source.taps and torch.equal(reloaded.vocabulary, source.vocabulary)
    pairs = zip(*(_probe(head, source, min(3, source.depth)) for head in (source, reloaded)), strict=True)
    if not same or not all((ours - theirs).norm() <= TOLERANCE[job.dtype] * ours.norm() for ours, theirs in pairs):
        raise UserError(
            "The export does not compute what its source does, and was discarded. Try export.dtype=float32."
        )


def _push(folder: Path, config: ExportConfig) -> None:
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        repository = api.create_repo(str(config.push_to), private=config.private, exist_ok=True)
        api.upload_folder(repo_id=repository.repo_id, folder_path=folder, allow_patterns=sorted(OWN_FILES))
    except Exception as error:  # The hub client raises many kinds.
        raise UserError(
            f"The export is in {folder}, but the upload failed ({first_line(error)}). Try `hf auth login`."
        ) from error
    log.info("Uploaded to %s.", config.push_to)


def is_free(folder: Path, engine: str | None = None) -> bool:
    """Whether an export may take the place of `folder`: it is empty, or an earlier export, for `engine` if given."""
    if not folder.exists():
        return True
    if not folder.is_dir() or folder.is_mount() or folder.resolve() == Path.cwd():
        return False
    present = {path.name for path in folder.iterdir()}
    card = (folder / "README.md").read_text(errors="replace") if "README.md" in present else ""
    return not present or (present <= OWN_FILES and "- draftsmith" in card and (not engine or f"`{engine}`" in card))


def export(head: Head, source: Path, settings: TargetConfig, config: ExportConfig, folder: Path) -> str:
    """Returns the command that serves the export."""
    engine = config.format
    if engine is None:
        raise UserError(f"Choose a format with export.format={'|'.join(FORMATS)}.")
    if found := obstacles(head, engine):
        others = [other for other in FORMATS if not obstacles(head, other)]
        fix = f"Export to {' or '.join(others)}, or train" if others else "Train"
        raise UserError(f"{engine} would not run this head as trained: {'; '.join(found)}. {fix} a head that fits.")
    if not is_free(folder):
        raise UserError(f"{folder} holds files that are not an earlier export. Choose an empty export.path.")
    if settings.adapter:
        log.warning("The head was made for %s. Serve that model with the adapter merged in.", head.target.name)
    on_cpu, writer = replace(settings, device="cpu", device_map=None), WRITERS[engine]
    job = Job(
        head,
        str(method_of(head)),
        str(settings.name),
        folder.resolve(),
        getattr(torch, config.dtype),
        lambda: ModelSource.find(on_cpu),
    )
    with atomic(folder) as scratch:
        scratch.mkdir()
        writer.write(job, scratch)
        _check_reload(job, engine, scratch)
        shared = replace(job, folder=Path(config.push_to if config.push_to and engine != "gguf" else "."))
        (scratch / "README.md").write_text(
            model_card(job, engine, source, writer.serve_command(shared)), encoding="utf-8"
        )
    if config.push_to:
        _push(folder, config)
    return writer.serve_command(job)
