"""The part of an evaluation that runs in a serving engine: check it, export the head for it, and measure."""

from dataclasses import replace
from pathlib import Path

import draftsmith
from draftsmith.conf.schema import Config
from draftsmith.errors import UserError
from draftsmith.eval.engines.advice import acceptance_warnings, advise
from draftsmith.eval.engines.measure import Measurement
from draftsmith.eval.engines.plan import EnginePlan
from draftsmith.eval.engines.server import ServerError
from draftsmith.eval.report.render import report_of, write_report
from draftsmith.eval.results import HEAD_PLACEHOLDER, Results
from draftsmith.export import exporter
from draftsmith.export.portability import portable_adapter
from draftsmith.files import atomic, digest, file_digest, read_lines, write_json
from draftsmith.heads.base import Head
from draftsmith.heads.folder import weights_digest
from draftsmith.integrations.base import DRAFT_MODEL, HEAD, QUANTISED_HEAD, ExportedHead, ServerIntegration
from draftsmith.integrations.gguf_model import write_draft_model
from draftsmith.integrations.llama_cpp import Q8_0
from draftsmith.integrations.target import FLOAT_DTYPES
from draftsmith.run.exporting import open_for_export
from draftsmith.run.workspace import Workspace
from draftsmith.target.gguf.file import import_gguf
from draftsmith.target.source import ModelSource
from draftsmith.terminal import log

#: The folder among a run's exports that has the heads which engines were measured with, and the engines' logs.
MEASURED = "measured"


def plan_measurement(config: Config, head: Head | None) -> EnginePlan | None:
    """Refuse whatever would stop the engine from being measured. None without `eval.engine`."""
    engine = config.eval.engine
    if engine is None:
        return None
    plan = EnginePlan(config.eval)
    if head is None:
        raise UserError(f"eval.engine={engine} measures a head, and there is none. Train one, or set drafter.head.")
    # Running servers need no export, and have shown that they start.
    dtype, check_target = (config.export.dtype, config.export.check_target) if plan.command else ("auto", False)
    adapter = portable_adapter(head, plan.integration, dtype, check_target)
    plan.exports[HEAD] = plan.integration.exported(adapter, Path(HEAD_PLACEHOLDER))
    if not plan.command:
        return plan
    if head.ships_with_target:
        raise UserError(
            "This head is served inside a copy of its target. Export it, start that copy with and without drafting, "
            "and give eval.engine_url and eval.plain_url in place of eval.engine_command."
        )
    if plan.integration.format == "gguf":
        import_gguf()
    if not adapter.unrolls:
        plan.fit_to_block(head.depth)
    return plan


def export_head(workspace: Workspace, plan: EnginePlan, head_folder: Path) -> None:
    """Write what the engine is to load. It stays, as the advised command names it."""
    integration, head = plan.integration, plan.exports[HEAD]
    plan.dtype = dtype = workspace.config.export.dtype
    plan.exports[HEAD] = replace(head, path=_write_once(workspace, integration, dtype, head_folder))
    # `auto` quantises wherever the head bears it, so only a precision that was asked for leaves something to gain.
    if plan.config.levers and dtype in FLOAT_DTYPES and Q8_0 in integration.dtypes:
        try:
            plan.exports[QUANTISED_HEAD] = replace(head, path=_write_once(workspace, integration, Q8_0, head_folder))
        except UserError as error:
            plan.skip(QUANTISED_HEAD, str(error))


def export_draft_model(workspace: Workspace, plan: EnginePlan, model: ModelSource) -> None:
    """Have the engine try the small model too."""
    try:
        path = _gguf_of(workspace, model) if plan.integration.format == "gguf" else _checkpoint_of(workspace, model)
        plan.exports[DRAFT_MODEL] = ExportedHead(path, plan.integration.draft_model_method)
    except UserError as error:
        plan.skip(DRAFT_MODEL, str(error))


def _gguf_of(workspace: Workspace, model: ModelSource) -> Path:
    if model.gguf:
        return model.gguf.path
    content = digest([model.name, model.revision(), workspace.source.name, draftsmith.__version__])
    path = workspace.folder.export(MEASURED) / f"model-{content}" / f"{Path(model.name).name}-{Q8_0}.gguf"
    if not path.exists():
        with atomic(path) as scratch:
            write_draft_model(model, workspace.source, scratch)
    return path.resolve()


def _checkpoint_of(workspace: Workspace, model: ModelSource) -> Path:
    """Its hub id or folder, if vLLM and SGLang would take that."""
    if model.gguf or model.settings.adapter:
        raise UserError(f"The engine cannot load {model.name}. Set drafter.model to a hub id or a model's folder.")
    sizes = model.spec.vocab_size, workspace.source.spec.vocab_size
    if sizes[0] != sizes[1]:
        raise UserError(f"The engine needs equal vocabulary sizes, and the two models have {sizes[0]} and {sizes[1]}.")
    return Path(model.name)


def measure_in_engine(workspace: Workspace, plan: EnginePlan, results: Results) -> None:
    """Add the engine's figures to `results` and its files. Nothing else may still hold the target."""
    workspace.release_target()
    source = workspace.source
    prompts = [turn["prompt_ids"] for turn in read_lines(workspace.folder.rounds)]
    engine = plan.integration.engine
    if source.in_memory and plan.command and source.device.type != "cpu":
        log.warning("The model that you passed stays on %s, so the engine must fit beside it.", source.device)
    logs = workspace.folder.export(MEASURED) / f"{engine}-logs"
    log.info("Measuring in %s, on all %d prompts, at concurrency %s.", engine, len(prompts), plan.concurrencies)
    measurement = Measurement(plan, prompts, source.chat.tokenizer, logs)
    try:
        measurement.run()
    except ServerError as error:
        raise ServerError(
            f"{error}\nSo speed in {engine} is unknown. draftsmith's own measurement is kept in "
            f"{workspace.folder.results}, and `draftsmith eval` with the same prompts and settings goes on from it."
        ) from error
    title = plan.integration.title
    skipped = [f"{title} was not measured with '{name}'. {reason}" for name, reason in plan.skipped.items()]
    results.warnings = acceptance_warnings(title, measurement.entries, results.chain) + skipped + results.warnings
    results.engine = measurement.entries
    results.engine_advice = [advise(plan, measurement.entries, measurement.version)]
    write_json(workspace.folder.results, results.content)
    write_report(report_of({"": results}), workspace.folder)


def _write_once(workspace: Workspace, integration: ServerIntegration, dtype: str, head_folder: Path) -> Path:
    """The folder is named for its content, so that a command which was advised earlier keeps its files."""
    head_config = file_digest(head_folder / "config.json")
    content = digest([weights_digest(head_folder), head_config, workspace.source.spec.name, draftsmith.__version__])
    folder = workspace.folder.export(MEASURED) / f"{integration.format}-{dtype}-{content}"
    if not all((folder / file).exists() for file in integration.files):
        head, _, target = open_for_export(workspace)
        config = replace(workspace.config.export, format=integration.format, dtype=dtype)
        exporter.write_head(head, target, config, folder)
    return integration.head_path(folder.resolve())
