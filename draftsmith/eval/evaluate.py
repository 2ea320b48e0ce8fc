"""Run an evaluation, from the questions to the files."""

import itertools
import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

import draftsmith
from draftsmith.engine.streaming import text_pieces
from draftsmith.eval import variants
from draftsmith.eval.chain import replay_chains
from draftsmith.eval.config import ENGINE_SETTINGS, GATES, EvalConfig
from draftsmith.eval.load import load_entries
from draftsmith.eval.metrics import grouped, paired, variant_entry
from draftsmith.eval.outputs import check_outputs, write_outputs
from draftsmith.eval.questions import Question, unseen_questions
from draftsmith.eval.results import (
    FORMAT_VERSION,
    Environment,
    Examples,
    ExampleTree,
    RecordedSettings,
    Results,
    SampleAnswer,
    TrainingPoint,
)
from draftsmith.eval.runner import run_questions
from draftsmith.eval.turns import Turn
from draftsmith.files import digest, read_lines
from draftsmith.heads.folder import weights_digest
from draftsmith.layout import RunFolder
from draftsmith.redaction import redact_settings
from draftsmith.spec.config import TreeConfig
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.spec.tuning import hardware
from draftsmith.target.chat import Chat
from draftsmith.target.reasoning import Reasoning
from draftsmith.target.target import Target

# Settings that change no recorded answer, so an interrupted evaluation resumes under other values of them.
UNMEASURED_SETTINGS = {"answers", *GATES, *ENGINE_SETTINGS}
GREEDY_ENGINES = "The engine is measured only in greedy decoding. At the other temperatures it usually accepts less."
CURVE_POINTS = 200  # a longer training log is thinned to about this
VALIDATION_KEYS = ("acceptance_length", "chain_acceptance_length")
MAX_SAMPLES = 4


@dataclass
class Evaluation:
    """What to measure, and where to keep it."""

    config: EvalConfig
    tree: TreeConfig
    questions: list[Question]
    folder: RunFolder
    seed: int
    settings: dict[str, Any]
    """All settings of the run, to be recorded in the results."""
    own_layer: NamedDrafters | None = None
    """The same drafters with the target's own layer as their head, to be timed as a baseline."""
    journals: list[Path] = field(default_factory=list)

    def finish(self) -> None:
        """Until this is called, the same evaluation takes the journals' answers, and does not decode again."""
        for journal in self.journals:
            journal.unlink(missing_ok=True)


def evaluate(heads: dict[str, DrafterWeights], evaluation: Evaluation) -> Results:
    """Decode the questions with every variant, and write the files. With `eval.engine`, the caller must `finish`.

    `heads` has the drafters with each head of `eval.compare`, those under test first. Without that, its one name is "".
    """
    config, tree, folder = evaluation.config, evaluation.tree, evaluation.folder
    weights = next(iter(heads.values()))
    target, head_folder = weights.target, weights.named.head_folder

    # Whatever can fail comes before the decoding.
    environment = describe_environment(target, head_folder)
    folders = {name: one.named.head_folder for name, one in heads.items() if one.named.head_folder}
    questions, warnings = unseen_questions(list(folders.values()), evaluation.questions, target.chat)
    if config.engine and any(config.temperatures):
        warnings.append(GREEDY_ENGINES)
    training = training_curve(head_folder) if head_folder else []
    variants.check_drafters(config, weights.named.names)  # A small model may have failed to load.
    by_head = [variants.drafting_variants(one, tree, config, name) for name, one in heads.items()]
    plain = [variants.plain_decoding(weights, config, temperature) for temperature in config.temperatures]
    # With no drafter, it is plain decoding that is tested.
    tested = list(itertools.chain(*by_head)) or plain
    baselines: list[variants.Variant] = [] if tested is plain else [*plain]
    if evaluation.own_layer:
        baselines += variants.own_layer_variants(DrafterWeights(target, evaluation.own_layer), tree, config)
    baselines += variants.transformers_variants(weights, config)
    labels = [variant.label for variant in (*tested, *baselines)]
    answer_labels = labels if config.answers else []
    check_outputs(folder, answer_labels)

    draft_model = weights.named.model.name if weights.named.model else None
    # Only an evaluation that agrees in all that the answers depend on resumes from the journals.
    measured = {name: value for name, value in asdict(config).items() if name not in UNMEASURED_SETTINGS}
    prompts = [list(map(asdict, questions)), target.chat.arguments, evaluation.seed]
    decoders = [labels, asdict(tree), list(map(weights_digest, folders.values())), draft_model]
    key = digest([environment.model_dump(), measured, prompts, decoders])
    # The replays are deleted first, as they hold only for these answers.
    chain_journal, journal = evaluation.journals = [folder.eval_journal(f"{key}-chain"), folder.eval_journal(key)]
    turns = run_questions(target, questions, [*tested, *baselines], journal, evaluation.seed)

    entries = [variant_entry(turns, variant) for variant in tested]
    most_accepted = max(entries[: len(by_head[0] or plain)], key=lambda entry: entry.acceptance_length)
    drafter = evaluation.settings.get("drafter", {}) | {"model": draft_model}
    settings = evaluation.settings | {"eval": asdict(config), "tree": asdict(tree), "drafter": drafter}
    rivals = [pair for alike in zip(*by_head, strict=True) for pair in itertools.permutations(alike, 2)]
    results = Results(
        format_version=FORMAT_VERSION,
        environment=environment,
        config=RecordedSettings(**redact_settings(settings)),
        prompt_source=questions[0].origin,
        results=entries,
        baselines=[variant_entry(turns, variant) for variant in baselines],
        heads={name: str(path) for name, path in folders.items() if name},
        comparison=[paired(turns, one.label, other.label) for one, other in rivals],
        warnings=warnings + _reasoning_warnings(turns, plain[0].label, target.chat),
        examples=_examples(turns, most_accepted.name, target.chat),
        training=training,
    )
    best = tested[labels.index(results.best.name)]
    results.load = [] if config.engine else load_entries(best, turns, evaluation.seed)
    # Replaying comes after all timings, and so cannot disturb them.
    results.chain = replay_chains(weights, config, turns, chain_journal)
    write_outputs(folder, results, turns, answer_labels, target.chat)
    if not config.engine:
        evaluation.finish()
    return results


