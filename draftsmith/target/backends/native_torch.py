"""The native runtime in torch: fused projections and operators, a paged cache, CUDA graphs."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from draftsmith.ops.attention import AttentionMetadata, PaddedShape, PagedAttention, attention_metadata, capped
from draftsmith.ops.batch import SHORT_CHUNK, ForwardBatch, Output
from draftsmith.ops.graphs import bucket, run_eagerly, span_bucket
from draftsmith.ops.kv_cache import Cache, CacheSize, KVCache
from draftsmith.ops.recurrent_state import StateShape
from draftsmith.target.backends.base import Backend, Caches, stack_features
from draftsmith.target.backends.delta_net import Recurrence, state_metadata
from draftsmith.target.backends.families import FAMILIES
from draftsmith.target.backends.fused import Operators, fuse_in_place
from draftsmith.target.backends.layer import ForwardContext, Layer
from draftsmith.target.backends.parts import Rotary, layer_parts
from draftsmith.target.backends.windows import layer_windows
from draftsmith.transfers import send

#: A captured tree has one row or a multiple of this many, which costs a GPU hardly more, and needs few graphs.
ROW_STEP = 16
#: A captured pass of a hybrid reads a multiple of this many earlier updates. One step covers all but a draft model's.
UPDATE_STEP = 32
#: torch multiplies by all experts in one kernel on these generations of GPU. Elsewhere it asks the host for each.
GROUPED_PRODUCT_CAPABILITIES = (9, 10)


def _padded(rows: Tensor | None, size: int) -> Tensor | None:
    """With the last row repeated up to `size`. A repeated row writes to the cache what the original does."""
    if rows is None or len(rows) == size:
        return rows
    return torch.cat([rows, rows[-1:].expand(size - len(rows), *rows.shape[1:])])


class TorchBackend(Backend):
    """Runs any of `FAMILIES` on any device, on the model's own weights. With `graphs`, all but prompts replay those."""

    name = "native"
    operators = Operators(compiled=False)
    #: All passes but those of prompts are padded to at least this many rows.
    least_rows = 1
    #: Of prompts, only short chunks are captured, as a graph gives every logit.
    most_captured_rows = 512

    def __init__(self, model: PreTrainedModel, compiled: bool = False, graphs: bool = False) -> None:
        if compiled:
            self.name = "native (compiled)"
            self.operators = Operators(compiled=True)
        self.body = model.get_decoder()
        self.embedding = self.body.embed_tokens
        self.config = config = model.config.get_text_config(decoder=True)
        self.family = FAMILIES[config.model_type]
        self.device = model.device
        self.windows = layer_windows(config)
        self.rotary = Rotary(model)
        self.state_shape = StateShape.of(config, model.dtype)

        self.layers: list[Layer] = []
        for module, parts in zip(self.body.layers, layer_parts(model), strict=True):
            self.layers.append(Layer(module, parts, self.layers, config, self.operators))
        self.final_norm = self.family.gain(self.body.norm)
        self.unembed = fuse_in_place(model.lm_head)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)

        self.captures = graphs
        if graphs and self.device.type == "cuda" and any(layer.has_experts for layer in self.layers):
            major, _ = torch.cuda.get_device_capability(self.device)
            self.captures = model.dtype == torch.bfloat16 and major in GROUPED_PRODUCT_CAPABILITIES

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
        tables = self.rotary.tables(attention.positions if positions is None else positions, like=state)
        cos_sin = [torch.stack([cos[0], sin[0]], dim=1) for cos, sin in tables]  # each [rows, 2, rotated size]
        if self.family.half_rope_tables:
            cos_sin = [table.repeat(1, 1, 2) for table in cos_sin]
        context = ForwardContext(attention, cos_sin, self.windows)
        if caches.states:
            context.recurrence = Recurrence(caches.states, attention, metadata[fields:], states_on_host)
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
