"""The losses and the sampled softmax, against their definitions."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from draftsmith.data.store import TokenStats
from draftsmith.train import losses
from draftsmith.train.config import LossConfig
from draftsmith.train.softmax import SoftmaxSampler


def by_the_book(term, logits, teacher, kept, labels, weights):
    """Each loss from its definition, over whole distributions. The draft knows the first `kept` tokens."""
    q = logits.softmax(-1)
    true = teacher[:, :kept]
    p = true / true.sum(-1, keepdim=True)
    overlap = torch.minimum(true, q).sum(-1)
    share = torch.exp(-3 * overlap.detach())
    return (
        {
            "soft": F.cross_entropy(logits, p, reduction="none"),
            "hard": F.cross_entropy(logits, labels, reduction="none"),
            "tv": 0.5 * (F.pad(q, (0, teacher.shape[1] - kept)) - teacher).abs().sum(-1),
            "lk_log": -overlap.log(),
            "lk_hybrid": share * (p * (p / q).log()).sum(-1) + (1 - share) * (1 - overlap),
        }[term]
        .mul(weights)[teacher.argmax(-1) < kept]
        .sum()
    )


@pytest.mark.parametrize("term", ["soft", "hard", "tv", "lk_log", "lk_hybrid"])
def test_values_and_gradients_match_the_definitions(term, monkeypatch):
    monkeypatch.setitem(losses.PIECE_LOGITS, "cpu", 1)
    states = torch.randn(150, 6, requires_grad=True)
    matrix = torch.randn(9, 6, requires_grad=True)
    teacher = torch.randn(150, 12).softmax(-1)
    labels, weights = torch.randint(9, (150,)), torch.rand(150)
    probabilities, ids = teacher.sort(descending=True)
    sparse = losses.Teacher(torch.cat([ids.where(ids < 9, -1), labels[:, None]], 1), probabilities, weights)
    ours, _, hits = losses.output_loss(states, matrix, sparse, LossConfig(**{"soft": 0, term: 1}))
    theirs = by_the_book(term, states @ matrix.T, teacher, 9, labels, weights)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(2 * loss, [states, matrix]) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert torch.equal(hits, (states @ matrix.T).argmax(-1) == teacher.argmax(-1))


def test_bfloat16_logits_are_never_widened_and_give_the_same_gradients():
    class Widest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                self.size = max(self.size, result.numel())
            return result

    states, matrix = torch.randn(64, 8, requires_grad=True), torch.randn(500, 8, requires_grad=True)
    teacher = losses.Teacher(torch.randint(500, (64, 5)), torch.randn(64, 4).softmax(-1), torch.ones(64))
    with torch.autocast("cpu", torch.bfloat16), Widest() as widest:
        narrow, _, _ = losses.output_loss(states, matrix, teacher, LossConfig(), torch.zeros(500))
    exact, _, _ = losses.output_loss(states, matrix, teacher, LossConfig())
    assert widest.size == matrix.numel()
    torch.testing.assert_close(narrow, exact, rtol=2e-3, atol=0)
    for ours, theirs in zip(*(torch.autograd.grad(loss, [states, matrix]) for loss in (narrow, exact)), strict=True):
        assert (ours - theirs).norm() < 0.02 * theirs.norm()


def test_no_overlap_at_all_stays_finite():
    states = torch.tensor([[500.0, 0.0]], requires_grad=True)
    teacher = losses.Teacher(torch.tensor([[1, -1, -1]]), torch.tensor([[1.0, 0.0]]), torch.ones(1))
    loss, _, _ = losses.output_loss(states, torch.eye(2), teacher, LossConfig(hard=1, tv=1, lk_log=1, lk_hybrid=1))
    assert loss.isfinite() and torch.autograd.grad(loss, states)[0].isfinite().all()


def test_a_sampled_softmax_covers_the_batch_and_sums_to_the_whole_on_average():
    vocabulary = torch.arange(0, 2000, 2)
    ranked = torch.randperm(2000)
    rare = [token for token in ranked.tolist() if token % 2 == 0][-3:]
    document = TokenStats(torch.tensor([rare[0], 1]), None, torch.tensor(rare[1:]), torch.tensor([0.3, 0.001]))
    draws = [SoftmaxSampler(vocabulary, ranked, 100).draw([document], step) for step in range(200)]
    frequent = [token for token in ranked.tolist() if token % 2 == 0][:100]
    assert set(vocabulary[draws[0].rows[: draws[0].certain]].tolist()) == {*frequent, *rare[:2]}
    unpadded = [draw.rows[draw.offsets.isfinite()] for draw in draws]
    assert all(len(rows.unique()) == len(rows) < 200 for rows in unpadded)
    masses = torch.rand(1000)
    sums = torch.stack([(masses[draw.rows] * draw.offsets.exp()).sum() for draw in draws])
    assert float(sums.mean()) == pytest.approx(float(masses.sum()), rel=0.04)


def test_an_offset_counts_a_row_as_that_many():
    states = torch.randn(20, 6, requires_grad=True)
    matrix = torch.randn(4, 6)
    teacher = losses.Teacher(torch.tensor([[0, 1, 0]] * 20), torch.tensor([[0.8, 0.2]] * 20), torch.ones(20))
    offset = losses.output_loss(states, matrix, teacher, LossConfig(), torch.tensor([1, 1, 1, 3.0]).log())
    repeated = losses.output_loss(states, matrix[[0, 1, 2, 3, 3, 3]], teacher, LossConfig())
    torch.testing.assert_close(offset, repeated)
    torch.testing.assert_close(*(torch.autograd.grad(result[0], states) for result in (offset, repeated)))
