"""A target with its drafters and their measured costs. It makes engines, and turns requests into sequences."""

import contextlib
import copy
import functools
from collections import abc
from collections.abc import Iterator
from typing import NamedTuple

import torch

from draftsmith.engine.capture import Capture
from draftsmith.engine.engine import Engine
from draftsmith.engine.generation import Round
from draftsmith.engine.hf_generate import sampling_and_stop
from draftsmith.engine.limits import Limits, default_sequences, fit_limits
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.profiling import Profiler, measure_batch_costs, measure_costs, timed_depths
from draftsmith.engine.prompt import Tool, check_prompt, encode_prompt
from draftsmith.engine.sequence import Sequence
from draftsmith.fallback import passes
from draftsmith.files import digest
from draftsmith.ops import graphs
from draftsmith.spec import tuning
from draftsmith.spec.accept import LOSSY_RULES, check_rule
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.costs import BatchCosts, Costs
from draftsmith.spec.drafters.base import Drafter
from draftsmith.spec.drafters.weights import DrafterWeights, Footprint
from draftsmith.spec.proposer import Proposer
from draftsmith.spec.scorer import Correction
from draftsmith.target.chat import Prompt
from draftsmith.terminal import log

#: On an accelerator, a generation's cache has room for this many tokens in each sequence, or a power of two above.
SHORTEST_CACHE = 4096


class _IdleEngine(NamedTuple):
    """An engine, and the generations that it was sized for."""

    engine: Engine
    sequences: int
    length: int


