import collections
import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scripted import Oracle, Steady, decode, make_engine
from tiny import make_head, make_model, make_tokenizer, reference, save_model, target_of
from transformers import StoppingCriteria, StoppingCriteriaList

import draftsmith
from draftsmith.engine.hf_generate import generate_arguments, sampling_and_stop
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.sequence import Sequence, Stop
from draftsmith.heads.folder import save_head
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.costs import Costs
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.drafters.model import ModelDrafter
from draftsmith.spec.proposer import Proposer

PROMPT = [5, 9, 17, 5, 9, 17, 40, 41, 5, 9, 80, 3]


def run(target, proposer, prompt, limit, eos_token_id=None, **options):
    sequence = Sequence(prompt, *sampling_and_stop(target, prompt, SamplingParams(limit, **options)))
    sequence.stop.tokens.update(eos_token_id or ())
    return decode(target, proposer, sequence)


@given(
    prompt=st.lists(st.integers(0, 255), min_size=1, max_size=20),
    nodes=st.integers(1, 40),
    kind=st.sampled_from(["dynamic", "chain", "fixed"]),
    limit=st.integers(1, 24),
    stop_places=st.lists(st.integers(0, 23), max_size=2),
    penalty=st.sampled_from([1.0, 1.4]),
    rank=st.integers(0, 2),
)
def test_greedy_output_equals_generate(target, prompt, nodes, kind, limit, stop_places, penalty, rank):
    free = reference(target.model, prompt, 24, repetition_penalty=penalty, min_new_tokens=24)
    settings = {"repetition_penalty": penalty, "eos_token_id": [257, *(free[place] for place in stop_places)]}
    proposer = Proposer([Oracle(prompt + free, rank), LookupDrafter(target.device)], TreeConfig(nodes, kind))
    output = run(target, proposer, prompt, limit, **settings)
    assert output.tokens == reference(target.model, prompt, limit, **settings)
    assert all(len(round_.tree.tokens) <= nodes for round_ in output.passes)


def test_the_models_own_generation_config_is_honoured():
    model, tokenizer = make_model(), make_tokenizer()
    plain = reference(model, PROMPT, 40)
    model.generation_config.update(
        repetition_penalty=1.5, no_repeat_ngram_size=2, suppress_tokens=[plain[0]], min_new_tokens=4
    )
    model.generation_config.eos_token_id = [257, reference(model, PROMPT, 40)[20]]
    tokens = draftsmith.load(model, lookup=True, nodes=8, tokenizer=tokenizer).generate(PROMPT, 40).tokens
    assert tokens == reference(model, PROMPT, 40)
    assert len(tokens) <= 21 and tokens[0] != plain[0]


def exact_distribution(target, prompt, params):
    """By transformers' own processors."""
    arguments = generate_arguments(target, params.temperature, params.top_k, params.top_p)
    arguments |= {"min_p": params.min_p, "repetition_penalty": params.repetition_penalty, "max_new_tokens": 3}
    processors = target.model.generate(
        torch.tensor([prompt]), custom_generate=lambda model, ids, logits_processor, **_: logits_processor, **arguments
    )
    probabilities = {}
    sequences = torch.tensor([[*prompt, *ending] for ending in itertools.product(range(4), repeat=3)])
    for sequence, logits in zip(sequences, target.model(sequences).logits, strict=True):
        steps = [
            processors(sequence[None, :at], logits[None, at - 1]).softmax(-1)[0, sequence[at]]
            for at in range(len(prompt), len(sequence))
        ]
        probabilities[tuple(sequence[-3:].tolist())] = float(torch.stack(steps).prod())
    return probabilities


