"""The Gated DeltaNet mixer of Qwen3.5 and Qwen3-Next, on trees and batches, with no state for each node.

For each head, a token with key k, value v, query q, rate beta and log decay g does this to a matrix S:

    S <- exp(g) S        u = beta (v - S^T k)        S <- S + k u^T        out = S^T q

Unrolled along the path that leads to row i, from a matrix S0 that no row of the path is in, that is

    u_i   = beta_i (v_i - w_i S0^T k_i - sum over the rows j before i of w_ij (k_j . k_i) u_j)
    out_i =               w_i S0^T q_i + sum over the rows j up to i  of w_ij (k_j . q_i) u_j

where w_ij is the decay after j up to i, and w_i is that of the whole path. Parents come before their children, so the
first line is one triangular solve. It is the chunkwise form of the delta rule, with a tree's mask for the causal one.
A pass never writes S0: see `ops/recurrent_state.py`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from draftsmith.ops.attention import PaddedShape, PagedAttention, repeat_last
from draftsmith.ops.batch import Layout
from draftsmith.ops.recurrent_state import BLANK_SLOT, StateCache, StateShape, Updates, decay, fold_into
from draftsmith.target.backends.fused import fuse_in_place, rms_norm

#: Under the root that brings keys and queries to unit length.
UNIT_EPSILON = 1e-6
#: The cost of a solve grows with the square of its rows, so a prompt takes this many at a time.
CHUNK_TOKENS = 64


class DeltaInputs(NamedTuple):
    """The inputs of the delta rule."""

    probes: Tensor  # [sequences, heads, queries or keys, tokens, key size]
    values: Tensor  # [sequences, heads, tokens, value size]
    rates: Tensor  # [sequences, heads, tokens, 1]
    log_decays: Tensor  # the same


def state_metadata(cache: StateCache, layout: Layout, shape: PaddedShape, step: int) -> list[Tensor]:
    """What `Recurrence` takes, on the host. The earlier updates are padded to a multiple of `step`."""
    sequences = repeat_last(len(layout), shape.sequences)
    table = cache.table(layout)[sequences]
    layout = layout.select(sequences)
    folded = cache.folded[layout.indices, None]
    earlier = layout.starts[:, None] - folded
    width = max(1, int(earlier.max()))
    places = np.arange(width + -width % step)
    earlier_slots = np.where(places < earlier, table[:, places.clip(max=table.shape[1] - 1)], BLANK_SLOT)
    queries = earlier + np.minimum(np.arange(shape.queries), layout.counts[:, None] - 1)
    query_slots = np.take_along_axis(table, queries, axis=1)
    return [torch.from_numpy(array) for array in (layout.indices, folded, earlier_slots, query_slots)]


class Recurrence:
    """What the recurrent layers of one pass share: where its states lie, and each query's path as attention sees it."""

    def __init__(
        self, cache: StateCache, attention: PagedAttention, metadata: Sequence[Tensor], states_on_host: list[int] | None
    ) -> None:
        self.cache = cache
        self.attention = attention
        # [sequences], [sequences, 1], [sequences, updates pending from before this pass] and [sequences, queries]
        self.states, folded, self.earlier_slots, query_slots = metadata
        #: `states`, unless the pass is to be captured.
        self.states_on_host = states_on_host

        columns = attention.metadata.columns
        earlier_columns = folded + torch.arange(self.earlier_slots.shape[1], device=columns.device)
        is_token = torch.cat([self.earlier_slots != BLANK_SLOT, columns.diff(prepend=columns[:, :1] - 1) > 0], dim=1)
        #: `[sequences, queries, earlier + queries]`: the path that ends with each query. Padding is on none.
        self.sees = attention.sees_columns(torch.cat([earlier_columns, columns], dim=1)) & is_token[:, None]

        # Before a sequence's first token no step matches, and the convolution reads the blank slot's zeros.
        steps_back = self.sees.flip(2).cumsum(2).flip(2) * self.sees  # 1 for the query itself
        is_input = steps_back[..., None] == torch.arange(cache.shape.taps, 0, -1, device=columns.device)
        slots = torch.cat([self.earlier_slots, query_slots], dim=1)
        #: `[rows, taps]`: the end of that path, which the convolution reads.
        self.input_slots = attention.as_rows((is_input * slots[:, None, :, None]).sum(2))


