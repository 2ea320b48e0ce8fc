"""The generic runtime: any unmodified transformers model, driven through its masks and a cache of ours."""

import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from draftsmith.target.backends.base import KVCache, Output, Step, additive_mask, layer_windows, stack_features


def call_model(
    model: Any, tokens: Tensor, cache: Any, layers: tuple[int, ...], logit_rows: int, **inputs: Any
) -> Output:
    accepted = inspect.signature(model.forward).parameters
    inputs["cache" if "cache" in accepted else "past_key_values"] = cache
    if "logits_to_keep" in accepted:
        inputs["logits_to_keep"] = logit_rows
    result = model(input_ids=tokens.to(model.device), use_cache=True, output_hidden_states=bool(layers), **inputs)
    logits = result.logits[:, -logit_rows:].flatten(0, 1).to(model.device)
    return Output(logits, stack_features([result.hidden_states[i] for i in layers], logits, tokens.numel()))


class _LayeredCache(KVCache):
    """Allocates a layer when the model first writes to it, so its shape and device need not be known."""

    def __init__(self, slots: int, capacity: int) -> None:
        super().__init__(slots, capacity, [])
        self.named: dict[tuple[int, str], Tensor] = {}

    def block(self, name: tuple[int, str], like: Tensor) -> Tensor:
        if name not in self.named:
            self.named[name] = like.new_zeros((self.slots, like.shape[1], self.capacity, like.shape[3]))
            self.blocks.append(self.named[name])
        return self.named[name]

    def take_over(self, smaller: KVCache) -> None:
        assert isinstance(smaller, _LayeredCache)
        for name, old in smaller.named.items():
            self.block(name, old)
        super().take_over(smaller)


class _StepLayer(DynamicLayer):
    """One layer's view of the cache during one step."""

    def __init__(self, cache: _LayeredCache, index: int, step: Step, places: Tensor, span: int) -> None:
        super().__init__()
        self.cache, self.index, self.places, self.span = cache, index, places, span
        self.slots = slice(step.first_slot, step.first_slot + len(step.tokens))

    def _write(self, name: str, states: Tensor) -> Tensor:
        block = self.cache.block((self.index, name), states)[self.slots]
        block.scatter_(2, self.places.to(states.device)[:, None, :, None].expand_as(states), states)
        return block[:, :, : self.span]

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self._write("keys", key_states), self._write("values", value_states)

    def get_seq_length(self) -> int:
        return self.span - self.places.shape[1]


class GenericBackend:
    name = "generic"

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config(decoder=True)
        self.windows = layer_windows(self.config)
        kinds = set(getattr(self.config, "layer_types", None) or [])
        if others := kinds - {"full_attention", "sliding_attention"}:
            raise NotImplementedError(f"it has {' and '.join(sorted(others))} layers")

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        return _LayeredCache(slots, capacity)

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        assert isinstance(cache, _LayeredCache)
        model, device = self.model, self.model.device
        span, places = step.end, step.cache_rows(device)
        masks = {
            "sliding_attention" if window else "full_attention": additive_mask(
                step.visible(span, window, device), model.dtype
            )
            for window in set(self.windows)
        }
        views = Cache(layers=[_StepLayer(cache, index, step, places, span) for index in range(len(self.windows))])
        return call_model(
            model,
            step.tokens,
            views,
            layers,
            step.logit_rows,
            position_ids=step.positions.to(device),
            attention_mask=masks if len(masks) > 1 else next(iter(masks.values())),
        )
