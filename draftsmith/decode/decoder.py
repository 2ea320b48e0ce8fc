"""The public face of decoding: `draftsmith.load` and its `Decoder`."""

import inspect
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.generation.utils import GenerateDecoderOnlyOutput

from draftsmith.decode.config import DrafterConfig, TreeConfig
from draftsmith.decode.engine import DrafterSpec, DrafterWeights, Engine, check_prompt
from draftsmith.decode.loop import Generation, sourced_tokens
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.streaming import text_pieces
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat, Prompt
from draftsmith.target.config import TargetConfig
from draftsmith.target.source import ModelSource
from draftsmith.target.target import Target


class Decoder:
    """Generates what the target would, in fewer passes. Make one with `draftsmith.load`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._target = engine, engine.target

    @property
    def model(self) -> Any:
        """The transformers model."""
        return self._target.model

    @property
    def tokenizer(self) -> Any:
        return self._target.chat.tokenizer

    def reset(self) -> None:
        """Forget the cached conversation."""
        self._engine.reset()

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Generation:
        """`prompt` is one user turn, a list of messages, or token ids. None takes the model's own setting."""
        passes = list(self._engine.rounds(prompt, max_new_tokens, temperature, top_k, top_p, seed))
        return Generation(self._target.chat.decode([token for one in passes for token in one.tokens]), passes)

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> Iterator[str]:
        """Like `generate`, but yields the text in pieces as it is made."""
        rounds = self._engine.rounds(prompt, max_new_tokens, temperature, top_k, top_p, seed)
        return (text for text, _ in text_pieces(self._target.chat, sourced_tokens(rounds)))

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        """The decoding method for `model.generate(..., custom_generate=decoder)`."""
        # transformers feeds the prompt to the streamer, but does not hand the streamer to a custom method.
        streamer = inputs.get("streamer", inspect.currentframe().f_back.f_locals.get("streamer"))  # type: ignore[union-attr]
        try:
            self._check_call(model, input_ids, generation_config, inputs)
            prompt, new = input_ids[0].tolist(), []
            check_prompt(prompt, self._target.spec)
            temperature = generation_config.temperature or 1.0
            sampler = Sampler(list(logits_processor), bool(generation_config.do_sample), temperature=temperature)
            for one in self._engine.decode(prompt, sampler, Stop.from_criteria(stopping_criteria, self._target)):
                new += one.tokens
                if streamer is not None:
                    for token in one.tokens:
                        streamer.put(torch.tensor([token]))
        finally:
            if streamer is not None:
                streamer.end()
        sequences = torch.tensor([prompt + new], device=input_ids.device)
        return (
            GenerateDecoderOnlyOutput(sequences=sequences) if generation_config.return_dict_in_generate else sequences
        )

    def _check_call(self, model: Any, input_ids: Tensor, config: Any, inputs: dict[str, Any]) -> None:
        if model is not self.model:
            raise UserError("This decoder belongs to another model object. Make it with draftsmith.load(model, ...).")
        if len(input_ids) != 1:
            raise UserError("draftsmith decodes one sequence at a time. Pass one prompt, without beams.")
        unsupported = [
            f"output_{n}" for n in ("scores", "logits", "attentions", "hidden_states") if getattr(config, f"output_{n}")
        ]
        unsupported += [
            name
            for name, value in inputs.items()
            if value is not None and name.startswith(("inputs_embeds", "pixel", "input_features"))
        ]
        if (mask := inputs.get("attention_mask")) is not None and not mask.all():
            unsupported.append("padding")
        if unsupported:
            raise UserError(
                f"draftsmith does not support {', '.join(unsupported)}. Leave it out, or use plain generate."
            )


def load(
    model: Any,
    head: str | Path | None = None,
    draft_model: str | Path | None = None,
    lookup: bool = False,
    nodes: int | str = "auto",
    dtype: str | torch.dtype = "auto",
    *,
    device: str | torch.device = "auto",
    adapter: str | Path | None = None,
    tokenizer: Any = None,
    tree: str | list[list[int]] = "dynamic",
    depth: int | None = None,
    rule: str = "exact",
    runtime: str = "auto",
    template_args: dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Decoder:
    """Load a model, by hub id, folder or as a transformers object, with any mix of drafters."""
    kind, paths = (tree, None) if isinstance(tree, str) else ("fixed", [list(path) for path in tree])
    shape = TreeConfig(nodes, kind, depth, paths, rule)
    named = DrafterConfig(str(head) if head else None, str(draft_model) if draft_model else None, lookup)
    settings = TargetConfig(
        adapter=str(adapter) if adapter else None,
        dtype=str(dtype).removeprefix("torch."),
        device=str(device),
        runtime=runtime,
        trust_remote_code=trust_remote_code,
        template_args=template_args or {},
    )
    if isinstance(model, str | Path):
        checkpoint = ModelSource.find(replace(settings, name=str(model)))
        drafts = DrafterSpec.open(named, settings, checkpoint.spec, checkpoint.chat)
        return Decoder(Engine(DrafterWeights(Target.load(checkpoint), drafts), shape))
    if adapter or settings.dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        raise UserError(
            "A model object is used as it is. Set its dtype and merge its adapter yourself, or pass its name."
        )
    if hasattr(model, "merge_and_unload"):
        raise UserError("Merge the adapter first, with model = model.merge_and_unload(), or pass adapter=<folder>.")
    if tokenizer is None and not model.name_or_path:
        raise UserError("This model does not say where it came from. Pass tokenizer=<its tokenizer>.")
    chat = Chat(tokenizer or AutoTokenizer.from_pretrained(model.name_or_path), template_args)
    target = Target(model, chat, runtime)
    drafts = DrafterSpec.open(named, replace(settings, device=str(model.device)), target.spec, chat)
    return Decoder(Engine(DrafterWeights(target, drafts), shape))
