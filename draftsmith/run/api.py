"""`Run`: one draft head, from its data to its export."""

import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from draftsmith.conf import values
from draftsmith.conf.loader import HEAD_CLASS, load_settings, with_recipe
from draftsmith.conf.schema import flatten, without
from draftsmith.data.given import given_prompts_folder
from draftsmith.engine.decoder import Decoder
from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError, with_advice
from draftsmith.eval.results import Results
from draftsmith.eval.tuner import Tuning
from draftsmith.heads.base import Head
from draftsmith.layout import RunFolder
from draftsmith.memory import out_of_memory_advice
from draftsmith.paths import absolute
from draftsmith.run import decoding, exporting, record, run
from draftsmith.run.data_stage import DataSummary
from draftsmith.run.exporting import Export
from draftsmith.run.run import TrainResult
from draftsmith.run.settings import reopen
from draftsmith.run.workspace import Workspace
from draftsmith.train.trainer import StepCallback

#: Settings that make a command print something else. A method that returns values has no use for them.
COMMAND_LINE_ONLY = ("dry_run", "data.preview")


class Run:
    """A folder, and the settings of the head that is made in it.

    Methods return values and raise `UserError`. They print nothing but progress, and never exit.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        target: Any = None,
        head: str | type[Head] | None = None,
        budget: str | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        """Open a new run, or reopen the one in `output_dir` with the settings that it has. Nothing is written yet.

        `target` is a hub id, a folder, or a loaded transformers model, whose `tokenizer` may be given too. `head` is a
        built-in head's name or a subclass of `Head`. `settings` takes the command line's keys.
        """
        if not isinstance(output_dir, str | os.PathLike):
            raise UserError(f"A Run needs its folder first, as in Run('runs/a'), not {output_dir!r}.")
        is_loaded = target is not None and not isinstance(target, str | os.PathLike)
        if is_loaded and not hasattr(target, "generation_config"):
            raise UserError(f"target= takes a hub id, a folder or a causal model, not a {type(target).__name__}.")
        if tokenizer is not None and not is_loaded:
            raise UserError("tokenizer= goes with a loaded model. A named target brings its own.")
        arguments = {"output_dir": output_dir, "target.name": None if is_loaded else target, "budget": budget}
        given = _joined(arguments | _head_setting(head), settings or {})
        with _user_errors():
            remembered = record.read_settings(RunFolder(absolute(output_dir)))
        if is_loaded:
            if "target.name" in given:
                raise UserError("The target is given twice, as a model and as target.name. Leave one out.")
            remembered = without(remembered, "target.name", "target.adapter", "target.dtype", "target.device")
        # A program may change its working directory between two calls.
        given = record.with_absolute_paths(given)
        self._workspace = Workspace(reopen(remembered, given), target if is_loaded else None, tokenizer)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def folder(self) -> Path:
        return self._workspace.folder.root

    def make_data(self, prompts: Iterable[Any] | None = None) -> DataSummary:
        """Have the target answer prompts, and store what it computes. What the store has is not made again.

        `prompts` are strings, message lists or the rows of a `datasets.Dataset`. None takes `data.path`.
        """
        with self._stage():
            if prompts is None:
                return run.make_data(self._workspace)
            earlier = self._workspace
            kept_in = str(given_prompts_folder(earlier.store_folder))
            if earlier.config.data.path != kept_in:
                others = without(earlier.settings.overrides, "data.split", "data.subset", "data.mix")
                settings = load_settings(values.from_python(others | {"data.path": kept_in}))
                self._workspace = Workspace(settings, earlier.model, earlier.tokenizer)
            try:
                return run.make_data(self._workspace, prompts)
            except UserError:
                if record.read_settings(earlier.folder).get("data.path") != kept_in:  # They were refused.
                    self._workspace = earlier
                raise

    def train(self, on_step: StepCallback | None = None) -> TrainResult:
        """Train the head, or go on with it. The data is made first if it is missing.

        `on_step` is called with each line of `metrics.jsonl`, as a dict. If it raises, training saves and stops.
        """
        their_errors: list[OSError] = []

        def call(line: dict[str, Any]) -> None:
            try:
                if on_step:
                    on_step(line)
            except OSError as error:
                their_errors.append(error)
                raise

        with self._stage(their_errors):
            return run.train(self._workspace, call)

    def tune(self) -> Tuning:
        """Find the fastest tree size on this machine, which `tree.nodes=auto` then uses."""
        with self._stage():
            return decoding.tune(self._workspace)

    def evaluate(self, prompts: Iterable[Any] | None = None) -> Results:
        """Decode with and without drafts, and write the results and the report. None takes `eval.path`."""
        with self._stage():
            return decoding.evaluate(self._workspace, prompts)

    def export(self, format: str | None = None) -> Export:
        """Write the head for a serving engine. None takes `export.format`."""
        config = self._workspace.config.export
        with self._stage():
            return exporting.export(self._workspace, replace(config, format=format or config.format))

    def decoder(self) -> Decoder:
        """A decoder with the run's target, head and `drafter.*` and `tree.*` settings, or the mix found fastest."""
        with self._stage():
            return Decoder(decoding.open_llm(self._workspace))

    @contextmanager
    def _stage(self, their_errors: Container[OSError] = ()) -> Iterator[None]:
        workspace = self._workspace
        if workspace.has_loaded_model:
            # The caller may have trained their model since the last call, and the runtime holds copies of its weights.
            self._workspace = Workspace(workspace.settings, workspace.model, workspace.tokenizer)
        with _user_errors(their_errors), out_of_memory_advice("target"):
            yield


@contextmanager
def _user_errors(their_errors: Container[OSError] = ()) -> Iterator[None]:
    """An OSError becomes a `UserError`, unless the caller's own code raised it."""
    try:
        yield
    except OSError as error:
        if error in their_errors:
            raise
        raise UserError(with_advice(error)) from error


def _head_setting(head: object) -> dict[str, Any]:
    if isinstance(head, type):
        return {HEAD_CLASS: f"{head.__module__}.{head.__qualname__}"}
    if head is None or isinstance(head, str):
        return {"head": head}
    raise UserError(
        "head= takes a built-in head's name or a subclass of draftsmith.Head. "
        "To start from a trained head, set train.init_from; to evaluate one, drafter.head."
    )


def _joined(arguments: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments and `settings` as one flat mapping, with paths as text."""
    if not isinstance(settings, Mapping):
        raise UserError('settings takes a dict of the command line\'s keys, as in {"train.lr": 1e-3}.')
    # A schema's keys are no settings.
    schemas = {
        key: SamplingParams(json_schema=one).json_schema
        for key, one in settings.items()
        if str(key).endswith(".json_schema")
    }
    given = dict(flatten(values.plain({**settings, **schemas})))
    for key, value in values.plain(arguments).items():
        if value is None:
            continue
        if given.setdefault(key, value) != value:
            raise UserError(f"{key} is given twice, as {value!r} and as {given[key]!r}. Leave one out.")
    for key in COMMAND_LINE_ONLY:
        if given.get(key):
            raise UserError(f"{key} is for the command line. Leave it out of settings.")
    return with_recipe(given)
