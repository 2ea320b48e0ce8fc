"""The stages that decode: tuning the tree, evaluating, and opening an LLM."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from typing import Any

from draftsmith.conf.schema import without
from draftsmith.engine.llm import LLM
from draftsmith.errors import UserError
from draftsmith.eval import tuner
from draftsmith.eval.config import ENGINE_SETTINGS
from draftsmith.eval.evaluate import GREEDY_ENGINES, Evaluation
from draftsmith.eval.evaluate import evaluate as run_evaluation
from draftsmith.eval.outputs import check_outputs
from draftsmith.eval.questions import Question, read_questions, refuse_training_files
from draftsmith.eval.report.render import rendered, report_of
from draftsmith.eval.results import Record, Results
from draftsmith.eval.variants import check_drafters
from draftsmith.files import exclusive
from draftsmith.heads.folder import load_head
from draftsmith.heads.own_layer import OWN_LAYER_TITLE, shipped_layer
from draftsmith.ownership import refuse_foreign
from draftsmith.run import comparing, engines
from draftsmith.run.drafters import fastest_llm, named_drafters, open_drafters, small_model
from draftsmith.run.workspace import Workspace
from draftsmith.spec.accept import check_rule
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.target.config import THINKING_FACTOR
from draftsmith.target.reasoning import Reasoning
from draftsmith.terminal import log
from draftsmith.train.tracking import log_report, start_wandb


def open_llm(workspace: Workspace) -> LLM:
    return fastest_llm(workspace, named_drafters(workspace))


def tune(workspace: Workspace) -> tuner.Tuning:
    config = workspace.config
    folder = workspace.folder
    drafters = open_drafters(workspace)
    if not drafters.names:
        raise UserError("There is no drafter to tune. Set drafter.head, drafter.model or drafter.lookup=true.")
    workspace.require_store("Without data.store, tuning makes its own text.")
    refuse_foreign(folder, folder.tuning)
    with exclusive(folder.root):
        documents = tuner.tuning_documents(workspace.target, workspace.existing_store(), config.seed)
        # With a fixed size, `LLM` does not first measure costs that tuning is about to measure better.
        llm = LLM(DrafterWeights(workspace.target, drafters), replace(config.tree, nodes=1))
        asked = config.eval.sampling(0)
        best = tuner.tune(
            llm, documents, folder.tuning, asked=asked if asked.is_constrained else config.data.constraint
        )
    log.info("Tuned: up to %d nodes, for about %.2fx. Stored in %s.", best.nodes, best.speedup, folder.tuning)
    return best


def check_evaluation(workspace: Workspace, drafter_names: list[str], prompts: Iterable[Any] | None) -> list[Question]:
    """Refuse whatever would stop an evaluation of these drafters. Returns its questions."""
    config = workspace.config
    questions = read_questions(config.eval, workspace.source.chat, workspace.source.spec, prompts)
    check_drafters(config.eval, drafter_names)
    check_outputs(workspace.folder, answer_labels=[])
    if config.eval.engine and any(config.eval.temperatures):
        log.warning(GREEDY_ENGINES)
    return questions


def check_evaluation_after_training(workspace: Workspace) -> None:
    """Check what tuning and evaluation will need, so that a mistake does not wait for the end of training."""
    config = workspace.config
    if config.drafter.head:
        raise UserError(
            "run evaluates the head that it trains. Use eval for another, or train.init_from to go on from one."
        )
    source = workspace.source
    # These are only checked now. Kept for the evaluation, they would fill memory all through training.
    for folder in comparing.listed_heads(config.eval.compared):
        load_head(folder, source.spec, config.target.trust_remote_code)
    others = NamedDrafters.open(config.drafter, source.settings, source.spec, source.chat)
    if others.model is None and any("model" in mix for mix in config.eval.mixes):
        others.offer(small_model(workspace))
    names = ["head", *others.names]
    check_rule(config.tree.rule, names)
    refuse_training_files(config.eval, config.data, len(check_evaluation(workspace, names, prompts=None)))
    refuse_foreign(workspace.folder, workspace.folder.tuning)
    if config.eval.engine:
        own = workspace.own_head()
        trusted = config.target.trust_remote_code
        head = load_head(own, source.spec, trusted) if own else workspace.sketch_head(source.spec)
        engines.plan_measurement(config, head)


def evaluate(workspace: Workspace, prompts: Iterable[Any] | None = None) -> Results:
    workspace = comparing.with_first_head(workspace)
    config = workspace.config
    if not workspace.settings.is_set("eval.max_new_tokens") and Reasoning(workspace.source.chat).is_on:
        config = replace(config, eval=replace(config.eval, max_new_tokens=THINKING_FACTOR * config.eval.max_new_tokens))
    drafters = open_drafters(workspace)
    heads = comparing.open_heads(workspace, drafters)
    questions = check_evaluation(workspace, drafters.names, prompts)
    plan = engines.plan_measurement(config, drafters.head)
    head = drafters.head_folder
    drafter = replace(config.drafter, head=str(head) if head else None)
    in_force = replace(config, target=workspace.source.settings, drafter=drafter)
    evaluation = Evaluation(config.eval, config.tree, questions, workspace.folder, config.seed, asdict(in_force))
    evaluation.own_layer = _own_layer_to_compare(workspace, drafters)
    with exclusive(workspace.folder.root):
        if plan and plan.command and head:
            engines.export_head(workspace, plan, head)
        # Our own results are written first, so that they outlast an engine that fails.
        results = run_evaluation(comparing.tuned_alike(workspace, heads), evaluation)
        if plan:
            if plan.command and drafters.model:  # Running servers draft as they were started to.
                engines.export_draft_model(workspace, plan, drafters.model)
            drafters.head = evaluation.own_layer = None  # They share the target's matrices, which are to be freed.
            engines.measure_in_engine(workspace, plan, results)
            evaluation.finish()
    if config.track.wandb:
        _send_to_wandb(workspace, results)
    return results


def _own_layer_to_compare(workspace: Workspace, drafters: NamedDrafters) -> NamedDrafters | None:
    """A layer that the target ships with is what a head must beat, unless the user has chosen the baselines."""
    if drafters.head is None or workspace.settings.is_set("eval.baselines"):
        return None
    spec = workspace.source.spec
    folder = shipped_layer(spec)
    if folder is None or folder == drafters.head_folder:
        return None
    try:
        model = None if drafters.model_is_optional else drafters.model
        return NamedDrafters(load_head(folder, spec), model, drafters.lookup, head_folder=folder)
    except UserError as error:
        log.warning("The target is not evaluated with %s. %s", OWN_LAYER_TITLE, error)
        return None


def _send_to_wandb(workspace: Workspace, results: Results) -> None:
    config = results.config.model_dump(include={"eval", "tree", "drafter", "seed"})
    config["eval"] = without(config["eval"], *ENGINE_SETTINGS)
    used = config | {"environment": results.environment.model_dump()}
    tracker = start_wandb(workspace.config.track, workspace.folder.root, used)
    records: dict[str, Record] = {entry.name: entry for entry in results.results}
    records |= {f"chain/{entry.drafted} drafted": entry for entry in results.chain}
    for advice in results.engine_advice:
        records[advice.engine] = advice
        for entry in results.engine:
            records[f"{advice.engine}/{entry.name}, {entry.drafted} drafted, {entry.concurrency} at once"] = entry
    for name, record in records.items():
        for key, value in record.model_dump(exclude_unset=True).items():
            if isinstance(value, int | float) or key.endswith("_interval"):
                tracker.run.summary[f"eval/{name}/{key}"] = value
    # The sample answers stay here, as they are the user's text.
    report = report_of({"": results})._replace(examples=None)
    log_report(tracker, "eval", {table.title: table.rows for table in report.tables}, rendered(report))
    tracker.finish()
