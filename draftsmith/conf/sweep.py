"""`--multirun`: Hydra's sweeper chooses the jobs, and its launcher runs them."""

import functools
import itertools
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, Override
from omegaconf import DictConfig, OmegaConf

from draftsmith.conf.loader import Settings, load_settings
from draftsmith.conf.values import PRIMARY, CommandLine, Values, literal, quoted, values_of
from draftsmith.errors import UserError
from draftsmith.files import digest
from draftsmith.paths import absolute
from draftsmith.redaction import HIDDEN, redact_settings

#: So many values of each swept key are checked before the first job.
VALUES_CHECKED = 12
LONGEST_NAME = 120


class Job(NamedTuple):
    """`given` has its own folder as `output_dir`."""

    given: Values
    swept: list[str]


class Sweep:
    """Making one refuses what can be told before any job starts."""

    def __init__(self, line: CommandLine) -> None:
        self.line = line
        composed = line.compose()
        self.sweeper = composed.hydra.sweeper
        given = values_of(composed)
        #: What is not swept.
        self.common = load_settings(given)
        self.folder = self.common.config.folder
        in_file = [f"{key}={value}" for key, value in (self.sweeper.get("params") or {}).items()]
        with line.hydra() as hydra:
            overrides = OverridesParser.create(hydra.config_loader).parse_overrides([*in_file, *line.overrides])
            by_key = {override.get_key_element(): override for override in overrides}
            swept = {key: _some_values(one) for key, one in by_key.items() if one.is_sweep_override()}
        self.fixed_keys = by_key.keys() - swept.keys()

        varying = ["${hydra:", *(f"${{{key.lstrip('+')}}}" for key in swept)]
        if "output_dir" in swept or any(mark in str(given.get("output_dir")) for mark in varying):
            raise UserError(
                "A sweep has one output_dir, with a folder in it for each job. To name those yourself, add "
                "'hydra.sweep.subdir=lr${train.lr}'."
            )
        #: Some of the jobs' settings.
        self.samples = [self.common]
        for index in range(max(map(len, swept.values()), default=0)):
            words = [*line.words, *(f"{key}={values[index % len(values)]}" for key, values in swept.items())]
            self.samples.append(_checked(values_of(replace(line, words=words).compose())))
        _checked(given)

    def run(self, task: Callable[[Job], float]) -> None:
        """`task` returns a score, of which more is better. A launcher may pickle it, and call it elsewhere."""
        more = [f"hydra.sweep.dir={quoted(literal(str(self.folder)))}"]
        if "direction" in self.sweeper:
            more.append("hydra.sweeper.direction=maximize")
        if OmegaConf.select(self.sweeper, "sampler.seed", default=0) is None:
            # The same command then proposes the same trials, and finds them finished.
            more.append(f"hydra.sweeper.sampler.seed={self.common.config.seed % 2**32}")
        fixed_keys = self.fixed_keys
        OmegaConf.register_new_resolver("job_name", lambda words: _name(_swept(words, fixed_keys)), replace=True)
        with self.line.hydra() as hydra:
            job = functools.partial(_call, task, self.folder, fixed_keys)
            hydra.multirun(PRIMARY, job, [*self.line.overrides, *more], with_log_configuration=False)


def _call(task: Callable[[Job], float], sweep: Path, fixed_keys: set[str], composed: DictConfig) -> float:
    hydra = HydraConfig.get()
    folder = absolute(hydra.runtime.output_dir)
    if absolute(sweep) not in folder.parents:
        raise UserError(f"hydra.sweep.subdir must name a folder inside output_dir, and gives {folder}.")
    own = {"output_dir": literal(sweep / folder.relative_to(absolute(sweep)))}
    return task(Job(values_of(composed) | own, _swept(hydra.overrides.task, fixed_keys)))


def _some_values(override: Override) -> list[str]:
    sweep = override.value()
    if isinstance(sweep, IntervalSweep):
        return [f"{end:g}" for end in (sweep.start, sweep.end)]
    return list(itertools.islice(override.sweep_string_iterator(), VALUES_CHECKED))


def _checked(given: Values) -> Settings:
    for key, value in given.items():
        if "${oc.env:" not in str(value) and HIDDEN in str(redact_settings(value, key)):
            raise UserError(f"Hydra would store the secret in {key} with the sweep. Give '{key}=${{oc.env:<NAME>}}'.")
    settings = load_settings(given)
    if settings.config.dry_run or settings.config.data.preview:
        raise UserError("dry_run and data.preview are for one job. Leave out --multirun, and choose its values.")
    return settings


def _swept(words: list[str], fixed_keys: set[str]) -> list[str]:
    return sorted(word.lstrip("+") for word in words if word.partition("=")[0] not in fixed_keys)


def _name(swept: list[str]) -> str:
    """As in `head-medusa_train.lr-0.001`. A job keeps it when the grid grows, and it needs no quotes in a list."""
    name = "_".join(swept).replace("=", "-") or "job"
    safe = re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:LONGEST_NAME]
    return name if safe == name else f"{safe}-{digest(swept)[:6]}"
