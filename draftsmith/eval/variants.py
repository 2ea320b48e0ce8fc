"""The ways of decoding that an evaluation times side by side."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor

from draftsmith.engine.generation import Generation
from draftsmith.engine.grammar import compiler_for
from draftsmith.engine.hf_generate import generate_arguments, stop_arguments
from draftsmith.engine.llm import LLM
from draftsmith.errors import UserError
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.results import GENERATE, PLAIN, label_of, of_run
from draftsmith.eval.turns import TimedAnswer
from draftsmith.heads.own_layer import OWN_LAYER_TITLE
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.target.target import Target
from draftsmith.target.vision.spans import images_in
from draftsmith.terminal import log
from draftsmith.timing import clock

PROMPT_LOOKUP_TOKENS = 10  # what transformers' prompt lookup drafts in a round; it has no default
ORDINARY_PATH = 4  # nodes; a longer accepted path makes no better picture


@dataclass
class Variant(ABC):
    """One decoder at one temperature."""

    name: str
    temperature: float
    config: EvalConfig

    @property
    def label(self) -> str:
        return label_of(self.name, self.temperature)

    @property
    def repeats_plain(self) -> bool:
        """Whether its answers must be those of plain decoding with the same seed."""
        return self.temperature == 0

    @abstractmethod
    def answer(self, prompt: list[int], seed: int) -> TimedAnswer:
        """Decode, and time it."""

    def reset(self) -> None:  # noqa: B027
        """Forget any cache, so that every question pays for its own prefill."""

    def describe(self) -> dict[str, Any]:
        """The fields of its entry that do not depend on the answers."""
        return {"name": self.label, "temperature": self.temperature}


@dataclass
class OwnVariant(Variant):
    """Our own decoder, with or without drafters."""

    llm: LLM
    #: With `eval.compare`, the name of its head.
    head: str = ""

    @property
    def repeats_plain(self) -> bool:
        return self.temperature == 0 or self.llm.tree.rule == "exact"

    def answer(self, prompt: list[int], seed: int) -> TimedAnswer:
        passes = list(self.llm.generate_rounds(prompt, self.config.sampling(self.temperature, seed)))
        generation = Generation("", passes)
        rounds = passes[1:]
        answer = TimedAnswer(
            tokens=generation.tokens,
            lengths=[len(one.tokens) for one in rounds],
            first_seconds=passes[0].seconds,
            seconds=sum(one.seconds for one in rounds),
            draft_seconds=sum(one.draft_seconds for one in rounds),
            verify_seconds=sum(one.verify_seconds for one in rounds),
        )
        if self.llm.names and rounds:
            answer["sources"] = generation.sources
            shown = max(rounds, key=lambda one: picture_rank(one.path, one.tree.tokens))
            answer["tree"] = asdict(shown.tree) | {"path": shown.path}
            answer["verified"] = sum(len(one.tree.tokens) for one in rounds)
        return answer

    def reset(self) -> None:
        self.llm.reset()

    def describe(self) -> dict[str, Any]:
        llm = self.llm
        footprint = llm.footprint()
        return super().describe() | {
            **({"run": self.head} if self.head else {}),
            "drafter": "+".join(llm.names) or PLAIN,
            "nodes": llm.tree_size,
            "tree_kind": _tree_kind(llm) if llm.names else None,
            "paced": llm.costs is not None,
            "lossy": llm.lossy and self.temperature > 0,
            "parameters": footprint.parameters,
            "added_memory_bytes": footprint.added_bytes,
        }


class _Stopwatch:
    """A transformers streamer that notes when tokens arrive: first the prompt, then those of each pass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.times: list[float] = []
        self.lengths: list[int] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(clock(self.device))
        self.lengths.append(tokens.numel())

    def end(self) -> None:
        pass


@dataclass
class TransformersVariant(Variant):
    """`model.generate`, with `options` as further arguments."""

    target: Target
    options: dict[str, Any]

    def answer(self, prompt: list[int], seed: int) -> TimedAnswer:
        target = self.target
        sampling = generate_arguments(target, self.temperature, self.config.top_k, self.config.top_p)
        if (params := self.config.sampling(self.temperature)).is_constrained:
            sampling["logits_processor"] = [compiler_for(target).grammar(params, prompt).as_processor]
        room = target.spec.context + 1 - len(prompt)
        input_ids = torch.tensor([prompt], device=target.device)
        stopwatch = _Stopwatch(target.device)
        torch.manual_seed(seed)
        model = target.model
        pixels: dict[str, Tensor] = {}
        if (images := images_in(prompt)) and (tower := target.backend.vision_tower):
            if "assistant_model" in self.options:
                raise UserError("transformers' assistant cannot be given images. Take it out of eval.baselines.")
            model, pixels = tower.for_generate(model, input_ids, images)
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=min(self.config.max_new_tokens, room),
            streamer=stopwatch,
            tokenizer=target.chat.tokenizer,
            return_dict_in_generate=False,
            **(sampling | stop_arguments(target, prompt) | self.options | pixels),
        )
        started, first_token = stopwatch.times[:2]
        return TimedAnswer(
            tokens=output[0, len(prompt) :].tolist(),
            lengths=stopwatch.lengths[2:],
            first_seconds=first_token - started,
            seconds=stopwatch.times[-1] - first_token,
        )


