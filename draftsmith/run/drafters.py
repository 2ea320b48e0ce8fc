"""Which drafters a stage gets: those to compare in tuning and evaluation, and the fastest of them to serve with."""

import json
import shlex
from dataclasses import replace

from draftsmith.conf.schema import within, without
from draftsmith.conf.values import Values
from draftsmith.engine.llm import LLM
from draftsmith.eval.evaluate import describe_environment
from draftsmith.eval.outputs import evaluations_of
from draftsmith.eval.results import Results
from draftsmith.run.record import read_settings, with_absolute_paths
from draftsmith.run.settings import MACHINE_KEYS
from draftsmith.run.workspace import Workspace
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.target.small_model import find_small_model
from draftsmith.target.source import ModelSource
from draftsmith.terminal import log


def named_drafters(workspace: Workspace) -> NamedDrafters:
    """The drafters in the settings. That is quick, and comes before the target's weights are loaded."""
    head = workspace.chosen_head()
    named = replace(workspace.config.drafter, head=str(head) if head else None)
    source = workspace.source
    drafters = NamedDrafters.open(named, source.settings, source.spec, source.chat)
    drafters.tunings.insert(0, workspace.folder.tuning)
    return drafters


def open_drafters(workspace: Workspace) -> NamedDrafters:
    """Those, and the run's small model, for tuning and evaluation to compare."""
    drafters = named_drafters(workspace)
    config = workspace.config.eval
    if config.mixes:
        wanted = any("model" in mix for mix in config.mixes)
    else:
        wanted = bool(drafters.head) and (bool(config.engine) or drafters.head_folder == workspace.own_head())
        wanted = wanted and not config.compared
    if wanted and drafters.model is None:
        drafters.offer(small_model(workspace))
    return drafters


def small_model(workspace: Workspace) -> ModelSource | None:
    """`drafter.model` or else `train.proxy`, as given now or else as the run was given them."""
    for values in (workspace.settings.overrides, read_settings(workspace.folder)):
        for key in ("drafter.model", "train.proxy"):
            if key in values:
                return find_small_model(workspace.source, values[key]) if values[key] else None
    return find_small_model(workspace.source)


def fastest_llm(workspace: Workspace, drafters: NamedDrafters) -> LLM:
    """With the mix that an evaluation of the run's head found fastest, unless the settings name a head or a model."""
    settings = workspace.settings
    target = workspace.target
    results = None if settings.is_set("drafter.head", "drafter.model") else _comparison(workspace, drafters)
    mix = results.best.mix if results else []
    if results and results.draft_model and "model" in mix:
        drafters.offer(find_small_model(workspace.source, results.draft_model))
    weights = DrafterWeights(target, drafters)
    if results is None or ("model" in mix and drafters.model is None):
        return LLM(weights, settings.config.tree)
    # Lookup is left out only where it was seen to cost time.
    lookup_lost = [*mix, "lookup"] in [entry.mix for entry in results.results]
    keeps_lookup = settings.is_set("drafter.lookup") or not lookup_lost
    names = [name for name in drafters.names if name in mix or (name == "lookup" and keeps_lookup)]
    log.info("In this run's evaluation, %s was fastest. To choose yourself, set drafter.model.", "+".join(mix))
    return LLM(weights, settings.config.tree, names)


def _comparison(workspace: Workspace, drafters: NamedDrafters) -> Results | None:
    """The newest evaluation that set this very head against another mix, on such a machine and in this precision."""
    head = drafters.head_folder
    if head is None:
        return None
    now = describe_environment(workspace.target, head_folder=None)
    elsewhere = False
    for results in evaluations_of(head, now.target_fingerprint, workspace.folder):
        mixes, then = {entry.drafter for entry in results.own}, results.environment
        if len(mixes) > 1 and mixes & {"head", "head+lookup"} and results.is_exact(results.best):
            if (then.machine, then.dtype, then.runtime) == (now.machine, now.dtype, now.runtime):
                return results
            elsewhere = True
    if elsewhere:
        log.info("The drafters were compared on other hardware or in another precision. Run `draftsmith eval` here.")
    return None


def serving_commands(workspace: Workspace, results: Results) -> list[str]:
    """How to decode as the fastest entry of `results` did. They name its drafters, and so outlast `results`."""
    best = results.ranking[0]
    if best.is_plain or not results.is_exact(best) or (best.speedup or 0) <= 1:
        return []
    settings = _settings_of_best(workspace, results)
    folder = str(workspace.folder.root)
    words = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()]
    arguments = f"{folder!r}, settings={settings!r}" if settings else repr(folder)
    return [
        f"Serve it with draftsmith: {shlex.join(['draftsmith', 'serve', f'output_dir={folder}', *words])}",
        f"In Python: decoder = draftsmith.Run({arguments}).decoder()",
    ]


def _settings_of_best(workspace: Workspace, results: Results) -> Values:
    best = results.ranking[0]
    given = with_absolute_paths(within(workspace.settings.overrides, "target", "tree", "drafter.head"))
    if best.run:
        given["drafter.head"] = results.heads[best.run]
    # A run's own head brings the target that it was trained for.
    saved = {} if "drafter.head" in given else within(read_settings(workspace.folder), "target")
    inherited = without(saved, *MACHINE_KEYS).items()
    settings = {key: value for key, value in given.items() if (key, value) not in inherited}
    if "head" not in best.mix and results.environment.head:
        settings["drafter.head"] = None
    if results.draft_model:
        settings["drafter.model"] = results.draft_model if "model" in best.mix else None
    if "lookup" not in best.mix:
        settings["drafter.lookup"] = False
    if workspace.config.eval.nodes:
        settings["tree.nodes"] = "auto" if best.paced else best.nodes
    return settings