def _reasoning_warnings(turns: list[Turn], label: str, chat: Chat) -> list[str]:
    reasoning = Reasoning(chat)
    cut = sum(reasoning.ends_inside(turn["prompt_ids"], turn["answers"][label]["tokens"]) for turn in turns)
    warning = f"{cut} of {len(turns)} answers end inside their reasoning, so the figures say little of what follows it."
    return [f"{warning} Raise eval.max_new_tokens."] if cut else []


def describe_environment(target: Target, head_folder: Path | None) -> Environment:
    versions = {library.__name__: str(library.__version__) for library in (draftsmith, torch, transformers)}
    return Environment(
        target=target.spec.name,
        target_fingerprint=str(target.spec.fingerprint),
        head=weights_digest(head_folder) if head_folder else None,
        hardware=hardware(target.device),
        dtype=str(target.dtype).removeprefix("torch."),
        runtime=target.runtime,
        **{"python": platform.python_version()} | versions,
    )


def training_curve(head_folder: Path) -> list[TrainingPoint]:
    """The log of the run that the head lies in, thinned. Every validation is kept."""
    lines = read_lines(RunFolder.around(head_folder).metrics)
    # Beside a head from elsewhere, a file of this name may be another program's.
    steps = [line for line in lines if isinstance(line, dict) and {"step", "loss"} <= line.keys()]
    stride = max(1, len(steps) // CURVE_POINTS)
    curve = []
    for index, line in enumerate(steps):
        validation = {key: line[key] for key in VALIDATION_KEYS if key in line}
        if validation or index % stride == 0:
            curve.append(TrainingPoint(step=line["step"], loss=line["loss"], **validation))
    return curve


def _examples(turns: list[Turn], label: str, chat: Chat) -> Examples:
    """One variant's answers from different categories, and one of its trees."""
    drafted = [turn for turn in turns if "tree" in turn["answers"][label]]
    if not drafted:
        return Examples(drafter=label, samples=[], tree=None)

    by_category = list(grouped(drafted, lambda turn: turn["category"]).values())
    samples = []
    for turn, *_ in by_category[:: max(1, len(by_category) // MAX_SAMPLES)][:MAX_SAMPLES]:
        answer = turn["answers"][label]
        pieces = [list(piece) for piece in text_pieces(chat, zip(answer["tokens"], answer["sources"], strict=True))]
        samples.append(SampleAnswer(category=turn["category"], prompt=turn["prompt"], pieces=pieces))
    trees = [turn["answers"][label]["tree"] for turn in drafted]
    tree = max(trees, key=lambda tree: variants.picture_rank(tree["path"], tree["tokens"]))
    words = [chat.decode([token], special=True) for token in tree["tokens"]]
    return Examples(drafter=label, samples=samples, tree=ExampleTree(**tree, words=words))
