"""Each family against transformers: hybrids, mixtures of experts, Gemma, gpt-oss, and those that verify chains."""

import functools
import random

import numpy as np
import pytest
import torch
from scripted import Oracle, greedy, make_engine
from tiny import DELTA_NET, make_model, make_target, make_tokenizer, reference, save_model, target_of

import draftsmith
from draftsmith.ops.batch import ForwardBatch, Layout
from draftsmith.ops.kv_cache import KVCache
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.proposer import Proposer
from draftsmith.target.backends import generic, parts
from draftsmith.target.backends.families import FAMILIES, LLAMA_FAMILY
from draftsmith.target.runner import StaticRunner

# Qwen-VL's text models exist only beside their towers, so test_vision.py has those.
NATIVE = [kind for kind in FAMILIES if kind not in LLAMA_FAMILY and "_vl_" not in kind]
#: The kernel takes these only if their sizes suit it.
IN_KERNEL = ["gemma2", "gemma3_text", "qwen3_5_text"]
KERNEL_SIZES = DELTA_NET | {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
NATIVE += [f"{kind} in the kernel" for kind in IN_KERNEL]
CHAINS = ["lfm2", "mamba2", "falcon_h1", "gpt_neo"]


def tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


@functools.cache
@torch.no_grad()
def family(kind):
    """Norms and scales are random too, and the recurrent layers forget slowly, so that nothing hides a mistake."""
    kind, in_kernel, _ = kind.partition(" in the kernel")
    model = make_model(kind, **KERNEL_SIZES if in_kernel and kind == "qwen3_5_text" else {})
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.uniform_(-5, 0)
        elif tensor.ndim == 1 and tensor.is_floating_point():
            tensor.add_(0.2 * torch.randn_like(tensor))
    model.generation_config.eos_token_id = None
    target = target_of(model, "auto" if in_kernel else "eager", name=kind)
    assert ("CPU kernel" in target.runtime) == bool(in_kernel)
    return target


def path_to(node, parents):
    return [] if node < 0 else [*path_to(parents[node], parents), node]


def assert_plain(model, text, logits, features):
    expected = model(torch.tensor([text]), output_hidden_states=True)
    torch.testing.assert_close(logits, expected.logits[0, -1], atol=5e-4, rtol=1e-3)
    torch.testing.assert_close(features[0], expected.hidden_states[2][0, -1], atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", NATIVE)
@torch.inference_mode()
def test_every_node_of_a_ragged_batch_equals_a_plain_pass_over_its_path(kind):
    target = family(kind)
    assert target.runtime.startswith("native")
    runner = StaticRunner(target.backend, (2,), [100, 100], nodes=7)
    texts = [tokens(1, 0), tokens(91, 1)]
    runner.prefill(texts)
    trees = [[-1, 0, 0, 2], [-1, 0, 0, 1, 2, 4, 5]]
    sizes = np.array([4, 7])
    for round_ in range(2):  # the second follows a path that was committed from behind rejected nodes
        drafts = [tokens(len(tree), round_) for tree in trees]
        layout = Layout(np.arange(2), runner.block_tables, np.array([*map(len, texts)]), sizes, sizes, sizes)
        batch = ForwardBatch(layout, torch.tensor(drafts[0] + drafts[1]), torch.tensor([trees[0] + [0] * 3, trees[1]]))
        rows = zip(*runner.run(batch), strict=True)
        kept = []
        for text, draft, tree in zip(texts, drafts, trees, strict=True):
            for node in range(len(tree)):
                assert_plain(target.model, text + [draft[step] for step in path_to(node, tree)], *next(rows))
            path = path_to(len(tree) - 1, tree)
            text += [draft[node] for node in path]
            kept += [node in path for node in range(len(tree))]
        runner.commit(layout, np.array(kept))


def decode_together(target, prompts, count, engine=None):
    engine = engine or make_engine(target)
    sequences = [greedy(prompt, count) for prompt in prompts]
    list(engine.run(sequences))
    return sequences


@pytest.mark.parametrize("kind", NATIVE + CHAINS)
def test_greedy_output_is_that_of_generate_alone_and_in_a_batch(kind, caplog):
    target = family(kind)
    prompts = [tokens(3, 0), tokens(20, 1), tokens(20, 1)[:12] + tokens(5, 2)]
    expected = [prompt + reference(target.model, prompt, 24) for prompt in prompts]
    assert target.backend.verifies_trees == (kind in NATIVE)
    # The drafts are right for one sequence but for every fifth token, and wrong for the others.
    drafts = [0 if index % 5 == 4 else token for index, token in enumerate(expected[1])]
    for chosen in ([1], [0, 1, 2]):
        proposer = Proposer([Oracle(drafts)], TreeConfig(6), chains=not target.backend.verifies_trees)
        sequences = decode_together(target, [prompts[index] for index in chosen], 24, make_engine(target, proposer))
        assert [sequence.tokens for sequence in sequences] == [expected[index] for index in chosen]
    assert "failed" not in caplog.text


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "gemma4_unified_text"])
def test_a_quantised_model_of_another_family_still_verifies_trees(kind, tmp_path):
    folder = save_model(tmp_path, kind, initializer_range=0.05)
    decoder = draftsmith.load(folder, lookup=True, nodes=6, dtype="float32", quantization="int8")
    assert decoder._target.runtime == "native, int8"
    assert len(decoder.generate(tokens(9, 0) * 2, 4).tokens) == 4


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_text in the kernel"])
@torch.inference_mode()
def test_a_hybrid_grows_a_tree_level_by_level(kind):
    target = family(kind)
    runner = StaticRunner(target.backend, (2,), [30], nodes=5)
    text = tokens(30, 0)
    runner.prefill([text])
    runner.verify([[1, 2, 3]], [-1, -1, 0], path=[])
    second_level = Layout(np.arange(1), runner.block_tables, *np.array([[33], [2], [2], [5]]))
    logits, features = runner.run(ForwardBatch(second_level, torch.tensor([4, 5]), torch.tensor([[-1, -1, 0, 2, 1]])))
    assert_plain(target.model, [*text, 1, 3, 4], logits[0], features[0])
    assert_plain(target.model, [*text, 2, 5], logits[1], features[1])


