"""The GPU kernels against torch. Without a GPU they run in Triton's interpreter, which shows no races."""

import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scripted import Oracle, decode, greedy
from tiny import make_model, reference, save_model, target_of

import draftsmith
from draftsmith.errors import UserError
from draftsmith.kernel.quantise import quantise
from draftsmith.ops.attention import (
    AttentionMetadata,
    AttentionOptions,
    PaddedShape,
    PagedAttention,
    attention_metadata,
)
from draftsmith.ops.batch import Layout, blocks_for
from draftsmith.ops.kv_cache import CacheSize, KVCache
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.proposer import Proposer
from draftsmith.target.backends import fused
from draftsmith.target.runner import StaticRunner

pytest.importorskip("triton")
from draftsmith.ops.triton.attention import TritonAttention
from draftsmith.ops.triton.linear import Fp8Linear, GroupedLinear
from draftsmith.ops.triton.operators import TritonOperators

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HALVES = [torch.float16, torch.bfloat16]
needs_fp8 = pytest.mark.skipif(DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no FP8")
#: Heads, key heads, head size, type, and the options. Tiles have 16 to 64 keys, and there are 16 splits.
LAYERS = {
    "llama": (4, 1, 128, torch.float16, {}),
    "seven to one, with a window": (7, 1, 64, torch.float32, {"window": 70}),
    "ungrouped, with sinks": (2, 2, 80, torch.float16, {"sinks": [1.5, -1.0], "window": 5}),
    "wide, with a soft cap": (2, 1, 256, torch.float32, {"cap": 2.0, "scale": 0.2}),
    "more heads than a tile": (40, 1, 16, torch.float32, {}),
}


@pytest.fixture(autouse=True)
def rows_round_alike(monkeypatch):
    """As in a GPU's matrix unit. The interpreter's products are NumPy's, whose BLAS rounds a row by its place."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: np.einsum("ik,kj", a.astype(dtype), b.astype(dtype)))


def random_parents(rng, size):
    return [-1, *(rng.choice([node - 1, node - 1, rng.randrange(node)]) for node in range(1, size))]


class Layer:
    """A cache whose blocks and slots are shuffled, and whose unused slots hold NaN."""

    def __init__(self, name, lengths, dtype=None):
        self.heads, self.kv_heads, self.size, self.dtype, options = LAYERS[name]
        self.dtype = dtype or self.dtype
        sinks = options.get("sinks") and torch.tensor(options["sinks"]).to(DEVICE, self.dtype)
        self.options = AttentionOptions(**options | {"sinks": sinks})
        blocks = blocks_for(max(lengths) + 64)
        self.tables = torch.randperm(len(lengths) * blocks).view(len(lengths), blocks).numpy()
        self.cache = KVCache(CacheSize(len(lengths), self.tables.size), DEVICE)
        self.cache.slots = torch.randperm(self.cache.slots.numel()).view_as(self.cache.slots).to(DEVICE)
        table = self.cache.table(torch.from_numpy(self.tables).to(DEVICE))
        for kind in ("keys", "values"):
            self.cache.buffer.tensor((0, kind), like=self.random(1)[:, : self.kv_heads]).fill_(torch.nan)
            for slots, length in zip(table, lengths, strict=True):
                self.cache.buffer.write((0, kind), slots[:length], self.random(length)[:, : self.kv_heads])

    def random(self, rows):
        """Queries, keys and values, as one product gives them."""
        return torch.randn(rows, self.heads + 2 * self.kv_heads, self.size).to(DEVICE, self.dtype)

    def attend(self, kind, heads, starts, counts, parents=None, sizes=None, spare=0):
        """With `spare` sequences, queries and rows of padding."""
        starts, counts = np.array(starts), np.array(counts)
        layout = Layout(np.arange(len(starts)), self.tables, starts, counts, counts, np.array(sizes or 0 * counts))
        shape = PaddedShape(*(size + spare for size in PaddedShape.around(layout)))
        if parents:
            width = max(map(len, parents))
            parents = torch.tensor([one + [-1] * (width - len(one)) for one in parents + parents[-1:] * spare])
        metadata = attention_metadata(layout, parents, shape)
        metadata = metadata._make(part if part is None else part.to(DEVICE) for part in metadata)
        attention = kind(self.cache, metadata, shape.columns)
        heads = torch.cat([heads, *[heads[-1:]] * spare])
        queries, keys, values = heads.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        attention.store(0, keys, values)
        return attention.attend(0, queries[:, None], self.options)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("batch", ["steps", "trees", "prompts"])
def test_a_ragged_batch_equals_torch(name, batch):
    rng = random.Random(name + batch)
    starts = [rng.choice([0, 1]), rng.choice([29, 61]), 1030 if name == "llama" else rng.choice([127, 270])]
    counts = {"steps": [1, 1, 1], "trees": [1, 13, 6], "prompts": [37, 20, 3]}[batch]
    trees = {}
    if batch == "trees":  # The first is a chunk of a prompt. The last tree has earlier nodes, as a draft model's does.
        trees = {"parents": [[-1], random_parents(rng, 13), random_parents(rng, 11)], "sizes": [0, 13, 11]}
    layer = Layer(name, starts)
    heads = layer.random(sum(counts))
    found, expected = (
        layer.attend(kind, heads, starts, counts, **trees, spare=batch != "prompts")
        for kind in (TritonAttention, PagedAttention)
    )
    tolerance = 1e-4 if layer.dtype == torch.float32 else 5e-3
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("start", [0, 70])
def test_a_chunk_of_one_prompt_takes_torchs_causal_attention(start, monkeypatch):
    monkeypatch.delattr(TritonAttention, "_launch")
    layer = Layer("llama", [start])
    heads = layer.random(37)
    found, expected = (layer.attend(kind, heads, [start], [37]) for kind in (TritonAttention, PagedAttention))
    torch.testing.assert_close(found, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(
    ("name", "start", "dtype"),
    [
        ("llama", 1015, torch.bfloat16),
        ("seven to one, with a window", 120, torch.float16),
        ("ungrouped, with sinks", 60, torch.float32),
    ],
)
def test_attention_at_a_node_has_the_bits_of_a_plain_step(name, start, dtype):
    parents = [-1, 0, 0, 1, 2, 2, *range(5, 20), 3]
    path = [0, 2, 5, *range(6, 21)]
    layer = Layer(name, [start], dtype)
    heads = layer.random(len(parents))
    in_tree = layer.attend(TritonAttention, heads, [start], [len(parents)], [parents], [len(parents)])
    for depth, node in enumerate(path):
        assert layer.attend(TritonAttention, heads[node, None], [start + depth], [1]).equal(in_tree[node, None])


@pytest.mark.parametrize(
    ("per_row", "own_keys", "options"),
    [(1, 0, {}), (1, 3, {"window": 1}), (5, 5, {"window": 40}), (5, 5, {"causal": True})],
)
def test_a_heads_rows_see_their_own_keys_as_in_torch(per_row, own_keys, options):
    layer = Layer("seven to one, with a window", [1, 150])
    columns = torch.tensor([[0], [149]], device=DEVICE).expand(-1, 3)
    metadata = AttentionMetadata(torch.from_numpy(layer.tables).to(DEVICE), columns)
    queries = layer.random(6 * per_row)[:, : layer.heads].unflatten(0, (6, -1))
    own = layer.random(12 * own_keys)[:, : layer.kv_heads].unflatten(0, (6, 2, -1)) if own_keys else None
    found, expected = (
        kind(layer.cache, metadata).attend(0, queries, AttentionOptions(offset=1, **options), own)
        for kind in (TritonAttention, PagedAttention)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_the_small_operators_equal_torch(dtype):
    def random(*shape):
        return torch.randn(shape).to(DEVICE, dtype)

    cases = [
        ("add_and_norm", (random(70, 96), random(70, 96), random(96), 1e-3)),
        ("add_and_norm", (random(2, 5000), random(2, 5000), random(5000).float(), 1e-3)),
        ("rotate", (random(9, 7, 80), random(9, 2, 80), 5, None, 1e-3)),
        ("rotate", (random(9, 7, 80), random(9, 2, 20), 5, random(5, 80), 1e-3)),
        ("swiglu", (random(50, 200),)),
        ("geglu", (random(50, 200),)),
    ]
    tolerance = 20 * torch.finfo(dtype).eps
    for name, arguments in cases:
        found, expected = (getattr(owner, name)(*arguments) for owner in (TritonOperators(), fused))
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def triton_target(kind, dtype=torch.float32, layers=2):
    types = {"layer_types": make_model(kind).config.layer_types[:layers]} if kind != "llama" else {}
    model = make_model(kind, num_hidden_layers=layers, **types)
    target = target_of(model.to(DEVICE, dtype), "triton")
    assert target.runtime == "native (Triton)"
    return target


@pytest.mark.parametrize("kind", ["qwen3", "gemma2", "gpt_oss", "qwen3_5_text", "gemma4_text"])
def test_each_kind_of_layer_passes_the_check_against_transformers(kind):
    triton_target(kind, layers=4 if kind == "gemma4_text" else 2)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_nodes_logits_have_the_bits_of_a_plain_step(dtype):
    target = triton_target("llama", dtype)
    prompt, tokens = list(range(3, 64)), list(range(100, 124))
    parents = random_parents(random.Random(0), len(tokens))
    path = [len(tokens) - 1]
    while path[0]:
        path.insert(0, parents[path[0]])
    drafted, plain = (StaticRunner(target.backend, (), [100], len(tokens), graphs=True) for _ in range(2))
    for runner in (drafted, plain):
        runner.prefill([prompt])
    logits = drafted.verify([tokens], parents, path).logits
    for node in path:
        assert plain.verify([[tokens[node]]], [-1], [0]).logits.equal(logits[node, None])
    # And the path that was kept is what plain steps have cached.
    assert drafted.verify([[7]], [-1], [0]).logits.equal(plain.verify([[7]], [-1], [0]).logits)

    answer = decode(target, None, greedy(prompt, 9)).tokens
    output = decode(target, Proposer([Oracle(prompt + answer, 1)], TreeConfig(8)), greedy(prompt, 9))
    assert output.tokens == answer and output.rounds < 8


@pytest.mark.parametrize(("bits", "inputs"), [(8, 96), (8, 320), (4, 96), (4, 192), (4, 576)])
def test_a_product_with_grouped_weights_is_that_of_their_values(bits, inputs):
    parts = [torch.nn.Linear(inputs, outputs).to(DEVICE) for outputs in (70, 9)]
    x = torch.randn(2, 35, inputs, device=DEVICE)
    expected = torch.cat([x @ quantise(part.weight.data, bits).float().T + part.bias for part in parts], dim=2)
    grouped = [GroupedLinear(part, bits) for part in parts]
    whole = GroupedLinear.join_projections(grouped)
    torch.testing.assert_close(whole(x), expected)
    torch.testing.assert_close(grouped[1](x), expected[..., 70:])
    assert whole(x[:1, 20:21]).equal(whole(x)[:1, 20:21])
    assert grouped[0].values.data_ptr() == whole.values.data_ptr()
    assert whole.values.nbytes == 79 * inputs * (bits if inputs > 96 else 8) // 8


@needs_fp8
def test_a_product_in_fp8_is_close_for_rows_of_any_size():
    linear = torch.nn.Linear(96, 48, bias=False).to(DEVICE)
    x = torch.randn(5, 96, device=DEVICE) * torch.tensor([[1e-4], [1.0], [3e4], [1.0], [0.0]], device=DEVICE)
    errors = (Fp8Linear(linear)(x) - linear(x)).norm(dim=1)
    assert (errors <= 0.07 * linear(x).norm(dim=1)).all() and errors[:4].all()


@pytest.mark.parametrize("quantization", ["int4", pytest.param("fp8", marks=needs_fp8)])
def test_a_quantised_model_runs_on_the_kernels(quantization, tmp_path):
    folder = save_model(tmp_path / "model", num_hidden_layers=1)
    decoder = draftsmith.load(folder, quantization=quantization, runtime="triton", dtype="float32")
    assert decoder._llm.target.runtime == f"native (Triton), {quantization}"
    assert decoder.generate([5, 9, 17], 3).tokens == reference(decoder.model, [5, 9, 17], 3)


def test_fp8_is_refused_on_a_cpu(model_dir):
    with pytest.raises(UserError, match="fp8 needs Triton, and one NVIDIA GPU"):
        draftsmith.load(model_dir, quantization="fp8", device="cpu")


def test_a_cpu_without_the_interpreter_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="the device is cpu, and not cuda"):
        target_of(make_model(), "triton")


def test_the_kernels_compile_for_each_card_within_its_shared_memory():
    root = Path(__file__).parents[2]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(root)}
    ran = subprocess.run([sys.executable, root / "scripts/compile_kernels.py"], env=environment, capture_output=True)
    assert not ran.returncode, ran.stderr.decode()[-2000:] + ran.stdout.decode()