class LLM:
    """Decodes with one target, one mix of drafters and one kind of tree."""

    def __init__(
        self, weights: DrafterWeights, tree: TreeConfig, names: list[str] | None = None, like: "LLM | None" = None
    ) -> None:
        """`names` picks from the drafters in `weights`: all of them by default, and none for plain decoding.

        If they have the shapes of those in `like`, its costs are not measured again.
        """
        self.weights = weights
        self.target = weights.target
        self.tree = tree
        self.names = weights.named.names if names is None else names
        check_rule(tree.rule, self.names)
        self.lossy = tree.rule in LOSSY_RULES
        if self.lossy:
            log.warning("Typical acceptance is lossy: sampled output no longer follows the target's distribution.")

        self._captures = bool(self.names) and graphs.captures(self.target.device)
        self._captures = self._captures and passes(self._try_capture, "Drafting without CUDA graphs, which failed")
        self.costs: Costs | None = None
        self.correction: Correction | None = None
        like = like if like and like.setting() == self.setting() else None
        if tree.nodes == "auto" and self.names:
            tuned = tuning.find_tuning(weights.named.tunings, self.setting())
            inherited = like and (like.costs, like.correction)
            self.costs, self.correction = tuned or inherited or (self._untuned_costs(), None)
        for name in self.costs.resting if self.costs else []:
            log.info("The %s rests, as the other drafters are faster without it.", name)
        running = self._running(self.costs)
        #: Measures the costs of a batch, the first time that it is called.
        self.batch_costs = functools.cache(functools.partial(_measure_batch_costs, weights, running, self._captures))
        if like:
            self.batch_costs = like.batch_costs
        #: The most nodes that a round verifies for one sequence, root included.
        self.tree_size = self.new_proposer(self.costs).shape.size
        #: The engine of the last generation, with its cache. Empty while a generation has it.
        self.idle: list[_IdleEngine] = []

    # For callers that step an engine themselves.

    def limits_for(self, sequences: int, length: int, capture: Capture | None = None) -> Limits:
        """For so many sequences of `length` tokens, as far as memory allows."""
        proposer = self.new_proposer(self.costs)
        layers = {*proposer.taps, *(capture.layers if capture else ())}
        models = [self.target, self.weights.model] if "model" in self.names else [self.target]
        return fit_limits(models, sequences, length, proposer.lookahead, len(layers))

    def new_engine(self, limits: Limits, capture: Capture | None = None) -> Engine:
        """An engine with a cache of its own. Its costs are measured and its graphs captured now, and not in a step."""
        proposer = self.new_proposer(self.costs)
        if proposer.controller and limits.sequences > 1:
            self.batch_costs()
        engine = Engine(self.target.backend, proposer, limits, capture)
        engine.use_round_graphs()
        return engine

    def new_sequence(self, prompt: list[int], params: SamplingParams) -> Sequence:
        """Check a request. This touches no engine, so any thread may call it."""
        check_prompt(prompt, self.target.spec)
        return Sequence(prompt, *sampling_and_stop(self.target, prompt, params))

    # For callers that want answers.

    def generate_rounds(
        self, prompt: Prompt, params: SamplingParams, tools: abc.Sequence[Tool] | None = None
    ) -> Iterator[Round]:
        """One generation, a pass of the target at a time. The request is checked at once, before the first pass."""
        return self.decode(self.new_sequence(encode_prompt(self.target.chat, prompt, tools), params))

    def decode(self, sequence: Sequence) -> Iterator[Round]:
        """Continue a checked sequence, reusing what it shares with the last generations."""
        with self._borrowed_engine([sequence]) as engine:
            try:
                for _, round_ in engine.run([sequence]):
                    yield round_
            except GeneratorExit:
                engine.abort(sequence)  # The reader has left between two steps, so the engine is sound.

    def decode_all(self, sequences: list[Sequence]) -> list[list[Round]]:
        """The rounds of each sequence, decoded as one batch."""
        rounds: dict[Sequence, list[Round]] = {sequence: [] for sequence in sequences}
        with self._borrowed_engine(sequences) as engine:
            for sequence, round_ in engine.run(sequences):
                rounds[sequence].append(round_)
        return list(rounds.values())

    @contextlib.contextmanager
    def _borrowed_engine(self, sequences: list[Sequence]) -> Iterator[Engine]:
        """A generation owns an engine while it runs, so streams may interleave. An engine that fails is dropped."""
        spec = self.target.spec
        count = min(default_sequences(self.target), _power_of_two(len(sequences)))
        length = spec.context  # A CPU's cache takes memory only where it is written.
        if self.target.device.type != "cpu":
            longest = max((sequence.stop.max_length for sequence in sequences), default=0)
            length = min(length, _power_of_two(max(SHORTEST_CACHE, longest)))
        idle = self.idle.pop() if self.idle else None
        if idle is None or count > idle.sequences or length > idle.length:
            idle = None  # Its memory is for the larger one.
            idle = _IdleEngine(self.new_engine(self.limits_for(count, length)), count, length)

        room = min(spec.context, idle.engine.limits.tokens)
        for sequence in sequences:
            if len(sequence.tokens) <= room:  # The engine refuses the others.
                sequence.stop.max_length = min(sequence.stop.max_length, room + 1)
        try:
            yield idle.engine
        except Exception as error:
            # A logits processor's error leaves the engine sound. Dropped, its cache would live on in the traceback.
            if any(sequence.error is error for sequence in sequences):
                for sequence in sequences:
                    idle.engine.abort(sequence)
                self.idle = [idle]
            raise
        self.idle = [idle]
        for sequence in sequences:
            if sequence.finish_reason == "length" and len(sequence.tokens) > room:
                limit = f"the context of {spec.name} is" if room == spec.context else "free memory can cache"
                log.warning("The answer was cut, as %s %d tokens.", limit, room)

    def reset(self) -> None:
        """Forget the cached conversations."""
        for idle in self.idle:
            idle.engine.caches.reset_prefix_cache()

    def twin(self) -> "LLM":
        """The same, with a cache of its own."""
        twin = copy.copy(self)
        twin.idle = []
        return twin

    # Its parts.

    def new_proposer(self, costs: Costs | None) -> Proposer:
        """With `costs`, its trees adapt."""
        return Proposer(
            _new_drafters(self.weights, self._running(costs)),
            self.tree,
            costs,
            chains=not self.target.backend.verifies_trees,
            batch_costs=self.batch_costs,
            captures=self._captures,
            recycles=True,
            correction=self.correction,
        )

    def measure_costs(self, repeats: int = 5) -> Costs:
        """Time verifying and drafting on this machine."""
        return measure_costs(self.target, _new_drafters(self.weights, self.names), self._captures, repeats)

    def _untuned_costs(self) -> Costs:
        costs = self.measure_costs()
        if not {"head", "model"} <= set(self.names):
            return costs
        return costs.untuned(timed_depths(self.target, _new_drafters(self.weights, self.names)))

    def _running(self, costs: Costs | None) -> list[str]:
        """The drafters that do not rest."""
        return [name for name in self.names if not costs or name not in costs.resting]

    def setting(self, without: str | None = None) -> dict[str, str]:
        """What the costs depend on: the `valid_for` key of `tuning.json`."""
        named = self.weights.named
        names = [name for name in self.names if name != without]
        head_options = named.head.options if named.head and "head" in names else None
        model_shape = named.model.spec.shape if named.model and "model" in names else None
        return tuning.setting(self.target, f"{'+'.join(names)} {digest([head_options, model_shape])}")

    def footprint(self) -> Footprint:
        """The drafters' parameter count, and the bytes that their weights add."""
        return self.weights.footprint(self.names)

    @torch.inference_mode()
    def _try_capture(self) -> None:
        """A head of the user's own may read a tensor's value, which a graph cannot hold."""
        Profiler(self.target, _new_drafters(self.weights, self.names), True, sequences=1, sizes=[1]).draft(1)


def _power_of_two(least: int) -> int:
    return 1 << max(0, least - 1).bit_length()


def _new_drafters(weights: DrafterWeights, names: list[str]) -> list[Drafter]:
    return [weights.drafter(name) for name in names]


def _measure_batch_costs(weights: DrafterWeights, names: list[str], captures: bool) -> BatchCosts:
    return measure_batch_costs(weights.target, _new_drafters(weights, names), captures)
