"""Fit the scorer and the tree to this machine and these drafters, by decoding with them."""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from draftsmith.data.answers import Answerer
from draftsmith.data.config import DataConfig
from draftsmith.data.document import Document
from draftsmith.data.store import Store
from draftsmith.engine.engine import Engine
from draftsmith.engine.generation import Round
from draftsmith.engine.llm import LLM
from draftsmith.engine.params import SamplingParams
from draftsmith.spec.costs import Costs
from draftsmith.spec.proposer import Proposer
from draftsmith.spec.scorer_fit import ExampleCollector, Examples, fit_correction
from draftsmith.spec.tuning import save_tuning
from draftsmith.target.target import Target
from draftsmith.terminal import progress

DOCUMENTS = 12
#: The scorer is fitted on this many nodes, of at most so many answers of so many tokens.
EXAMPLES = 2000
MOST_ANSWERS = 24
ANSWER_TOKENS = 96
#: A prompt's first answer is greedy. Where prompts are few, further ones are sampled.
TEMPERATURE = 0.8
#: Each mix of drafters is then tried on the shortest prompts, with shorter answers.
TRIAL_DOCUMENTS = 6
TRIAL_TOKENS = 64
FREE_TEXT = SamplingParams()
COST_REPEATS = 9  # timings of each tree size, of which the median counts


@dataclass
class Tuning:
    """A tree size, with its acceptance length and its estimated speed-up over plain decoding."""

    nodes: int
    acceptance_length: float
    speedup: float


def tuning_documents(target: Target, store: Store | None, seed: int) -> list[Document]:
    """The store's held-out rows, which resemble the user's traffic, or else synthetic ones. Never a benchmark's."""
    if store and store.entries and store.spec.fingerprint == target.spec.fingerprint:
        _, held_out = store.split()
        return [store.read(entry, annotated=False) for entry in held_out[:DOCUMENTS]]
    config = DataConfig(rows=DOCUMENTS, max_new_tokens=8).sized_for("cpu", target.spec.context)
    # A row's number seeds its synthetic prompt, and no training row has a negative one.
    jobs = ((-row, None) for row in range(1, DOCUMENTS + 1))
    return list(Answerer(target, config, (), seed).answer(jobs, lambda: False))


def tune(
    llm: LLM, documents: list[Document], path: Path, alike: Costs | None = None, asked: SamplingParams = FREE_TEXT
) -> Tuning:
    """Answer the prompts of `documents`, under any grammar `asked` for, and store the scorer and tree size at `path`.

    With both a head and a draft model, each is also tuned without the other. `alike` has the target's own costs.
    """
    prompts = [document.tokens[: document.last_answer.start] for document in documents]
    costs = llm.measure_costs(COST_REPEATS)
    if alike and alike.sizes == costs.sizes:
        costs.verify = alike.verify
    costs.nodes = costs.sizes[-1]
    mixes = [costs]
    if {"head", "model"} <= set(llm.names):
        mixes += [costs.with_resting("model"), costs.with_resting("head")]

    with progress("tune") as show:
        show(0, "scorer")
        llm.correction = None
        llm.correction = fit_correction(_examples(llm, costs, prompts, asked))

        trials = []
        for done, mix in enumerate(mixes):
            show(0.5 + done / len(mixes) / 2, "tree sizes")
            trials.append(_try_sizes(llm, mix, sorted(prompts, key=len)[:TRIAL_DOCUMENTS], asked))

    bests = [max(sizes, key=lambda trial: trial.speedup) for sizes in trials]
    mixes = [replace(mix, nodes=best.nodes) for mix, best in zip(mixes, bests, strict=True)]
    fastest = max(range(len(mixes)), key=lambda index: bests[index].speedup)
    fewer = [(llm.setting(without=mix.resting[0]), replace(mix, resting=[])) for mix in mixes[1:]]
    save_tuning(path, [(llm.setting(), mixes[fastest]), *fewer], llm.correction, list(map(asdict, trials[fastest])))
    return bests[fastest]


def _decode(llm: LLM, proposer: Proposer, requests: list[tuple[list[int], SamplingParams]]) -> Iterator[Round]:
    """The verification rounds, one answer at a time."""
    longest = max((len(prompt) + params.max_new_tokens for prompt, params in requests), default=1)
    engine = Engine(llm.target.backend, proposer, llm.limits_for(1, min(llm.target.spec.context, longest)))
    for prompt, params in requests:
        sequence = llm.new_sequence(prompt, params)
        sequence.stop.max_length = min(sequence.stop.max_length, llm.target.spec.context + 1)
        yield from (result.round for result in itertools.islice(engine.run([sequence]), 1, None))


def _examples(llm: LLM, costs: Costs, prompts: list[list[int]], asked: SamplingParams) -> list[Examples]:
    # With drafting taken to be free, more nodes are expanded.
    proposer = llm.new_proposer(replace(costs, level=0))
    proposer.rule = "exact"
    proposer.examples = ExampleCollector()
    examples = proposer.examples.gathered
    requests = []
    for seed, prompt in zip(range(MOST_ANSWERS), itertools.cycle(prompts)):
        temperature = TEMPERATURE if seed >= len(prompts) else 0.0
        requests.append((prompt, replace(asked, max_new_tokens=ANSWER_TOKENS, temperature=temperature, seed=seed)))
    for _ in _decode(llm, proposer, requests):
        if sum(len(one.tokens) for one in examples) >= EXAMPLES:
            break
    return examples


def _try_sizes(llm: LLM, costs: Costs, prompts: list[list[int]], asked: SamplingParams) -> list[Tuning]:
    """Decode with the largest trees. A smaller one would have been their first nodes, so one run prices all sizes."""
    proposer = llm.new_proposer(costs)
    rounds = list(_decode(llm, proposer, [(prompt, replace(asked, max_new_tokens=TRIAL_TOKENS)) for prompt in prompts]))
    trials = []
    # The first size is the root alone, which is worth trying only if nothing more fits the context.
    for size in costs.sizes[1:] or [1]:
        tokens = sum(node < size for one in rounds for node in one.path)
        drafting = sum(one.draft_seconds for one in rounds)
        if not proposer.cpu_builder:  # torch drafts fewer depths for a smaller tree.
            smaller = llm.new_proposer(replace(costs, nodes=size))
            drafting *= smaller.depths(smaller.drafters) / max(1, proposer.depths(proposer.drafters))
        seconds = drafting + sum(costs.verifying(min(size, len(one.tree.tokens))) for one in rounds)
        figures = (tokens / len(rounds), tokens * costs.verify[0] / seconds) if rounds else (1, 1)
        trials.append(Tuning(size, *figures))
    return trials