@pytest.mark.parametrize(
    ("rule", "options", "lossless"),
    [
        ("exact", {}, True),
        ("exact", {"top_k": 3, "top_p": 0.9}, True),
        ("exact", {"min_p": 0.4, "repetition_penalty": 1.5}, True),
        ("rejection", {"top_k": 3}, True),
        ("rejection", {}, True),
        ("typical", {}, False),
    ],
)
@torch.inference_mode()
def test_sampled_output_has_the_targets_distribution(rule, options, lossless):
    small = {"vocab_size": 4, "num_hidden_layers": 1, "initializer_range": 0.1} | dict.fromkeys(
        ["bos_token_id", "eos_token_id", "pad_token_id"], 0
    )
    target, draft = (target_of(make_model(seed=seed, **small)) for seed in (0, 1))
    prompt = [1, 2, 1]
    draws = 4000
    params = SamplingParams(3, temperature=0.8, **options)
    sampling, _ = sampling_and_stop(target, prompt, params)
    proposer = Proposer([ModelDrafter(draft, 4)], TreeConfig(3, rule=rule))
    sequences = [Sequence(prompt, replace(sampling, seed=seed), Stop(6)) for seed in range(draws)]
    commits = list(make_engine(target, proposer, sequences=100).run(sequences))
    seen = collections.Counter(tuple(sequence.tokens[3:]) for sequence in sequences)
    exact = exact_distribution(target, prompt, params)
    assert any(len(round_.tokens) == 2 for _, round_ in commits) and all(exact[tokens] > 0 for tokens in seen)
    common = [tokens for tokens, probability in exact.items() if probability * draws >= 5]
    observed = [seen[tokens] for tokens in common]
    expected = [exact[tokens] * draws for tokens in common]
    statistic = sum((o - e) ** 2 / e for o, e in zip(observed, expected, strict=True))
    assert (stats.chi2.sf(statistic, len(common)) > 1e-3) == lossless


