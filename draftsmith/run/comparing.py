"""`eval.compare`: find the heads, and tune each one's tree in the same way."""

import glob
from dataclasses import replace
from pathlib import Path

from draftsmith.conf.loader import load_settings
from draftsmith.conf.values import from_python
from draftsmith.data.store import Store
from draftsmith.engine.llm import LLM
from draftsmith.errors import UserError
from draftsmith.eval import tuner
from draftsmith.eval.questions import training_stores
from draftsmith.files import digest
from draftsmith.heads.folder import find_head, load_head, weights_digest
from draftsmith.layout import RunFolder
from draftsmith.run.workspace import Workspace
from draftsmith.spec.drafters.named import NamedDrafters
from draftsmith.spec.drafters.weights import DrafterWeights
from draftsmith.spec.tuning import find_tuning
from draftsmith.terminal import log


def listed_heads(names: list[str]) -> list[Path]:
    """A sweep's folder stands for the heads of its jobs."""
    heads = []
    for name in names:
        for path in sorted(glob.glob(str(Path(name).expanduser()))) or [name]:  # noqa: PTH207
            jobs = [RunFolder(job).head for job in RunFolder(Path(path)).jobs()]
            heads += [head for head in jobs if head.exists()] or [find_head(path)]
    return heads


def with_first_head(workspace: Workspace) -> Workspace:
    """With no head of its own to compare, the first of the list takes that place, and names the target."""
    names = workspace.config.eval.compared
    # `drafter.head=null` sets the run's own head aside.
    has_own = workspace.own_head() and not workspace.settings.is_set("drafter.head")
    if not names or workspace.config.drafter.head or has_own:
        return workspace
    given = workspace.settings.overrides | {"drafter.head": listed_heads(names)[0]}
    return Workspace(load_settings(from_python(given)), workspace.model, workspace.tokenizer)


def open_heads(workspace: Workspace, first: NamedDrafters) -> dict[str, NamedDrafters]:
    """`first`, and the same drafters with each other head, by names that tell them apart."""
    config = workspace.config
    if not config.eval.compared:
        return {"": first}
    assert first.head_folder
    folders = list(dict.fromkeys(map(Path.resolve, [first.head_folder, *listed_heads(config.eval.compared)])))
    if len(folders) < 2:
        raise UserError("eval.compare needs two different heads, as in eval.compare=[runs/a,runs/b].")
    spec, trusted = workspace.source.spec, config.target.trust_remote_code
    others = [replace(first, head=load_head(folder, spec, trusted), head_folder=folder) for folder in folders[1:]]
    return dict(zip(names_of(folders), [first, *others], strict=True))


def names_of(paths: list[Path]) -> list[str]:
    """For heads or results: the shortest ends of their runs' paths that differ, as reports get shared."""
    runs = [path.parent if path.name in ("head", "results.json") else path for path in map(Path.resolve, paths)]
    runs = [run.with_suffix("") if run.is_file() else run for run in runs]
    for parts in range(1, max(len(run.parts) for run in runs)):
        names = ["/".join(run.parts[-parts:]) for run in runs]
        if len(set(names)) == len(names):
            return names
    return [f"{run.name} ({number})" for number, run in enumerate(runs, start=1)]


def tuned_alike(workspace: Workspace, drafters: dict[str, NamedDrafters]) -> dict[str, DrafterWeights]:
    """On the same prompts and one timing of the target. Timed apart, noise would give the heads other tree sizes."""
    config = workspace.config
    heads = {name: DrafterWeights(workspace.target, named) for name, named in drafters.items()}
    if len(heads) == 1 or "auto" not in (config.eval.nodes or [config.tree.nodes]):
        return heads
    folders = [Path(str(weights.named.head_folder)) for weights in heads.values()]
    stores = [workspace.store_folder, *(folder for head in folders for folder in training_stores(head))]
    store = next((Store(folder) for folder in stores if Store.exists(folder)), None)
    asked = config.eval.sampling(0)
    documents = first_costs = None
    contents = list(map(weights_digest, folders))
    for (name, weights), content in zip(heads.items(), contents, strict=True):
        named = weights.named
        named.tunings = []
        for mix in config.eval.mixes or named.mixes:
            llm = LLM(weights, replace(config.tree, nodes=1), [one for one in named.names if one in mix])
            key = digest([sorted(contents), content, llm.setting(), asked.json_schema, asked.regex])
            path = workspace.folder.tunings / f"{key}.json"
            if not path.exists():
                log.info("Tuning %s for %s.", "+".join(llm.names), name)
                documents = documents or tuner.tuning_documents(workspace.target, store, config.seed)
                tuner.tune(llm, documents, path, first_costs, asked)
            named.tunings.append(path)
            tuned = find_tuning([path], llm.setting())
            first_costs = first_costs or (tuned.costs if tuned else None)
    return heads
