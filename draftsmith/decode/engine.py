"""A target with its drafters, and the caches that they keep between generations."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from draftsmith.decode import tuning
from draftsmith.decode.acceptance import RULES
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.costs import Costs, measure_costs
from draftsmith.decode.drafters.weights import DrafterWeights, Footprint
from draftsmith.decode.hf_generate import sampler_and_stop
from draftsmith.decode.loop import Round, decode
from draftsmith.decode.params import SamplingParams
from draftsmith.decode.prompt import Tool, check_prompt, encode_prompt
from draftsmith.decode.proposer import TreeProposer, taps_of
from draftsmith.decode.sampling import Sampler, Stop, generate_arguments
from draftsmith.decode.streaming import StopStrings
from draftsmith.decode.tree import Drafter
from draftsmith.files import digest
from draftsmith.target.chat import Prompt
from draftsmith.target.session import Session
from draftsmith.terminal import log


class SequenceCaches(NamedTuple):
    """All that the target and the drafters remember of one sequence."""

    session: Session
    proposer: TreeProposer


class Engine:
    """Decodes with one target, one mix of drafters and one kind of tree."""

    def __init__(self, weights: DrafterWeights, tree: TreeConfig, names: list[str] | None = None) -> None:
        """`names` picks from the drafters in `weights`: all of them by default, and none for plain decoding."""
        self.weights = weights
        self.target = weights.target
        self.tree = tree
        self.names = weights.spec.names if names is None else names
        self.rule = RULES[tree.rule]
        self.rule.check_drafters(self.names)
        if self.rule.lossy:
            log.warning("Typical acceptance is lossy: sampled output no longer follows the target's distribution.")

        self.costs: Costs | None = None
        if tree.nodes == "auto" and self.names:
            self.costs = tuning.find_costs(weights.spec.tunings, self.setting()) or self.measure_costs()
        caches = self.new_caches()
        self.tree_size = caches.proposer.size if self.names else 1
        """The most nodes that a round verifies, root included."""
        self.idle = [caches]
        """The caches of the last generation that finished. Empty while a generation has them."""

    def generate_rounds(
        self, prompt: Prompt, params: SamplingParams, tools: Sequence[Tool] | None = None
    ) -> Iterator[Round]:
        """One generation, a pass of the target at a time. The request is checked at once, before the first pass."""
        target = self.target
        tokens = encode_prompt(target.chat, prompt, tools)
        check_prompt(tokens, target.spec)
        arguments = generate_arguments(target, params.temperature, params.top_k, params.top_p)
        sampler, stop = sampler_and_stop(target, tokens, int(params.max_new_tokens), arguments)
        if params.seed is not None:
            sampler.generator = torch.Generator(target.device).manual_seed(int(params.seed))
        if params.stop:
            stop.strings = StopStrings(target.chat, params.stop)
        return self.decode(tokens, sampler, stop)

    def decode(self, prompt: list[int], sampler: Sampler, stop: Stop) -> Iterator[Round]:
        """Continue checked tokens, reusing what they share with the last generation."""
        # A generation owns its caches while it runs, so streams may interleave. One that fails does not return them.
        caches = self.idle.pop() if self.idle else self.new_caches()
        yield from decode(caches.session, caches.proposer, prompt, sampler, stop)
        self.idle = [caches]

    def reset(self) -> None:
        """Forget the cached conversation."""
        for caches in self.idle:
            caches.session.rewind(0)

    def twin(self) -> "Engine":
        """The same engine with caches of its own."""
        twin = copy.copy(self)
        twin.idle = [self.new_caches()]
        return twin

    def new_caches(self) -> SequenceCaches:
        proposer = self.new_proposer(self.costs)
        return SequenceCaches(self.target.session(proposer.taps), proposer)

    def new_proposer(self, costs: Costs | None) -> TreeProposer:
        """New drafters for one sequence. With `costs`, their trees are paced."""
        return TreeProposer(self._new_drafters(), self.tree, costs, chains=not self.target.verifies_trees)

    def _new_drafters(self) -> list[Drafter]:
        return [self.weights.drafter(name) for name in self.names]

    def measure_costs(self, repeats: int = 5) -> Costs:
        """Time verifying and drafting on this machine."""
        drafters = self._new_drafters()
        return measure_costs(self.target, drafters, taps_of(drafters), repeats)

    def setting(self) -> dict[str, str]:
        """What this engine's costs depend on: the `valid_for` key of `tuning.json`."""
        spec = self.weights.spec
        head_options = spec.head.options if spec.head else None
        model_shape = spec.model.spec.shape if spec.model else None
        return tuning.setting(self.target, f"{'+'.join(self.names)} {digest([head_options, model_shape])}")

    def footprint(self) -> Footprint:
        """The drafters' parameter count, and the bytes that they add, with the head's cache as it last stood."""
        caches = self.idle[0] if self.idle else self.new_caches()
        return self.weights.footprint(caches.proposer.drafters)
