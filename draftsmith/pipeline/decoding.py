"""The stages that decode: tuning the tree, evaluating, and opening an engine."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from draftsmith.decode.acceptance import RULES
from draftsmith.decode.drafters.spec import DrafterSpec
from draftsmith.decode.drafters.weights import DrafterWeights
from draftsmith.decode.engine import Engine
from draftsmith.errors import UserError
from draftsmith.eval import tuner
from draftsmith.eval.contenders import check_lineup
from draftsmith.eval.evaluate import Evaluation
from draftsmith.eval.evaluate import evaluate as run_evaluation
from draftsmith.eval.questions import Question, read_questions
from draftsmith.eval.results import Results
from draftsmith.files import exclusive
from draftsmith.pipeline.ownership import refuse_foreign
from draftsmith.pipeline.workspace import Workspace
from draftsmith.terminal import log
from draftsmith.train.tracking import start_wandb


def open_drafters(workspace: Workspace) -> DrafterSpec:
    """The drafters in the settings. That is quick, and comes before the target's weights are loaded."""
    head = workspace.chosen_head()
    named = replace(workspace.settings.config.drafter, head=str(head) if head else None)
    source = workspace.source
    drafters = DrafterSpec.open(named, source.settings, source.spec, source.chat)
    drafters.tunings.insert(0, workspace.folder.tuning)
    return drafters


def open_engine(workspace: Workspace) -> Engine:
    drafters = open_drafters(workspace)
    return Engine(DrafterWeights(workspace.target, drafters), workspace.settings.config.tree)


def tune(workspace: Workspace) -> tuner.Tuning:
    config = workspace.settings.config
    folder = workspace.folder
    drafters = open_drafters(workspace)
    if not drafters.names:
        raise UserError("There is no drafter to tune. Set drafter.head, drafter.model or drafter.lookup=true.")
    refuse_foreign(folder, folder.tuning)
    with exclusive(folder.root):
        documents = tuner.tuning_documents(workspace.target, workspace.existing_store(), config.seed)
        # With a fixed size, the engine does not first measure costs that tuning is about to measure better.
        engine = Engine(DrafterWeights(workspace.target, drafters), replace(config.tree, nodes=1))
        best = tuner.tune(engine, documents, folder.tuning)
    log.info(
        "Tuned: up to %d nodes, for an estimated speed-up of %.2fx. Stored in %s.",
        best.nodes,
        best.speedup,
        folder.tuning,
    )
    return best


def check_evaluation(workspace: Workspace, drafter_names: list[str], prompts: Iterable[Any] | None) -> list[Question]:
    """Refuse whatever would stop an evaluation of these drafters. Returns its questions."""
    config = workspace.settings.config
    folder = workspace.folder
    questions = read_questions(config.eval, workspace.source.chat, workspace.source.spec, prompts)
    check_lineup(config.eval, drafter_names)
    refuse_foreign(folder, folder.results, folder.rounds, folder.report)
    return questions


def check_evaluation_after_training(workspace: Workspace) -> None:
    """Check what tuning and evaluation will need, so that a mistake does not wait for the end of training."""
    config = workspace.settings.config
    if config.drafter.head:
        raise UserError(
            "run evaluates the head that it trains. Use eval for another, or train.init_from to go on from one."
        )
    source = workspace.source
    others = DrafterSpec.open(config.drafter, source.settings, source.spec, source.chat)
    names = ["head", *others.names]
    RULES[config.tree.rule].check_drafters(names)
    check_evaluation(workspace, names, prompts=None)
    refuse_foreign(workspace.folder, workspace.folder.tuning)


def evaluate(workspace: Workspace, prompts: Iterable[Any] | None = None) -> Results:
    config = workspace.settings.config
    drafters = open_drafters(workspace)
    questions = check_evaluation(workspace, drafters.names, prompts)
    head = drafters.head_folder
    drafter = replace(config.drafter, head=str(head) if head else None)
    in_force = replace(config, target=workspace.source.settings, drafter=drafter)
    evaluation = Evaluation(config.eval, config.tree, questions, workspace.folder, head, config.seed, asdict(in_force))
    with exclusive(workspace.folder.root):
        results = run_evaluation(DrafterWeights(workspace.target, drafters), evaluation)
    if config.track.wandb:
        _send_to_wandb(workspace, results)
    return results


def _send_to_wandb(workspace: Workspace, results: Results) -> None:
    tracker = start_wandb(workspace.settings.config.track, workspace.folder.root, {})
    for entry in results.content["results"]:
        figures = {key: value for key, value in entry.items() if isinstance(value, int | float)}
        tracker.run.summary.update({f"eval/{entry['name']}/{key}": value for key, value in figures.items()})
    tracker.finish()
