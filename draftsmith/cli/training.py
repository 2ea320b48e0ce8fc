"""The `data` and `train` commands."""

from dataclasses import asdict, replace
from typing import Any

import torch
from rich.console import Console

from draftsmith.cli.config import Config, Request, to_yaml
from draftsmith.cli.storing import prepare_store
from draftsmith.cli.workspace import Workspace, adopt_target, store_folder
from draftsmith.data.preview import preview
from draftsmith.data.sources import check_sources
from draftsmith.errors import UserError
from draftsmith.export.portability import portability_warnings
from draftsmith.files import write_text
from draftsmith.heads.base import Head
from draftsmith.heads.folder import build_head, load_head
from draftsmith.target.spec import TargetSpec
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.examples import Examples
from draftsmith.train.sizing import sized_options, sized_training
from draftsmith.train.tracking import check_trackers
from draftsmith.train.trainer import Plan, Trainer

# Settings that change how training runs, but not what it arrives at.
INCIDENTAL = ("save_every", "accumulation", "fsdp")


def make_head(request: Request, spec: TargetSpec, supervised_tokens: int | None = None) -> Head:
    config = request.config
    if not config.train.init_from:
        return build_head(spec, sized_options(config.head, spec, supervised_tokens, config.train))
    head = load_head(config.train.init_from, spec)
    if "steps" in config.head and "steps" in head.options:
        head.trained_depth = head.options["steps"] = config.head["steps"]
    given = request.given | ({"head._target_"} if "head" in request.given else set())
    asked = {key: value for key, value in config.head.items() if f"head.{key}" in given}
    if clashes := [f"head.{key}" for key, value in asked.items() if value not in ("auto", None, head.options.get(key))]:
        raise UserError(
            f"The head in train.init_from keeps its own shape and vocabulary. Leave out {', '.join(clashes)}."
        )
    head.target = spec
    return head


def sketch_head(request: Request, spec: TargetSpec) -> Head:
    """The head without weights, to check its options before any long work."""
    with torch.device("cpu" if request.config.train.init_from else "meta"):
        return make_head(request, spec)


def _identity(config: Config) -> dict[str, Any]:
    train = {key: value for key, value in asdict(config.train).items() if key not in INCIDENTAL}
    return {"head": config.head, "train": train, "seed": config.seed, "budget": config.seconds}


def open_workspace(config: Config) -> Workspace:
    adopt_target(config, store_folder(config) / "manifest.json")
    return Workspace(config)


def show_preview(space: Workspace) -> None:
    check_sources(space.data.sources)
    Console(soft_wrap=True).print(preview(space.target, space.data, space.config.seed))


def data(request: Request) -> None:
    space = open_workspace(request.config)
    if request.config.data.preview:
        show_preview(space)
        return
    taps = sketch_head(request, space.checkpoint.spec).taps
    with space.locked(request.config.folder):
        prepare_store(space, taps, training_follows=False)


def train_stage(request: Request, space: Workspace) -> None:
    config, sketch = request.config, sketch_head(request, space.checkpoint.spec)
    checkpoints = Checkpoints(config.folder, _identity(config))
    config.train = replace(config.train, **checkpoints.refuse_other_settings())
    check_trackers(config.track)
    if (config.folder / "head").exists() and not checkpoints.folder.exists():
        raise UserError(
            f"{config.folder} holds a head and no checkpoint of it. Choose another output_dir, or move the head."
        )
    if config.train.fsdp and space.world == 1:
        raise UserError("train.fsdp needs several processes. Start with torchrun or accelerate launch.")
    for warning in portability_warnings(sketch):
        log.warning(warning)
    store = prepare_store(space, sketch.taps, training_follows=True)
    if store.layers:
        space.release_target()
    seconds = config.seconds
    if seconds and not config.data.store and store.manifest["finished"]["budget"] == seconds:
        seconds = max(seconds - store.seconds, seconds * (1 - config.data.share) / 2)
    torch.manual_seed(config.seed)
    head = make_head(request, store.spec, tokens := store.counts()["supervised_tokens"])
    examples = Examples(store, head.taps, lambda: space.target, space.device)
    sized = sized_training(config.train, space.device, store.spec, type(head), tokens)
    if space.rank == 0:
        checkpoints.folder.mkdir(exist_ok=True)
        write_text(config.folder / "config.yaml", to_yaml(replace(config, prompt=None)))
    log.info("Training %s, %.1f M parameters.", type(head).__name__, sum(p.numel() for p in head.parameters()) / 1e6)
    Trainer(
        head, examples, Plan(sized, config.track, config.folder, config.seed, seconds, checkpoints), space.device
    ).train()
    space.wait_for_all()


def train(request: Request) -> None:
    space = open_workspace(request.config)
    if request.config.data.preview:
        show_preview(space)
        return
    with space.locked(request.config.folder):
        train_stage(request, space)
    if space.rank == 0:
        print(f"Head: {request.config.folder / 'head'}")