def check_drafters(config: EvalConfig, available: list[str]) -> None:
    """Refuse settings that need a drafter whose name is not in `available`."""
    if config.concurrencies and not available:
        raise UserError("eval.concurrency needs a drafter to compare. Set drafter.head or drafter.lookup=true.")
    needed = [name for mix in config.mixes for name in mix]
    if "assistant" in config.baselines:
        needed.append("model")
    for name in needed:
        if name not in available:
            raise UserError(f"eval.drafters or eval.baselines needs a {name}. Set drafter.{name}.")


def drafting_variants(
    weights: DrafterWeights, tree: TreeConfig, config: EvalConfig, head: str = ""
) -> list[OwnVariant]:
    """One for each temperature, mix of drafters and tree size."""
    available = weights.named.names
    mixes = [[name for name in available if name in mix] for mix in config.mixes or weights.named.mixes]
    sizes = config.nodes or [tree.nodes]
    llms = [LLM(weights, replace(tree, nodes=nodes), names) for names in filter(None, mixes) for nodes in sizes]
    by_name = {of_run(head, _llm_name(llm)): llm for llm in llms}
    # Each variant has caches of its own, so none profits from another's prefill.
    return [
        OwnVariant(name, temperature, config, llm.twin(), head)
        for temperature in config.temperatures
        for name, llm in by_name.items()
    ]


def own_layer_variants(weights: DrafterWeights, tree: TreeConfig, config: EvalConfig) -> list[OwnVariant]:
    """`weights` have the target's own drafting layer as their head."""
    with_layer = [variant for variant in drafting_variants(weights, tree, config) if "head" in variant.llm.names]
    return [replace(variant, name=variant.name.replace("head", OWN_LAYER_TITLE, 1)) for variant in with_layer]


def transformers_variants(weights: DrafterWeights, config: EvalConfig) -> list[Variant]:
    options: dict[str, dict[str, Any]] = {}
    for baseline in config.baselines:
        if baseline == "generate":
            options[GENERATE] = {}
        elif baseline == "prompt_lookup":
            options["transformers prompt lookup"] = {"prompt_lookup_num_tokens": PROMPT_LOOKUP_TOKENS}
        elif weights.model.spec.vocab_size == weights.target.spec.vocab_size:
            options["transformers assistant model"] = {"assistant_model": weights.model.model}
        else:
            log.warning("The assistant baseline is skipped, as transformers needs embeddings of the same size.")
    each = itertools.product(options, config.temperatures)
    return [TransformersVariant(name, temperature, config, weights.target, options[name]) for name, temperature in each]


def plain_decoding(weights: DrafterWeights, config: EvalConfig, temperature: float) -> OwnVariant:
    return OwnVariant(PLAIN, temperature, config, LLM(weights, TreeConfig(nodes=1), names=[]))


def _tree_kind(llm: LLM) -> str:
    """The `tree.kind` that it really drafts, which the target and `tree.paths` can override."""
    if llm.new_proposer(None).chains:
        return "chain"
    return "fixed" if llm.tree.paths else llm.tree.kind


def _llm_name(llm: LLM) -> str:
    """As in `head+lookup, auto tree`, `head, 16 nodes` or `head, chain of 4 nodes`."""
    nodes = llm.tree.nodes
    if _tree_kind(llm) == "chain":
        shape = "auto chain" if nodes == "auto" else f"chain of {nodes} nodes"
    else:
        shape = "auto tree" if nodes == "auto" else f"{nodes} nodes"
    return f"{'+'.join(llm.names)}, {shape}" + (", typical acceptance (lossy)" if llm.lossy else "")


def picture_rank(path: list[int], tokens: list[int]) -> tuple[int, int]:
    """The best tree to draw is the largest with an accepted path of ordinary length."""
    return min(len(path), ORDINARY_PATH), len(tokens)
