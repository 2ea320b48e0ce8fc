"""The cost of a decoding round beside the limit that memory bandwidth sets. It downloads nothing."""

import argparse
import itertools
import statistics
import time
from types import SimpleNamespace

import torch
from common import print_table
from lockstep import primed
from transformers import AutoModelForCausalLM, LlamaConfig

from draftsmith.decode.config import TreeConfig
from draftsmith.decode.engine import DrafterSpec, DrafterWeights, Engine
from draftsmith.decode.pacing import clock
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.tuning import hardware
from draftsmith.heads.folder import build_head
from draftsmith.target.source import choose_device, choose_dtype
from draftsmith.target.target import Target
from draftsmith.train.config import TrainConfig
from draftsmith.train.sizing import sized_options

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"135m": (576, 1536, 30, 9, 3), "360m": (960, 2560, 32, 15, 5), "8b": (4096, 14_336, 32, 32, 8)}
WARM_UP, ROUNDS = 2, 9
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--shape", choices=SHAPES, default="8b")
parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048, 8000])
parser.add_argument("--nodes", type=int, nargs="+", default=[1, 4, 16], help="1 is plain decoding")
parser.add_argument("--runtimes", nargs="+", default=["auto"], help="values of target.runtime")
parser.add_argument("--dtype", default="auto")
options = parser.parse_args()

large, device = options.shape == "8b", choose_device("auto")
config = LlamaConfig(
    **dict(zip(SIZES, SHAPES[options.shape], strict=True)),
    vocab_size=128_256 if large else 49_152,
    max_position_embeddings=2 * max(options.contexts),
    initializer_range=0.005,
)
with device:
    model = AutoModelForCausalLM.from_config(config, dtype=choose_dtype(options.dtype, device, config))
for parameter in model.requires_grad_(False).parameters():
    parameter.copy_(parameter.bfloat16())  # as in real checkpoints


def load(runtime: str) -> DrafterWeights:
    start, target = time.monotonic(), Target(model, SimpleNamespace(encode=lambda text: []), runtime, options.shape)
    print(f"{target.runtime} started in {time.monotonic() - start:.0f} s", flush=True)
    head = {"_target_": "draftsmith.heads.eagle3.Eagle3", "vocab_size": "auto", "shape": "auto"}
    head = build_head(target.spec, sized_options(head, target.spec, None if large else 200_000, TrainConfig()))
    head.norm.weight.data.fill_(12)  # as sure of itself as a trained head, so that trees grow as deep
    return DrafterWeights(target, DrafterSpec(head, lookup=True))


def rounds_after(team: DrafterWeights, context: int, nodes: int):
    """Decoding from a cache of noise, which costs what a real one does."""
    text, cache = torch.randint(config.vocab_size, (context,)).tolist(), team.target.backend.new_cache(1, context)
    for block in cache.blocks:
        block.uniform_(-1, 1)
    features = torch.randn(context, len(team.drafts.head.taps), config.hidden_size, device=device)
    engine = primed(Engine(team, TreeConfig(nodes), None if nodes > 1 else []), text, cache, features)
    return itertools.islice(engine.decode(text, Sampler(), Stop(context + 200, device=device)), 1 + WARM_UP + ROUNDS)


def bytes_per_second() -> float:
    block, seconds = torch.ones(2**28, device=device), []
    for _ in range(ROUNDS):
        start = clock(device)
        block.sum()
        seconds.append(clock(device) - start)
    return block.nbytes / min(seconds)


teams, bandwidth, rows = [load(runtime) for runtime in options.runtimes], bytes_per_second(), []
weights = 2 * sum(parameter.numel() for name, parameter in model.named_parameters() if "embed" not in name)
cases = {case: rounds_after(*case) for case in itertools.product(teams, options.contexts, options.nodes)}
timed = list(zip(*cases.values(), strict=True))[-ROUNDS:]  # each takes one round in turn
for (team, context, nodes), rounds in zip(cases, zip(*timed, strict=True), strict=True):
    cached = (
        2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * context * model.dtype.itemsize
    )
    parts = [[one.draft_seconds, one.verify_seconds, one.seconds] for one in rounds]
    seconds = [*map(statistics.median, zip(*parts, strict=True)), (weights + cached) / bandwidth]
    rows.append([team.target.runtime, context, nodes, *(f"{1000 * part:.1f}" for part in seconds)])
print(f"{hardware(device)}, {model.dtype}. Limit: 16-bit weights and the cache, at {bandwidth / 1e9:.0f} GB/s.")
print_table(["Runtime", "Context", "Nodes", "Draft, ms", "Verify, ms", "Round, ms", "Limit, ms"], rows)
