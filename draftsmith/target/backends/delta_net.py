"""The Gated DeltaNet mixer of Qwen3.5 and Qwen3-Next, on trees and batches, with no state for each node.

For each head, a token with key k, value v, query q, rate beta and log decay g does this to a matrix S:

    S <- exp(g) S        u = beta (v - S^T k)        S <- S + k u^T        out = S^T q

Unrolled along the path that leads to row i, from a matrix S0 that no row of the path is in, that is

    u_i   = beta_i (v_i - w_i S0^T k_i - sum over the rows j before i of w_ij (k_j . k_i) u_j)
    out_i =               w_i S0^T q_i + sum over the rows j up to i  of w_ij (k_j . q_i) u_j

where w_ij is the decay after j up to i, and w_i is that of the whole path. Parents come before their children, so the
first line is one triangular solve. It is the chunkwise form of the delta rule, with a tree's mask for the causal one.
A pass never writes S0: see `recurrent_state.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.target.backends import fused
from draftsmith.target.backends.parts import Pass, Recurrence, Tails, Toolbox
from draftsmith.target.recurrent_state import Updates, decay, fold_into

#: Under the root that brings keys and queries to unit length.
UNIT_EPSILON = 1e-6
#: The cost of a solve grows with the square of its rows, so a prompt takes this many at a time.
CHUNK_CELLS = 64


class Cells(NamedTuple):
    """The inputs of the delta rule."""

    probes: Tensor  # [sequences, heads, queries or keys, cells, key size]
    values: Tensor  # [sequences, heads, cells, value size]
    rates: Tensor  # [sequences, heads, cells, 1]
    log_decays: Tensor  # the same


class GatedDeltaNet:
    """A short causal convolution, the gated delta rule, and a gated norm."""

    def __init__(self, layer: Any, layer_type: str, earlier: Sequence[object], tools: Toolbox) -> None:
        """`earlier` are the mixers of the layers before it."""
        module = layer.linear_attn
        self.module = module
        self.epsilon = tools.epsilon
        self.place = sum(isinstance(mixer, GatedDeltaNet) for mixer in earlier)
        self.key_heads: int = module.num_k_heads
        assert tools.state_shape
        self.shape = tools.state_shape
        #: Qwen3-Next orders its projections' outputs by key head, and Qwen3.5 by kind.
        self.interleaved = hasattr(module, "in_proj_qkvz")
        names = ("qkvz", "ba") if self.interleaved else ("qkv", "z", "b", "a")
        self.project = tools.fuse(*(getattr(module, f"in_proj_{name}") for name in names))
        self.out = tools.fuse(module.out_proj)
        self.convolution = module.conv1d.weight.data[:, 0].T.float().contiguous()  # [taps, channels]
        self.decay_rates = -module.A_log.data.float().exp()  # [heads]

    def __call__(self, normed: Tensor, step: Pass) -> Tensor:
        assert step.recurrence and step.tails
        shape = self.shape
        inputs, gates, b, a = self._split(self.project(normed))
        record_rows = step.as_rows(step.tails.input_rows[..., -1])
        mixed = self._convolve(inputs, record_rows, step)

        queries_keys, values = mixed.split([shape.channels - gates.shape[1], gates.shape[1]], dim=1)
        queries_keys = queries_keys.unflatten(1, (2, self.key_heads, shape.key_size))
        queries_keys = queries_keys * torch.rsqrt(queries_keys.square().sum(-1, keepdim=True) + UNIT_EPSILON)
        if self.key_heads < shape.heads:
            queries_keys = queries_keys.repeat_interleave(shape.heads // self.key_heads, dim=2)
        log_decays = self.decay_rates * F.softplus(a.float() + self.module.dt_bias.data)  # [rows, heads]

        def by_head(rows: Tensor) -> Tensor:
            """From `[rows, ..., heads, size]` to `[sequences, heads, ..., cells, size]`."""
            return step.as_cells(rows).movedim(1, -2).movedim(-3, 1)

        records = step.recurrence.states.records
        updates = records.blocks["updates"][self.place].flatten(1, 2)  # [heads, all rows, update]
        earlier = updates.index_select(1, step.tails.earlier_rows.flatten())
        earlier = earlier.unflatten(1, step.tails.earlier_rows.shape).transpose(0, 1)
        cells = Cells(
            by_head(queries_keys).contiguous(),
            by_head(values.unflatten(1, (shape.heads, -1))),
            by_head(b.sigmoid().float()[..., None]),
            by_head(log_decays[..., None]),
        )
        written, outputs = self._run_rule(
            cells, Updates(*earlier.split(shape.update_sizes, dim=-1)), step.recurrence, step.tails
        )
        update = torch.cat([queries_keys[:, 1], step.as_rows(written.transpose(1, 2)), log_decays[..., None]], dim=-1)
        updates.index_copy_(1, record_rows, update.transpose(0, 1))

        outputs = (step.as_rows(outputs.transpose(1, 2)) * shape.key_size**-0.5).to(normed.dtype)
        outputs = fused.rms_norm(outputs, self.module.norm.weight.data, self.epsilon).flatten(1)
        return self.out((outputs * F.silu(gates.float())).to(normed.dtype))

    def _split(self, projected: Tensor) -> Sequence[Tensor]:
        """The convolution's inputs, the output's gates, and the logits of each head's rate and of its decay."""
        shape = self.shape
        value_width = shape.heads * shape.value_size
        if not self.interleaved:
            return projected.split([shape.channels, value_width, shape.heads, shape.heads], dim=1)
        qkvz, ba = projected.split([shape.channels + value_width, 2 * shape.heads], dim=1)
        sizes = [shape.key_size] * 2 + [value_width // self.key_heads] * 2
        *qkv, gates = (part.flatten(1) for part in qkvz.unflatten(1, (self.key_heads, -1)).split(sizes, dim=2))
        b, a = (part.flatten(1) for part in ba.unflatten(1, (self.key_heads, -1)).chunk(2, dim=2))
        return torch.cat(qkv, dim=1), gates, b, a

    def _convolve(self, inputs: Tensor, record_rows: Tensor, step: Pass) -> Tensor:
        """A node's window holds its ancestors and then committed tokens, never its neighbours in the list."""
        assert step.recurrence and step.tails
        recorded = step.recurrence.states.records.blocks["inputs"][self.place].flatten(0, 1)  # [all rows, channels]
        recorded.index_copy_(0, record_rows, inputs)
        windows = F.embedding(step.as_rows(step.tails.input_rows), recorded)  # [rows, taps, channels]
        return F.silu((windows * self.convolution).sum(1))

    def _run_rule(self, cells: Cells, earlier: Updates, recurrence: Recurrence, tails: Tails) -> tuple[Tensor, Tensor]:
        """As `delta_rule`, from each sequence's matrices."""
        matrices = recurrence.states.matrices.blocks["matrices"][self.place]  # [heads, pages, key size, value size]
        pages = recurrence.matrix_pages
        is_long = recurrence.reads_prompts and tails.sees.shape[1] > CHUNK_CELLS
        probes = cells.probes.flatten(2, 3)  # [sequences, heads, 2 * cells, key size]
        if pages is not None and not is_long and (probes.is_cpu or len(pages) == 1):
            # Gathering the matrices first would move each of them three times.
            read = torch.stack([rows @ matrices[:, page] for rows, page in zip(probes, pages, strict=True)])
            return delta_rule(cells, read, earlier, tails.sees)
        gathered = matrices.transpose(0, 1).index_select(0, tails.matrix_pages)
        if is_long:
            return delta_rule_in_chunks(cells, gathered, earlier, tails.sees)
        return delta_rule(cells, probes @ gathered, earlier, tails.sees)


def delta_rule(new: Cells, from_matrices: Tensor, earlier: Updates, sees: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's u and its output, both shaped like its value.

    `from_matrices` is S0^T times the probes, `[sequences, heads, 2 * cells, value size]`.
    `sees` marks each cell's path, `[sequences, cells, earlier + cells]`.
    """
    probes, values, rates, log_decays = new
    earlier_keys, earlier_written, earlier_log_decays = earlier
    cells = values.shape[2]
    from_matrices = from_matrices.unflatten(2, (2, cells))
    on_path = sees[:, None]
    # The rows on a path are in order, so a running sum over them gives the decay up to each.
    so_far = (torch.cat([earlier_log_decays, log_decays], dim=2).mT * on_path).cumsum(-1)
    in_all = so_far[..., -1:]  # [sequences, heads, cells, 1]
    weights = (decay(in_all - so_far) * on_path)[:, :, None]  # [sequences, heads, 1, cells, earlier + cells]

    def scores(keys: Tensor, their_weights: Tensor) -> Tensor:
        return (probes.flatten(2, 3) @ keys.mT).unflatten(2, (2, cells)) * their_weights

    from_earlier = scores(earlier_keys, weights[..., :-cells]).flatten(2, 3) @ earlier_written
    known = torch.addcmul(from_earlier.unflatten(2, (2, cells)), from_matrices, decay(in_all)[:, :, None])
    known_output, predicted = known.unbind(2)
    query_scores, key_scores = scores(probes[:, :, 1], weights[..., -cells:]).unbind(2)  # [.., .., cells, cells]

    written = rates * (values - predicted)
    if cells == 1:
        return written, torch.addcmul(known_output, query_scores, written)
    written = torch.linalg.solve_triangular(rates * key_scores, written, upper=False, unitriangular=True)
    return written, known_output + query_scores @ written


def delta_rule_in_chunks(new: Cells, matrices: Tensor, earlier: Updates, sees: Tensor) -> tuple[Tensor, Tensor]:
    """The same for cells that do not branch, in linear time. It uses up `matrices` `[sequences, heads, key, value]`."""
    results = []
    start = 0  # in the columns of `sees`: the first that is not folded into the matrices
    for first in range(0, sees.shape[1], CHUNK_CELLS):
        chunk = Cells(*(part[..., first : first + CHUNK_CELLS, :] for part in new))
        end = start + earlier.keys.shape[2] + chunk.values.shape[2]
        its_paths = sees[:, first : first + CHUNK_CELLS, start:end]
        written, outputs = delta_rule(chunk, chunk.probes.flatten(2, 3) @ matrices, earlier, its_paths)
        results.append((written, outputs))

        own = Updates(chunk.probes[:, :, 1], written, chunk.log_decays)
        is_token = sees[:, None, -1, start:end, None]  # The last cell sees all but the padding.
        updates = [torch.cat(parts, dim=2) * is_token for parts in zip(earlier, own, strict=True)]
        fold_into(matrices.flatten(0, 1), Updates(*(part.flatten(0, 1) for part in updates)))
        earlier = Updates(*(part[:, :, :0] for part in earlier))
        start = end
    all_written, all_outputs = zip(*results, strict=True)
    return torch.cat(all_written, dim=2), torch.cat(all_outputs, dim=2)
