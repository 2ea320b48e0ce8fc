"""A target with its drafters, and the caches that they keep between generations."""

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from draftsmith.decode import tuning
from draftsmith.decode.config import DrafterConfig, TreeConfig
from draftsmith.decode.drafters.head_runtime import HeadRuntime
from draftsmith.decode.drafters.lookup import LookupDrafter
from draftsmith.decode.drafters.model import ModelDrafter, require_same_tokens
from draftsmith.decode.loop import Round, decode
from draftsmith.decode.pacing import Costs, measure_costs
from draftsmith.decode.proposer import TreeProposer
from draftsmith.decode.sampling import Sampler, Stop, generate_arguments, prepare
from draftsmith.decode.tree import Drafter
from draftsmith.errors import UserError, require_at_least
from draftsmith.files import digest
from draftsmith.heads.base import Head
from draftsmith.heads.folder import find_head, load_head, warn_if_other_weights
from draftsmith.target.chat import Chat, Prompt
from draftsmith.target.config import TargetConfig
from draftsmith.target.session import Session
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.terminal import log


def check_prompt(tokens: list[int], spec: TargetSpec, label: str = "The prompt") -> None:
    if not tokens:
        raise UserError(f"{label} is empty. Give at least one token.")
    if len(tokens) >= spec.context:
        raise UserError(
            f"{label} has {len(tokens):,} tokens, and the context of {spec.name} is {spec.context:,}. Shorten it."
        )
    if not 0 <= min(tokens) <= max(tokens) < spec.vocab_size:
        raise UserError(f"{label} has token ids outside the vocabulary of {spec.name}. Use its own tokenizer.")


@dataclass
class DrafterSpec:
    """The drafters that the user named. Opening them is quick, and comes before the target's weights are loaded."""

    head: Head | None = None
    model: ModelSource | None = None
    lookup: bool = False
    tunings: list[Path] = field(default_factory=list)

    @classmethod
    def open(cls, config: DrafterConfig, settings: TargetConfig, spec: TargetSpec, chat: Chat) -> "DrafterSpec":
        drafts = cls(lookup=config.lookup)
        if config.head:
            folder = find_head(config.head)
            drafts.head, drafts.tunings = load_head(folder, spec), [folder.parent / "tuning.json"]
        if config.model:
            drafts.model = ModelSource.find(replace(settings, name=config.model, adapter=None, device_map=None))
            require_same_tokens(chat, drafts.model.chat, spec.name, config.model)
        return drafts

    @property
    def names(self) -> list[str]:
        return [name for name in ("head", "model", "lookup") if getattr(self, name)]


class DrafterWeights:
    """Drafters made ready for one target. Engines that share it share their weights."""

    def __init__(self, target: Target, drafts: DrafterSpec) -> None:
        self.target, self.drafts = target, drafts
        if drafts.head:
            warn_if_other_weights(drafts.head, target.spec)

    @functools.cached_property
    def head(self) -> HeadRuntime:
        assert self.drafts.head
        return HeadRuntime(self.drafts.head, self.target.frozen)

    @functools.cached_property
    def model(self) -> Target:
        assert self.drafts.model
        return Target.load(self.drafts.model)

    def drafter(self, name: str) -> Drafter:
        if name == "model":
            return ModelDrafter(self.model, self.target.spec.vocab_size)
        return self.head.drafter() if name == "head" else LookupDrafter()


class Engine:
    def __init__(self, team: DrafterWeights, tree: TreeConfig, names: list[str] | None = None) -> None:
        """`names` picks from the team's drafters; all of them by default."""
        self.team, self.target, self.tree = team, team.target, tree
        self.names = team.drafts.names if names is None else names
        if tree.rule == "rejection" and self.names != ["model"]:
            raise UserError("tree.rule=rejection needs drafter.model alone. Set drafter.lookup=false and give no head.")
        if tree.rule == "typical":
            log.warning("Typical acceptance is lossy: sampled output no longer follows the target's distribution.")
        self.costs: Costs | None = None
        if tree.nodes == "auto" and self.names:
            self.costs = tuning.find_costs(team.drafts.tunings, self.setting()) or self.measure_costs()
        self.idle = [self._new_caches()]

    def setting(self) -> dict[str, str]:
        drafts = self.team.drafts
        shapes = [drafts.head and drafts.head.options, drafts.model and drafts.model.spec.shape]
        return tuning.setting(self.target, f"{'+'.join(self.names)} {digest(shapes)}")

    def new_drafting(self, costs: Costs | None) -> TreeProposer:
        drafters = [self.team.drafter(name) for name in self.names]
        return TreeProposer(drafters, self.tree, costs, chains=self.target.backend is None)

    def measure_costs(self, repeats: int = 5) -> Costs:
        drafting = self.new_drafting(None)
        return measure_costs(self.target, drafting.drafters, drafting.taps, repeats)

    def _new_caches(self) -> tuple[Session, TreeProposer]:
        drafting = self.new_drafting(self.costs)
        return self.target.session(drafting.taps), drafting

    def twin(self) -> "Engine":
        """The same engine with caches of its own."""
        twin = copy.copy(self)
        twin.idle = [self._new_caches()]
        return twin

    def reset(self) -> None:
        for session, _ in self.idle:
            session.rewind(0)

    def decode(self, prompt: list[int], sampler: Sampler, stop: Stop) -> Iterator[Round]:
        # A generation owns its caches while it runs, so streams may interleave. One that fails does not return them.
        caches = self.idle.pop() if self.idle else self._new_caches()
        sampler.rule = self.tree.rule
        yield from decode(*caches, prompt, sampler, stop)
        self.idle = [caches]

    def rounds(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        seed: int | None,
    ) -> Iterator[Round]:
        target = self.target
        tokens = target.chat.prompt_tokens(prompt)
        check_prompt(tokens, target.spec)
        require_at_least(1, {"max_new_tokens": max_new_tokens})
        sampler, stop = prepare(target, tokens, max_new_tokens, generate_arguments(target, temperature, top_k, top_p))
        sampler.generator = None if seed is None else torch.Generator(target.device).manual_seed(seed)
        return self.decode(tokens, sampler, stop)
