"""The native runtime in torch: fused projections and operators, a paged cache, CUDA graphs."""

import functools
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from draftsmith.kernel.linear import FrozenLinear, fuse
from draftsmith.ops.attention import AttentionMetadata, PaddedShape, PagedAttention, attention_metadata, capped
from draftsmith.ops.batch import SHORT_CHUNK, ForwardBatch, Output
from draftsmith.ops.graphs import bucket, run_eagerly, span_bucket
from draftsmith.ops.kv_cache import Cache, CacheSize, KVCache
from draftsmith.ops.recurrent_state import StateShape
from draftsmith.target.backends.attention import Attention
from draftsmith.target.backends.base import Backend, Caches, position_ids_for, stack_features
from draftsmith.target.backends.delta_net import recurrence_of, state_metadata
from draftsmith.target.backends.families import FAMILIES, LLAMA_FAMILY
from draftsmith.target.backends.feed_forward import GATES, GatedMlp, activation_of, experts_can_be_captured
from draftsmith.target.backends.fused import Operators
from draftsmith.target.backends.layer import Layer
from draftsmith.target.backends.parts import ForwardContext, StateMetadata, Toolbox
from draftsmith.target.backends.windows import layer_windows
from draftsmith.target.spec import is_quantised, is_wrapped
from draftsmith.transfers import send

#: These kinds of RoPE change their frequencies with the length of the text.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")
PROJECTION = re.compile(r"(_proj|in_proj_[a-z]+)$")

#: A captured tree has one row or a multiple of this many, which costs a GPU hardly more, and needs few graphs.
ROW_STEP = 16
#: A captured pass of a hybrid reads a multiple of this many earlier updates. One step covers all but a draft model's.
UPDATE_STEP = 32


def why_not_native(model: PreTrainedModel, families: Collection[str] = LLAMA_FAMILY) -> str | None:
    """Why a native runtime for these `families` cannot run this model, or None if it can."""
    config = model.config.get_text_config(decoder=True)
    if config.model_type not in families:
        return f"there is no native one for {config.model_type}"
    activations = ("silu",) if config.model_type in LLAMA_FAMILY else GATES
    rope = config.rope_parameters
    rope_types = [
        part["rope_type"] for part in (rope, *rope.values()) if isinstance(part, dict) and "rope_type" in part
    ]
    if activation_of(config) not in activations or set(rope_types) & set(LENGTH_DEPENDENT_ROPE):
        return "its activation or rotary scaling is unusual"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    if not has_plain_projections(model) and not is_quantised(model):
        return "its projections are wrapped"
    return None


def _is_plain(linear: nn.Module) -> bool:
    """compressed-tensors keeps the class, but replaces the weight or the forward pass."""
    weight = getattr(linear, "weight", None) if type(linear) is nn.Linear else None
    if weight is None or hasattr(linear, "quantization_scheme"):
        return False
    return not is_wrapped(weight) and weight.dtype.itemsize > 1


def has_plain_projections(model: PreTrainedModel) -> bool:
    """Whether the layers' weights are ordinary tensors, which can be copied and joined."""
    return all(_is_plain(module) for name, module in model.get_decoder().named_modules() if PROJECTION.search(name))