class GatedDeltaNet:
    """A short causal convolution, the gated delta rule, and a gated norm."""

    def __init__(self, module: Any, earlier: Sequence[object], epsilon: float) -> None:
        """`earlier` are the mixers of the layers before it."""
        self.module = module
        self.epsilon = epsilon
        self.place = sum(isinstance(mixer, GatedDeltaNet) for mixer in earlier)
        self.key_heads: int = module.num_k_heads
        #: Qwen3-Next orders its projections' outputs by key head, and Qwen3.5 by kind.
        self.interleaved = hasattr(module, "in_proj_qkvz")
        names = ("qkvz", "ba") if self.interleaved else ("qkv", "z", "b", "a")
        self.project = fuse_in_place(*(getattr(module, f"in_proj_{name}") for name in names))
        self.out = fuse_in_place(module.out_proj)
        self.convolution = module.conv1d.weight.data[:, 0].T.float().contiguous()  # [taps, channels]
        self.decay_rates = -module.A_log.data.float().exp()  # [heads]

    def __call__(self, normed: Tensor, recurrence: Recurrence) -> Tensor:
        attention, shape = recurrence.attention, recurrence.cache.shape
        inputs, gates, b, a = self._split(self.project(normed), shape)
        mixed = self._convolve(inputs, recurrence)

        queries_keys, values = mixed.split([shape.channels - gates.shape[1], gates.shape[1]], dim=1)
        queries_keys = queries_keys.unflatten(1, (2, self.key_heads, shape.key_size))
        queries_keys = queries_keys * torch.rsqrt(queries_keys.square().sum(-1, keepdim=True) + UNIT_EPSILON)
        if self.key_heads < shape.heads:
            queries_keys = queries_keys.repeat_interleave(shape.heads // self.key_heads, dim=2)
        log_decays = self.decay_rates * F.softplus(a.float() + self.module.dt_bias.data)  # [rows, heads]

        def by_head(rows: Tensor) -> Tensor:
            """From `[rows, ..., heads, size]` to `[sequences, heads, ..., tokens, size]`."""
            return attention.as_padded(rows).movedim(1, -2).movedim(-3, 1)

        updates = recurrence.cache.updates[self.place]  # [heads, slots, update]
        earlier_slots = recurrence.earlier_slots
        earlier = updates.index_select(1, earlier_slots.flatten()).unflatten(1, earlier_slots.shape).transpose(0, 1)
        new = DeltaInputs(
            by_head(queries_keys).contiguous(),
            by_head(values.unflatten(1, (shape.heads, -1))),
            by_head(b.sigmoid().float()[..., None]),
            by_head(log_decays[..., None]),
        )
        results = self._run_rule(new, Updates(*earlier.split(shape.update_sizes, dim=-1)), recurrence)
        written, outputs = (attention.as_rows(result.transpose(1, 2)) for result in results)  # [rows, heads, size]
        update = torch.cat([queries_keys[:, 1], written, log_decays[..., None]], dim=-1)
        updates.index_copy_(1, recurrence.input_slots[:, -1], update.transpose(0, 1))

        outputs = (outputs * shape.key_size**-0.5).to(normed.dtype)
        outputs = rms_norm(outputs, self.module.norm.weight.data, self.epsilon).flatten(1)
        return self.out((outputs * F.silu(gates.float())).to(normed.dtype))

    def _split(self, projected: Tensor, shape: StateShape) -> Sequence[Tensor]:
        """The convolution's inputs, the output's gates, and the logits of each head's rate and of its decay."""
        value_width = shape.heads * shape.value_size
        if not self.interleaved:
            return projected.split([shape.channels, value_width, shape.heads, shape.heads], dim=1)
        qkvz, ba = projected.split([shape.channels + value_width, 2 * shape.heads], dim=1)
        sizes = [shape.key_size] * 2 + [value_width // self.key_heads] * 2
        *qkv, gates = (part.flatten(1) for part in qkvz.unflatten(1, (self.key_heads, -1)).split(sizes, dim=2))
        b, a = (part.flatten(1) for part in ba.unflatten(1, (self.key_heads, -1)).chunk(2, dim=2))
        return torch.cat(qkv, dim=1), gates, b, a

    def _convolve(self, inputs: Tensor, recurrence: Recurrence) -> Tensor:
        """A node's window holds its ancestors and then committed tokens, never its neighbours in the list."""
        cached = recurrence.cache.inputs[self.place]  # [slots, channels]
        cached.index_copy_(0, recurrence.input_slots[:, -1], inputs)
        windows = F.embedding(recurrence.input_slots, cached)  # [rows, taps, channels]
        return F.silu((windows * self.convolution).sum(1))

    def _run_rule(self, new: DeltaInputs, earlier: Updates, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        """As `delta_rule`, from each sequence's matrices."""
        matrices = recurrence.cache.matrices[:, self.place]  # [states, heads, key size, value size]
        states = recurrence.states_on_host
        is_long = recurrence.attention.metadata.parents is None and recurrence.sees.shape[1] > CHUNK_TOKENS
        probes = new.probes.flatten(2, 3)  # [sequences, heads, 2 * tokens, key size]
        if states is not None and not is_long and (probes.is_cpu or len(states) == 1):
            # Gathering the matrices first would move each of them three times.
            read = torch.stack([rows @ matrices[state] for rows, state in zip(probes, states, strict=True)])
            return delta_rule(new, read, earlier, recurrence.sees)
        gathered = matrices.index_select(0, recurrence.states)
        if is_long:
            return delta_rule_in_chunks(new, gathered, earlier, recurrence.sees)
        return delta_rule(new, probes @ gathered, earlier, recurrence.sees)


def delta_rule(new: DeltaInputs, from_matrices: Tensor, earlier: Updates, sees: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's u and its output, both shaped like its value.

    `from_matrices` is S0^T times the probes, `[sequences, heads, 2 * tokens, value size]`.
    `sees` marks each token's path, `[sequences, tokens, earlier + tokens]`.
    """
    probes, values, rates, log_decays = new
    earlier_keys, earlier_written, earlier_log_decays = earlier
    tokens = values.shape[2]
    from_matrices = from_matrices.unflatten(2, (2, tokens))
    on_path = sees[:, None]
    # The rows on a path are in order, so a running sum over them gives the decay up to each.
    so_far = (torch.cat([earlier_log_decays, log_decays], dim=2).mT * on_path).cumsum(-1)
    in_all = so_far[..., -1:]  # [sequences, heads, tokens, 1]
    weights = (decay(in_all - so_far) * on_path)[:, :, None]  # [sequences, heads, 1, tokens, earlier + tokens]

    def scores(keys: Tensor, their_weights: Tensor) -> Tensor:
        return (probes.flatten(2, 3) @ keys.mT).unflatten(2, (2, tokens)) * their_weights

    from_earlier = scores(earlier_keys, weights[..., :-tokens]).flatten(2, 3) @ earlier_written
    known = torch.addcmul(from_earlier.unflatten(2, (2, tokens)), from_matrices, decay(in_all)[:, :, None])
    known_output, predicted = known.unbind(2)
    query_scores, key_scores = scores(probes[:, :, 1], weights[..., -tokens:]).unbind(2)  # [.., .., tokens, tokens]

    written = rates * (values - predicted)
    if tokens == 1:
        return written, torch.addcmul(known_output, query_scores, written)
    written = torch.linalg.solve_triangular(rates * key_scores, written, upper=False, unitriangular=True)
    return written, known_output + query_scores @ written


def delta_rule_in_chunks(new: DeltaInputs, matrices: Tensor, earlier: Updates, sees: Tensor) -> tuple[Tensor, Tensor]:
    """The same for a text without branches, in linear time. It uses up `matrices` `[sequences, heads, key, value]`."""
    results = []
    start = 0  # in the columns of `sees`: the first that is not folded into the matrices
    for first in range(0, sees.shape[1], CHUNK_TOKENS):
        chunk = DeltaInputs(*(part[..., first : first + CHUNK_TOKENS, :] for part in new))
        end = start + earlier.keys.shape[2] + chunk.values.shape[2]
        its_paths = sees[:, first : first + CHUNK_TOKENS, start:end]
        written, outputs = delta_rule(chunk, chunk.probes.flatten(2, 3) @ matrices, earlier, its_paths)
        results.append((written, outputs))

        own = Updates(chunk.probes[:, :, 1], written, chunk.log_decays)
        is_token = sees[:, None, -1, start:end, None]  # The last token sees all but the padding.
        updates = [torch.cat(parts, dim=2) * is_token for parts in zip(earlier, own, strict=True)]
        fold_into(matrices.flatten(0, 1), Updates(*(part.flatten(0, 1) for part in updates)))
        earlier = Updates(*(part[:, :, :0] for part in earlier))
        start = end
    all_written, all_outputs = zip(*results, strict=True)
    return torch.cat(all_written, dim=2), torch.cat(all_outputs, dim=2)
