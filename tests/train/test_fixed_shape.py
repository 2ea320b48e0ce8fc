"""Batches of one shape, and the graph that is compiled for them."""

import functools
from dataclasses import replace

import pytest
import torch
from standin import dense_flex_attention
from tiny import make_head
from torch._dynamo.testing import CompileCounterWithBackend
from unrolled import document_of

from draftsmith.data.shards import Entry
from draftsmith.heads import flex
from draftsmith.train.batches import Collator
from draftsmith.train.compiled import CompiledStates
from draftsmith.train.config import LossConfig
from draftsmith.train.objective import Objective, unroll

CPU = torch.device("cpu")


def loss_and_gradients(objective, batch):
    loss, tallies = objective(batch)
    return loss, tallies, torch.autograd.grad(loss, list(objective.parameters()), materialize_grads=True)


def answer_after(target, prompt, length, seed=0):
    return replace(document_of(target, length, seed), loss_mask=[False] * prompt + [True] * (length - prompt))


def test_positions_are_skipped_inside_the_prompt_and_no_row_sees_ahead_for_it(target):
    head = make_head(target, "eagle3")
    document = answer_after(target, 100, 110)
    collator = Collator(list(head.taps), 2, CPU, position_skip=300)
    batches = [collator.pack([document], str(seed)) for seed in range(20)]
    gaps = [int(batch.skips[-1]) for batch in batches]
    assert min(gaps) == 0 and 200 < max(gaps) < 300
    for batch, gap in zip(batches, gaps, strict=True):
        assert not batch.skips[:20].any() and (batch.skips[60:] == gap).all()

    batch = batches[gaps.index(max(gaps))]
    states, _ = unroll(head, batch)
    unskipped, _ = unroll(head, replace(batch, skips=0 * batch.skips))
    assert not torch.allclose(states, unskipped, atol=1e-3)
    # Attention tells only distances, and its mask no skips.
    all_moved, _ = unroll(head, replace(batch, skips=0 * batch.skips + 300))
    torch.testing.assert_close(all_moved, unskipped, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["eagle3", "dspark", "hydra"])
def test_padding_changes_nothing(name, target):
    head = make_head(target, name)
    objective = Objective(head, LossConfig(features=1))
    documents = [document_of(target, 30), document_of(target, 5, seed=1)]
    collators = [Collator(list(head.taps), 3, CPU, depth_keep=0.5, multiple=multiple) for multiple in (1, 32)]
    plain, padded = (loss_and_gradients(objective, collator.pack(documents)) for collator in collators)
    torch.testing.assert_close(plain, padded, atol=1e-4, rtol=1e-4)


def test_survival_weighs_a_draft_by_the_overlap_of_the_one_before(target):
    head = make_head(target, "eagle3", vocab_size=None)
    batch = Collator(list(head.taps), 2, CPU).pack([document_of(target, 30)])
    _, (weights, _, _) = Objective(head, LossConfig(survival=1, depth_decay=1))(batch)
    batch.levels[0].weights[-1] = 0  # This draft has no second label.
    missed, _ = Objective(head, LossConfig(soft=0, tv=1, depth_weights=[1, 0]))(batch)
    assert weights.tolist() == pytest.approx([26, 25 - missed.item()], abs=1e-4) and weights[1] > 0.01


def test_a_share_above_one_takes_no_more_room_than_all_positions():
    collator = Collator([0], 2, CPU, anchor_share=50, depth_keep=2)
    collator.fix_shape([[Entry(0, 0, 200, 196, "")]])
    assert collator.shape == [199, 196, 196]


def test_one_graph_serves_all_batches_that_fit_and_a_larger_one_runs_without(target, monkeypatch):
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    monkeypatch.setattr(flex, "flex_attention", dense_flex_attention)
    head = make_head(target, "eagle3")
    collator = Collator(list(head.taps), 2, CPU, depth_keep=0.5, multiple=flex.BLOCK, position_skip=300)
    collator.fix_shape([[Entry(0, 0, 200, 196, "")], [Entry(1, 0, 150, 146, "")]])
    assert collator.shape == [256, 256, 128]

    plain, fused = Objective(head, LossConfig()), Objective(head, LossConfig())
    fused.states_of = compiled = CompiledStates(collator.shape)
    for lengths, fits in (([90, 100], True), ([20], True), ([40, 9, 70], True), ([200, 100], False)):
        batch = collator.pack([answer_after(target, length // 2, length, seed) for seed, length in enumerate(lengths)])
        assert compiled.fits(batch) == fits
        results = [loss_and_gradients(objective, batch) for objective in (plain, fused)]
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    batch = collator.pack([document_of(target, 50)])
    assert compiled.compare(head, batch) is None and counter.frame_count == 1

    monkeypatch.setattr(compiled, "_graph", lambda *arguments: [state * 1.5 for state in plain.states_of(head, batch)])
    assert "differ by" in compiled.compare(head, batch)
