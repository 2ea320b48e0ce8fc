"""The tuned runtime for the Llama family, in torch: fused projections and operators, a static cache, CUDA graphs."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer as DecoderLayer

from draftsmith.kernel.linear import FrozenLinear, fuse
from draftsmith.target.backends import graphs
from draftsmith.target.backends.base import (
    Output,
    Segment,
    additive_mask,
    layer_windows,
    rows_with_logits,
    stack_features,
)
from draftsmith.target.backends.fused import Operators
from draftsmith.target.backends.padding import Rectangle, is_prompt, similar_runs
from draftsmith.target.cache import PAGE_ROWS, KVCache, index_for, lazy_zeros, read_pages, write_rows
from draftsmith.target.spec import is_quantised, is_wrapped
from draftsmith.transfers import to_device

#: The model types whose layers the tuned runtimes compute.
FAMILY = ("llama", "mistral", "qwen2", "qwen3")
#: These kinds of RoPE change their frequencies with the length of the text.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

#: A captured tree has one row or a multiple of this many, which costs a GPU hardly more, and needs few graphs.
ROW_STEP = 16
#: The most rows of a captured pass. Prompts are captured only up to ROW_STEP rows, as a graph gives every logit.
MOST_CAPTURED_ROWS = 512
#: torch.compile specialises on one row, and the next number that it meets stands for all others.
WARM_UP_ROWS = (1, 7)


def why_not_tuned(model: PreTrainedModel) -> str | None:
    """Why the tuned runtimes cannot run this model, or None if they can."""
    config = model.config
    if config.model_type not in FAMILY:
        return f"{config.model_type} is not in the Llama family"
    if config.hidden_act != "silu" or config.rope_parameters["rope_type"] in LENGTH_DEPENDENT_ROPE:
        return "its activation or rotary scaling is unusual"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    if not has_plain_projections(model) and not is_quantised(model):
        return "its projections are wrapped"
    return None


def _is_plain(linear: nn.Module) -> bool:
    return type(linear) is nn.Linear and not is_wrapped(linear.weight)


def has_plain_projections(model: PreTrainedModel) -> bool:
    """Whether the layers' weights are ordinary tensors, which can be copied and joined."""
    return all(_is_plain(module) for name, module in model.named_modules() if name.endswith("_proj"))


def _fuse_in_place(*linears: nn.Linear) -> Callable[[Tensor], Tensor]:
    """Several projections of one input as one. The model keeps views of the fused matrix, so it is not held twice.

    Quantised projections run as they are, one after another.
    """
    if not all(map(_is_plain, linears)):
        return linears[0] if len(linears) == 1 else lambda x: torch.cat([linear(x) for linear in linears], dim=-1)
    weight, bias = fuse(*linears)
    views = weight.split([linear.out_features for linear in linears])
    for linear, view in zip(linears, views, strict=True):
        linear.weight.data = view
    return FrozenLinear(weight, bias)


class _Attention(NamedTuple):
    """How the rows of a pass attend. Products take the rows as a list, and attention takes a rectangle of cells."""

    cache_rows: Tensor  # [rows]: where each is written
    pages: Tensor | slice  # as `read_pages` takes them
    cell_of_row: Tensor | None  # [rows], or None if every cell is a row
    row_of_cell: Tensor  # [sequences, cells]


