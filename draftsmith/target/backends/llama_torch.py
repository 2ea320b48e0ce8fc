"""The tuned runtime for the Llama family, in torch: fused projections and operators, a static cache, CUDA graphs."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.kernel.linear import FrozenLinear, fuse
from draftsmith.target.backends import graphs
from draftsmith.target.backends.base import KVCache, Output, Step, additive_mask, layer_windows, stack_features
from draftsmith.target.backends.fused import Operators

FAMILY = ("llama", "mistral", "qwen2", "qwen3")
# A captured pass has one row or a multiple of ROW_STEP, which costs a GPU hardly more. Long prompts are not captured.
ROW_STEP, MOST_CAPTURED_ROWS = 16, 128


def why_not_tuned(model: Any) -> str | None:
    config = model.config
    if config.model_type not in FAMILY:
        return f"{config.model_type} is not in the Llama family"
    if config.hidden_act != "silu" or config.rope_parameters["rope_type"] in ("dynamic", "longrope"):
        return "its activation or rotary scaling is unusual"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    if any(type(module) is not torch.nn.Linear for name, module in model.named_modules() if name.endswith("_proj")):
        return "its projections are quantised or wrapped"
    return None


def _fuse_in_place(*linears: Any) -> FrozenLinear:
    weight, bias = fuse(*linears)
    # The model keeps views of the fused matrix, so a large target is not held twice.
    for linear, part in zip(linears, weight.split([linear.out_features for linear in linears]), strict=True):
        linear.weight.data = part
    return FrozenLinear(weight, bias)


class TunedLayer:
    def __init__(self, layer: Any, config: Any, operators: Operators) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.operators, self.epsilon = operators, config.rms_norm_eps
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.qkv = _fuse_in_place(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out = _fuse_in_place(attention.o_proj)
        self.gate_up = _fuse_in_place(mlp.gate_proj, mlp.up_proj)
        self.down = _fuse_in_place(mlp.down_proj)
        self.mlp_norm, self.head_norms = layer.post_attention_layernorm.weight.data, None
        if hasattr(attention, "q_norm"):
            norms = [attention.q_norm.weight.data] * self.heads + [attention.k_norm.weight.data] * self.kv_heads
            self.head_norms = torch.stack(norms)

    def __call__(
        self, x: Tensor, normed: Tensor, turn: Tensor, cache: Tensor, places: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The state after attention, and what the MLP adds. `cache` is `[2, sequences, key heads, span, head size]`."""
        operators, (sequences, rows), size = self.operators, places.shape, cache.shape[-1]
        heads = operators.rotate(self.qkv(normed), turn, self.heads + self.kv_heads, self.head_norms, self.epsilon)
        fresh = heads[:, self.heads :].view(sequences, rows, 2, self.kv_heads, size).permute(2, 0, 3, 1, 4)
        cache.scatter_(3, places[None, :, None, :, None].expand_as(fresh), fresh)
        # Folding each group of query heads into the rows spares a copy of the cache for every head.
        queries = heads[:, : self.heads].view(sequences, rows, self.heads, size).transpose(1, 2)
        folded = queries.reshape(sequences, self.kv_heads, -1, size)
        mixed = F.scaled_dot_product_attention(folded, cache[0], cache[1], attn_mask=mask)
        mixed = mixed.unflatten(2, (-1, rows)).permute(0, 3, 1, 2, 4).reshape(len(x), -1)
        x, normed = operators.add_and_norm(x, self.out(mixed), self.mlp_norm, self.epsilon)
        return x, self.down(operators.gate(self.gate_up(normed)))


class _TunedCache(KVCache):
    """Graphs point into the cache, so they live and die with it."""

    def __init__(self, slots: int, capacity: int, block: Tensor) -> None:
        super().__init__(slots, capacity, [block])
        self.graphs = graphs.Graphs(block.device)


