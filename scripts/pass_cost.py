"""The cost of a decoding round beside the limit that memory bandwidth sets, on a random model. It downloads nothing.

It also tells how many drafted answers equal plain decoding's, and what a plain step costs with quantised weights.
"""

import argparse
import copy
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from common import print_table
from transformers import PreTrainedModel

from draftsmith.doctor.machine import BYTES_PER_WEIGHT, bytes_per_second
from draftsmith.doctor.models import SHAPES, byte_tokenizer, random_model, usual_dtype
from draftsmith.engine.generation import Generation, Round
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.errors import UserError
from draftsmith.heads.base import Head
from draftsmith.heads.eagle3 import Eagle3
from draftsmith.heads.folder import build_head
from draftsmith.heads.recipe import resolve_options
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.spec.tuning import hardware
from draftsmith.target.config import TargetConfig
from draftsmith.target.devices import choose_device
from draftsmith.target.quantisation import quantise_model, require_fp8
from draftsmith.target.source import ModelSource
from draftsmith.target.spec import TargetSpec
from draftsmith.target.target import Target
from draftsmith.timing import clock

#: Heads for the shapes that a CPU runs are sized for this much data, and others for plenty.
SUPERVISED_TOKENS = {"135m": 200_000, "360m": 200_000}
WARM_UP_PASSES = 3  # the one that reads the prompt, and two rounds
TURNS = 3
ROUNDS_IN_A_TURN = 6
MAX_NEW_TOKENS = 400  # more than those rounds can yield
# The answers that are compared start just before a tile of keys ends.
COMPARED_PROMPT_TOKENS = 60
# With this gain in its final norm, a random network is as confident as a trained one, so its trees grow as deep.
CONFIDENT_NORM_GAIN = 12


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
    parser.add_argument("--dtype", help="unset, float32 on a CPU and 16 bits elsewhere")
    parser.add_argument("--answers", type=int, default=0, help="how many to compare with plain decoding's")
    parser.add_argument("--answer-tokens", type=int, default=96)
    parser.add_argument("--quantizations", nargs="*", default=[], choices=["fp8", "int8", "int4"], help="on Triton")
    return parser.parse_args()


def random_head(target: TargetSpec, supervised_tokens: int | None) -> Head:
    """Of the size that training would choose."""
    options = {"_target_": "draftsmith.heads.eagle3.Eagle3", "vocab_size": "auto", "shape": "auto"}
    frozen_output = Eagle3.freezes_output(supervised_tokens)
    head = build_head(target, resolve_options(options, target, supervised_tokens, frozen_output))
    head.norm.weight.data.fill_(CONFIDENT_NORM_GAIN)
    return head


def start_runtime(model: PreTrainedModel, runtime: str, shape_name: str) -> DrafterWeights:
    start = time.monotonic()
    target = Target.load(ModelSource.from_model(model, byte_tokenizer(), TargetConfig(runtime=runtime)))
    print(f"{target.runtime} started in {time.monotonic() - start:.0f} s", flush=True)
    head = random_head(target.spec, SUPERVISED_TOKENS.get(shape_name))
    return DrafterWeights(target, NamedDrafters(head, lookup=True))


@torch.inference_mode()
def start_decoding(case: Case) -> Iterator[Round]:
    """Decoding after a random prompt."""
    llm = LLM(case.weights, TreeConfig(case.nodes), None if case.nodes > 1 else [])
    length = case.context + MAX_NEW_TOKENS
    prompt = torch.randint(llm.target.spec.vocab_size, (case.context,)).tolist()
    engine = llm.new_engine(llm.limits_for(1, length))
    return (round_ for _, round_ in engine.run([Sequence(prompt, Sampling(), Stop(length))]))


def time_rounds(cases: list[Case]) -> dict[Case, float]:
    """The seconds of a round. The cases take turns, so that all meet the same swings in the machine's speed.

    A turn has several rounds, as the host launches one while the device works on the last.
    """
    streams = {case: start_decoding(case) for case in cases}

    def seconds_for(case: Case, rounds: int) -> float:
        start = clock(case.weights.target.device)
        for _ in range(rounds):
            next(streams[case])
        return (clock(case.weights.target.device) - start) / rounds

    for case in cases:
        seconds_for(case, WARM_UP_PASSES)
    turns = [{case: seconds_for(case, ROUNDS_IN_A_TURN) for case in cases} for _ in range(TURNS)]
    return {case: statistics.median(turn[case] for turn in turns) for case in cases}