class _Layer:
    """One decoder layer, from after its first norm to before its last residual addition.

    Those two are fused into one operator between the layers.
    """

    def __init__(self, layer: DecoderLayer, config: PreTrainedConfig, operators: Operators) -> None:
        attention = layer.self_attn
        self.operators = operators
        self.epsilon = config.rms_norm_eps
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.qkv = _fuse_in_place(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = _fuse_in_place(attention.o_proj)
        self.gate_up = _fuse_in_place(layer.mlp.gate_proj, layer.mlp.up_proj)
        self.down = _fuse_in_place(layer.mlp.down_proj)
        self.attention_norm = layer.input_layernorm.weight.data
        self.mlp_norm = layer.post_attention_layernorm.weight.data
        self.qk_norms = None
        if hasattr(attention, "q_norm"):
            query_norms = attention.q_norm.weight.data.expand(self.heads, -1)
            key_norms = attention.k_norm.weight.data.expand(self.kv_heads, -1)
            self.qk_norms = torch.cat([query_norms, key_norms])  # [heads + kv heads, head size]

    def __call__(
        self,
        state: Tensor,  # [rows, width]
        normed: Tensor,  # the same
        cos_sin: Tensor,  # [rows, 2, head size]
        cache: Tensor,  # [keys or values, kv heads, pages, PAGE_ROWS, head size]
        attention: _Attention,
        mask: Tensor,  # [sequences, 1, group * cells, span]
    ) -> tuple[Tensor, Tensor]:
        """The state after attention, and what the MLP adds to it."""
        operators = self.operators
        qkv = operators.rotate(self.qkv(normed), cos_sin, self.heads + self.kv_heads, self.qk_norms, self.epsilon)
        attended = self._attend(qkv, cache, attention, mask)
        state, normed = operators.add_and_norm(state, self.out(attended), self.mlp_norm, self.epsilon)
        return state, self.down(operators.swiglu(self.gate_up(normed)))

    def _attend(self, qkv: Tensor, cache: Tensor, attention: _Attention, mask: Tensor) -> Tensor:
        """Cache the keys and values of `qkv` `[rows, heads + 2 * kv heads, head size]`, and attend."""
        sequences, cells = attention.row_of_cell.shape
        head_dim = cache.shape[-1]

        keys_values = qkv[:, self.heads :].unflatten(1, (2, self.kv_heads))
        write_rows(cache, attention.cache_rows, keys_values.permute(1, 2, 0, 3))  # [2, kv heads, rows, head size]
        cached = read_pages(cache, attention.pages, span=mask.shape[-1])
        keys, values = cached.transpose(1, 2)  # each [sequences, kv heads, span, head size]

        queries = qkv[:, : self.heads]
        if attention.cell_of_row is not None:
            queries = queries.index_select(0, attention.row_of_cell.flatten())
        # Folding each group of query heads into the cells spares a copy of the cache for every head.
        queries = queries.unflatten(0, (sequences, cells)).transpose(1, 2)  # [sequences, heads, cells, head size]
        queries = queries.reshape(sequences, self.kv_heads, -1, head_dim)  # [sequences, kv heads, group * cells, ...]
        attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask)
        attended = attended.unflatten(2, (-1, cells))  # [sequences, kv heads, group, cells, head size]
        attended = attended.permute(0, 3, 1, 2, 4)  # [sequences, cells, kv heads, group, head size]
        attended = attended.reshape(sequences * cells, -1)
        return attended if attention.cell_of_row is None else attended.index_select(0, attention.cell_of_row)


def _list_rows(rectangle: Rectangle, count: int) -> tuple[Tensor, Tensor]:
    """The rectangle as `count` rows: `[4, count]` with tokens, positions, cache rows and cells, and each cell's row.

    With room for all cells, they are the rows. Otherwise the tokens are, and the last is repeated as padding.
    """
    cells = np.arange(rectangle.tokens.size)
    row_of_cell = cells
    if count < len(cells):
        token_cells = np.flatnonzero(rectangle.is_token)
        row_of_cell = np.zeros_like(cells)
        row_of_cell[token_cells] = np.arange(len(token_cells))
        cells = np.pad(token_cells, (0, count - len(token_cells)), mode="edge")
    columns = [array.ravel()[cells] for array in (rectangle.tokens, rectangle.positions, rectangle.cache_rows)]
    # One tensor makes one transfer to the device.
    return torch.from_numpy(np.stack([*columns, cells])), torch.from_numpy(row_of_cell.reshape(rectangle.tokens.shape))


