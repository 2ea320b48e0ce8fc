"""The files of an evaluation: tell ours from a user's, keep the earlier ones, and write the new."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from draftsmith.errors import UserError
from draftsmith.eval.report.render import report_of, write_report
from draftsmith.eval.results import Results
from draftsmith.eval.turns import Turn
from draftsmith.files import digest, write_json, write_lines
from draftsmith.heads.folder import weights_digest
from draftsmith.layout import RunFolder
from draftsmith.ownership import is_ours, refuse_foreign
from draftsmith.target.chat import Chat
from draftsmith.terminal import log


def check_outputs(folder: RunFolder, answer_labels: list[str]) -> None:
    """Refuse if a file that is not ours has the name of an output. `answer_labels` get Spec-Bench files."""
    answer_files = [_answer_file(folder, label) for label in answer_labels]
    unknown_answers = [path for path in answer_files if not _is_our_answer_file(path)]
    refuse_foreign(folder, folder.results, folder.rounds, folder.report, folder.markdown, *unknown_answers)


def write_outputs(folder: RunFolder, results: Results, turns: list[Turn], answer_labels: list[str], chat: Chat) -> None:
    """Move the earlier evaluation aside, and write this one."""
    check_outputs(folder, answer_labels)
    keep_earlier_evaluation(folder)
    # The results come first, so that the other files never lie there without them.
    write_json(folder.results, results.content)
    write_lines(folder.rounds, turns)
    for label in answer_labels:
        path = _answer_file(folder, label)
        write_lines(path, [_answer_record(question, label, path.stem, chat) for question in _by_question(turns)])
    write_report(report_of({"": results}), folder)


def evaluations_of(head_folder: Path, fingerprint: str | None, *runs: RunFolder) -> list[Results]:
    """The results for this head's very weights, the newest first: those in `runs`, then those in its own run.

    With `fingerprint`, only those that were measured on a target with these weights.
    """
    paths = []
    for run in [*runs, RunFolder.around(head_folder)]:
        earlier = sorted(run.earlier_evals.glob("*"), key=lambda path: (len(path.name), path.name), reverse=True)
        paths += [run.results, *(RunFolder(folder).results for folder in earlier)]
    weights = weights_digest(head_folder)
    found = []
    for path in filter(Path.exists, dict.fromkeys(paths)):
        try:
            results = Results.read(path)
        except UserError:
            log.warning("%s cannot be read as an evaluation, so no figures are taken from it.", path)
            continue
        if results.environment.head == weights and fingerprint in (None, results.environment.target_fingerprint):
            found.append(results)
    return found


def keep_earlier_evaluation(folder: RunFolder) -> None:
    """Move our files to a numbered folder. After a kill, each is whole somewhere, and the next call goes on."""
    answers = filter(_is_our_answer_file, sorted(folder.answers.glob("*.jsonl")))
    others = filter(is_ours, [folder.rounds, folder.report, folder.markdown, folder.results])
    files = [path.relative_to(folder.root) for path in (*answers, *others)]
    if not files:
        return
    number = max((int(path.name) for path in folder.earlier_evals.glob("*") if path.name.isdecimal()), default=1)
    kept = folder.earlier_evals / f"{number:03d}"
    # The results move last, so a folder without them is that of a move which was interrupted.
    if RunFolder(kept).results.exists() or any((kept / file).exists() for file in files):
        kept = folder.earlier_evals / f"{number + 1:03d}"
    for file in files:
        (kept / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder.root / file, kept / file)
    log.info("The earlier evaluation is kept in %s.", kept)


def _answer_file(folder: RunFolder, label: str) -> Path:
    """In Spec-Bench's format. Its stem is the `model_id` of its lines."""
    return folder.answers / (re.sub(r"[^\w.]+", "-", label).strip("-") + ".jsonl")


def _by_question(turns: list[Turn]) -> list[list[Turn]]:
    """Rows may share an id, and a question's first turns may have been left out."""
    questions: list[list[Turn]] = []
    for turn in turns:
        if turn["turn"] == 1 or not questions or turn["question"] != questions[-1][0]["question"]:
            questions.append([])
        questions[-1].append(turn)
    return questions


def _is_our_answer_file(path: Path) -> bool:
    """Other programs write the same format, but with other ids. A copy under another name is the user's to keep."""
    try:
        with path.open("rb") as lines:
            record = json.loads(lines.readline())
        header = {"question_id": record["question_id"], "category": record["category"], "model_id": path.stem}
        return record["answer_id"] == digest([header, *record["choices"]])
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _answer_record(turns: list[Turn], label: str, model_id: str, chat: Chat) -> dict[str, Any]:
    answers = [turn["answers"][label] for turn in turns]
    header = {"question_id": turns[0]["question"], "category": turns[0]["category"], "model_id": model_id}
    choice = {
        "index": 0,
        "turns": [chat.decode(answer["tokens"]) for answer in answers],
        "decoding_steps": [len(answer["lengths"]) for answer in answers],
        "new_tokens": [len(answer["tokens"]) for answer in answers],
        "wall_time": [answer["first_seconds"] + answer["seconds"] for answer in answers],
        "accept_lengths": [length for answer in answers for length in answer["lengths"]],
    }
    return header | {"answer_id": digest([header, choice]), "choices": [choice]}
