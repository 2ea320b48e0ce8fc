"""The public face of decoding: `draftsmith.load` and its `Decoder`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from draftsmith.engine.generation import Generation, Round, sourced_tokens
from draftsmith.engine.hf_generate import CustomGenerate
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.prompt import Tool, encode_prompt
from draftsmith.engine.streaming import text_pieces
from draftsmith.errors import UserError
from draftsmith.heads.folder import find_head, head_target
from draftsmith.spec.config import DrafterConfig, TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.target.chat import Prompt
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target
from draftsmith.terminal import log


class Decoder(CustomGenerate):
    """Generates what the target would, in fewer passes. Make one with `draftsmith.load`.

    It is also a decoding method for transformers: `model.generate(..., custom_generate=decoder)`.
    """

    def __init__(self, llm: LLM) -> None:
        super().__init__(llm.target, llm.decode)
        self._llm = llm

    @property
    def model(self) -> PreTrainedModel:
        """The transformers model."""
        return self._target.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        return self._target.chat.tokenizer

    def reset(self) -> None:
        """Forget the cached conversation."""
        self._llm.reset()

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        tools: Sequence[Tool] | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        logprobs: int | None = None,
    ) -> Generation:
        """Answer `prompt`, which is one user turn, a list of messages, or token ids.

        A `temperature` of 0 is greedy. For `top_k` and `top_p`, None takes the model's own setting. Generation ends
        at the token that completes a `stop` string, and the text ends before that string. `tools` go to the chat
        template. The answer keeps to a `regex`, or to a `json_schema`: a dict, its JSON, a file or a pydantic model.
        With `logprobs`, each token comes with its log-probability, and with those of so many likeliest tokens.
        """
        self._target.check_unchanged()
        params = SamplingParams(max_new_tokens, temperature, top_k, top_p, seed, stop, json_schema, regex, logprobs)
        return self._generation(list(self._llm.generate_rounds(prompt, params, tools)), params)

    def generate_batch(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] = (),
        tools: Sequence[Tool] | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        logprobs: int | None = None,
    ) -> list[Generation]:
        """Answer many prompts together, which is faster than one by one. Each answer is what `generate` would give.

        So with a `seed`, equal prompts get equal answers. All prompts are checked before any is decoded.
        """
        if isinstance(prompts, str | dict) or not isinstance(prompts, Iterable):
            raise UserError("generate_batch takes a list of prompts. For one prompt, use generate.")
        self._target.check_unchanged()
        params = SamplingParams(max_new_tokens, temperature, top_k, top_p, seed, stop, json_schema, regex, logprobs)
        sequences = []
        for index, prompt in enumerate(prompts):
            try:
                sequences.append(self._llm.new_sequence(encode_prompt(self._target.chat, prompt, tools), params))
            except UserError as error:
                raise UserError(f"prompts[{index}]: {error}") from error
        return [self._generation(passes, params) for passes in self._llm.decode_all(sequences)]

    def _generation(self, passes: list[Round], params: SamplingParams) -> Generation:
        text = self._target.chat.decode([token for round_ in passes for token in round_.tokens])
        end = min((text.index(string) for string in params.stop if string in text), default=len(text))
        return Generation(text[:end], passes)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        stop: str | Sequence[str] = (),
        tools: Sequence[Tool] | None = None,
        json_schema: Any = None,
        regex: str | None = None,
    ) -> Iterator[str]:
        """Like `generate`, but yields the text in pieces as it is made. What may begin a `stop` string waits."""
        self._target.check_unchanged()
        params = SamplingParams(max_new_tokens, temperature, top_k, top_p, seed, stop, json_schema, regex)
        rounds = self._llm.generate_rounds(prompt, params, tools)
        pieces = text_pieces(self._target.chat, sourced_tokens(rounds), params.stop)
        return (text for text, _ in pieces)


def load(
    model: str | Path | PreTrainedModel | None = None,
    head: str | Path | None = None,
    draft_model: str | Path | None = None,
    lookup: bool = False,
    nodes: int | str = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    device: str | torch.device = "auto",
    adapter: str | Path | None = None,
    tokenizer: PreTrainedTokenizerBase | None = None,
    tree: str | list[list[int]] = "dynamic",
    depth: int | None = None,
    rule: str = "exact",
    runtime: str = "auto",
    quantization: str = "none",
    template_args: dict[str, Any] | None = None,
    processor_args: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Decoder:
    """Load a model, by hub id, folder or as a transformers object, with any mix of drafters.

    With no `model`, it takes the model and the adapter that `head` was trained for.
    """
    if isinstance(tree, str):
        tree_config = TreeConfig(nodes, kind=tree, depth=depth, rule=rule)
    else:
        tree_config = TreeConfig(nodes, kind="fixed", depth=depth, paths=[list(path) for path in tree], rule=rule)
    settings = TargetConfig(
        adapter=_name(adapter),
        dtype=str(dtype).removeprefix("torch."),
        device=str(device),
        runtime=runtime,
        quantization=quantization,
        trust_remote_code=trust_remote_code,
        template_args=template_args or {},
        processor_args=processor_args or {},
    )

    # Everything that is quick to check comes before the target's weights.
    if model is None:
        if not head:
            raise UserError("There is nothing to load. Pass a model, or head=<a head that draftsmith trained>.")
        head = find_head(head)
        source = _target_of(head, settings)
    elif isinstance(model, str | Path):
        source = ModelSource.find(replace(settings, name=str(model)))
    else:
        source = ModelSource.from_model(model, tokenizer, settings)
    if tokenizer is not None and not source.in_memory:
        log.warning("tokenizer= is only for a model object. Using the tokenizer of %s.", source.name)
    drafter_config = DrafterConfig(head=_name(head), model=_name(draft_model), lookup=lookup)
    drafters = NamedDrafters.open(drafter_config, source.settings, source.spec, source.chat)

    weights = DrafterWeights(Target.load(source), drafters)
    return Decoder(LLM(weights, tree_config))


def _name(path: str | Path | None) -> str | None:
    return str(path) if path else None


def _target_of(head_folder: Path, settings: TargetConfig) -> ModelSource:
    """The model that a head records. Only names come from the head, so it cannot ask for remote code."""
    made_for = head_target(head_folder)
    if made_for is None:
        raise UserError(
            f"The head in {head_folder} is an export or another tool's, and does not name its target. "
            "Pass the model too: draftsmith.load(model, head=...)."
        )
    settings = replace(settings, name=made_for.model, adapter=settings.adapter or made_for.adapter)
    try:
        return ModelSource.find(settings)
    except UserError as error:
        raise UserError(
            f"{error} The head in {head_folder} names that model. To use another, pass it: "
            "draftsmith.load(model, head=...)."
        ) from error