class LlamaTorchBackend:
    """Runs on any device, on the model's own weights. On CUDA, all passes but those of prompts replay graphs."""

    pads_trees = False

    def __init__(self, model: PreTrainedModel, compiled: bool = False) -> None:
        self.body = model.model
        self.config = model.config
        self.device = model.device
        self.windows = layer_windows(model.config)
        self.distinct_windows = list(dict.fromkeys(self.windows))
        self.operators = Operators(compiled)
        self.layers = [_Layer(layer, model.config, self.operators) for layer in self.body.layers]
        self.final_norm = self.body.norm.weight.data
        self.unembed = _fuse_in_place(model.lm_head)
        if compiled:
            self._warm_up()

    def _warm_up(self) -> None:
        """Compile all that will ever be needed, so that decoding never waits for the compiler."""
        for rows in WARM_UP_ROWS:
            cache = self.new_cache()
            with torch.inference_mode():
                self._run([Segment([cache.take_page()], [0] * rows, start=0)], cache, layers=())

    @property
    def name(self) -> str:
        return "tuned (compiled)" if self.operators.compiled else "tuned"

    def new_cache(self) -> KVCache:
        """One block `[layers, keys or values, kv heads, pages, PAGE_ROWS, head size]`."""
        heads = (len(self.layers), 2, self.config.num_key_value_heads)
        head_dim = self.body.layers[0].self_attn.head_dim
        dtype, device = self.final_norm.dtype, self.device
        cache = KVCache(device)
        cache.add_block("all", lambda pages: lazy_zeros((*heads, pages, PAGE_ROWS, head_dim), dtype, device))
        return cache

    @torch.inference_mode()
    def forward(self, segments: list[Segment], cache: KVCache, layers: tuple[int, ...]) -> Output:
        outputs = []
        for run in similar_runs(segments):
            most_rows = ROW_STEP if is_prompt(run[0]) else MOST_CAPTURED_ROWS
            replays = cache.graphs.working and sum(len(segment.tokens) for segment in run) <= most_rows
            outputs.append(self._replay(run, cache, layers) if replays else self._run(run, cache, layers))
        return Output.join(outputs)

    def _run(self, segments: list[Segment], cache: KVCache, layers: tuple[int, ...]) -> Output:
        """Compute exactly these rows."""
        rectangle = Rectangle.around(segments)
        block = cache.blocks["all"]
        rows, row_of_cell = _list_rows(rectangle, count=int(rectangle.is_token.sum()))
        visible = [rectangle.visible(window) for window in self.distinct_windows]
        inputs = [to_device(tensor, self.device) for tensor in (rows, row_of_cell, *visible)]
        logit_rows = index_for(block, rows_with_logits(segments))
        return self._compute(block, layers, logit_rows, rectangle.pages_to_read(self.device), *inputs)

    def _replay(self, segments: list[Segment], cache: KVCache, layers: tuple[int, ...]) -> Output:
        """Run a graph, with the batch padded to one of a few shapes."""
        lengths = [len(segment.tokens) for segment in segments]
        cells = 1 if max(lengths) == 1 else graphs.coarse(max(lengths), ROW_STEP)
        span = graphs.coarse_span(max(segment.end for segment in segments))
        rectangle = Rectangle(segments, graphs.coarse(len(segments), 1), cells, span)
        rows, row_of_cell = _list_rows(rectangle, count=graphs.coarse(sum(lengths), ROW_STEP))
        visible = [rectangle.visible(window) for window in self.distinct_windows]

        compute = functools.partial(self._compute, cache.blocks["all"], layers, None)
        inputs = [torch.from_numpy(rectangle.pages), rows, row_of_cell, *visible]
        logits, features = cache.graphs.run(layers, compute, inputs)
        token_rows = row_of_cell.numpy()[rectangle.is_token]
        logits = logits.index_select(0, index_for(logits, token_rows[rows_with_logits(segments)].tolist()))
        return Output(logits, features.index_select(0, index_for(features, token_rows.tolist())))

    def _compute(
        self,
        block: Tensor,
        layers: tuple[int, ...],
        logit_rows: Tensor | None,
        pages: Tensor | slice,
        rows: Tensor,
        row_of_cell: Tensor,
        *visible: Tensor,
    ) -> Output:
        """The pass itself. It never reads a tensor's value on the host, so that it can be captured.

        `rows` and `row_of_cell` come from `_list_rows`. `visible` has a mask for each distinct window.
        With no `logit_rows`, every row gets logits.
        """
        tokens, positions, cache_rows, cells = rows.unbind()  # each [rows]
        is_full = len(cells) == row_of_cell.numel()
        attention = _Attention(cache_rows, pages, None if is_full else cells, row_of_cell)
        epsilon = self.config.rms_norm_eps
        state = self.body.embed_tokens(tokens)  # [rows, width]
        cos, sin = self.body.rotary_emb(state, positions[None])  # each [1, rows, head size]
        cos_sin = torch.stack([cos[0], sin[0]], dim=1)  # [rows, 2, head size]

        group = self.config.num_attention_heads // self.config.num_key_value_heads
        masks = {
            window: additive_mask(mask, state.dtype).repeat(1, 1, group, 1)  # [sequences, 1, group * cells, span]
            for window, mask in zip(self.distinct_windows, visible, strict=True)
        }

        # As in transformers' `hidden_states`: the input of each layer, and last the state after the final norm.
        tapped = {}
        update = torch.zeros_like(state)
        for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
            state, normed = self.operators.add_and_norm(state, update, layer.attention_norm, epsilon)
            if index in layers:
                tapped[index] = state
            state, update = layer(state, normed, cos_sin, block[index], attention, masks[window])
        _, final = self.operators.add_and_norm(state, update, self.final_norm, epsilon)
        tapped[len(self.layers)] = final

        logits = self.unembed(final if logit_rows is None else final.index_select(0, logit_rows))
        return Output(logits, stack_features([tapped[index] for index in layers], logits, rows=len(state)))
