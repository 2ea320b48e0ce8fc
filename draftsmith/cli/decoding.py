"""The `tune`, `eval`, `generate` and `report` commands."""

import itertools
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from draftsmith.cli.config import Config, Request
from draftsmith.cli.workspace import Workspace, chosen_head
from draftsmith.decode.engine import DrafterSpec, DrafterWeights, Engine, check_prompt
from draftsmith.decode.loop import Generation, sourced_tokens
from draftsmith.decode.streaming import text_pieces
from draftsmith.errors import UserError
from draftsmith.eval import tuner
from draftsmith.eval.contenders import check_lineup
from draftsmith.eval.evaluate import Evaluation
from draftsmith.eval.evaluate import evaluate as run_evaluation
from draftsmith.eval.questions import Question, read_questions
from draftsmith.eval.report import merge, write_report
from draftsmith.eval.report.summary import print_summary
from draftsmith.eval.results import Results
from draftsmith.files import exclusive
from draftsmith.layout import RunFolder
from draftsmith.terminal import console, log, printable
from draftsmith.train.tracking import start_wandb

COLOURS = {"head": "cyan", "lookup": "yellow", "model": "green"}


def open_drafts(space: Workspace) -> DrafterSpec:
    config = space.config
    drafts = DrafterSpec.open(config.drafter, config.target, space.checkpoint.spec, space.checkpoint.chat)
    drafts.tunings.insert(0, config.folder / "tuning.json")
    return drafts


def tune_stage(space: Workspace, team: DrafterWeights) -> None:
    config, path = space.config, space.config.folder / "tuning.json"
    documents = tuner.tuning_documents(team.target, space.existing_store(), config.seed)
    best = tuner.tune(Engine(team, replace(config.tree, nodes=1)), documents, path)
    log.info("Tuned: up to %d nodes, for an estimated speed-up of %.2fx. Stored in %s.", best.nodes, best.speedup, path)


def tune(request: Request) -> None:
    chosen_head(request)
    space = Workspace(request.config)
    if not (drafts := open_drafts(space)).names:
        raise UserError("There is no drafter to tune. Set drafter.head, drafter.model or drafter.lookup=true.")
    with exclusive(request.config.folder):
        tune_stage(space, DrafterWeights(space.target, drafts))


def _show(results: Results, folder: Path) -> None:
    print_summary(results)
    print(f"Report: {folder / 'report.html'}")


def _send_to_wandb(config: Config, results: dict[str, Any]) -> None:
    tracker = start_wandb(config.track, config.folder, {})
    for entry in results["results"]:
        figures = {key: value for key, value in entry.items() if isinstance(value, int | float)}
        tracker.run.summary.update({f"eval/{entry['name']}/{key}": value for key, value in figures.items()})
    tracker.finish()


def eval_stage(config: Config, team: DrafterWeights, questions: list[Question], head_folder: Path | None) -> int:
    settings = asdict(config)
    results = run_evaluation(
        team,
        Evaluation(config.eval, config.tree, questions, RunFolder(config.folder), head_folder, config.seed, settings),
    )
    _show(results, config.folder)
    if config.track.wandb:
        _send_to_wandb(config, results.content)
    for shortfall in (missed := results.shortfalls):
        console.print(shortfall, style="red")
    return 1 if missed else 0


def evaluate(request: Request) -> int:
    config, head_folder = request.config, chosen_head(request)
    space = Workspace(config)
    drafts, questions = open_drafts(space), read_questions(config.eval, space.checkpoint.chat, space.checkpoint.spec)
    check_lineup(config.eval, drafts.names)
    with exclusive(config.folder):
        return eval_stage(config, DrafterWeights(space.target, drafts), questions, head_folder)


def generate(request: Request) -> None:
    config = request.config
    chosen_head(request)
    space = Workspace(config)
    text = config.prompt if config.prompt is not None or sys.stdin.isatty() else sys.stdin.read().strip()
    if not text:
        raise UserError("There is no prompt. Add 'prompt=<your text>', or pipe it in.")
    prompt, drafts, options = space.checkpoint.chat.prompt_tokens(text), open_drafts(space), config.generate
    check_prompt(prompt, space.checkpoint.spec)
    engine, output = Engine(DrafterWeights(space.target, drafts), config.tree), Console()
    sampling = options.temperature, options.top_k, options.top_p, config.seed
    rounds, passed = itertools.tee(engine.rounds(prompt, options.max_new_tokens, *sampling))
    for piece, source in text_pieces(space.checkpoint.chat, sourced_tokens(rounds)):
        if output.is_terminal:
            output.out(printable(piece), style=COLOURS.get(source), end="", highlight=False)
        else:
            print(piece, end="", flush=True)
    print()
    if (generation := Generation("", list(passed))).rounds:
        speed = (len(generation.tokens) - 1) / sum(one.seconds for one in generation.passes[1:])
        legend = "".join(f"; {COLOURS[name]} is from the {name}" for name in engine.names if output.is_terminal)
        lossy = " (lossy)" if config.tree.rule == "typical" else ""
        log.info(
            "%d tokens, acceptance length %.2f%s, %.1f tokens/s%s.",
            len(generation.tokens),
            generation.acceptance_length,
            lossy,
            speed,
            legend,
        )


def report(request: Request, *files: str) -> None:
    config = request.config
    paths = [Path(file) for file in files] or [config.folder / "results.json"]
    names = [path.resolve().parent.name if path.name == "results.json" else path.stem for path in paths]
    runs = {
        name if names.count(name) == 1 else str(path): Results.read(path)
        for name, path in zip(names, paths, strict=True)
    }
    write_report(runs, config.folder / "report.html")
    _show(merge(runs), config.folder)
