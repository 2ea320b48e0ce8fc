"""The stages of a run, in their order. The command line and `draftsmith.Run` both call these."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from draftsmith.conf.schema import within
from draftsmith.data.features import FeatureSource, open_features
from draftsmith.data.given import keep_prompts
from draftsmith.data.recording import kept_whole
from draftsmith.data.store import FROZEN, Store
from draftsmith.data.vllm_features import VllmExtractor, serve_command
from draftsmith.errors import UserError
from draftsmith.eval.results import Results
from draftsmith.export.portability import portability_warnings
from draftsmith.heads.own_layer import OWN_LAYER, OWN_LAYER_TITLE, shipped_layer
from draftsmith.layout import GIVEN_PROMPTS
from draftsmith.ownership import can_hold_store, refuse_foreign
from draftsmith.run import decoding, record
from draftsmith.run.budget import TimeBudget
from draftsmith.run.data_stage import DataSummary, charged_seconds, ensure_data, plan_data_job
from draftsmith.run.estimate import count_parameters
from draftsmith.run.feed import Feed
from draftsmith.run.processes import refuse_launcher_plugins
from draftsmith.run.proxy import ProxyPhase
from draftsmith.run.resuming import Resumption, checkpoint_settings
from draftsmith.run.settings import merge
from draftsmith.run.stream import Stream
from draftsmith.run.validation import validation_entries, validation_rows
from draftsmith.run.workspace import Workspace
from draftsmith.target.info import FinalLayers
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoint
from draftsmith.train.dataset import TrainingData
from draftsmith.train.plan import Progress, Schedule, TrainingPlan, resolve_training
from draftsmith.train.tracking import check_trackers
from draftsmith.train.trainer import Start, StepCallback, Trainer


@dataclass(frozen=True)
class TrainResult:
    """A finished training run."""

    #: The folder of the best head.
    head: Path
    #: All steps of the run, those of earlier calls included.
    steps: int


def run(workspace: Workspace) -> Results | None:
    """`draftsmith run`: make data, train, tune and evaluate. Only the main process goes on after training."""
    decoding.check_evaluation_after_training(workspace)
    train(workspace)
    if not workspace.processes.is_main:
        return None
    decoding.tune(workspace)
    return decoding.evaluate(workspace)


def train(workspace: Workspace, on_step: StepCallback | None = None) -> TrainResult:
    """Make the data that is missing, and train a new head or go on from the newest checkpoint."""
    _check_before_training(workspace)
    paths = [source.path for source in workspace.config.data.sources]
    # A program that calls us keeps its own random state.
    with (
        workspace.processes.locked(workspace.folder.root),
        kept_whole(workspace.store_folder, *paths),
        torch.random.fork_rng(devices=[]),
        ExitStack() as locks,
    ):
        proxy = ProxyPhase.of(workspace)
        if proxy and proxy.is_due:
            _train_on_proxy(proxy, on_step)
        return _train_on_target(workspace, proxy, on_step, locks)


def _train_on_proxy(proxy: ProxyPhase, on_step: StepCallback | None) -> None:
    on_proxy = proxy.on_proxy()
    # What either phase would refuse is refused before the plan is saved, and before any long work.
    for workspace in (proxy.on_target(), on_proxy):
        checkpoint = workspace.checkpoints.newest()
        config = Resumption(workspace, checkpoint).config if checkpoint else workspace.config
        if workspace.existing_store() or not workspace.has_own_store:
            plan_data_job(workspace, config, checkpoint, for_training=True)
        if config.data.features == "vllm":
            connect_vllm(workspace, workspace.sketch_head(workspace.source.spec).taps, config.data.top_k)
    proxy.save()
    proxy.workspace.release_target()
    log.info("%s", proxy.plan.in_words())
    trained = train(on_proxy, on_step and (lambda line: on_step(line | {"proxy": True})))
    on_proxy.release_target()
    proxy.save(trained.steps)
    log.info("The proxy's head is in %s. Going on with %s.", trained.head, proxy.workspace.source.name)


def _train_on_target(
    given: Workspace, proxy: ProxyPhase | None, on_step: StepCallback | None, locks: ExitStack
) -> TrainResult:
    folder = given.folder
    workspace = proxy.on_target() if proxy else given
    config = workspace.config
    checkpoint = workspace.checkpoints.newest()
    # A checkpoint knows which of the proxy's heads it came from.
    origin = {"proxy_steps": proxy.plan.steps} if proxy else {}
    move = feed = in_turns = None
    if proxy and (not checkpoint or checkpoint.settings.get("proxy_steps") != proxy.plan.steps):
        move = workspace.move = proxy.move()
    if checkpoint:
        resumption = Resumption(workspace, checkpoint)
        config = resumption.config
        job = plan_data_job(workspace, config, checkpoint, for_training=True, is_extended=resumption.is_extended)
        in_turns = job if job and job.backlog.store and job.data.features == "stream" else None
        store = ensure_data(workspace, None if in_turns else job, for_training=True)
        store, start, plan = resumption.go_on(store, move)
    else:
        store, start, plan, feed = _begin(workspace, locks)

    validation = validation_entries(workspace, store)
    if store.is_streamed:
        feed = feed or Feed(workspace, in_turns, start.head, plan.config, locks)
        data: TrainingData = Stream(feed, plan, start.progress, validation)
    else:
        features = training_features(workspace, store, start.head.taps)
        data = TrainingData(store, features, workspace.source.device, validation)
    workspace.save_settings(**({} if proxy else {"proxy": None}))
    if workspace.processes.is_main:
        in_force = given.config if proxy else config
        record.write_config_yaml(folder, replace(in_force, target=workspace.source.settings))
        folder.checkpoints.mkdir(exist_ok=True)
    log.info("Training %s, %.1f M parameters.", type(start.head).__name__, count_parameters(start.head) / 1e6)
    trainer = Trainer(start, data, plan, folder, checkpoint_settings(config) | origin)
    start.state = None  # or a second copy of the weights and the optimizer's state would stay for the whole run
    trainer.train(config.track, on_step)
    if feed:
        feed.finish()
    workspace.processes.wait_for_all()
    return TrainResult(folder.head, start.progress.step)


def _begin(workspace: Workspace, locks: ExitStack) -> tuple[Store, Start, TrainingPlan, Feed | None]:
    """Check the head, make the data or a stream's first turn, and resolve all that is `auto` into a plan."""
    config = workspace.config
    sketch = workspace.sketch_head(workspace.source.spec)
    for warning in portability_warnings(sketch):
        log.warning(warning)
    if not sketch.ships_with_target and shipped_layer(workspace.source.spec):
        hint = f"`eval` compares the new head with it, and head={OWN_LAYER} fine-tunes it."
        log.info("The target has %s. %s", OWN_LAYER_TITLE, hint)

    job = plan_data_job(workspace, config, checkpoint=None, for_training=True)
    if config.data.features == "vllm":
        connect_vllm(workspace, sketch.taps, config.data.top_k)  # A wrong server shows before any data is made.
    workspace.save_settings()
    feed = None
    if job and job.data.features == "stream":
        feed = Feed(workspace, job, job.head, job.train, locks)
        spent = charged_seconds(workspace, feed.store, config.seconds, resumed=False)
        feed.write(config.seconds and config.seconds - spent, waiting=feed.store.entries)
    store = ensure_data(workspace, None if feed else job, for_training=True)

    spec = workspace.spec_of(store)
    seconds = TimeBudget.of(config).training_seconds(charged_seconds(workspace, store, config.seconds, resumed=False))
    tokens = store.counts()["supervised_tokens"]
    if feed:
        tokens += workspace.processes.as_on_main(int(feed.tokens_to_come(None if config.train.max_steps else seconds)))
    torch.manual_seed(config.seed)
    head = workspace.starting_head(spec, tokens)
    move = workspace.move
    train = replace(config.train, init_from=str(move.folder)) if move else config.train
    resolved = resolve_training(train, workspace.source.device, spec, type(head), tokens)
    schedule = Schedule(seconds, config.train.max_steps, config.train.max_epochs)
    return store, Start(head, Progress(), move=move), TrainingPlan(head.options, resolved, schedule, config.seed), feed