def test_a_seed_gives_the_same_sample_whatever_the_tree(model_dir, trained):
    options = {"max_new_tokens": 30, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
    plain = draftsmith.load(model_dir, dtype="float32")
    drafted = draftsmith.load(model_dir, trained / "head", lookup=True, dtype="float32")
    assert drafted.generate("Hi", seed=3, **options).tokens == plain.generate("Hi", seed=3, **options).tokens
    assert drafted.generate("Hi", seed=4, **options).tokens != plain.generate("Hi", seed=3, **options).tokens
    assert plain.generate("Hi").acceptance_length == 1


def test_a_tree_is_no_deeper_than_its_head(target, tmp_path):
    save_head(make_head(target, "medusa", depth=2), tmp_path / "head")
    paths = [[0], [1], [0, 0], [0, 0, 0], [0, 0, 0, 0]]
    decoder = draftsmith.load(target.model, tmp_path / "head", tree=paths, tokenizer=target.chat.tokenizer)
    tree = decoder.generate(PROMPT, 20).passes[1].tree
    assert (tree.depth, len(tree.tokens)) == (2, 4)


def test_useless_drafts_are_paused_and_useful_ones_are_not(target):
    costs = Costs([1, 8], [1.0, 1.5], level=0.1, nodes=8)
    text = PROMPT + reference(target.model, PROMPT, 200, min_new_tokens=200)
    useless, useful = (
        run(target, Proposer([Oracle(text, rank)], TreeConfig(), costs), PROMPT, 200, min_new_tokens=200)
        for rank in (None, 0)
    )
    drafted = [len(round_.tree.tokens) > 1 for round_ in useless.passes]
    assert useless.tokens == useful.tokens == text[len(PROMPT) :]
    assert sum(drafted) < 20 and any(drafted[20:])
    assert useful.acceptance_length > 6


def test_a_cheap_head_that_offers_nothing_is_seldom_asked(target):
    drafter = Steady([0.001])
    costs = Costs([1, 8], [1.0, 2.0], level=0.05, nodes=8)
    output = run(target, Proposer([drafter], TreeConfig(), costs), PROMPT, 128, min_new_tokens=128)
    assert output.rounds == 127 and 8 < drafter.calls < 20


def test_a_second_turn_reuses_the_cache(model_dir, trained, monkeypatch):
    decoder = draftsmith.load(model_dir, trained / "head", model_dir, lookup=True, nodes=8, dtype="float32")
    first = decoder.generate(PROMPT, 12)
    runner = decoder._llm.idle[0].engine.runner
    read = []
    run_pass = runner.run

    def noting(batch):
        if batch.layout.counts[0] > batch.layout.logit_counts[0]:
            read.append(len(batch.tokens))
        return run_pass(batch)

    monkeypatch.setattr(runner, "run", noting)
    for prompt in ([*PROMPT, *first.tokens, 1, 2, 3], [*PROMPT[:5], 99]):
        cached = decoder.generate(prompt, 12)
        assert cached.tokens == reference(decoder.model, prompt, 12)
    assert read == [4, 2]
    decoder.reset()
    assert [round_.tree.tokens for round_ in decoder.generate(prompt, 12).passes] == [
        round_.tree.tokens for round_ in cached.passes
    ]


def test_streams_give_the_same_text_and_may_interleave(model_dir):
    decoder = draftsmith.load(model_dir, lookup=True, nodes=6, dtype="float32")
    pairs = list(itertools.zip_longest(decoder.stream("é and ü", 40), decoder.stream("Other", 40), fillvalue=""))
    texts = ["".join(pieces) for pieces in zip(*pairs, strict=True)]
    assert texts == [decoder.generate("é and ü", 40).text, decoder.generate("Other", 40).text]
    assert len(pairs) > 5


def test_generate_takes_a_decoder_with_streamer_and_criteria(target, trained):
    class Collect(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            self.append("end")

    class AtLength(StoppingCriteria):
        def __call__(self, input_ids, scores, **others):
            return torch.tensor([input_ids.shape[1] >= 25])

    decoder = draftsmith.load(target.model, trained / "head", lookup=True, tokenizer=target.chat.tokenizer)
    streamer = Collect()
    options = {"stopping_criteria": StoppingCriteriaList([AtLength()]), "repetition_penalty": 1.2}
    tokens = reference(target.model, PROMPT, 40, custom_generate=decoder, streamer=streamer, **options)
    assert tokens == reference(target.model, PROMPT, 40, **options) and len(tokens) == 13
    assert streamer == [*PROMPT, *tokens, "end"]
    with pytest.raises(draftsmith.UserError, match="one sequence"):
        target.model.generate(torch.tensor([PROMPT] * 2), custom_generate=decoder, max_new_tokens=2)


def test_generation_ends_at_the_context():
    model = make_model("gpt2", max_position_embeddings=32)
    decoder = draftsmith.load(model, lookup=True, nodes=8, tokenizer=make_tokenizer())
    assert decoder.generate(PROMPT, 100).tokens == reference(model, PROMPT, 21)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([1] * 600, {}, "context"),
        ([999], {}, "vocabulary"),
        (3.5, {}, "A prompt is"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens"),
        ("a", {"max_new_tokens": 2.5}, "max_new_tokens must be a whole number"),
        ("a", {"max_new_tokens": "8"}, "max_new_tokens must be a whole number"),
        ("a", {"temperature": None}, "temperature must be a number"),
        ("a", {"temperature": 1e-45}, "Use 0 for greedy"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"temperature": float("inf")}, "temperature"),
        ("a", {"top_k": 0.5}, "top_k must be a whole number"),
        ("a", {"top_p": "1"}, "top_p"),
        ("a", {"seed": 2**64}, "seed must be from"),
        ("a", {"stop": 5}, "list of strings"),
        ("a", {"stop": ["end", ""]}, "empty string"),
        ("a", {"tools": {"name": "add"}}, "tools must be a list"),
        ([1, 2], {"tools": [{"name": "add"}]}, "not token ids"),
    ],
)
def test_bad_requests_are_explained(target, prompt, options, message):
    with pytest.raises(draftsmith.UserError, match=message):
        draftsmith.load(target.model, tokenizer=target.chat.tokenizer).generate(prompt, **options)


def test_a_small_model_with_another_tokenizer_is_refused(model_dir, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens([f"word{index}" for index in range(50)])
    tokenizer.save_pretrained(save_model(tmp_path))
    with pytest.raises(draftsmith.UserError, match="different tokenizers"):
        draftsmith.load(model_dir, draft_model=tmp_path)