def _fuse_in_place(*linears: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Several projections of one input as one. The model keeps views of the fused matrix, so it is not held twice.

    Other libraries' quantised projections run as they are, one after another.
    """
    kind = type(linears[0])
    if len(linears) > 1 and hasattr(kind, "join_projections") and all(type(linear) is kind for linear in linears):
        return kind.join_projections(linears)
    if not all(map(_is_plain, linears)):
        return linears[0] if len(linears) == 1 else lambda x: torch.cat([linear(x) for linear in linears], dim=-1)
    weight, bias = fuse(*linears)
    views = weight.split([linear.out_features for linear in linears])
    for linear, view in zip(linears, views, strict=True):
        linear.weight.data = view
    return FrozenLinear(weight, bias)


def _padded(rows: Tensor | None, size: int) -> Tensor | None:
    """With the last row repeated up to `size`. A repeated row writes to the cache what the original does."""
    if rows is None or len(rows) == size:
        return rows
    return torch.cat([rows, rows[-1:].expand(size - len(rows), *rows.shape[1:])])


class TorchBackend(Backend):
    """Runs any of `FAMILIES` on any device, on the model's own weights.

    With `graphs`, all passes but those of prompts replay CUDA graphs.
    """

    #: All passes but those of prompts are padded to at least this many rows.
    least_rows = 1
    #: Of prompts, only short chunks are captured, as a graph gives every logit.
    most_captured_rows = 512

    def __init__(self, model: PreTrainedModel, compiled: bool = False, graphs: bool = False) -> None:
        self.name = "native (compiled)" if compiled else "native"
        self.body = model.get_decoder()
        self.embedding = self.body.embed_tokens
        self.config = config = model.config.get_text_config(decoder=True)
        self.family = FAMILIES[config.model_type]
        self.device = model.device
        self.dtype = model.dtype
        self.windows = layer_windows(config)
        self.operators = self._new_operators(compiled)
        self.state_shape = StateShape.of(config, self.dtype)
        tools = Toolbox(config, self.family, self.state_shape, self.operators, _fuse_in_place)

        self.layers: list[Layer] = []
        layer_types = getattr(config, "layer_types", None) or ["full_attention"] * len(self.body.layers)
        for module, layer_type in zip(self.body.layers, layer_types, strict=True):
            self.layers.append(Layer(module, layer_type, self.layers, tools))
        self.attention_types = {layer.mixer.layer_type for layer in self.layers if isinstance(layer.mixer, Attention)}
        is_dense = all(isinstance(layer.feed_forward, GatedMlp) for layer in self.layers)
        self.captures = graphs and (is_dense or experts_can_be_captured(self.device, self.dtype))

        self.final_norm = tools.gain(self.body.norm)
        self.unembed = _fuse_in_place(model.lm_head)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)

    def _new_operators(self, compiled: bool) -> Operators:
        return Operators(compiled)

    def new_cache(self, size: CacheSize) -> Cache:
        return KVCache(size, self.device)

    @torch.inference_mode()
    def forward(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        return Output.join([self._run(group, caches, layers) for group in batch.groups()])

    def forward_padded(
        self,
        cache: Cache,
        tokens: Tensor,
        metadata: AttentionMetadata,
        layers: tuple[int, ...] = (),
        positions: Tensor | None = None,
        last: bool = False,
    ) -> Output:
        """A pass over `tokens` `[sequences, queries]` on the device, for a caller's own graph. Not for hybrids.

        The output is by sequence and query too. With `last`, only each sequence's last query gets logits.
        """
        count = tokens.numel()
        rows = torch.arange(max(count, self.least_rows), device=self.device).clamp(max=count - 1)
        metadata = metadata._replace(query_rows=rows[:count].view_as(tokens), row_queries=rows)
        logit_rows = rows[:count].view_as(tokens)[:, -1] if last else None
        inputs = (tokens.flatten()[rows], None, None if positions is None else positions.flatten()[rows])
        logits, features = self._compute(Caches(cache, None, None), layers, None, logit_rows, None, *inputs, *metadata)
        return Output(logits[:count].unflatten(0, (len(tokens), -1)), features[:count].unflatten(0, tokens.shape))

    def _run(self, batch: ForwardBatch, caches: Caches, layers: tuple[int, ...]) -> Output:
        """Pad the batch, to one of a few shapes if a graph is to run it, and hand it to `_compute`."""
        layout = batch.layout
        exact = shape = PaddedShape.around(layout)
        parents = batch.parents
        is_prefill = (parents is None and shape.queries > SHORT_CHUNK) or batch.sees_ahead is not None
        graphs = None if is_prefill or shape.rows > self.most_captured_rows else caches.graphs
        is_padded = graphs or (not is_prefill and shape.rows < self.least_rows)
        if is_padded:
            queries = 1 if shape.queries == 1 else bucket(shape.queries, ROW_STEP)
            rows = max(self.least_rows, bucket(shape.rows, ROW_STEP))
            span = span_bucket(shape.columns) if self.attention.gathers else shape.columns
            shape = PaddedShape(bucket(shape.sequences), queries, rows, span)
            if parents is not None:
                parents = F.pad(parents, (0, bucket(parents.shape[1], ROW_STEP) - parents.shape[1]), value=-1)

        inputs = [_padded(rows, shape.rows) for rows in (batch.tokens, batch.embeddings, batch.positions)]
        metadata = attention_metadata(layout, _padded(parents, shape.sequences), shape)
        inputs += self._metadata_inputs(caches, metadata._replace(sees_ahead=batch.sees_ahead))
        if caches.states:
            inputs += state_metadata(caches.states, layout, shape, UPDATE_STEP if graphs else 1)
        logit_rows = send(layout.logit_rows, self.device)
        states_on_host = None if is_padded else layout.indices.tolist()
        compute = functools.partial(
            self._compute, caches, layers, shape.columns, None if is_padded else logit_rows, states_on_host
        )
        logits, features = graphs.run(layers, compute, inputs) if graphs else run_eagerly(compute, inputs, self.device)
        return Output(logits.index_select(0, logit_rows) if is_padded else logits, features[: exact.rows])

    def _metadata_inputs(self, caches: Caches, metadata: AttentionMetadata) -> list[Tensor | None]:
        return list(metadata)

    def _attention(self, cache: KVCache, metadata: AttentionMetadata, span: int | None) -> PagedAttention:
        return PagedAttention(cache, metadata, span)

    def _compute(
        self,
        caches: Caches,
        layers: tuple[int, ...],
        span: int | None,
        logit_rows: Tensor | None,
        states_on_host: list[int] | None,
        tokens: Tensor,
        embeddings: Tensor | None,
        positions: Tensor | None,
        *metadata: Any,
    ) -> Output:
        """The pass itself. It never reads a tensor's value on the host, so that it can be captured.

        `metadata` is attention's, and then a hybrid's. With no `logit_rows`, every row gets logits.
        """
        assert isinstance(caches.kv, KVCache)
        fields = len(AttentionMetadata._fields)
        attention = self._attention(caches.kv, AttentionMetadata(*metadata[:fields]), span)
        embeddings = self.body.embed_tokens(tokens) if embeddings is None else embeddings
        state, *deepstack = (part.contiguous() for part in embeddings.split(self.config.hidden_size, dim=1))
        cos_sin = self._rotary_tables(state, attention.positions if positions is None else positions)
        context = ForwardContext(attention, cos_sin, self.windows)
        if caches.states:
            context.recurrence = recurrence_of(
                caches.states, StateMetadata(*metadata[fields:]), attention, states_on_host
            )
        if hasattr(self.body, "embed_tokens_per_layer"):
            per_layer = self.body.get_per_layer_inputs(tokens, state)
            context.layer_inputs = self.body.project_per_layer_inputs(state, per_layer)

        # As in transformers' `hidden_states`: the input of each layer, and last the state after the final norm.
        tapped = {}
        epsilon = self.config.rms_norm_eps
        update = torch.zeros_like(state)
        for index, layer in enumerate(self.layers):
            state, normed = self.operators.add_and_norm(state, update, layer.mixer_norm, epsilon)
            if index in layers:
                tapped[index] = state
            state, update = layer(state, normed, context)
            if index < len(deepstack):
                update = update + deepstack[index]
        state, final = self.operators.add_and_norm(state, update, self.final_norm, epsilon)
        tapped[len(self.layers)] = final
        tapped[len(self.layers) + 1] = state  # `TargetSpec.pre_norm_tap`

        logits = self.unembed(final if logit_rows is None else final.index_select(0, logit_rows))
        logits = capped(logits, self.logit_cap)
        return Output(logits, stack_features([tapped[index] for index in layers], logits, rows=len(state)))

    def _rotary_tables(self, state: Tensor, positions: Tensor) -> dict[str, Tensor]:
        """For each type of attention layer, cosines and sines as `[rows, 2, rotated size]`."""
        position_ids = position_ids_for(self.body.rotary_emb, positions)

        def tables(*layer_type: str) -> Tensor:
            cos, sin = self.body.rotary_emb(state, position_ids, *layer_type)  # each [1, rows, size]
            cos_sin = torch.stack([cos[0], sin[0]], dim=1)
            return cos_sin.repeat(1, 1, 2) if self.family.half_rope_tables else cos_sin

        if self.family.rope_by_layer_type:
            return {layer_type: tables(layer_type) for layer_type in self.attention_types}
        return dict.fromkeys(self.attention_types, tables())
