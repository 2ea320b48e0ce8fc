"""`train.proxy`: train the head on a small model first, as an ordinary run in `proxy/`, and then move it to the target.

This file plans the two phases, and gives each its workspace.
"""

import copy
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from draftsmith.conf import values
from draftsmith.conf.loader import load_settings
from draftsmith.conf.schema import Config, within, without
from draftsmith.data.sizes import row_tokens
from draftsmith.data.sources import count_rows, has_images
from draftsmith.errors import UserError
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.folder import head_class
from draftsmith.layout import RunFolder
from draftsmith.ownership import refuse_foreign
from draftsmith.paths import anchored
from draftsmith.run import record
from draftsmith.run.budget import PLANNED_EPOCHS, Pace
from draftsmith.run.settings import has_begun
from draftsmith.run.workspace import Workspace
from draftsmith.target.small_model import find_small_model, open_small_model, small_model_name
from draftsmith.target.source import ModelSource
from draftsmith.terminal import log
from draftsmith.train.checkpoints import Checkpoints
from draftsmith.train.move import Move
from draftsmith.train.plan import resolve_training
from draftsmith.train.start import new_head

#: On SmolLM2-1.7B, a token of the 135M model teaches a head about this much of what one of its own does.
TOKEN_WORTH = 0.3
#: The target writes at least this many tokens for each of its channels, to fit the move, and has this share.
TOKENS_PER_CHANNEL = 5
TARGET_SHARE = 0.25
#: With this many of the target's own tokens, a head as wide as the target should be the better one. A guess.
PLENTY = 10_000_000
#: For a proxy that was asked for, and is not expected to pay.
SHORT_SHARE = 0.25
#: A new move discards the steps on the target. That pays if the budget grows at least this much.
LEAST_GROWTH = 1.5
#: Each phase's own defaults. Neither makes enough epochs to overfit, so its last head is its best.
PHASE_DEFAULTS = {"evaluations": 1, "max_epochs": 4.0}
#: The settings that only the phase on the target reads.
TARGET_ONLY = (
    *("target.adapter", "target.device_map", "head.taps", "train.loss.features"),
    *("data.store", "data.server", "data.features", "data.share", "data.validation_path"),
)


@dataclass(frozen=True)
class ProxyPlan:
    """The run's record keeps it, so that rates are measured only once for each budget."""

    model: str
    #: The run's whole budget, and the proxy's part of it. None is no limit.
    total: float | None
    seconds: float | None
    max_steps: int | None
    #: The steps that the proxy's head has had. None until its phase is over.
    steps: int | None = None

    def in_words(self) -> str:
        length = f"{self.max_steps:,} steps" if self.max_steps else f"{self.seconds:,.0f} of {self.total:,.0f} seconds"
        return f"The head trains on {self.model} for {length}, and then moves to the target."


class ProxyPhase:
    """A run's proxy phase. `of` makes one, and refuses what cannot have it. Only `save` writes."""

    def __init__(self, workspace: Workspace, plan: ProxyPlan) -> None:
        self.workspace = workspace
        self.plan = plan
        self.folder = RunFolder(workspace.folder.proxy)

    @classmethod
    def of(cls, workspace: Workspace) -> "ProxyPhase | None":
        recorded = record.read(workspace.folder).get("proxy")
        if recorded and has_begun(workspace.folder):
            plan = _resumed_plan(workspace, ProxyPlan(**recorded))
        elif not workspace.checkpoints.exist():
            plan = _first_plan(workspace)
        elif workspace.named_proxy and not workspace.config.train.init_from:
            raise _other_proxy(workspace, "no proxy")
        else:
            return None
        return cls(workspace, plan) if plan else None

    @property
    def is_due(self) -> bool:
        """Once the target has a checkpoint, the proxy's folder may be deleted."""
        return self.plan.steps is None or not (self.folder.head.exists() or self.workspace.checkpoints.exist())

    def save(self, steps: int | None = None) -> None:
        self.plan = replace(self.plan, steps=steps)
        self.workspace.save_settings(proxy=asdict(self.plan))

    def on_proxy(self) -> Workspace:
        """It has the run's own settings, so that the head learns the user's prompts there too."""
        source = _open(self.workspace, self.plan.model)
        given = self.workspace.overrides
        overrides = without(within(given, "target", "head", "data", "train", "track", "seed"), *TARGET_ONLY)
        own = {
            "output_dir": str(self.folder.root),
            "target.name": source.settings.name,
            "target.trust_remote_code": source.settings.trust_remote_code,
            "train.proxy": None,
            "budget": _duration(self.plan.seconds),
            "train.max_steps": self.plan.max_steps,
        }
        config = self.workspace.config
        if config.head.get("vocab_size") == "auto":  # What a draft may cost follows from the target.
            own["head.vocab_size"] = Eagle3.auto_vocab_size(self.workspace.source.spec, None, frozen_output=True)
        if config.data.features in ("stored", "stream", "online"):
            own["data.features"] = config.data.features
        settings = load_settings(values.from_python(overrides | own))
        workspace = Workspace(replace(settings, config=_with_defaults(settings.config)))
        workspace.source = source
        return workspace

    def on_target(self) -> Workspace:
        """The run itself, with what the proxy leaves of its budget. It remembers the settings that it was given."""
        config = _with_defaults(self.workspace.config)
        if config.seconds:
            config = replace(config, budget=_duration(config.seconds - (self.plan.seconds or 0)))
        workspace = copy.copy(self.workspace)
        workspace.settings = replace(workspace.settings, config=config)
        return workspace

    def move(self) -> Move | None:
        return Move.find(str(self.folder.head), self.workspace.source, _open(self.workspace, self.plan.model))


