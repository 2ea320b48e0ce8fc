"""One engine for batches and trees: no sequence's output depends on its company."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import Oracle, greedy, make_engine
from tiny import make_head, make_model, make_target, make_tokenizer, reference

import draftsmith
from draftsmith.data.document import Document
from draftsmith.data.extraction import Extractor
from draftsmith.engine.capture import Capture
from draftsmith.engine.limits import Limits, fit_limits
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.sequence import Sampling, Sequence, Stop
from draftsmith.kernel import binding
from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.batch import ForwardBatch, Layout
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.costs import BatchCosts, Costs
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.spec.proposer import Proposer
from draftsmith.target.runner import StaticRunner

RUNTIMES = {
    "kernel": ("llama", "auto"),
    "kernel with a window": ("mistral", "auto"),
    "torch": ("qwen3", "eager"),
    "hybrid": ("qwen3_5_text", "auto"),
    "generic": ("gemma2", "generic"),
    "chains": ("qwen3_5_text", "generic"),
}


def llm_for(target, head="eagle3", nodes=6):
    return LLM(DrafterWeights(target, NamedDrafters(make_head(target, head), lookup=True)), TreeConfig(nodes))


def few_tokens(rng, count):
    """From a small alphabet, so that lookup finds matches."""
    return [rng.randrange(6) for _ in range(count)]


def rows_read(engine, monkeypatch):
    """For each pass, how many tokens of prompts it had, and how many sequences decoded."""
    passes = []
    schedule = engine.scheduler.schedule

    def counting():
        scheduled = schedule()
        passes.append((scheduled.layout.counts[scheduled.num_decodes :].sum(), scheduled.num_decodes))
        return scheduled

    monkeypatch.setattr(engine.scheduler, "schedule", counting)
    return passes


@pytest.fixture(scope="module", params=RUNTIMES)
def llm(request):
    return llm_for(make_target(*RUNTIMES[request.param], num_hidden_layers=4))


@settings(max_examples=3)
@given(seed=st.integers(0, 2**32))
def test_each_output_is_its_own_as_others_join_leave_and_abort(llm, seed):
    rng = random.Random(seed)
    opening = few_tokens(rng, 50)
    requests = []
    for _ in range(7):
        prompt = opening[: rng.choice([0, 20, 50])] + few_tokens(rng, rng.randint(1, 30))
        requests.append((prompt, SamplingParams(rng.randint(1, 14), rng.choice([0, 0.9]), seed=rng.randrange(99))))
    plain = LLM(llm.weights, TreeConfig(1), names=[])
    alone = [[token for one in plain.twin().generate_rounds(*request) for token in one.tokens] for request in requests]

    limits = Limits(sequences=4, tokens=rng.choice([400, 10_000]), cached_sequences=5, prefill_rows=rng.choice([7, 64]))
    engine = llm.new_engine(limits)
    sequences = [llm.new_sequence(*request) for request in requests]
    arriving = list(sequences)
    while arriving or engine.busy:
        while arriving and rng.random() < 0.6:
            engine.add(arriving.pop())
        if rng.random() < 0.1:
            engine.abort(rng.choice(sequences[len(arriving) :] or [greedy([1], 1)]))
        engine.step()

    for sequence, expected in zip(sequences, alone, strict=True):
        output = sequence.tokens[sequence.prompt_length :]
        assert output == (expected[: len(output)] if sequence.finish_reason == "abort" else expected)
    assert engine.tokens_held == 0


@pytest.mark.parametrize("head", ["eagle3", "eagle3-deep", "hydra-prefix", "medusa", "dspark"])
@pytest.mark.parametrize("kernel", [True, False])
def test_a_batch_drafts_the_trees_that_each_sequence_would_alone(target, head, kernel, monkeypatch):
    if not kernel:
        monkeypatch.setattr(binding, "library", lambda: None)
    llm = llm_for(target, head)
    rng = random.Random(0)
    opening = few_tokens(rng, 40)
    prompts = [opening + few_tokens(rng, 3), few_tokens(rng, 9), opening + few_tokens(rng, 30)]
    params = SamplingParams(6)
    together = llm.decode_all([llm.new_sequence(prompt, params) for prompt in prompts])
    for prompt, rounds in zip(prompts, together, strict=True):
        assert [one.tree for one in rounds] == [one.tree for one in llm.twin().generate_rounds(prompt, params)]


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@torch.inference_mode()
def test_the_kernel_gives_a_row_the_same_bits_in_any_tree_batch_and_thread_count(kind, monkeypatch):
    target = make_target(kind)
    if "kernel" not in target.runtime:
        pytest.skip("no compiler")
    text = torch.randint(256, (194,)).tolist()
    expected = target.prefill(text, logits=4).logits
    for threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        for company in (0, 3):
            runner = StaticRunner(target.backend, (), [194] * (1 + company), nodes=8)
            runner.prefill([text[:11]] * company + [text[:190]])
            # The true path lies behind wrong siblings, and crosses into the next block.
            tokens = [text[190], 7, 8, text[191], 9, text[192], 10, text[193]]
            logits = runner.verify([tokens] * (1 + company), [-1, 0, 1, 0, 3, 3, 1, 5], path=[]).logits
            assert torch.equal(logits[-8:][[0, 3, 5, 7]], expected)


def test_a_shared_system_prompt_is_read_once_and_held_once(target, monkeypatch):
    engine = make_engine(target, sequences=8)
    passes = rows_read(engine, monkeypatch)
    system = torch.randint(256, (320,)).tolist()
    sequences = [greedy([*system, number], 4) for number in range(8)]
    held = [engine.tokens_held for _ in engine.run(sequences)]
    assert sum(rows for rows, _ in passes) == 321 + 7 * 2
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [319] * 7
    assert max(held) <= 320 + 8 * 2 * BLOCK_SIZE
    assert sequences[5].tokens[321:] == reference(target.model, [*system, 5], 4, eos_token_id=None)


def test_memory_follows_the_tokens_and_not_the_longest_row(target):
    engine = make_engine(target, sequences=9)
    sequences = [greedy([255] * 400, 8), *(greedy([number], 8) for number in range(8))]
    assert max(engine.tokens_held for _ in engine.run(sequences)) == 416 + 8 * BLOCK_SIZE
    # Cached prefixes do not fill the rest of the cache, whose memory a CPU pays for only once it is written.
    for number in range(30):
        list(engine.run([greedy([number] * 400, 1)]))
    assert engine.runner.cache.keys[0].any(axis=(1, 2, 3)).sum() * BLOCK_SIZE < 2000


def test_a_long_prompt_is_read_in_chunks_while_others_decode(target, monkeypatch):
    engine = make_engine(target, prefill_rows=50)
    engine.add(greedy([1, 2], 20))
    engine.step()
    passes = rows_read(engine, monkeypatch)
    list(engine.run([greedy([3] * 170, 1)]))
    assert passes[:5] == [(50, 1), (50, 1), (50, 1), (20, 1), (0, 1)]


def test_when_memory_runs_short_the_newest_waits_and_is_read_again(target, monkeypatch):
    engine = make_engine(target, capture=Capture((1, 4), 4), tokens=400)
    passes = rows_read(engine, monkeypatch)
    sequences = [greedy([number] * 10, 150) for number in range(3)]
    assert max(engine.tokens_held for _ in engine.run(sequences)) <= 400 + 2 * BLOCK_SIZE
    assert sum(rows for rows, _ in passes) > 30
    assert sequences[2].tokens[10:] == reference(target.model, [2] * 10, 150, eos_token_id=None)
    assert sequences[2].signals().teacher_ids[9:, 0].tolist() == sequences[2].tokens[10:]
    with pytest.raises(draftsmith.UserError, match="the cache holds 400"):
        engine.add(greedy([1], 450))


def test_captured_signals_are_those_of_a_plain_pass(target):
    rng = random.Random(1)
    opening = few_tokens(rng, 40)
    prompts = [opening + few_tokens(rng, 5), opening + few_tokens(rng, 9)]
    text = prompts[0] + reference(target.model, prompts[0], 12, eos_token_id=None)
    engine = make_engine(target, Proposer([Oracle(text, 1)], TreeConfig(8)), Capture((2, 4), 5))
    sequences = [greedy(prompt, 12) for prompt in prompts]
    assert max(len(round_.tokens) for _, round_ in engine.run(sequences)) > 1 and sequences[1].cached_tokens
    for sequence in sequences:
        document = Document(0, sequence.tokens, [False] * sequence.prompt_length + [True] * 12)
        (annotated,) = Extractor(target, (2, 4), 5).extract([document])
        torch.testing.assert_close(sequence.signals(), annotated.signals)


def test_a_request_whose_sampler_fails_ends_alone(target):
    def broken(input_ids, scores):
        if input_ids.shape[1] > 5:
            raise ValueError("no")
        return scores

    engine = llm_for(target).new_engine(Limits(2, 400))
    good, bad = greedy([1, 2, 3], 9), Sequence([1, 2, 3], Sampling(processors=(broken,)), Stop(30))
    engine.add(bad)
    engine.add(good)
    while engine.busy:
        engine.step()
    assert (bad.finish_reason, str(bad.error)) == ("error", "no")
    assert good.tokens[3:] == reference(target.model, [1, 2, 3], 9, eos_token_id=None)


def test_a_failed_logits_processor_does_not_cost_the_engine(target):
    llm = llm_for(target)
    with pytest.raises(ZeroDivisionError):
        llm.decode_all([greedy([1, 2], 9), Sequence([1], Sampling(processors=(lambda *_: 1 / 0,)), Stop(9))])
    assert not llm.idle[0].engine.busy and llm.idle[0].engine.tokens_held == 0


def test_a_top_k_beyond_any_float_is_no_limit(target):
    samplings = (Sampling(temperature=0.9, top_k=top_k, top_p=0.9, seed=1) for top_k in (10**400, 0))
    huge, none = (Sequence([1, 2], sampling, Stop(9)) for sampling in samplings)
    llm_for(target).decode_all([huge, none])
    assert huge.tokens == none.tokens


def test_unrelated_prompts_of_unlike_lengths_are_prefilled_in_one_pass(llm):
    prompts = [random.Random(length).choices(range(256), k=length) for length in (45, 2, 200, 9, 50)]
    sequences = [greedy(prompt, 6) for prompt in prompts]
    llm.decode_all(sequences)
    for prompt, sequence in zip(prompts, sequences, strict=True):
        assert sequence.tokens[len(prompt) :] == reference(llm.target.model, prompt, 6, eos_token_id=None)


def test_a_hybrid_keeps_its_states_apart_when_a_pass_runs_in_groups():
    target = make_target("qwen3_5_text", "eager", num_hidden_layers=4)
    prompts = [random.Random(length).choices(range(256), k=length) for length in (40, 200, 35)]
    runner = StaticRunner(target.backend, (), [201] * 3)
    runner.prefill(prompts)
    expected = [target.model(torch.tensor([[*prompt, 7]])).logits[0, -1] for prompt in prompts]
    torch.testing.assert_close(runner.prefill([[7]] * 3).logits, torch.stack(expected), atol=1e-4, rtol=0)


def test_short_chunks_make_one_group():
    counts = np.array([1, 3, 1, 2, 9])
    layout = Layout(np.arange(5), np.zeros((5, 1), dtype=int), 0 * counts, counts, counts.clip(max=1), 0 * counts)
    assert len(list(ForwardBatch(layout, torch.zeros(16)).groups())) == 1


def test_a_pass_takes_embeddings_and_positions(llm):
    model, tokens = llm.target.model, torch.arange(5, 12)
    positions = torch.tensor([0, 1, 5, 6, 7, 20, 21])
    embeddings = model.get_input_embeddings()(tokens).detach()
    expected = model(tokens[None], attention_mask=torch.ones(1, 7), position_ids=positions[None]).logits[0, -1:]

    runner = StaticRunner(llm.target.backend, (), [7])
    zero = np.zeros(1, dtype=np.int64)
    layout = Layout(zero, runner.block_tables, zero, zero + 7, zero + 1, zero)
    with torch.inference_mode():
        logits = runner.run(ForwardBatch(layout, 0 * tokens, None, embeddings, positions)).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("runtime", "most"), [("eager", 8), ("auto", 9)])
def test_few_sequences_run_beside_a_long_one_where_attention_pads_them(runtime, most):
    engine = make_engine(make_target("llama", runtime), tokens=1000)
    for sequence in (greedy([9] * 490, 5), *(greedy([token], 5) for token in range(8))):
        engine.add(sequence)
    engine.step()
    assert len(engine.scheduler.running) == most


def test_the_memory_of_a_draft_model_and_of_snapshots_is_counted(target):
    alone, with_draft = (fit_limits([target] * count, 64, 4096, max_bytes=2**20).tokens for count in (1, 2))
    assert with_draft == alone // 2

    hybrid = make_target("qwen3_5_text", num_hidden_layers=4)
    limits = fit_limits([hybrid], 1000, 4096, max_bytes=2**24)
    size = replace(limits, cached_sequences=limits.sequences).cache_size(lookahead=1)
    assert (size.sequences + size.snapshots) * hybrid.backend.state_shape.bytes_per_sequence(1) <= 2**23


def test_generate_batch_gives_what_generate_gives(model_dir, trained):
    decoder = draftsmith.load(model_dir, trained / "head", model_dir, lookup=True, dtype="float32")
    prompts = ["Hi", [{"role": "user", "content": "How are you?"}], [5, 9, 17], "Hi"]
    for options in ({}, {"temperature": 0.8, "seed": 3, "stop": "e"}):
        batch = decoder.generate_batch(prompts, 12, **options)
        alone = [decoder.generate(prompt, 12, **options) for prompt in prompts]
        assert [(one.text, one.tokens) for one in batch] == [(one.text, one.tokens) for one in alone]
    assert decoder.generate_batch([]) == []


@pytest.mark.parametrize(("prompts", "message"), [("Hi", "list of prompts"), (["Hi", []], r"prompts\[1\].*empty")])
def test_generate_batch_names_the_wrong_prompt(prompts, message):
    with pytest.raises(draftsmith.UserError, match=message):
        draftsmith.load(make_model(), tokenizer=make_tokenizer()).generate_batch(prompts)


@pytest.mark.parametrize(("load", "head_works"), [(2, True), (24, False)])
def test_under_load_the_head_does_not_even_read_the_prompts(target, load, head_works):
    """Here 8 rows cost what one does, and each further row nearly as much as any."""
    costs = Costs([1, 8, 64], [1.0, 1.0, 7.5], level=0.05, nodes=4)
    drafters = [DrafterWeights(target, NamedDrafters(make_head(target, "eagle3"))).drafter("head")]
    proposer = Proposer(drafters, TreeConfig(), costs, batch_costs=lambda: BatchCosts(costs, 0.0, 0.005))
    engine = make_engine(target, proposer, sequences=load)
    prompts = [[7] * 20 + [number, 1] for number in range(load)]
    sequences = [greedy(prompt, 12) for prompt in prompts]
    for sequence in sequences:
        engine.add(sequence)
    for _ in range(3):
        engine.step()
    assert (drafters[0].lengths[sequences[-1].index] > 0) == head_works

    # When the load falls, it catches up on all that it has missed, the shared prefix included.
    *others, last = sequences
    for sequence in others:
        engine.abort(sequence)
    list(engine.run([]))
    assert drafters[0].lengths[last.index] > len(prompts[-1])
    assert last.tokens[22:] == reference(target.model, prompts[-1], 12, eos_token_id=None)
