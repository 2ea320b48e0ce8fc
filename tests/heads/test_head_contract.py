"""The contract that every head keeps."""

import json
from dataclasses import replace

import pytest
import torch
from scripted import ByHand, assert_the_kernel_drafts_as_torch_does
from tiny import HEADS, make_head, make_target, reference
from unrolled import document_of, training_logits

import draftsmith
from draftsmith.heads import attention
from draftsmith.heads.folder import load_head, save_head
from draftsmith.train.batches import Collator
from draftsmith.train.objective import unroll

every_head = pytest.mark.parametrize("name", [*HEADS, "gated_head.GatedHead"])


@every_head
@torch.no_grad()
def test_training_logits_equal_stepping_logits(target, name):
    head, document = make_head(target, name), document_of(target, 20)
    trained, tokens = training_logits(head, [document]), document.tokens
    drafter = ByHand(head, target, document)
    for row in (4, 5, 8):
        chances = drafter.begin(row, len(head.vocabulary))
        for depth in range(head.depth):
            if depth:  # The true path runs behind a wrong sibling.
                chances = drafter.expand([1, tokens[row + depth + 1]], [0, min(1, depth - 1)], len(head.vocabulary))
            stepped = torch.tensor([chances[token] for token in head.vocabulary.tolist()]).log()
            # A confidence head scales all chances alike.
            torch.testing.assert_close(stepped.log_softmax(0), trained[row, depth].log_softmax(0), atol=4e-4, rtol=1e-3)
    assert_the_kernel_drafts_as_torch_does(head, target, document)


@every_head
def test_future_features_change_nothing(target, name):
    head, document = make_head(target, name), document_of(target, 20)
    features = document.signals.features.clone()
    features[7:] = torch.randn_like(features[7:])
    changed = replace(document, signals=document.signals._replace(features=features))
    before, after = training_logits(head, [document]), training_logits(head, [changed])
    for depth in range(head.depth):
        torch.testing.assert_close(before[6, depth], after[6, depth])
    assert not torch.allclose(before[7, 0], after[7, 0])


@every_head
def test_packing_and_chunking_change_nothing(target, name, monkeypatch):
    head, first, second = make_head(target, name), document_of(target, 14, 1), document_of(target, 20, 2)
    alone = training_logits(head, [second])
    monkeypatch.setattr(attention, "PIECE_SCORES", 200)
    packed = training_logits(head, [first, second])
    for (row, depth), logits in alone.items():
        torch.testing.assert_close(packed[row + 13, depth], logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["eagle3", "dflash"])
def test_pieces_and_recomputed_scores_give_the_same_gradients(target, name, monkeypatch):
    head = make_head(target, name)
    batch = Collator(list(head.taps), 3, torch.device("cpu")).pack([document_of(target, 30)])

    def gradients():
        loss = sum(state.sin().sum() for state in unroll(head, batch))
        return torch.autograd.grad(loss, list(head.parameters()), materialize_grads=True)

    whole = gradients()
    monkeypatch.setattr(attention, "CPU_PIECE_ROWS", 8)
    monkeypatch.setattr(attention, "KEPT_SCORES", 0)
    torch.testing.assert_close(gradients(), whole, atol=1e-3, rtol=1e-3)


@every_head
def test_a_saved_head_is_unchanged_and_lossless(target, name, tmp_path):
    head, document = make_head(target, name), document_of(target, 20)
    save_head(head, tmp_path / "head")
    loaded = load_head(tmp_path / "head")
    loaded.attach(target.frozen)
    torch.testing.assert_close(training_logits(loaded, [document]), training_logits(head, [document]), atol=0, rtol=0)
    assert not any(torch.equal(t, target.frozen.embedding) for t in loaded.state_dict().values())
    decoder = draftsmith.load(target.model, tmp_path / "head", nodes=24, tokenizer=target.chat.tokenizer)
    assert decoder.generate(document.tokens, 24).tokens == reference(target.model, document.tokens, 24)


def test_a_head_for_other_shapes_is_refused_and_other_weights_warn(target, tmp_path, caplog):
    save_head(make_head(target, "eagle3"), tmp_path / "head")
    with pytest.raises(draftsmith.UserError, match=r"made for llama .width 32.* has width 64"):
        load_head(tmp_path / "head", make_target(hidden_size=64).spec)
    other = make_target("mistral", seed=5)
    draftsmith.load(other.model, tmp_path / "head", nodes=4, tokenizer=other.chat.tokenizer)
    assert "trained for llama, whose weights differ" in caplog.text


def test_damaged_and_newer_heads_are_refused(target, tmp_path):
    save_head(make_head(target, "medusa"), tmp_path / "head")
    weights, config = tmp_path / "head/model.safetensors", tmp_path / "head/config.json"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(draftsmith.UserError, match="damaged"):
        load_head(tmp_path / "head")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    with pytest.raises(draftsmith.UserError, match="Upgrade"):
        load_head(tmp_path / "head")


@pytest.mark.parametrize(
    ("name", "option", "value", "reason"),
    [
        ("eagle3", "steps", 100_000, "at most 128"),
        ("eagle", "steps", 100_000, "at most 128"),
        ("eagle3", "depth", 1_000_000, "at most 128"),
        ("medusa", "depth", 1_000_000, "at most 128"),
        ("eagle3", "num_layers", 1_000_000, "at most 64"),
        ("dflash", "num_layers", 1_000_000, "at most 64"),
        ("dspark", "block_size", 1_000_000, "at most 128"),
        ("hydra", "blocks", 1_000_000, "at most 64"),
        ("dflash", "block_size", 1, "at least 2"),
        ("eagle3", "depth", 2.5, "a whole number"),
        ("eagle3", "shape", {"num_kv_heads": 0}, "at least 1"),
    ],
)
def test_absurd_sizes_are_refused(target, name, option, value, reason):
    with pytest.raises(draftsmith.UserError, match=f"head.{option} must be {reason}"):
        make_head(target, name, **{option: value})