def _with_defaults(config: Config) -> Config:
    usual = Config().train
    unset = {name: value for name, value in PHASE_DEFAULTS.items() if vars(config.train)[name] == vars(usual)[name]}
    return replace(config, train=replace(config.train, **unset))  # type: ignore[arg-type]


def why_no_proxy(workspace: Workspace) -> str | None:
    """What keeps `auto` from a proxy phase, whatever the rates. It leaves alone what the user has shaped."""
    config = workspace.config
    data = config.data
    store = workspace.existing_store()
    reasons = {
        "the head is not the default one": config.head != load_settings({}).config.head,
        "train.max_steps is set": config.train.max_steps,
        "train.loss.features needs a head as wide as the target": config.train.loss.features,
        "the data is made already, or shared": not workspace.has_own_store or (store and store.entries),
        "data.rows or data.share sets the amount of data": data.rows or data.share,
        "the target does not write the answers here": data.server.url or not data.generates,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _first_plan(workspace: Workspace) -> ProxyPlan | None:
    config = workspace.config
    if not config.train.proxy or config.train.init_from:
        return None
    source = workspace.named_proxy or _auto_proxy(workspace)
    if source is None:
        return None
    if head_class(config.head["_target_"]) is not Eagle3:
        raise UserError("Only head=eagle3 can move from a proxy. Use that head, or leave out train.proxy.")
    workspace.sketch_head(workspace.source.spec)
    seconds = config.seconds and _proxy_seconds(workspace, source, config.seconds)
    if seconds == 0:
        log.info("No proxy phase, as the measured rates favour the target's own tokens.")
        return None
    refuse_foreign(workspace.folder, workspace.folder.proxy)
    return ProxyPlan(source.name, config.seconds, seconds, config.train.max_steps)


def _auto_proxy(workspace: Workspace) -> ModelSource | None:
    """Nothing is downloaded where not even the fastest of models would pay."""
    name = small_model_name(workspace.source)
    if name is None:
        return None
    reason = why_no_proxy(workspace)
    if not reason and not _proxy_seconds(workspace, None, workspace.config.seconds or 0):
        reason = "the target's own tokens are the better use of this budget"
    if reason:
        log.info("No proxy phase, as %s. To have one, add train.proxy=%s", reason, name)
        return None
    source = find_small_model(workspace.source)
    if source and workspace.source.image_processor.reads_images and not source.image_processor.reads_images:
        data = workspace.resolve_data(workspace.config)
        if any(has_images(one) for one in data.sources if one.path):
            log.info("No proxy phase, as %s reads no images.", name)
            source = None
    is_everywhere = not any(workspace.processes.from_all(source is None))
    return source if is_everywhere else None


def _resumed_plan(workspace: Workspace, plan: ProxyPlan) -> ProxyPlan | None:
    """Added time is split as a new budget would be."""
    config = workspace.config
    total, max_steps = config.seconds, config.train.max_steps
    if not config.train.proxy and not workspace.checkpoints.exist():
        return None
    if config.train.proxy != "auto" and anchored(config.train.proxy) != plan.model:
        named = workspace.named_proxy
        has_moved = Path(plan.model).is_absolute() and not Path(plan.model).exists()
        if not named or not (named.name == plan.model or has_moved):
            raise _other_proxy(workspace, f"train.proxy={plan.model}")
        plan = replace(plan, model=named.name)

    if plan.steps is None:
        if total == plan.total:
            return replace(plan, max_steps=max_steps)
        share = plan.seconds / plan.total if plan.seconds and plan.total else 0.5
        return ProxyPlan(plan.model, total, total and round(total * share, 3), max_steps)
    if total and plan.seconds and total <= plan.seconds:
        raise UserError(f"This run has already used {plan.seconds:g} seconds on its proxy. To go on, raise budget.")
    has_more_steps = max_steps and plan.max_steps and max_steps > plan.max_steps
    has_more_time = not max_steps and total and plan.total and total >= LEAST_GROWTH * plan.total
    if not (has_more_steps or has_more_time):
        return plan
    if not Checkpoints(RunFolder(workspace.folder.proxy).checkpoints).exist():
        log.info("%s has no checkpoint, so the run goes on with the target alone.", workspace.folder.proxy)
        return plan
    if has_more_steps:
        return _resumed_plan(workspace, replace(plan, steps=None))
    assert total and plan.total and plan.seconds
    added = _proxy_seconds(workspace, _open(workspace, plan.model), total - plan.total, plan.seconds)
    return ProxyPlan(plan.model, total, plan.seconds + added, None) if added else plan


def _proxy_seconds(workspace: Workspace, proxy: ModelSource | None, total: float, spent: float = 0.0) -> float:
    """A proxy that the user names always gets a phase, if a short one. With None, it is as fast as any can be."""
    source, count, tokens = workspace.source, workspace.processes.count, _prompt_tokens(workspace)
    paces = _pace(workspace, source), _pace(workspace, proxy) if proxy else Pace(training=math.inf, writing=math.inf)
    seconds = split_budget(*paces, source.spec.hidden_size, tokens, total * count, spent * count) / count
    if not seconds and workspace.named_proxy:
        seconds = total * SHORT_SHARE
        if not spent:
            log.info("The proxy is not expected to pay here, so its phase is short. train.proxy=null leaves it out.")
    return workspace.processes.as_on_main(round(seconds, 3))


def split_budget(target: Pace, proxy: Pace, width: int, tokens: float, total: float, spent: float = 0.0) -> float:
    """The proxy's part of `total` seconds of all processes, or 0 where the target's own tokens are the better buy.

    `width` is the target's, and all prompts would yield `tokens`. The proxy has had `spent` seconds before.
    """
    on_target = max(TARGET_SHARE * total, TOKENS_PER_CHANNEL * width / target.writing)
    is_cheaper = proxy.token_seconds < TOKEN_WORTH * target.token_seconds
    is_starved = total / target.token_seconds < min(PLENTY, tokens / 2)
    # Where the prompts run out, twice the usual epochs still help.
    useful = tokens * (proxy.token_seconds + PLANNED_EPOCHS / proxy.training) - spent
    return max(0.0, min(total - on_target, useful)) if is_cheaper and is_starved and on_target < total / 2 else 0.0


def _pace(workspace: Workspace, source: ModelSource) -> Pace:
    """Of a run on that model alone, with the little data that makes a proxy worth having."""
    train = workspace.config.train
    with torch.device("meta"):
        head = new_head(load_settings({}).config.head, source.spec, train, supervised_tokens=0)
    return Pace.measure(head, resolve_training(train, source.device, source.spec, Eagle3, 0), source.device, False)


def _prompt_tokens(workspace: Workspace) -> float:
    """What answering all prompts would yield. Synthetic prompts, and files too large to count, have no end."""
    data = workspace.resolve_data(workspace.config)
    try:
        rows = count_rows(data.sources, data.skips_broken_rows)
    except UserError:
        if workspace.checkpoints.exist():  # Prompts that are answered may be deleted.
            return 0
        raise
    return min(rows or math.inf, data.rows or math.inf) * row_tokens(data)


def _open(workspace: Workspace, name: str) -> ModelSource:
    return workspace.named_proxy or open_small_model(workspace.source, name)


def _other_proxy(workspace: Workspace, was: str) -> UserError:
    return UserError(
        f"{workspace.folder.root} holds a run that began with {was}, and now has "
        f"train.proxy={workspace.config.train.proxy or 'null'}. Leave that out, or choose another output_dir."
    )


def _duration(seconds: float | None) -> str | None:
    return f"{seconds:f}s" if seconds else None
