"""The generic runtime: any unmodified transformers model, driven through its masks and a cache of ours."""

import functools
import inspect
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel, cache_utils

from draftsmith.ops.attention import AttentionMetadata, PaddedShape, PagedAttention, additive_mask, attention_metadata
from draftsmith.ops.batch import ForwardBatch, Output
from draftsmith.ops.kv_cache import Cache, CacheSize, KVCache
from draftsmith.target.backends.base import Backend, Caches, stack_features
from draftsmith.target.backends.windows import layer_windows, own_window
from draftsmith.target.spec import final_norm
from draftsmith.transfers import send, to_device

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def _add_to_output(added: Any, layer: object, inputs: object, output: Tensor) -> Tensor:
    return output + added.to(output.device)


class _LayerView(cache_utils.DynamicLayer):
    """One layer's part of our cache during one pass, in the form that transformers' attention calls."""

    def __init__(self, attention: PagedAttention, layer: int) -> None:
        super().__init__()
        self.attention = attention
        self.layer = layer

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Store the new states, `[sequences, heads, queries, size]`, and return all that attention reads."""
        keys, values = (self.attention.as_rows(states.transpose(1, 2)) for states in (key_states, value_states))
        self.attention.store(self.layer, keys, values)
        return self.attention.cached(self.layer)

    def get_seq_length(self) -> int:
        """The length before this pass."""
        _, queries, span = self.attention.visible.shape
        return span - queries


def why_no_trees(config: PreTrainedConfig) -> str | None:
    """Why our masks and our cache cannot drive a model of this text config, or None if they may."""
    if other_layers := set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYERS:
        return f"it has {' and '.join(sorted(other_layers))} layers"
    setting = own_window(config)
    return setting and f"it applies its {setting} itself"


class GenericBackend(Backend):
    """For any model whose layers all keep keys and values."""

    name = "generic"
    pads_trees = True  # The model takes only sequences of one length.

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.device = model.device
        self.embedding = model.get_input_embeddings()
        self.config = model.config.get_text_config(decoder=True)
        self.windows = layer_windows(self.config)
        self.accepts = inspect.signature(model.forward).parameters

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
        inputs = {name: attention.as_padded(rows) for name, rows in self._inputs(batch).items()}
        inputs.setdefault("position_ids", attention.query_positions)

        # The model gives logits for the same number of last queries in each sequence.
        first_logit = int((layout.counts - layout.logit_counts)[layout.logit_counts > 0].min(initial=shape.queries))
        logit_count = shape.queries - first_logit
        views = cache_utils.Cache(layers=[_LayerView(attention, layer) for layer in range(len(self.windows))])
        output = self._call_model(inputs, views, layers, logit_count, self._mask(attention))

        queries = layout.columns - layout.starts[layout.row_sequences]
        wanted = (layout.row_sequences * logit_count + queries - first_logit)[layout.logit_rows]
        features = attention.as_rows(output.features.unflatten(0, (shape.sequences, shape.queries)))
        return Output(output.logits.index_select(0, send(wanted, self.device)), features)

    def _inputs(self, batch: ForwardBatch) -> dict[str, Tensor]:
        """The batch's rows on the device, under transformers' names."""
        tokens = batch.tokens if batch.embeddings is None else None
        inputs = {"input_ids": tokens, "inputs_embeds": batch.embeddings, "position_ids": batch.positions}
        return {name: to_device(rows, self.device) for name, rows in inputs.items() if rows is not None}

    def _call_model(
        self, inputs: dict[str, Any], cache: object, layers: tuple[int, ...], logit_count: int, mask: object = None
    ) -> Output:
        """The model's own forward pass on `_inputs`, each as `[sequences, length, ...]`."""
        sequences, length, *_ = next(iter(inputs.values())).shape
        deepstack: list[Tensor] = []
        if "inputs_embeds" in inputs:
            inputs["inputs_embeds"], *deepstack = inputs["inputs_embeds"].split(self.config.hidden_size, dim=-1)
        if "position_ids" in inputs and inputs["position_ids"].ndim == 3:
            inputs["position_ids"] = inputs["position_ids"].movedim(2, 0)  # [3, sequences, length]
        inputs["cache" if "cache" in self.accepts else "past_key_values"] = cache
        if "logits_to_keep" in self.accepts:
            inputs["logits_to_keep"] = max(1, logit_count)  # 0 would keep all
        pre_norm: list[Tensor] = []  # follows `hidden_states`, as `TargetSpec.pre_norm_tap`
        with ExitStack() as hooks:
            for index, added in enumerate(deepstack):
                # Before transformers' own hook, so that features hold the sum, as they do in vLLM.
                add = functools.partial(_add_to_output, added)
                hooks.enter_context(self.model.get_decoder().layers[index].register_forward_hook(add, prepend=True))
            if layers and layers[-1] > self.config.num_hidden_layers:
                norm = final_norm(self.model)
                hooks.enter_context(norm.register_forward_pre_hook(lambda _, args: pre_norm.append(args[0])))
            result = self.model(attention_mask=mask, use_cache=True, output_hidden_states=bool(layers), **inputs)
        first_wanted = result.logits.shape[1] - logit_count
        logits = result.logits[:, first_wanted:].flatten(0, 1).to(self.device)  # [sequences * logit count, vocabulary]
        states = [(*result.hidden_states, *pre_norm)[layer] for layer in layers]
        return Output(logits, stack_features(states, logits, rows=sequences * length))

    def _mask(self, attention: PagedAttention) -> Tensor | dict[str, Tensor]:
        """One mask, or for a model with both types of layer a mask for each. transformers uses 4D masks as given."""
        masks = {}
        for window in set(self.windows):
            visible = attention.sees(window).transpose(1, 2)  # [sequences, 1, queries, span]
            masks["sliding_attention" if window else "full_attention"] = additive_mask(visible, self.model.dtype)
        return masks if len(masks) > 1 else next(iter(masks.values()))
