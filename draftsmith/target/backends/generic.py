"""The generic runtime: any unmodified transformers model, driven through its masks and a cache of ours."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel, cache_utils

from draftsmith.ops.attention import AttentionMetadata, PaddedShape, PagedAttention, additive_mask, attention_metadata
from draftsmith.ops.batch import ForwardBatch, Output
from draftsmith.ops.kv_cache import Cache, CacheSize, KVCache
from draftsmith.target.backends.base import Backend, Caches, stack_features
from draftsmith.target.backends.windows import layer_windows, own_window
from draftsmith.target.spec import final_norm
from draftsmith.transfers import send, to_device

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def call_model(
    model: PreTrainedModel,
    cache: cache_utils.Cache,
    layers: tuple[int, ...],
    logit_count: int,
    tokens: Tensor | None,
    embeddings: Tensor | None = None,
    positions: Tensor | None = None,
    mask: Tensor | dict[str, Tensor] | None = None,
) -> Output:
    """Run the model's own forward pass on `tokens` `[sequences, length]`, or on `embeddings` in their place."""
    assert tokens is not None
    parameters = inspect.signature(model.forward).parameters
    config = model.config.get_text_config(decoder=True)
    first, *deepstack = [None] if embeddings is None else embeddings.split(config.hidden_size, dim=-1)
    given = {"input_ids": tokens} if first is None else {"inputs_embeds": first}
    if positions is not None:
        given["position_ids"] = positions if positions.ndim == 2 else positions.movedim(2, 0)  # [3, sequences, length]
    inputs: dict[str, Any] = {name: to_device(tensor, model.device) for name, tensor in given.items()}
    inputs["cache" if "cache" in parameters else "past_key_values"] = cache
    if "logits_to_keep" in parameters:
        inputs["logits_to_keep"] = max(1, logit_count)  # 0 would keep all
    pre_norm: list[Tensor] = []  # follows `hidden_states`, as `TargetSpec.pre_norm_tap`
    with ExitStack() as hooks:
        for index, added in enumerate(deepstack):
            # Before transformers' own hook, so that features hold the sum, as they do in vLLM.
            add = functools.partial(_add_to_output, added)
            hooks.enter_context(model.get_decoder().layers[index].register_forward_hook(add, prepend=True))
        if layers and layers[-1] > config.num_hidden_layers:
            hooks.enter_context(final_norm(model).register_forward_pre_hook(lambda _, args: pre_norm.append(args[0])))
        result = model(attention_mask=mask, use_cache=True, output_hidden_states=bool(layers), **inputs)
    first_wanted = result.logits.shape[1] - logit_count
    logits = result.logits[:, first_wanted:].flatten(0, 1).to(model.device)  # [sequences * logit count, vocabulary]
    states = [(*result.hidden_states, *pre_norm)[layer] for layer in layers]
    return Output(logits, stack_features(states, logits, rows=tokens.numel()))


def _add_to_output(added: Any, layer: object, inputs: object, output: Tensor) -> Tensor:
    return output + added.to(output.device)


class _LayerView(cache_utils.DynamicLayer):
    """One layer's part of our cache during one pass, in the form that transformers' attention calls."""

    def __init__(self, attention: PagedAttention, layer: int) -> None:
        super().__init__()
        self.attention = attention
        self.layer = layer

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Store the new states, `[sequences, heads, queries, size]`, and return all that attention reads."""
        keys, values = (self.attention.as_rows(states.transpose(1, 2)) for states in (key_states, value_states))
        self.attention.store(self.layer, keys, values)
        return self.attention.cached(self.layer)

    def get_seq_length(self) -> int:
        """The length before this pass."""
        _, queries, span = self.attention.visible.shape
        return span - queries


class GenericBackend(Backend):
    """For any model whose layers all keep keys and values. It raises NotImplementedError for others."""

    name = "generic"
    pads_trees = True  # The model takes only sequences of one length.

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config(decoder=True)
        other_layers = set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYERS
        if other_layers:
            raise NotImplementedError(f"it has {' and '.join(sorted(other_layers))} layers")
        if setting := own_window(config):
            raise NotImplementedError(f"it applies its {setting} itself")
        self.model = model
        self.device = model.device
        self.embedding = model.get_input_embeddings()
        self.windows = layer_windows(config)

    def new_cache(self, size: CacheSize) -> Cache:
        return KVCache(size, self.device)

    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        assert isinstance(caches.kv, KVCache)
        return Output.join([self._run(group, caches.kv, layers) for group in batch.groups()])

    def _run(self, batch: ForwardBatch, cache: KVCache, layers: tuple[int, ...]) -> Output:
        layout = batch.layout
        shape = PaddedShape.around(layout)
        metadata = attention_metadata(layout, batch.parents, shape)._replace(sees_ahead=batch.sees_ahead)
        on_device = (None if tensor is None else to_device(tensor, self.device) for tensor in metadata)
        attention = PagedAttention(cache, AttentionMetadata._make(on_device), shape.columns)
        tokens, embeddings, positions = (
            None if rows is None else attention.as_padded(to_device(rows, self.device))
            for rows in (batch.tokens, batch.embeddings, batch.positions)
        )

        # The model gives logits for the same number of last queries in each sequence.
        first_logit = int((layout.counts - layout.logit_counts)[layout.logit_counts > 0].min(initial=shape.queries))
        logit_count = shape.queries - first_logit
        views = cache_utils.Cache(layers=[_LayerView(attention, layer) for layer in range(len(self.windows))])
        positions = attention.query_positions if positions is None else positions
        output = call_model(
            self.model, views, layers, logit_count, tokens, embeddings, positions, self._mask(attention)
        )

        queries = layout.columns - layout.starts[layout.row_sequences]
        wanted = (layout.row_sequences * logit_count + queries - first_logit)[layout.logit_rows]
        features = attention.as_rows(output.features.unflatten(0, (shape.sequences, shape.queries)))
        return Output(output.logits.index_select(0, send(wanted, self.device)), features)

    def _mask(self, attention: PagedAttention) -> Tensor | dict[str, Tensor]:
        """One mask, or for a model with both types of layer a mask for each. transformers uses 4D masks as given."""
        masks = {}
        for window in set(self.windows):
            visible = attention.sees(window).transpose(1, 2)  # [sequences, 1, queries, span]
            masks["sliding_attention" if window else "full_attention"] = additive_mask(visible, self.model.dtype)
        if len(masks) > 1:
            return masks
        (mask,) = masks.values()
        return mask
