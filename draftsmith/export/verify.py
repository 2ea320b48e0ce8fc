"""Check that a reloaded export computes what its source does."""

import copy

import torch
from torch import Tensor

from draftsmith.heads.adapters.base import Adapter
from draftsmith.heads.base import Head, TargetOutput
from draftsmith.heads.context import Memory, PackedContext
from draftsmith.heads.layers import DecoderHead
from draftsmith.integrations.base import PrecisionError
from draftsmith.target.spec import SharedEmbeddings

# The relative error that rounding to each precision may cause.
TOLERANCE = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2, "q8_0": 5e-2}
PROBED_POSITIONS = 12


def verify(adapter: Adapter[Head], reloaded: Head, dtype: str) -> None:
    """Draft with both heads from the same made-up context, and refuse the export if they differ."""
    source = adapter.head
    if reloaded.taps == source.taps and torch.equal(reloaded.vocabulary, source.vocabulary):
        pairs = zip(_probe(source, adapter), _probe(reloaded, adapter), strict=True)
        if all((found - expected).norm() <= TOLERANCE[dtype] * expected.norm() for expected, found in pairs):
            return
    advice = "Please report this." if dtype == "float32" else "Try export.dtype=float32."
    raise PrecisionError(f"In {dtype}, the export does not compute what its source does, and was discarded. {advice}")


def _with_matrices(head: Head, matrices: SharedEmbeddings) -> Head:
    """A twin that shares the head's weights, so that the caller's head keeps the matrices that it has."""
    shared = [*head.parameters(), *head.buffers()]
    if hasattr(head, "frozen"):
        shared += [head.frozen.embedding, head.frozen.unembedding]
    twin = copy.deepcopy(head, memo={id(tensor): tensor for tensor in shared})
    twin.may_hold_copies = False  # made-up matrices say nothing about that
    twin.attach(matrices)
    return twin


@torch.no_grad()
def _probe(head: Head, adapter: Adapter[Head]) -> list[Tensor]:
    """The states along one draft, and the logits of each output matrix that the source owns."""
    target = head.target
    length = PROBED_POSITIONS
    rng = torch.Generator().manual_seed(0)
    # Overlapping windows of one vector give every token its own embedding in little memory.
    table = torch.randn(target.vocab_size + target.hidden_size, generator=rng).unfold(0, target.hidden_size, 1)
    head = _with_matrices(head, SharedEmbeddings(table, table))
    # Features of the size that the source was trained on, so that all channels count.
    features = torch.randn(length, len(head.taps), target.hidden_size, generator=rng)
    if isinstance(adapter.head, DecoderHead):  # In EAGLE-1, the embedding's scale comes before the features'.
        features /= adapter.head.input_scale.view(-1, target.hidden_size)[-len(head.taps) :]
    roots = torch.randint(target.vocab_size, (length,), generator=rng)
    drafted = torch.randint(target.vocab_size, (type(adapter)(adapter.head).draft_tokens - 1,), generator=rng)

    memory: Memory = {}
    summaries = head.remember(features, roots, PackedContext(memory, torch.arange(length), [length], [length]))
    context = PackedContext(memory, torch.tensor([length - 1]), [length], [1])
    carry = head.begin(summaries[-1:], roots[-1:], context)
    outputs = []
    for depth, token in enumerate(torch.cat([roots[-1:], drafted])):
        state, carry = head.step(carry, token[None], depth, context)
        outputs.append(state)
        for original, linear in zip(adapter.head.readout(depth), head.readout(depth), strict=True):
            # Where the source borrows the target's matrix, the export may hold the real one, and not the made-up one.
            if not isinstance(original, TargetOutput):
                outputs.append(linear(state[:, -original.in_features :]))
    return outputs
