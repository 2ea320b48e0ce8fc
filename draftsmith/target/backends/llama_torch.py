"""The tuned runtime for the Llama family, in torch: fused projections and operators, a static cache, CUDA graphs."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer as DecoderLayer

from draftsmith.kernel.linear import FrozenLinear, fuse
from draftsmith.target.backends import graphs
from draftsmith.target.backends.base import KVCache, Output, Step, additive_mask, layer_windows, stack_features
from draftsmith.target.backends.fused import Operators

#: The model types whose layers the tuned runtimes compute.
FAMILY = ("llama", "mistral", "qwen2", "qwen3")
#: These kinds of RoPE change their frequencies with the length of the text.
LENGTH_DEPENDENT_ROPE = ("dynamic", "longrope")

#: A captured pass has one row or a multiple of this many, which costs a GPU hardly more, and needs few graphs.
ROW_STEP = 16
#: The largest tree that is captured. Prompts are captured only up to ROW_STEP rows, as a graph gives every logit.
MOST_CAPTURED_ROWS = 128
#: Growing a cache loses its graphs, so one that has graphs starts with this many rows.
FIRST_CAPTURED_CACHE = 2048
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
    projections = [module for name, module in model.named_modules() if name.endswith("_proj")]
    if any(type(projection) is not nn.Linear for projection in projections):
        return "its projections are quantised or wrapped"
    return None


def _fuse_in_place(*linears: nn.Linear) -> FrozenLinear:
    """Several projections of one input as one. The model keeps views of the fused matrix, so it is not held twice."""
    weight, bias = fuse(*linears)
    views = weight.split([linear.out_features for linear in linears])
    for linear, view in zip(linears, views, strict=True):
        linear.weight.data = view
    return FrozenLinear(weight, bias)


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
        state: Tensor,  # [sequences * rows, width]
        normed: Tensor,  # the same
        cos_sin: Tensor,  # [sequences * rows, 2, head size]
        cache: Tensor,  # [keys or values, sequences, kv heads, span, head size]
        cache_rows: Tensor,  # [sequences, rows]
        mask: Tensor,  # [sequences, 1, group * rows, span]
    ) -> tuple[Tensor, Tensor]:
        """The state after attention, and what the MLP adds to it."""
        operators = self.operators
        qkv = operators.rotate(self.qkv(normed), cos_sin, self.heads + self.kv_heads, self.qk_norms, self.epsilon)
        attended = self._attend(qkv, cache, cache_rows, mask)
        state, normed = operators.add_and_norm(state, self.out(attended), self.mlp_norm, self.epsilon)
        return state, self.down(operators.swiglu(self.gate_up(normed)))

    def _attend(self, qkv: Tensor, cache: Tensor, cache_rows: Tensor, mask: Tensor) -> Tensor:
        """Cache the keys and values of `qkv` `[sequences * rows, heads + 2 * kv heads, head size]`, and attend."""
        sequences, rows = cache_rows.shape
        head_dim = cache.shape[-1]

        keys_values = qkv[:, self.heads :].view(sequences, rows, 2, self.kv_heads, head_dim)
        keys_values = keys_values.permute(2, 0, 3, 1, 4)  # [keys or values, sequences, kv heads, rows, head size]
        cache.scatter_(3, cache_rows[None, :, None, :, None].expand_as(keys_values), keys_values)

        # Folding each group of query heads into the rows spares a copy of the cache for every head.
        queries = qkv[:, : self.heads].view(sequences, rows, self.heads, head_dim)
        queries = queries.transpose(1, 2)  # [sequences, heads, rows, head size]
        queries = queries.reshape(sequences, self.kv_heads, -1, head_dim)  # [sequences, kv heads, group * rows, ...]
        attended = F.scaled_dot_product_attention(queries, cache[0], cache[1], attn_mask=mask)
        attended = attended.unflatten(2, (-1, rows))  # [sequences, kv heads, group, rows, head size]
        attended = attended.permute(0, 3, 1, 2, 4)  # [sequences, rows, kv heads, group, head size]
        return attended.reshape(sequences * rows, -1)


class _StaticCache(KVCache):
    """One block `[layers, keys or values, slots, kv heads, rows, head size]`, and the graphs that point into it."""

    def __init__(self, slots: int, capacity: int, block: Tensor) -> None:
        super().__init__(slots, capacity, [block])
        self.graphs = graphs.Graphs(block.device)


class LlamaTorchBackend:
    """Runs on any device, on the model's own weights. On CUDA, the small passes of one sequence replay graphs."""

    def __init__(self, model: PreTrainedModel, compiled: bool = False) -> None:
        self.body = model.model
        self.config = model.config
        self.device = model.device
        self.windows = layer_windows(model.config)
        self.distinct_windows = list(dict.fromkeys(self.windows))
        self.operators = Operators(compiled)
        self.layers = [_Layer(layer, model.config, self.operators) for layer in self.body.layers]
        self.final_norm = self.body.norm.weight.data
        self.unembed = FrozenLinear(*fuse(model.lm_head))
        if compiled:
            self._warm_up()

    def _warm_up(self) -> None:
        """Compile all that will ever be needed, so that decoding never waits for the compiler."""
        for rows in WARM_UP_ROWS:
            cache = self.new_cache(slots=2, capacity=rows)  # With two slots, no graph is captured.
            self.forward(Step.causal([0] * rows, start=0), cache, layers=())

    @property
    def name(self) -> str:
        return "tuned (compiled)" if self.operators.compiled else "tuned"

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        rows = capacity
        if slots == 1 and graphs.captures(self.device):
            # A padded pass writes up to ROW_STEP rows beyond its own.
            rows = graphs.coarse_span(max(FIRST_CAPTURED_CACHE, capacity + ROW_STEP))
            capacity = rows - ROW_STEP
        head_dim = self.body.layers[0].self_attn.head_dim
        shape = (len(self.layers), 2, slots, self.config.num_key_value_heads, rows, head_dim)
        return _StaticCache(slots, capacity, self.unembed.weight.new_zeros(shape))

    @torch.inference_mode()
    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        assert isinstance(cache, _StaticCache)
        sequences, rows = step.tokens.shape
        block = cache.blocks[0][:, :, step.first_slot : step.first_slot + sequences]
        # One tensor `[3, sequences, rows]` makes one transfer to the device.
        indices = torch.stack([step.tokens, step.positions, step.cache_rows(step.tokens.device)])

        most_rows = MOST_CAPTURED_ROWS if step.logit_rows == rows else ROW_STEP
        if cache.graphs.working and cache.slots == 1 and rows <= most_rows:
            return self._replay(cache.graphs, step, block, layers, indices)
        span = step.end
        visible = [step.visible(span, window, self.device) for window in self.distinct_windows]
        return self._compute(block[..., :span, :], layers, step.logit_rows, indices.to(self.device), *visible)

    def _replay(
        self, recorded: graphs.Graphs, step: Step, block: Tensor, layers: tuple[int, ...], indices: Tensor
    ) -> Output:
        """Run one sequence's step as a graph, padded to one of a few shapes."""
        rows = step.tokens.shape[1]
        end = step.end
        padding = 0 if rows == 1 else -rows % ROW_STEP
        span = graphs.coarse_span(end + padding)

        # The padding rows write past the end, where no real row looks. They see everything, so that none gives NaN.
        indices = F.pad(indices, (0, padding))
        _, _, cache_rows = indices
        cache_rows[0, rows:] = torch.arange(end, end + padding)
        visible = [step.visible(span, window, indices.device) for window in self.distinct_windows]
        visible = [F.pad(mask, (0, 0, 0, padding), value=True) for mask in visible]

        compute = functools.partial(self._compute, block[..., :span, :], layers, rows + padding)
        logits, features = recorded.run(layers, compute, [indices, *visible])
        return Output(logits[rows - step.logit_rows : rows], features[:rows])

    def _compute(
        self, block: Tensor, layers: tuple[int, ...], logit_rows: int, indices: Tensor, *visible: Tensor
    ) -> Output:
        """The pass itself. It never reads a tensor's value on the host, so that it can be captured.

        `indices` stacks the tokens, positions and cache rows. `visible` has a mask for each distinct window.
        """
        tokens, positions, cache_rows = indices.unbind()  # each [sequences, rows]
        epsilon = self.config.rms_norm_eps
        state = self.body.embed_tokens(tokens.flatten())  # [sequences * rows, width]
        cos, sin = self.body.rotary_emb(state, positions)  # each [sequences, rows, head size]
        cos_sin = torch.stack([cos.flatten(0, 1), sin.flatten(0, 1)], dim=1)  # [sequences * rows, 2, head size]

        group = self.config.num_attention_heads // self.config.num_key_value_heads
        masks = {
            window: additive_mask(mask, state.dtype).repeat(1, 1, group, 1)  # [sequences, 1, group * rows, span]
            for window, mask in zip(self.distinct_windows, visible, strict=True)
        }

        # As in transformers' `hidden_states`: the input of each layer, and last the state after the final norm.
        tapped = {}
        update = torch.zeros_like(state)
        for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
            state, normed = self.operators.add_and_norm(state, update, layer.attention_norm, epsilon)
            if index in layers:
                tapped[index] = state
            state, update = layer(state, normed, cos_sin, block[index], cache_rows, masks[window])
        _, final = self.operators.add_and_norm(state, update, self.final_norm, epsilon)
        tapped[len(self.layers)] = final

        final = final.unflatten(0, tokens.shape)  # [sequences, rows, width]
        logits = self.unembed(final[:, -logit_rows:].flatten(0, 1))  # [sequences * logit rows, vocabulary]
        return Output(logits, stack_features([tapped[index] for index in layers], logits, rows=len(state)))
