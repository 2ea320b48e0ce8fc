"""The part of an evaluation that runs in a serving engine: check it, export the head for it, and measure."""

from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import draftsmith
from draftsmith.conf.schema import Config
from draftsmith.errors import UserError
from draftsmith.eval.engines.advice import with_measurement
from draftsmith.eval.engines.measure import measure
from draftsmith.eval.engines.plan import EnginePlan, HeadExports
from draftsmith.eval.engines.server import ServerError
from draftsmith.eval.report.render import report_of, write_report
from draftsmith.eval.results import HEAD_PLACEHOLDER, Results
from draftsmith.export import exporter
from draftsmith.export.portability import portable_adapter
from draftsmith.files import atomic, digest, file_digest, read_lines, write_json
from draftsmith.heads.adapters import adapter_for
from draftsmith.heads.base import Head
from draftsmith.heads.folder import weights_digest
from draftsmith.integrations.base import ExportedHead, ServerIntegration
from draftsmith.integrations.gguf_model import write_draft_model
from draftsmith.integrations.llama_cpp import Q8_0
from draftsmith.integrations.target import FLOAT_DTYPES
from draftsmith.run.exporting import open_for_export
from draftsmith.run.workspace import Workspace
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
    if not plan.command:  # Running servers need no export, and have shown that they start.
        portable_adapter(head, plan.integration, "auto", check_target=False)
        return plan
    adapter = portable_adapter(head, plan.integration, config.export.dtype, config.export.check_target)
    if head.ships_with_target:
        raise UserError(
            "This head is served inside a copy of its target. Export it, start that copy with and without drafting, "
            "and give eval.engine_url and eval.plain_url in place of eval.engine_command."
        )
    if plan.integration.format == "gguf" and find_spec("gguf") is None:
        raise UserError(f"eval.engine={engine} needs the gguf package. Install draftsmith[gguf].")
    if not adapter.unrolls:
        plan.fit_to_block(head.depth)
    return plan


def export_for(workspace: Workspace, plan: EnginePlan, head: Head, head_folder: Path) -> HeadExports:
    """Write what the engine is to load. It stays, as the advised command names it."""
    adapter = adapter_for(head)
    assert adapter is not None
    integration = plan.integration
    if not plan.command:
        return HeadExports(integration.exported(adapter, None if head.ships_with_target else Path(HEAD_PLACEHOLDER)))

    def written(dtype: str) -> ExportedHead:
        return integration.exported(adapter, _write_once(workspace, integration, dtype, head_folder))

    dtype = workspace.settings.config.export.dtype
    exports = HeadExports(written(dtype), dtype)
    # `auto` quantises wherever the head bears it, so only a precision that was asked for leaves something to gain.
    if plan.config.levers and dtype in FLOAT_DTYPES and Q8_0 in integration.dtypes:
        try:
            exports.quantised = written(Q8_0)
        except UserError as error:
            log.warning("A quantised head will not be measured. %s", error)
    return exports


def add_draft_model(workspace: Workspace, plan: EnginePlan, exports: HeadExports, model: ModelSource) -> None:
    """Have the engine try the small model too. Running servers draft as they were started to."""
    if not plan.command:
        return
    integration = plan.integration
    try:
        path = _gguf_of(workspace, model) if integration.format == "gguf" else _checkpoint_of(workspace, model)
        exports.model = ExportedHead(path, integration.draft_model_method)
    except UserError as error:
        exports.model_problem = str(error)
        log.warning("The small model will not be measured in %s. %s", integration.title, error)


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


def measure_in_engine(workspace: Workspace, plan: EnginePlan, exports: HeadExports, results: Results) -> Results:
    """Add the engine's figures to `results` and its files. Nothing else may still hold the target."""
    workspace.release_target()
    source = workspace.source
    prompts = [turn["prompt_ids"] for turn in read_lines(workspace.folder.rounds)]
    engine = plan.integration.engine
    if source.in_memory and plan.command and source.device.type != "cpu":
        log.warning("The model that you passed stays on %s, so the engine must fit beside it.", source.device)
    logs = workspace.folder.export(MEASURED) / f"{engine}-logs"
    log.info("Measuring in %s, on all %d prompts, at concurrency %s.", engine, len(prompts), plan.concurrencies)
    try:
        measurement = measure(plan, exports, prompts, source.chat.tokenizer, logs)
    except ServerError as error:
        raise ServerError(
            f"{error}\nSo speed in {engine} is unknown. draftsmith's own measurement is kept in "
            f"{workspace.folder.results}, and `draftsmith eval` with the same prompts and settings goes on from it."
        ) from error
    results = with_measurement(results, plan, exports, measurement)
    write_json(workspace.folder.results, results.content)
    write_report(report_of({"": results}), workspace.folder)
    return results


def _write_once(workspace: Workspace, integration: ServerIntegration, dtype: str, head_folder: Path) -> Path:
    """The folder is named for its content, so that a command which was advised earlier keeps its files."""
    head_config = file_digest(head_folder / "config.json")
    content = digest([weights_digest(head_folder), head_config, workspace.source.spec.name, draftsmith.__version__])
    folder = workspace.folder.export(MEASURED) / f"{integration.format}-{dtype}-{content}"
    if not all((folder / file).exists() for file in integration.files):
        head, _, target = open_for_export(workspace)
        config = replace(workspace.settings.config.export, format=integration.format, dtype=dtype)
        exporter.write_head(head, target, config, folder)
    return integration.head_path(folder.resolve())
