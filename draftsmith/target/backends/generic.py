"""The generic runtime: any unmodified transformers model, driven through its masks and a cache of ours."""

import inspect

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from draftsmith.target.backends.base import KVCache, Output, Step, additive_mask, layer_windows, stack_features

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def call_model(
    model: PreTrainedModel, tokens: Tensor, cache: Cache, layers: tuple[int, ...], logit_rows: int, **inputs: object
) -> Output:
    """Run the model's own forward pass on `tokens` `[sequences, rows]`, with any further `inputs` of it."""
    parameters = inspect.signature(model.forward).parameters
    cache_parameter = "cache" if "cache" in parameters else "past_key_values"
    inputs[cache_parameter] = cache
    if "logits_to_keep" in parameters:
        inputs["logits_to_keep"] = logit_rows
    result = model(input_ids=tokens.to(model.device), use_cache=True, output_hidden_states=bool(layers), **inputs)
    logits = result.logits[:, -logit_rows:].flatten(0, 1).to(model.device)  # [sequences * logit rows, vocabulary]
    states = [result.hidden_states[layer] for layer in layers]
    return Output(logits, stack_features(states, logits, rows=tokens.numel()))


class _LazyCache(KVCache):
    """Allocates a block when the model first writes to it, so its shape and device need not be known."""

    def __init__(self, slots: int, capacity: int) -> None:
        super().__init__(slots, capacity, [])
        self._by_name: dict[tuple[int, str], Tensor] = {}

    def block(self, name: tuple[int, str], like: Tensor) -> Tensor:
        """One layer's keys or values. `like` is `[sequences, heads, rows, head size]`."""
        if name not in self._by_name:
            _, heads, _, head_dim = like.shape
            block = like.new_zeros((self.slots, heads, self.capacity, head_dim))
            self._by_name[name] = block
            self.blocks.append(block)
        return self._by_name[name]

    def take_over(self, smaller: KVCache) -> None:
        assert isinstance(smaller, _LazyCache)
        for name, old in smaller._by_name.items():
            self.block(name, like=old)
        super().take_over(smaller)


class _LayerView(DynamicLayer):
    """One layer's part of our cache during one step, in the form that transformers' attention calls."""

    def __init__(self, cache: _LazyCache, layer_index: int, slots: slice, cache_rows: Tensor, span: int) -> None:
        super().__init__()
        self.cache = cache
        self.layer_index = layer_index
        self.slots = slots
        self.cache_rows = cache_rows  # [sequences, rows]
        self.span = span

    def _write(self, name: str, states: Tensor) -> Tensor:
        """Store new `states` `[sequences, heads, rows, head size]`, and return all that attention reads."""
        block = self.cache.block((self.layer_index, name), like=states)[self.slots]
        index = self.cache_rows.to(states.device)[:, None, :, None].expand_as(states)
        block.scatter_(2, index, states)
        return block[:, :, : self.span]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        return self._write("keys", key_states), self._write("values", value_states)

    def get_seq_length(self) -> int:
        """The length before this step."""
        return self.span - self.cache_rows.shape[1]


class GenericBackend:
    """For any model whose layers all keep keys and values. It raises NotImplementedError for others."""

    name = "generic"

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config(decoder=True)
        other_layers = set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYERS
        if other_layers:
            raise NotImplementedError(f"it has {' and '.join(sorted(other_layers))} layers")
        self.model = model
        self.windows = layer_windows(config)

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        return _LazyCache(slots, capacity)

    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        assert isinstance(cache, _LazyCache)
        device = self.model.device
        span = step.end
        slots = slice(step.first_slot, step.first_slot + len(step.tokens))
        cache_rows = step.cache_rows(device)
        views = [_LayerView(cache, index, slots, cache_rows, span) for index in range(len(self.windows))]
        return call_model(
            self.model,
            step.tokens,
            Cache(layers=views),
            layers,
            step.logit_rows,
            position_ids=step.positions.to(device),
            attention_mask=self._attention_mask(step, span, device),
        )

    def _attention_mask(self, step: Step, span: int, device: torch.device) -> Tensor | dict[str, Tensor]:
        """One mask, or for a model with both types of layer a mask for each. transformers uses 4D masks as given."""
        masks = {}
        for window in set(self.windows):
            layer_type = "sliding_attention" if window else "full_attention"
            masks[layer_type] = additive_mask(step.visible(span, window, device), self.model.dtype)
        if len(masks) > 1:
            return masks
        (mask,) = masks.values()
        return mask
