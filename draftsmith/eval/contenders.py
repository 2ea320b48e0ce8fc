"""The ways of decoding that an evaluation times side by side."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from draftsmith.decode.config import TreeConfig
from draftsmith.decode.drafters.head import HeadDrafter
from draftsmith.decode.engine import DrafterWeights, Engine
from draftsmith.decode.loop import Generation
from draftsmith.decode.pacing import clock
from draftsmith.decode.sampling import generate_arguments
from draftsmith.errors import UserError
from draftsmith.eval.config import EvalConfig
from draftsmith.target.target import Target

Answer = dict[str, Any]
BASELINE_NAMES = {
    "generate": "transformers generate",
    "prompt_lookup": "transformers prompt lookup",
    "assistant": "transformers assistant model",
}


@dataclass
class Contender:
    name: str
    temperature: float
    config: EvalConfig

    @property
    def label(self) -> str:
        return f"{self.name}, T={self.temperature:g}" if self.temperature else self.name

    def answer(self, prompt: list[int], seed: int) -> Answer:
        """At least `tokens`, `lengths` of the rounds after the first token, `first_seconds` and `seconds`."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forget any cache, so that every question pays for its own prompt."""

    def describe(self) -> dict[str, Any]:
        return {"name": self.label, "temperature": self.temperature}


def _bytes(tensors: Iterator[Tensor], shared: list[Tensor]) -> int:
    borrowed = {tensor.data_ptr() for tensor in shared}
    sizes = {id(t) if t.is_mkldnn else t.data_ptr(): t.numel() * t.element_size() for t in tensors}
    return sum(size for address, size in sizes.items() if address not in borrowed)


def _held(root: nn.Module) -> Iterator[Tensor]:
    for module in root.modules():
        yield from itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
        yield from (value for value in vars(module).values() if isinstance(value, Tensor))


@dataclass
class Ours(Contender):
    engine: Engine

    def answer(self, prompt: list[int], seed: int) -> Answer:
        config = self.config
        passes = list(
            self.engine.rounds(prompt, config.max_new_tokens, self.temperature, config.top_k, config.top_p, seed)
        )
        generation, rounds = Generation("", passes), passes[1:]
        answer = {
            "tokens": generation.tokens,
            "lengths": [len(one.tokens) for one in rounds],
            "first_seconds": passes[0].seconds,
            **{
                name: sum(getattr(one, name) for one in rounds)
                for name in ("seconds", "draft_seconds", "verify_seconds")
            },
        }
        if self.engine.names and rounds:
            # The tree worth drawing is a bushy one with a path of ordinary length.
            shown = max(rounds, key=lambda one: (min(len(one.path), 4), len(set(one.tree.parents)) - one.tree.depth))
            tree = {"tokens": shown.tree.tokens, "parents": shown.tree.parents, "sources": shown.tree.sources}
            answer |= {"sources": generation.sources, "tree": tree | {"path": shown.path}}
            answer["verified"] = sum(len(one.tree.tokens) for one in rounds)
        return answer

    def reset(self) -> None:
        self.engine.reset()

    def describe(self) -> dict[str, Any]:
        engine, team, tensors, parameters = self.engine, self.engine.team, list[Tensor](), 0
        drafting = engine.idle[0][1]
        for drafter in drafting.drafters:
            if isinstance(drafter, HeadDrafter) and team.drafts.head:
                tensors += [tensor for module in team.head.modules() for tensor in _held(module)] + drafter.cache()
                parameters += sum(parameter.numel() for parameter in team.drafts.head.parameters())
        if "model" in engine.names:
            tensors += _held(team.model.model)
            parameters += sum(parameter.numel() for parameter in team.model.model.parameters())
        frozen = [engine.target.frozen.embedding, engine.target.frozen.unembedding]
        return super().describe() | {
            "drafter": "+".join(engine.names) or "plain",
            "nodes": drafting.size if engine.names else 1,
            "paced": engine.costs is not None,
            "lossy": engine.tree.rule == "typical" and self.temperature > 0,
            "parameters": parameters,
            "added_memory_bytes": _bytes(iter(tensors), frozen),
        }


class _Stopwatch:
    """A streamer that notes when each pass's tokens arrive."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.times, self.lengths = device, list[float](), list[int]()

    def put(self, tokens: Tensor) -> None:
        self.times.append(clock(self.device))
        self.lengths.append(tokens.numel())

    def end(self) -> None:
        pass


@dataclass
class Transformers(Contender):
    target: Target
    options: dict[str, Any]

    def answer(self, prompt: list[int], seed: int) -> Answer:
        target, config, watch = self.target, self.config, _Stopwatch(self.target.device)
        options = generate_arguments(target, self.temperature, config.top_k, config.top_p) | self.options
        limit = min(config.max_new_tokens, target.spec.context + 1 - len(prompt))
        tokens = torch.tensor([prompt], device=target.device)
        torch.manual_seed(seed)
        output = target.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=limit, streamer=watch,
            tokenizer=target.chat.tokenizer, return_dict_in_generate=False, **options,
        )  # fmt: skip
        first, last = watch.times[1], watch.times[-1]
        timing = {"first_seconds": first - watch.times[0], "seconds": last - first}
        return {"tokens": output[0, len(prompt) :].tolist(), "lengths": watch.lengths[2:], **timing}


def check_lineup(config: EvalConfig, available: list[str]) -> None:
    needed = {name for mix in config.drafters for name in mix.split("+")} | (
        {"model"} if "assistant" in config.baselines else set()
    )
    for name in needed - set(available):
        raise UserError(f"eval.drafters or eval.baselines needs a {name}. Set drafter.{name}.")


def lineup(team: DrafterWeights, tree: TreeConfig, config: EvalConfig) -> tuple[list[Contender], list[Contender]]:
    """The drafters, and the baselines. Plain decoding leads the baselines of each temperature."""
    engines = {}
    for names in [mix.split("+") for mix in config.drafters] or [team.drafts.names]:
        for nodes in (config.nodes or [tree.nodes]) if names else []:
            ordered = [name for name in team.drafts.names if name in names]
            size = "auto tree" if nodes == "auto" else f"{nodes} nodes"
            lossy = ", typical acceptance (lossy)" if tree.rule == "typical" else ""
            engines[f"{'+'.join(ordered)}, {size}{lossy}"] = Engine(team, replace(tree, nodes=nodes), ordered)
    drafters: list[Contender] = []
    baselines: list[Contender] = []
    for temperature in dict.fromkeys(config.temperatures):
        # Each contender has caches of its own, so none profits from another's reading of the prompt.
        drafters += [Ours(name, temperature, config, engine.twin()) for name, engine in engines.items()]
        baselines.append(Ours("plain", temperature, config, Engine(team, TreeConfig(1), [])))
        for name in dict.fromkeys(config.baselines):
            options: dict[str, Any] = {"prompt_lookup_num_tokens": 10} if name == "prompt_lookup" else {}
            options |= {"assistant_model": team.model.model} if name == "assistant" else {}
            baselines.append(Transformers(BASELINE_NAMES[name], temperature, config, team.target, options))
    return drafters, baselines