@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_text in the kernel"])
def test_a_hybrid_reuses_a_chat_up_to_its_answer_or_its_prompt_and_learns_a_shared_start(kind):
    target = family(kind)
    engine = make_engine(target, cached_sequences=2)

    def cached(prompt):
        (sequence,) = decode_together(target, [prompt], 36, engine)
        assert sequence.tokens == prompt + reference(target.model, prompt, 36)
        return sequence

    first = cached(tokens(90, 0))
    assert cached(first.tokens + tokens(5, 1)).cached_tokens == len(first.tokens) - 1
    # The template drops the answer's reasoning, with the tokens that opened it.
    assert cached(first.tokens[:86] + tokens(9, 2)).cached_tokens == 85
    assert cached(first.tokens[:40] + tokens(30, 3)).cached_tokens == 0
    assert cached(first.tokens[:40] + tokens(30, 4)).cached_tokens == 39


def test_the_self_check_reaches_past_the_first_block(monkeypatch, caplog):
    table = KVCache.table
    monkeypatch.setattr(KVCache, "table", lambda cache, blocks: table(cache, blocks[:, :1].expand_as(blocks)))
    assert not make_target("llama", "eager").backend.verifies_trees and "native runtime failed its check" in caplog.text


def test_the_self_check_reaches_past_a_long_window(monkeypatch, caplog):
    monkeypatch.setattr(generic, "layer_windows", lambda config: [None] * config.num_hidden_layers)
    target = make_target("mistral", "generic", sliding_window=300)
    assert "generic runtime failed its check" in caplog.text and not target.backend.verifies_trees
    assert target.model.config.sliding_window == 300


def test_the_check_of_packed_weights_reaches_past_a_long_window(tmp_path, monkeypatch, caplog):
    folder = save_model(tmp_path, "mistral", sliding_window=300)
    assert draftsmith.load(folder, dtype="float32")._target.runtime == "native (CPU kernel)"
    monkeypatch.setattr(parts, "layer_windows", lambda config: [None] * config.num_hidden_layers)
    assert draftsmith.load(folder, dtype="float32")._target.runtime == "native"
    assert "failed its check" in caplog.text


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 8.0},
        {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "factor": 4.0},
    ],
)
def test_a_length_dependent_rope_never_changes_under_a_batch(rope):
    """The long sequence stops where its frequencies would change, and with them those of the short one."""
    dynamic = rope["rope_type"] == "dynamic"
    rope = rope | {"rope_theta": 1e4} | ({} if dynamic else {"original_max_position_embeddings": 32})
    model = make_model("llama", rope_parameters=rope, max_position_embeddings=32 if dynamic else 128, eos_token_id=None)
    decoder = draftsmith.load(model, lookup=True, nodes=8, tokenizer=make_tokenizer())
    short, long = decoder.generate_batch([tokens(4, 0), tokens(5, 1) * 5], max_new_tokens=20)
    assert short.tokens == reference(model, tokens(4, 0), 20)
    assert long.tokens == reference(model, tokens(5, 1) * 5, 8)
