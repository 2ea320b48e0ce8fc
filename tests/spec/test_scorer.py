"""What the scorer is shown while decoding, and what it learns from that."""

import pytest
import torch
from scripted import Oracle, decode, greedy, make_engine
from tiny import make_head, make_model, make_target, target_of

from draftsmith.spec.config import TreeConfig
from draftsmith.spec.costs import BatchCosts, Costs
from draftsmith.spec.drafters.base import Candidates
from draftsmith.spec.drafters.head_runtime import HeadRuntime
from draftsmith.spec.drafters.lookup import LookupDrafter
from draftsmith.spec.drafters.model import SHARPNESS, ModelDrafter
from draftsmith.spec.drafters.model_cpu import KernelModel
from draftsmith.spec.proposer import Proposer
from draftsmith.spec.scorer import OFFERS, Evidence, Scorer
from draftsmith.spec.scorer_fit import BLOCKS, LEAST_EXAMPLES, ExampleCollector, Examples, fit_correction

CPU = torch.device("cpu")
PROMPT = [5, 9, 13, 5, 9, 21, 40, 7]
#: Rows are free, and a pass of the draft model costs a tenth of a step.
COSTS = Costs([1, 64], [1.0, 1.0], level=0.1, nodes=16, model_share=0.95)


def confident_target(kind, attends=True):
    """A random model whose best token is likely, so that its drafts for itself run deep."""
    model = make_model(kind, tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight *= 30
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight *= attends
    return target_of(model, name=kind)


def offered(evidence, row, name):
    probabilities = evidence.probabilities[row, :, list(OFFERS).index(name)]
    return dict(
        zip(evidence.tokens[row][probabilities > 0].tolist(), probabilities[probabilities > 0].tolist(), strict=True)
    )


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
@pytest.mark.parametrize("way", ["ahead", "by depth", "called back", "torch"])
def test_a_target_that_drafts_for_itself_is_shown_its_own_probabilities(kind, way):
    """So the model's cache is right at every node, however many depths a pass had, and labels meet their nodes."""
    target = confident_target(kind)
    model = (ModelDrafter if way == "called back" else KernelModel)(target, target.spec.vocab_size)
    head = HeadRuntime(make_head(target, "medusa" if way == "torch" else "eagle3"), target.frozen).drafter()
    drafters = [head, model, LookupDrafter(CPU)]
    costs = COSTS if way == "ahead" else None
    proposer = Proposer(drafters, TreeConfig(16), costs, batch_costs=lambda: BatchCosts(COSTS), recycles=True)
    proposer.examples = ExampleCollector()
    engine = make_engine(target, proposer)
    if way == "torch":
        proposer.cpu_builder = None
    list(engine.run([greedy(PROMPT, 60), greedy(PROMPT[::-1] * 5, 45), greedy(PROMPT[:2], 3)]))

    depths = set()
    for evidence, its_depths, tokens, logprobs in proposer.examples.gathered:
        for row, (best, second) in enumerate(tokens[:, :2].tolist()):
            if offer := offered(evidence, row, "model"):
                depths.add(int(its_depths[row]))
                ratio = (SHARPNESS * (logprobs[row, 1] - logprobs[row, 0])).exp().item()
                assert offer.get(second, 0) / offer[best] == pytest.approx(ratio, abs=2e-3)
    assert depths >= set(range(5))


def test_right_guesses_save_passes_of_the_draft_model():
    target = confident_target("llama", attends=False)  # So its answer loops, and lookup can follow it.
    answer = decode(target, None, greedy(PROMPT, 200)).tokens

    def passes_a_token(kind):
        proposer = Proposer([kind(target, target.spec.vocab_size), LookupDrafter(CPU)], TreeConfig(depth=8), COSTS)
        engine = make_engine(target, proposer, sequences=1)
        passes = 0
        for _ in engine.run([greedy(PROMPT + answer, 90)]):
            passes += (getattr(proposer.controller, "steps", [1])[0] - 1) / COSTS.level
        return passes / 90

    assert passes_a_token(KernelModel) < 0.6 * passes_a_token(ModelDrafter)


def test_recycled_logits_draft_what_the_text_has_never_had():
    target = make_target()

    def accepted_unseen(recycles):
        proposer = Proposer([LookupDrafter(CPU)], TreeConfig(16), recycles=recycles)
        output = decode(target, proposer, greedy(PROMPT, 120))
        text = PROMPT + output.tokens
        pairs = enumerate(zip(output.tokens, output.sources, strict=True), start=len(PROMPT))
        return sum(source == "lookup" and token not in text[:position] for position, (token, source) in pairs)

    assert accepted_unseen(recycles=False) == 0 < accepted_unseen(recycles=True)


def test_a_sequence_does_not_recycle_the_logits_of_the_one_before():
    engine = make_engine(make_target(), Proposer([LookupDrafter(CPU)], TreeConfig(8), recycles=True), sequences=1)
    first, second = ([round_.tree for _, round_ in engine.run([greedy(PROMPT, 30)])] for _ in range(2))
    assert first == second


def test_a_fit_learns_that_the_heads_second_choice_is_right():
    class Mistaken(Oracle):
        def expand(self, frontier, count):
            tokens = super().expand(frontier, count).tokens
            return Candidates(tokens, torch.tensor([0.7, 0.2, 0.01]).expand(tokens.shape))

    target = confident_target("llama")
    text = PROMPT + decode(target, None, greedy(PROMPT, 240)).tokens

    def run(correction, examples=None):
        proposer = Proposer([Mistaken(text, rank=1)], TreeConfig(2, "chain"), correction=correction)
        proposer.examples = examples
        return decode(target, proposer, greedy(PROMPT, 240)).acceptance_length

    collector = ExampleCollector()
    examples = collector.gathered
    assert run(None, collector) == 1
    assert run(fit_correction(examples)) > 1.95
    assert fit_correction(examples[: LEAST_EXAMPLES - 1]) is None


def examples_of(probabilities, right):
    """The head offers the tokens 0, 1, ... with `probabilities`, and the target takes `right`."""
    count, candidates = probabilities.shape
    evidence = Evidence.zeros((count,), candidates)
    evidence.tokens[:] = torch.arange(candidates)
    evidence.probabilities[:, :, 0] = probabilities
    evidence.matches[:, 0] = 1
    return Examples(evidence, torch.zeros(count, 1), right[:, None], torch.zeros(count, 1))


@pytest.mark.parametrize("odd", [0, 3, 6])
def test_one_odd_answer_does_not_keep_a_good_fit_out(odd):
    offers = torch.tensor([0.7, 0.2]).expand(150, 2)
    answers = [examples_of(offers, torch.full((150,), int(number != odd))) for number in range(7)]
    probabilities, _ = Scorer(fit_correction(answers), CPU)(answers[0].evidence, depth=0)
    assert probabilities[0, 1] > 0.7


def test_a_fit_that_fails_on_held_out_examples_is_dropped():
    """This head's probabilities are right already, so a fit can only learn the repeated examples by heart."""
    generator = torch.Generator().manual_seed(0)
    probabilities = torch.randn(BLOCKS, 4, generator=generator).softmax(1)
    right = torch.multinomial(probabilities, 1, generator=generator)[:, 0]
    examples = examples_of(probabilities[:, :3].repeat_interleave(10, 0), right.repeat_interleave(10))
    assert fit_correction([examples]) is None
