"""Run an evaluation and assemble `results.json`."""

import itertools
import json
import platform
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import draftsmith
from draftsmith.data.store import Store
from draftsmith.decode.config import TreeConfig
from draftsmith.decode.engine import DrafterWeights
from draftsmith.decode.streaming import text_pieces
from draftsmith.decode.tuning import hardware
from draftsmith.eval.config import EvalConfig
from draftsmith.eval.contenders import BASELINE_NAMES, Contender, lineup
from draftsmith.eval.metrics import all_figures
from draftsmith.eval.questions import Question, count_seen
from draftsmith.eval.report import write_report
from draftsmith.eval.results import FORMAT_VERSION, Results
from draftsmith.eval.runner import Turn, run_questions
from draftsmith.files import digest, read_json, read_lines, write_json, write_lines
from draftsmith.heads.folder import weights_digest
from draftsmith.layout import RunFolder
from draftsmith.target.chat import Chat

SAMPLES = 4
CURVE_POINTS = 200


@dataclass
class Evaluation:
    config: EvalConfig
    tree: TreeConfig
    questions: list[Question]
    folder: RunFolder
    head_folder: Path | None
    seed: int
    settings: dict[str, Any]


def _environment(weights: DrafterWeights, head_folder: Path | None) -> dict[str, Any]:
    target = weights.target
    return {
        "target": target.spec.name,
        "target_fingerprint": target.spec.fingerprint,
        "head": head_folder and weights_digest(head_folder),
        "hardware": hardware(target.device),
        "dtype": str(target.dtype).removeprefix("torch."),
        "runtime": target.runtime,
        "python": platform.python_version(),
        **{module.__name__: str(module.__version__) for module in (draftsmith, torch, transformers)},
    }


def _examples(turns: list[Turn], label: str, chat: Chat) -> dict[str, Any]:
    """Sample answers from different categories, and one real tree."""
    drafted = [turn for turn in turns if "tree" in turn["answers"][label]]
    firsts = list({turn["category"]: turn for turn in reversed(drafted)}.values())[::-1]
    samples, tree = [], None
    for turn in firsts[:: max(1, len(firsts) // SAMPLES)][:SAMPLES]:
        answer = turn["answers"][label]
        pieces = list(text_pieces(chat, zip(answer["tokens"], answer["sources"], strict=True)))
        samples.append({"category": turn["category"], "prompt": turn["prompt"], "pieces": pieces})
    if drafted:
        tree = max(
            (turn["answers"][label]["tree"] for turn in drafted[:20]),
            key=lambda t: (min(len(t["path"]), 4), len(t["tokens"])),
        )
        tree = tree | {"words": [chat.decode([token], special=True) for token in tree["tokens"]]}
    return {"drafter": label, "samples": samples, "tree": tree}


def _training_curve(head_folder: Path | None) -> list[dict[str, Any]]:
    lines = read_lines(head_folder.parent / "metrics.jsonl") if head_folder else []
    every, kept = max(1, len(lines) // CURVE_POINTS), ("step", "loss", "acceptance_length")
    chosen = [line for index, line in enumerate(lines) if index % every == 0 or "acceptance_length" in line]
    return [{key: line[key] for key in kept if key in line} for line in chosen]


def _leak_warnings(evaluation: Evaluation, chat: Chat) -> list[str]:
    folder = evaluation.head_folder
    training = folder and read_json(folder / "config.json").get("training")
    if not folder or not training:
        return []
    if not Store.exists(store := folder / training["data"]["folder"]):
        return ["The head's training data is not at hand, so these prompts were not checked against it."]
    seen = count_seen(evaluation.questions, chat, Store(store))
    problem = f"{seen} of {len(evaluation.questions)} evaluation prompts occur in the head's training data."
    return [f"{problem} Its figures are too good; evaluate on other prompts."] if seen else []


def _write_answers(turns: list[Turn], contenders: list[Contender], chat: Chat, folder: Path) -> None:
    """One file for each contender, in Spec-Bench's answer format."""
    questions = [list(group) for _, group in itertools.groupby(turns, lambda turn: json.dumps(turn["question"]))]
    for contender in contenders:
        name, lines = re.sub(r"[^\w.]+", "-", contender.label).strip("-"), []
        for question in questions:
            answers = [turn["answers"][contender.label] for turn in question]
            choice = {
                "index": 0,
                "turns": [chat.decode(answer["tokens"]) for answer in answers],
                "decoding_steps": [len(answer["lengths"]) for answer in answers],
                "new_tokens": [len(answer["tokens"]) for answer in answers],
                "wall_time": [answer["first_seconds"] + answer["seconds"] for answer in answers],
                "accept_lengths": [length for answer in answers for length in answer["lengths"]],
            }
            facts = {"question_id": question[0]["question"], "category": question[0]["category"], "model_id": name}
            lines.append(facts | {"answer_id": digest([facts, choice]), "choices": [choice]})
        write_lines(folder / f"{name}.jsonl", lines)


def evaluate(weights: DrafterWeights, evaluation: Evaluation) -> Results:
    config, folder, chat = evaluation.config, evaluation.folder, weights.target.chat
    environment, warnings = _environment(weights, evaluation.head_folder), _leak_warnings(evaluation, chat)
    drafters, baselines = lineup(weights, evaluation.tree, config)
    measured = {key: value for key, value in asdict(config).items() if not key.startswith(("min_", "answers"))}
    inputs = [
        measured,
        asdict(evaluation.tree),
        evaluation.seed,
        [asdict(question) for question in evaluation.questions],
    ]
    key = digest(
        [environment, inputs, chat.arguments, weights.drafts.names, weights.drafts.model and weights.drafts.model.name]
    )
    journal = folder.eval_journal(key)
    turns = run_questions(weights.target, evaluation.questions, drafters + baselines, journal, evaluation.seed)

    def entry(contender: Contender) -> dict[str, Any]:
        peers = {other.name: other.label for other in baselines if other.temperature == contender.temperature}
        generate, greedy = peers.get(BASELINE_NAMES["generate"]), not contender.temperature
        return contender.describe() | all_figures(turns, contender.label, peers["plain"], generate, greedy)

    entries = [entry(contender) for contender in drafters or [each for each in baselines if each.name == "plain"]]
    results = {
        "format_version": FORMAT_VERSION,
        "environment": environment,
        "config": evaluation.settings | {"eval": asdict(config), "tree": asdict(evaluation.tree)},
        "prompt_source": evaluation.questions[0].origin,
        "results": entries,
        "baselines": [entry(contender) for contender in baselines if drafters or contender.name != "plain"],
        "warnings": warnings,
        "examples": _examples(turns, max(entries, key=lambda entry: entry["acceptance_length"])["name"], chat),
        "training": _training_curve(evaluation.head_folder),
    }
    write_lines(folder.rounds, turns)
    if config.answers:
        _write_answers(turns, drafters + baselines, chat, folder.answers)
    write_json(folder.results, results)
    typed = Results.model_validate(results)
    write_report({"": typed}, folder.report)
    journal.unlink()
    return typed