def make_data(workspace: Workspace, prompts: Iterable[Any] | None = None) -> DataSummary:
    """`draftsmith data`: the first stage alone. `prompts` are added to the folder that `data.path` names."""
    config = workspace.config
    _check_data_folders(workspace)
    with workspace.processes.locked(workspace.folder.root), kept_whole(*(one.path for one in config.data.sources)):
        checkpoint = workspace.checkpoints.newest()
        if not checkpoint:
            workspace.sketch_head(workspace.source.spec)
        kept = None
        if prompts is not None:
            kept = workspace.processes.on_main(lambda: keep_prompts(prompts, Path(str(config.data.path)), config.data))
        try:
            job = plan_data_job(workspace, config, checkpoint, for_training=False)
        except UserError:
            if kept:
                kept.unlink()
            raise
        if workspace.processes.is_main:
            _save_data_settings(workspace, checkpoint)
        store = ensure_data(workspace, job, for_training=False)
        validation_entries(workspace, store)
        return DataSummary.of(store)


def _save_data_settings(workspace: Workspace, checkpoint: Checkpoint | None) -> None:
    """A run in training keeps its settings. It learns only of new data for its own store."""
    overrides = record.with_absolute_paths(workspace.overrides)
    saved = record.read_settings(workspace.folder)
    if not checkpoint:
        record.save_settings(workspace.folder, overrides)
    elif overrides.get("data.store") == saved.get("data.store"):
        record.save_settings(workspace.folder, merge(saved, within(overrides, "data")))


