"""Random engines under random traffic, against transformers' `generate` in float32.

`DRAFTSMITH_FUZZ_SEEDS=400` runs that many set-ups, where a test run takes one for each family.
"""

import functools
import os
import random

import pytest
import torch
from tiny import ARCHITECTURES, HEADS, MORE_ARCHITECTURES, make_head, make_model, target_of

from draftsmith.engine.capture import Capture
from draftsmith.engine.limits import Limits
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights

KINDS = (
    "llama", "mistral", "qwen3_5_text", "gemma3_text", "gpt_oss", "qwen3", "qwen3_next", "lfm2", "mamba2",
    "gemma4_text", "gpt2", "qwen2", "falcon_h1", "gpt_neo", "phi3", "qwen3_moe",
)  # fmt: skip
GRAPH_KINDS = ("llama", "mistral", "gemma3_text")
CHAINS = ("lfm2", "mamba2", "falcon_h1", "gpt_neo")
MIXES = (["model"], ["model", "lookup"], ["head", "lookup"], ["head", "model", "lookup"], ["head", "model"])
REQUESTS = 8


def occurrence_penalty(prompt_length, presence, frequency, input_ids, scores):
    answer = input_ids[0, prompt_length:].tolist()
    scores = scores.clone()
    for token in set(answer):
        scores[0, token] -= presence + frequency * answer.count(token)
    return scores


def random_llm(rng, kind, runtimes):
    """The draft model is the target with a little noise, so that paths are really accepted."""
    changes = {"max_position_embeddings": 512}
    if "sliding_window" in (ARCHITECTURES | MORE_ARCHITECTURES)[kind]:
        changes["sliding_window"] = rng.choice([6, 31, 32, 33, 64])
    runtime = rng.choice(runtimes)
    target = target_of(make_model(kind, **changes), runtime, name=kind)
    mix = rng.choice(MIXES) if kind not in CHAINS else ["head", "lookup"]
    head = make_head(target, rng.choice(list(HEADS))) if "head" in mix else None
    weights = DrafterWeights(target, NamedDrafters(head, lookup="lookup" in mix))
    if "model" in mix:
        noisy = make_model(kind, **changes)
        with torch.no_grad():
            for parameter in noisy.parameters():
                parameter.add_(0.006 * torch.randn_like(parameter))
        weights.model = target_of(noisy, name=kind)
    tree = TreeConfig(rng.choice([3, 8, 20, 40, "auto"]), rng.choice(["dynamic", "dynamic", "chain", "fixed"]))
    return LLM(weights, tree, mix)


def random_request(rng, opening, earlier):
    """A prompt that shares a start with others, often up to the edge of a block, and its parameters."""
    short = [sequence.tokens for sequence, _ in earlier if len(sequence.tokens) < 140]
    if short and rng.random() < 0.4:
        source = rng.choice(short)
        prompt = source[: rng.choice([len(source), len(source), rng.randint(1, len(source))])]
    else:
        prompt = opening[: rng.choice([1, 2, 31, 32, 33, 63, 64, 65, 96, 97, 128])]
    prompt = prompt + rng.choices(range(256), k=rng.choice([0, 0, 1, 9, 0 if len(prompt) > 90 else 60]))
    options = rng.choice(
        [
            {"repetition_penalty": 1.3},
            {"presence_penalty": 0.5, "frequency_penalty": rng.choice([-0.7, 0.3])},
            {"logit_bias": {rng.randrange(1, 256): 3.0, 257: 4.0}, "min_new_tokens": 5},
            {"stop": [chr(rng.randrange(97, 123)) for _ in range(4)]},
            *[{}] * 4,
        ]
    )
    return prompt, SamplingParams(rng.choice([1, 12, 33, 40]), **options)


def expected_answer(target, prompt, params):
    options = {"max_new_tokens": params.max_new_tokens, "repetition_penalty": params.repetition_penalty}
    if params.presence_penalty:
        penalties = (len(prompt), params.presence_penalty, params.frequency_penalty)
        options["logits_processor"] = [functools.partial(occurrence_penalty, *penalties)]
    if params.logit_bias:
        options["sequence_bias"] = [[[token], bias] for token, bias in params.logit_bias.items()]
        options["min_new_tokens"] = params.min_new_tokens
    tokens = torch.tensor([prompt])
    output = target.model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **options)
    answer = output[0, len(prompt) :].tolist()
    for length in range(1, len(answer) + 1):
        if any(string in target.chat.decode(answer[:length]) for string in params.stop):
            return answer[:length]
    return answer


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAFTSMITH_FUZZ_SEEDS", len(KINDS)))))
def test_every_output_equals_generate(seed):
    rng = random.Random(seed)
    run_random_traffic(rng, random_llm(rng, KINDS[seed % len(KINDS)], ["auto", "auto", "auto", "eager", "generic"]))


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAFTSMITH_FUZZ_SEEDS", len(GRAPH_KINDS)))))
def test_so_it_does_where_a_round_is_one_graph(seed, rerun_graphs):
    rng = random.Random(seed)
    assert run_random_traffic(rng, random_llm(rng, GRAPH_KINDS[seed % len(GRAPH_KINDS)], ["eager"])).round_graphs


def run_random_traffic(rng, llm):
    target = llm.target
    sequences, tokens = rng.choice([2, 4, 16]), rng.choice([200, 330, 400, 512, 700])
    limits = Limits(sequences, tokens, rng.choice([0, 1, 16]), prefill_rows=rng.choice([7, 32, 128]))
    capture = Capture(target.spec.default_taps, 4) if rng.random() < 0.4 else None
    engine = llm.new_engine(limits, capture)

    opening = rng.choices(range(256), k=130)
    requests = []
    for _ in range(5000):
        while len(requests) < REQUESTS and (rng.random() < 0.4 or not engine.busy):
            prompt, params = random_request(rng, opening, requests)
            requests.append((llm.new_sequence(prompt, params), params))
            engine.add(requests[-1][0])
        if rng.random() < 0.03:
            engine.abort(rng.choice(requests)[0])
        engine.step()
        if len(requests) == REQUESTS and not engine.busy:
            break
    assert not engine.busy and engine.tokens_held == 0

    for sequence, params in requests:
        prompt, answer = sequence.tokens[: sequence.prompt_length], sequence.tokens[sequence.prompt_length :]
        expected = expected_answer(target, prompt, params)
        assert answer == (expected[: len(answer)] if sequence.finish_reason == "abort" else expected)
        if capture and sequence.finish_reason != "abort":
            with torch.no_grad():
                output = target.model(torch.tensor([sequence.tokens[:-1]]), output_hidden_states=True)
            states = output.hidden_states
            features = torch.stack([states[layer][0] for layer in capture.layers], dim=1)
            assert (sequence.signals().features - features).norm() < 0.01 * features.norm()
            taught = slice(sequence.prompt_length - 1, None)
            assert sequence.signals().teacher_ids[taught, 0].tolist() == output.logits[0, taught].argmax(1).tolist()
    return engine