def print_equal_answers(target: Target, options: argparse.Namespace) -> None:
    """A random head would have no draft accepted, so the target drafts for itself."""
    weights = DrafterWeights(target, NamedDrafters(None, lookup=True))
    weights.model = target
    plain, drafted = (LLM(weights, TreeConfig(max(options.nodes)), names) for names in ([], ["model", "lookup"]))
    params = SamplingParams(options.answer_tokens, ignore_eos=True)
    equal = rounds = 0
    for prompt in torch.randint(target.spec.vocab_size, (options.answers, COMPARED_PROMPT_TOKENS)).tolist():
        expected, found = (Generation("", list(llm.generate_rounds(prompt, params))) for llm in (plain, drafted))
        equal += found.tokens == expected.tokens
        rounds += found.rounds
    acceptance = options.answers * (options.answer_tokens - 1) / rounds
    print(f"{equal} of {options.answers} answers equal plain decoding's, at an acceptance length of {acceptance:.1f}.")


def quantised_weights(model: PreTrainedModel, quantization: str) -> DrafterWeights:
    """On a copy of the model's modules, which shares what is not quantised."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    model = copy.deepcopy(model, shared)
    source = ModelSource.from_model(model, byte_tokenizer(), TargetConfig(runtime="triton", quantization=quantization))
    if quantization == "fp8":
        require_fp8(source)
    quantise_model(model, source, source.settings.bits, model.device)
    return DrafterWeights(Target(source, quantization, model, None), NamedDrafters(None))


def print_quantised_speeds(unquantised: DrafterWeights, options: argparse.Namespace) -> None:
    cases = [Case(unquantised, min(options.contexts), 1)]
    for quantization in options.quantizations:
        try:
            cases.append(cases[0]._replace(weights=quantised_weights(unquantised.target.model, quantization)))
        except UserError as error:
            print(error)
    seconds = time_rounds(cases)
    rows = [[case.weights.target.runtime, 1 / seconds[case], seconds[cases[0]] / seconds[case]] for case in cases]
    print_table(["Runtime", "Plain tokens/s", "Over 16 bits"], rows)


def bytes_read(model: PreTrainedModel, context: int) -> int:
    """The least that a pass must read: the KV cache, and every weight but the embedding's."""
    config = model.config
    weights = sum(parameter.numel() for name, parameter in model.named_parameters() if "embed" not in name)
    keys = config.num_hidden_layers * config.num_key_value_heads * config.head_dim * context
    return BYTES_PER_WEIGHT * weights + 2 * keys * model.dtype.itemsize


def main() -> None:
    options = parse_arguments()
    device = choose_device("auto")
    dtype = getattr(torch, options.dtype) if options.dtype else usual_dtype(device)
    model = random_model(SHAPES[options.shape], device, dtype, context=2 * max(*options.contexts, MAX_NEW_TOKENS))
    model.get_decoder().norm.weight.fill_(CONFIDENT_NORM_GAIN)
    runtimes = [start_runtime(model, runtime, options.shape) for runtime in options.runtimes]
    bandwidth = bytes_per_second(device)
    cases = [Case(*values) for values in itertools.product(runtimes, options.contexts, options.nodes)]

    timed = time_rounds(cases)
    rows = []
    for case, seconds in timed.items():
        limit = bytes_read(model, case.context) / bandwidth
        plain = timed.get(case._replace(nodes=1))
        figures = [1000 * seconds, 1 / seconds, seconds / limit, seconds / plain if plain else ""]
        rows.append([case.weights.target.runtime, case.context, case.nodes, *figures])
    print(f"{hardware(device)}, {model.dtype}. Limit: 16-bit weights and the cache, at {bandwidth / 1e9:.0f} GB/s.")
    print_table(["Runtime", "Context", "Nodes", "Round, ms", "Rounds/s", "Over the limit", "Over a plain step"], rows)
    if options.answers:
        print_equal_answers(runtimes[0].target, options)
    if options.quantizations:
        print_quantised_speeds(runtimes[0], options)


if __name__ == "__main__":
    main()