class LlamaTorchBackend:
    def __init__(self, model: Any, compiled: bool = False) -> None:
        self.body, self.config, self.windows = model.model, model.config, layer_windows(model.config)
        self.operators, self.device = Operators(compiled), model.device
        self.layers = [TunedLayer(layer, model.config, self.operators) for layer in self.body.layers]
        self.norms = [layer.input_layernorm.weight.data for layer in self.body.layers] + [self.body.norm.weight.data]
        self.unembed = FrozenLinear(*fuse(model.lm_head))
        # One row and any other number are all that is ever compiled, so decoding never waits for the compiler.
        for rows in (1, 7) if compiled else ():
            zeros = torch.zeros(1, rows, dtype=torch.long)
            self.forward(Step(zeros, zeros, zeros[:, 0]), self.new_cache(2, rows), ())

    @property
    def name(self) -> str:
        return "tuned (compiled)" if self.operators.compiled else "tuned"

    def new_cache(self, slots: int, capacity: int) -> KVCache:
        rows = capacity
        if slots == 1 and graphs.captures(self.device):
            # Growing a cache loses its graphs, so it starts large. A padded pass writes beyond its own rows.
            rows = graphs.coarse_span(max(2048, capacity + ROW_STEP))
            capacity = rows - ROW_STEP
        size = self.body.layers[0].self_attn.head_dim
        shape = (len(self.layers), 2, slots, self.config.num_key_value_heads, rows, size)
        return _TunedCache(slots, capacity, self.unembed.weight.new_zeros(shape))

    def _pass(self, block: Tensor, layers: tuple[int, ...], logit_rows: int, numbers: Tensor, *seen: Tensor) -> Output:
        """A function of tensors alone: tokens, positions and places stacked, and what each window's rows see."""
        tokens, positions, places = numbers.unbind()
        x, epsilon = self.body.embed_tokens(tokens.flatten()), self.config.rms_norm_eps
        turn = torch.stack([part.flatten(0, 1) for part in self.body.rotary_emb(x, positions)], dim=1)
        group = self.config.num_attention_heads // self.config.num_key_value_heads
        kinds = zip(dict.fromkeys(self.windows), seen, strict=True)
        masks = {window: additive_mask(visible, x.dtype).repeat(1, 1, group, 1) for window, visible in kinds}
        states, update = {}, torch.zeros_like(x)
        for index, (layer, window) in enumerate(zip(self.layers, self.windows, strict=True)):
            x, normed = self.operators.add_and_norm(x, update, self.norms[index], epsilon)
            if index in layers:
                states[index] = x
            x, update = layer(x, normed, turn, block[index], places, masks[window])
        states[len(self.layers)] = final = self.operators.add_and_norm(x, update, self.norms[-1], epsilon)[1]
        logits = self.unembed(final.unflatten(0, tokens.shape)[:, -logit_rows:].flatten(0, 1))
        return Output(logits, stack_features([states[index] for index in layers], logits, len(x)))

    @torch.inference_mode()
    def forward(self, step: Step, cache: KVCache, layers: tuple[int, ...]) -> Output:
        assert isinstance(cache, _TunedCache)
        (sequences, rows), host, windows = step.tokens.shape, step.tokens.device, dict.fromkeys(self.windows)
        block = cache.blocks[0][:, :, step.first_slot : step.first_slot + sequences]
        numbers = torch.stack([step.tokens, step.positions, step.cache_rows(host)])
        small = rows <= (MOST_CAPTURED_ROWS if step.logit_rows == rows else ROW_STEP)
        if not (cache.graphs.working and cache.slots == 1 and small):
            seen = [step.visible(step.end, window, self.device) for window in windows]
            return self._pass(block[..., : step.end, :], layers, step.logit_rows, numbers.to(self.device), *seen)
        padding = 0 if rows == 1 else -rows % ROW_STEP
        span, numbers = graphs.coarse_span(step.end + padding), F.pad(numbers, (0, padding))
        numbers[2, 0, rows:] = torch.arange(step.end, step.end + padding)
        seen = [F.pad(step.visible(span, window, host), (0, 0, 0, padding), value=True) for window in windows]
        function = functools.partial(self._pass, block[..., :span, :], layers, rows + padding)
        logits, features = cache.graphs.run(layers, function, [numbers, *seen])
        return Output(logits[rows - step.logit_rows : rows], features[:rows])