def _check_data_folders(workspace: Workspace) -> None:
    folder = workspace.folder
    workspace.source  # noqa: B018 (a model that cannot be found is the first thing to say)
    validation_rows(workspace.config.data)
    refuse_foreign(folder, folder.record)
    beside = [folder.record.name] if workspace.store_folder == folder.root else []
    if not can_hold_store(workspace.store_folder, FROZEN, GIVEN_PROMPTS, *beside):
        raise UserError(
            f"{workspace.store_folder} holds files of yours, and is no data store. Choose another output_dir, or an "
            "empty folder as data.store. To train on files of yours, name them with data.path."
        )


def _check_before_training(workspace: Workspace) -> None:
    config = workspace.config
    folder = workspace.folder
    _check_data_folders(workspace)
    check_trackers(config.track)
    refuse_launcher_plugins()
    if config.train.fsdp and workspace.processes.count == 1:
        raise UserError("train.fsdp needs several processes. Start with torchrun or accelerate launch.")
    if workspace.own_head() and not folder.checkpoints.exists():
        raise UserError(
            f"{folder.root} holds a head and no checkpoint of it. Choose another output_dir, or move the head."
        )
    refuse_foreign(folder, folder.checkpoints, folder.metrics)
    if not workspace.checkpoints.exist():
        refuse_foreign(folder, folder.head)


def training_features(workspace: Workspace, store: Store, taps: tuple[int, ...]) -> FeatureSource:
    """The target stays in memory only if training runs it."""
    from_vllm = workspace.config.data.features == "vllm"
    if store.layers or from_vllm:
        workspace.release_target()
    if from_vllm and not store.layers:
        server = connect_vllm(workspace, taps, store.key["data"]["top_k"])
        return FeatureSource(store, server, server.final.info)
    return open_features(store, taps, lambda: workspace.target)


def connect_vllm(workspace: Workspace, taps: tuple[int, ...], top_k: int) -> VllmExtractor:
    """The server in `data.server.url`, once it has shown that it gives the states that a head with `taps` reads."""
    spec = workspace.source.spec
    layers = tuple(sorted({*taps, spec.num_layers}))
    log.info("Hidden states come from a vLLM server, started as: %s", serve_command(spec, layers))
    server = workspace.resolve_data(workspace.config).server
    extractor = VllmExtractor(server, FinalLayers(workspace.source), layers, top_k)
    extractor.check()
    return extractor
