"""The `serve` stage: from the settings to a server that is listening."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from draftsmith.data.key import store_key
from draftsmith.data.recording import Recording, RecordingPlan
from draftsmith.data.sizes import size_in_words, stored_layers
from draftsmith.engine.grammar import compiler_for
from draftsmith.engine.limits import default_sequences
from draftsmith.engine.llm import LLM
from draftsmith.errors import UserError
from draftsmith.paths import absolute
from draftsmith.run.drafters import fastest_llm, named_drafters
from draftsmith.run.learning import LearnedHeads, Learning
from draftsmith.run.workspace import Workspace
from draftsmith.serve.app import Api
from draftsmith.serve.config import ServeConfig
from draftsmith.serve.live_head import LiveHead, with_head_in
from draftsmith.serve.metrics import ServerMetrics
from draftsmith.serve.prepare import ServedModel
from draftsmith.serve.recorder import Recorder
from draftsmith.serve.response_format import find_response_format
from draftsmith.serve.server import ApiServer, bound_socket, read_api_key
from draftsmith.serve.worker import Worker
from draftsmith.spec.accept import check_rule
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.terminal import log


@contextmanager
def open_server(workspace: Workspace) -> Iterator[ApiServer]:
    """On the way out, the port and the recording's folder are freed."""
    config = workspace.config
    options = config.serve
    with ExitStack() as stack:
        # Everything that is quick to check comes before the target's weights.
        api_key = read_api_key(options)
        listener = stack.enter_context(bound_socket(options))
        drafters = named_drafters(workspace)
        given_head = drafters.head_folder
        source = workspace.source
        markup = find_response_format(source.chat, options.response_template)
        if options.learn:
            drafters = _with_learned_head(workspace, drafters)
        plan = _plan_recording(workspace, drafters)
        if plan:
            stack.enter_context(plan.claimed(source.spec))

        llm = fastest_llm(workspace, drafters)
        options = _with_vision_tower(options, llm)
        metrics = ServerMetrics()
        recorder = None
        if plan:
            recording = Recording(plan, workspace.target)
            recorder = Recorder(recording, workspace.resolve_data(config).max_length, metrics.recorded)
            log.info("Recording users' conversations in %s, up to %s.", plan.folder, size_in_words(plan.limit))

        sequences = options.max_sequences or default_sequences(llm.target)
        limits = llm.limits_for(sequences, source.spec.context, recorder.capture if recorder else None)
        # The prefix cache keeps finished conversations, so that each pays for its earlier turns once.
        limits = replace(limits, tokens=options.cache_tokens or limits.tokens, cached_sequences=limits.sequences)
        worker = Worker(llm, limits, options.max_queue, metrics, recorder)
        live = LiveHead(worker)
        learning = None
        if options.learn:
            learning = stack.enter_context(Learning(workspace, recording, live, given_head))
        with suppress(UserError):  # It holds the GIL for a second. Only the requests that need it get its error.
            compiler_for(llm.target)
        context = min(source.spec.context, limits.tokens)
        model = ServedModel(llm, options, context, markup)
        log.info("Drafters: %s. Context: %d tokens.", ", ".join(llm.names) or "none", context)
        reload = partial(_reload, workspace, live, learning)
        yield ApiServer(Api(model, worker, api_key).app, worker, listener, options, reload)


def _reload(workspace: Workspace, live: LiveHead, learning: Learning | None) -> None:
    def find() -> Path:
        if head := workspace.chosen_head():
            return head
        raise UserError("The server has no head to read again. Start it with drafter.head or output_dir.")

    with live.lock:
        if live.swap(find) and learning:
            learning.start_from(live.folder)


def _with_learned_head(workspace: Workspace, drafters: NamedDrafters) -> NamedDrafters:
    """A server goes on with what it had learned, unless it has been given another head since."""
    config = workspace.config
    if not hasattr(signal, "SIGSTOP"):
        raise UserError("serve.learn needs Linux or macOS, where training can be paused. Leave it out.")
    check_rule(config.tree.rule, ["head"])
    folder = LearnedHeads(absolute(str(config.serve.record))).successor_of(drafters.head_folder)
    try:
        if folder:
            drafters = with_head_in(folder, drafters, workspace.source)
            log.info("Going on with the learned head in %s.", folder)
    except UserError as error:
        log.warning("Going on without the learned head. %s", error)
    return drafters


def _with_vision_tower(options: ServeConfig, llm: LLM) -> ServeConfig:
    """Load it before the cache takes the free memory. A checkpoint that lacks it still serves text."""
    try:
        if options.max_images and (tower := llm.target.backend.vision_tower):
            tower.load()
    except UserError as error:
        log.warning("Images will be refused, as with serve.max_images=0. %s", error)
        return replace(options, max_images=0)
    return options


def _plan_recording(workspace: Workspace, drafters: NamedDrafters) -> RecordingPlan | None:
    config = workspace.config
    if not config.serve.record:
        return None
    data = replace(workspace.resolve_data(config), features="stored")
    key = store_key(workspace.source, data, sources={}, seed=config.seed)
    layers = stored_layers(workspace.source.spec, data, drafters.head.taps if drafters.head else ())
    return RecordingPlan(absolute(config.serve.record), key, layers, config.serve.record_gb * 1e9)
