"""The cost of a decoding round beside the limit that memory bandwidth sets. It downloads nothing."""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import NamedTuple

import torch
from common import print_table
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from draftsmith.decode.config import TreeConfig
from draftsmith.decode.costs import clock
from draftsmith.decode.drafters.spec import DrafterSpec
from draftsmith.decode.drafters.weights import DrafterWeights
from draftsmith.decode.generation import Round
from draftsmith.decode.sampling import Sampler, Stop
from draftsmith.decode.scheduler import Limits
from draftsmith.decode.sequence import Caches, Sequence
from draftsmith.decode.speculator import Speculator
from draftsmith.decode.tuning import hardware
from draftsmith.heads.base import Head
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.folder import build_head
from draftsmith.heads.recipe import resolve_options
from draftsmith.target.devices import choose_device, choose_dtype
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target


class Shape(NamedTuple):
    """A Llama's sizes, and how much data its head is sized for. None is plenty."""

    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    vocab_size: int
    supervised_tokens: int | None


# SmolLM2-135M, SmolLM2-360M and Llama 3 8B.
SHAPES = {
    "135m": Shape(576, 1536, layers=30, heads=9, kv_heads=3, vocab_size=49_152, supervised_tokens=200_000),
    "360m": Shape(960, 2560, layers=32, heads=15, kv_heads=5, vocab_size=49_152, supervised_tokens=200_000),
    "8b": Shape(4096, 14_336, layers=32, heads=32, kv_heads=8, vocab_size=128_256, supervised_tokens=None),
}
WARM_UP_PASSES = 3  # the one that reads the prompt, and two rounds
TIMED_ROUNDS = 9
MAX_NEW_TOKENS = 200  # more than those rounds can yield
# With this gain in its final norm, a random head is as confident as a trained one, so its trees grow as deep.
CONFIDENT_NORM_GAIN = 12
BANDWIDTH_TEST_FLOATS = 2**28  # 1 GiB, far more than any processor's caches hold
BYTES_PER_WEIGHT = 2


class Case(NamedTuple):
    """One row of the table."""

    weights: DrafterWeights
    context: int
    nodes: int


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="8b")
    parser.add_argument("--contexts", type=int, nargs="+", default=[256, 2048, 8000])
    parser.add_argument("--nodes", type=int, nargs="+", default=[1, 4, 16], help="1 is plain decoding")
    parser.add_argument("--runtimes", nargs="+", default=["auto"], help="values of target.runtime")
    parser.add_argument("--dtype", default="auto")
    return parser.parse_args()


def random_model(shape: Shape, longest_context: int, dtype: str, device: torch.device) -> PreTrainedModel:
    config = LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocab_size,
        max_position_embeddings=2 * max(longest_context, MAX_NEW_TOKENS),
        initializer_range=0.005,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=choose_dtype(dtype, device, config))
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_(parameter.bfloat16())  # as in real checkpoints
    return model


def random_head(target: TargetSpec, supervised_tokens: int | None) -> Head:
    """Of the size that training would choose."""
    options = {"_target_": "draftsmith.heads.eagle3.Eagle3", "vocab_size": "auto", "shape": "auto"}
    frozen_output = Eagle3.freezes_output(supervised_tokens)
    head = build_head(target, resolve_options(options, target, supervised_tokens, frozen_output))
    head.norm.weight.data.fill_(CONFIDENT_NORM_GAIN)
    return head


def start_runtime(model: PreTrainedModel, runtime: str, shape_name: str) -> DrafterWeights:
    start = time.monotonic()
    # The model has no tokenizer. The runtime's self-check adds token ids of its own to this empty text.
    chat = SimpleNamespace(encode=lambda text: [])
    target = Target(model, chat, runtime, shape_name)
    print(f"{target.runtime} started in {time.monotonic() - start:.0f} s", flush=True)
    head = random_head(target.spec, SHAPES[shape_name].supervised_tokens)
    return DrafterWeights(target, DrafterSpec(head, lookup=True))


