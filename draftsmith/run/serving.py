"""The `serve` stage: from the settings to a server that is listening."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from draftsmith.data.key import store_key
from draftsmith.data.recording import Recording, RecordingPlan
from draftsmith.data.sizes import size_in_words, stored_layers
from draftsmith.engine.capture import Capture
from draftsmith.engine.grammar import compiler_for
from draftsmith.engine.limits import Limits, default_sequences
from draftsmith.engine.llm import LLM
from draftsmith.errors import UserError
from draftsmith.paths import absolute
from draftsmith.run.drafters import fastest_llm, named_drafters
from draftsmith.run.workspace import Workspace
from draftsmith.serve.app import Api
from draftsmith.serve.config import ServeConfig
from draftsmith.serve.metrics import ServerMetrics
from draftsmith.serve.prepare import ServedModel
from draftsmith.serve.recorder import Recorder
from draftsmith.serve.response_format import find_response_format
from draftsmith.serve.server import ApiServer, bound_socket, read_api_key
from draftsmith.serve.worker import Worker
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.terminal import log


@contextmanager
def open_server(workspace: Workspace) -> Iterator[ApiServer]:
    """On the way out, the port and the recording's folder are freed."""
    config = workspace.settings.config
    options = config.serve
    with ExitStack() as stack:
        # Everything that is quick to check comes before the target's weights.
        api_key = read_api_key(options)
        listener = stack.enter_context(bound_socket(options))
        drafters = named_drafters(workspace)
        source = workspace.source
        markup = find_response_format(source.chat, options.response_template)
        plan = _plan_recording(workspace, drafters)
        if plan:
            stack.enter_context(plan.claimed(source.spec))

        llm = fastest_llm(workspace, drafters)
        metrics = ServerMetrics()
        recorder = None
        capture = None
        if plan:
            recording = Recording(plan, workspace.target)
            recorder = Recorder(recording, workspace.resolve_data(config).max_length, metrics.recorded)
            capture = Capture(recording.layers, recording.top_k)
            log.info("Recording users' conversations in %s, up to %s.", plan.folder, size_in_words(plan.limit))

        limits = _limits(options, llm, capture)
        worker = Worker(lambda: llm.new_engine(limits, capture), options.max_queue, metrics, recorder)
        with suppress(UserError):  # It holds the GIL for a second. Only the requests that need it get its error.
            compiler_for(llm.target)
        context = min(source.spec.context, limits.tokens)
        model = ServedModel(llm, options, context, markup)
        log.info("Drafters: %s. Context: %d tokens.", ", ".join(llm.names) or "none", context)
        yield ApiServer(Api(model, worker, api_key).app, worker, listener, options)


def _limits(options: ServeConfig, llm: LLM, capture: Capture | None) -> Limits:
    target = llm.target
    limits = llm.limits_for(options.max_sequences or default_sequences(target), target.spec.context, capture)
    # The prefix cache keeps finished conversations, so that each pays for its earlier turns once.
    return replace(limits, tokens=options.cache_tokens or limits.tokens, cached_sequences=limits.sequences)


def _plan_recording(workspace: Workspace, drafters: NamedDrafters) -> RecordingPlan | None:
    config = workspace.settings.config
    if not config.serve.record:
        return None
    data = replace(workspace.resolve_data(config), features="stored")
    key = store_key(workspace.source, data, sources={}, seed=config.seed)
    layers = stored_layers(workspace.source.spec, data, drafters.head.taps if drafters.head else ())
    return RecordingPlan(absolute(config.serve.record), key, layers, config.serve.record_gb * 1e9)
