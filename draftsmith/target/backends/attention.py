"""The attention mixer of the tuned runtime, with all that its families add to Llama's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.target.backends import fused
from draftsmith.target.backends.base import additive_mask, capped
from draftsmith.target.backends.parts import Pass, Toolbox
from draftsmith.target.cache import read_pages, write_rows


class Attention:
    """Grouped-query attention over the paged cache."""

    def __init__(self, layer: Any, layer_type: str, earlier: Sequence[object], tools: Toolbox) -> None:
        """`earlier` are the mixers of the layers before it."""
        module = layer.self_attn
        self.tools = tools
        self.layer_type = layer_type
        self.head_dim: int = module.head_dim
        self.heads: int = tools.config.num_attention_heads
        self.kv_heads: int = self.heads // module.num_key_value_groups
        self.scale: float = module.scaling
        self.cap = tools.config.attn_logit_softcapping if tools.family.capped_scores else None
        #: gpt-oss's scores for attending to nothing, `[heads]`.
        self.sinks = module.sinks.data if hasattr(module, "sinks") else None
        self.out = tools.fuse(module.o_proj)

        # Layers whose keys have one shape lie in one block of the cache, so that few operations move a row.
        self.block = (self.kv_heads, self.head_dim)
        writers = [mixer for mixer in earlier if isinstance(mixer, Attention) and mixer.writes]
        #: Gemma 4's last layers have only queries, and read the cache of the last layer of their type.
        self.writes: bool = hasattr(module, "k_proj")
        if self.writes:
            self.place: int = sum(mixer.block == self.block for mixer in writers)
        else:
            self.place = [mixer.place for mixer in writers if mixer.layer_type == layer_type][-1]

        projections = [getattr(module, name, None) for name in ("q_proj", "k_proj", "v_proj")]
        self.qkv = tools.fuse(*(projection for projection in projections if projection is not None))
        self.keys_are_values = self.writes and module.v_proj is None
        self.norms_values = hasattr(module, "v_norm")
        self.rotated_heads = self.heads + self.kv_heads * self.writes
        self.qk_norms = None
        if hasattr(module, "q_norm"):
            gains = [tools.gain(module.q_norm).expand(self.heads, -1)]
            if self.writes:
                gains.append(tools.gain(module.k_norm).expand(self.kv_heads, -1))
            self.qk_norms = torch.cat(gains)  # [rotated heads, head size]

    def __call__(self, normed: Tensor, step: Pass) -> Tensor:
        heads = self.qkv(normed).unflatten(1, (-1, self.head_dim))  # [rows, query + key + value heads, head size]
        gates = None
        if self.tools.family.gated_attention:
            queries, gates = heads[:, : 2 * self.heads].unflatten(1, (self.heads, 2)).unbind(2)
            heads = torch.cat([queries, heads[:, 2 * self.heads :]], dim=1)
        if self.keys_are_values:
            heads = torch.cat([heads, heads[:, self.heads :]], dim=1)
        cos_sin = step.cos_sin[self.layer_type]
        heads = self.tools.operators.rotate(heads, cos_sin, self.rotated_heads, self.qk_norms, self.tools.epsilon)

        block = step.cache.blocks[self.block][self.place]  # [keys or values, kv heads, pages, PAGE_ROWS, head size]
        if self.writes:
            keys_values = heads[:, self.heads :].unflatten(1, (2, self.kv_heads))
            if self.norms_values:
                keys_values[:, 1] = fused.rms_norm(keys_values[:, 1], None, self.tools.epsilon)
            write_rows(block, step.cache_rows, keys_values.permute(1, 2, 0, 3))  # [2, kv heads, rows, head size]
        attended = self._attend(heads[:, : self.heads], block, step)
        if gates is not None:
            attended = attended * gates.sigmoid().flatten(1)
        return self.out(attended)

    def _attend(self, queries: Tensor, block: Tensor, step: Pass) -> Tensor:
        """From `[rows, heads, head size]` to `[rows, heads * head size]`."""
        sequences, cells = step.row_of_cell.shape
        mask = self._mask(step, queries.dtype)
        cached = read_pages(block, step.pages, span=mask.shape[-1])
        keys, values = cached.transpose(1, 2)  # each [sequences, kv heads, span, head size]

        # Folding each group of query heads into the cells spares a copy of the cache for every head.
        queries = step.as_cells(queries).transpose(1, 2)  # [sequences, heads, cells, head size]
        queries = queries.reshape(sequences, self.kv_heads, -1, self.head_dim)  # [.., .., group * cells, head size]
        if self.sinks is None and self.cap is None:
            attended = F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, scale=self.scale)
        else:
            attended = self._weights(queries @ keys.mT * self.scale, mask, cells).to(values.dtype) @ values
        attended = attended.unflatten(2, (-1, cells))  # [sequences, kv heads, group, cells, head size]
        return step.as_rows(attended.permute(0, 3, 1, 2, 4).flatten(2))

    def _mask(self, step: Pass, dtype: torch.dtype) -> Tensor:
        """`[sequences, 1, group * cells, span]`"""
        group = self.heads // self.kv_heads
        key = (self.layer_type, group)
        if key not in step.shared:
            step.shared[key] = additive_mask(step.visible[self.layer_type], dtype).repeat(1, 1, group, 1)
        return step.shared[key]

    def _weights(self, scores: Tensor, mask: Tensor, cells: int) -> Tensor:
        """The softmax of `scores` `[sequences, kv heads, group * cells, span]`, where torch's attention has no such."""
        scores = capped(scores.float(), self.cap) + mask
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.float().view(self.kv_heads, -1, 1).expand(-1, -1, cells).reshape(self.kv_heads, -1, 1)
        return torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=-1).softmax(-1)[..., :-1]