@torch.inference_mode()
def start_decoding(case: Case) -> Iterator[Round]:
    """Decoding from a KV cache of noise, which costs what a real one does."""
    target = case.weights.target
    names = case.weights.spec.names if case.nodes > 1 else []
    engine = Speculator(case.weights, TreeConfig(case.nodes), names).new_engine(Limits(sequences=1))
    engine.pool.reserve(case.context + MAX_NEW_TOKENS)
    prompt = torch.randint(target.spec.vocab_size, (case.context,)).tolist()
    stop = Stop(case.context + MAX_NEW_TOKENS, device=target.device)

    # The engine finds the prompt in a finished sequence, and so does not read it.
    session = engine.pool.open()
    session.prefill(prompt[:1])  # The generic runtime makes its blocks on the first pass.
    session.tokens = prompt
    session.table.prepare(0, case.context)
    for block in engine.pool.cache.blocks.values():
        block.uniform_(-1, 1)
    drafting = engine.proposer.new_drafting()
    features = torch.randn(case.context, len(engine.pool.layers), target.spec.hidden_size, device=target.device)
    drafting.observe([*prompt, 0], features)
    earlier = Sequence(prompt, Sampler(), stop)
    earlier.caches = Caches(session, drafting)
    engine.scheduler.remembered.append(earlier)
    return (round_ for _, round_ in engine.run([Sequence(prompt, Sampler(), stop)]))


def time_rounds(cases: list[Case]) -> dict[Case, list[Round]]:
    """Each case takes one round in turn, so that all meet the same swings in the machine's speed."""
    streams = {case: start_decoding(case) for case in cases}
    passes = {case: [] for case in cases}
    for _ in range(WARM_UP_PASSES + TIMED_ROUNDS):
        for case, stream in streams.items():
            passes[case].append(next(stream))
    return {case: rounds[WARM_UP_PASSES:] for case, rounds in passes.items()}


def bytes_per_second(device: torch.device) -> float:
    block = torch.ones(BANDWIDTH_TEST_FLOATS, device=device)
    seconds = []
    for _ in range(TIMED_ROUNDS):
        start = clock(device)
        block.sum()
        seconds.append(clock(device) - start)
    return block.nbytes / min(seconds)


def bytes_read(model: PreTrainedModel, context: int) -> int:
    """The least that a pass must read: the KV cache, and every weight but the embedding's."""
    config = model.config
    weights = sum(parameter.numel() for name, parameter in model.named_parameters() if "embed" not in name)
    keys = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * context
    return BYTES_PER_WEIGHT * weights + 2 * keys * model.dtype.itemsize


def main() -> None:
    options = parse_arguments()
    device = choose_device("auto")
    model = random_model(SHAPES[options.shape], max(options.contexts), options.dtype, device)
    runtimes = [start_runtime(model, runtime, options.shape) for runtime in options.runtimes]
    bandwidth = bytes_per_second(device)
    cases = [Case(*values) for values in itertools.product(runtimes, options.contexts, options.nodes)]

    rows = []
    for case, rounds in time_rounds(cases).items():
        seconds = [
            statistics.median(round_.draft_seconds for round_ in rounds),
            statistics.median(round_.verify_seconds for round_ in rounds),
            statistics.median(round_.seconds for round_ in rounds),
            bytes_read(model, case.context) / bandwidth,
        ]
        milliseconds = [f"{1000 * part:.1f}" for part in seconds]
        rows.append([case.weights.target.runtime, case.context, case.nodes, *milliseconds])
    print(f"{hardware(device)}, {model.dtype}. Limit: 16-bit weights and the cache, at {bandwidth / 1e9:.0f} GB/s.")
    print_table(["Runtime", "Context", "Nodes", "Draft, ms", "Verify, ms", "Round, ms", "Limit, ms"], rows)


if __name__ == "__main__":
    main()
