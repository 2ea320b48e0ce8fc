"""The jobs of a sweep: the data that they share, their stages, and their scores."""

import gc
import os
import uuid
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock

from draftsmith.conf.loader import Settings, load_settings
from draftsmith.conf.schema import within, without
from draftsmith.conf.sweep import Job, Sweep
from draftsmith.conf.values import Values, from_python
from draftsmith.data.recording import is_recording
from draftsmith.data.store import Store
from draftsmith.errors import UserError, first_line, with_advice
from draftsmith.eval.outputs import keep_earlier_evaluation
from draftsmith.files import digest, read_json, write_json
from draftsmith.heads.folder import weights_digest
from draftsmith.layout import RunFolder
from draftsmith.memory import out_of_memory_advice
from draftsmith.ownership import refuse_foreign
from draftsmith.run import decoding, run
from draftsmith.run.data_stage import plan_data_job
from draftsmith.run.processes import Processes
from draftsmith.run.settings import for_command
from draftsmith.run.validation import validation_entries
from draftsmith.run.workspace import Workspace
from draftsmith.terminal import log, set_up_messages
from draftsmith.train.best_head import SCORE, training_notes

FORMAT_VERSION = 1
#: Jobs that differ only in these can share a store.
NOT_SHAPING = ("target.device", "target.runtime", "data.store", "data.validation_path")


def run_jobs(command: str, sweep: Sweep) -> tuple[dict[str, Path], list[str], list[str]]:
    """Returns the finished jobs by name, those of earlier commands included, and this one's errors and shortfalls."""
    jobs = _Jobs(command, sweep.samples)
    folder = jobs.folder
    refuse_foreign(folder, folder.report, folder.markdown)
    if folder.results.exists():  # The sweep's report is to take the place of that evaluation's.
        keep_earlier_evaluation(folder)
    try:
        sweep.run(jobs.run)
    except RuntimeError as error:
        if not (type(error).__module__.startswith("submitit") or "srun" in str(error)):
            raise
        fix = f"See the logs in {folder.root / '.submitit'}, and hydra.launcher.timeout_min. The same command goes on."
        raise UserError(f"submitit could not finish a job ({first_line(error)}). {fix}") from error

    ended = {str(path.relative_to(folder.root)): read_json(RunFolder(path).job) for path in folder.jobs()}
    now = {name: job for name, job in ended.items() if job.get("sweep") == jobs.id}
    errors = [f"{name} failed: {job['error']}" for name, job in now.items() if "error" in job]
    shortfalls = [f"{name}: {one}" for name, job in now.items() for one in job.get("shortfalls", [])]
    runs = {name: folder.root / name for name, job in ended.items() if job.get("command") == command}
    if not runs:
        raise UserError(f"No job finished. {' '.join(errors[:1])}")
    return runs, errors, shortfalls


class _Jobs:
    """What all jobs of one command know. `samples` are the settings of some, after those that are not swept."""

    def __init__(self, command: str, samples: list[Settings]) -> None:
        self.command = command
        self.samples = samples
        self.folder = RunFolder(samples[0].config.folder)
        self.id = uuid.uuid4().hex

    def run(self, job: Job) -> float:
        """Its held-out acceptance length, or an evaluation's. A mistake is noted, and does not stop the other jobs."""
        if "SUBMITIT_EXECUTOR" in os.environ and "RANK" not in os.environ:
            import submitit

            if submitit.JobEnvironment().num_tasks > 1:  # They train one head together, as torchrun's processes do.
                submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
        set_up_messages()  # A launcher may call this in a new process.
        folder = RunFolder(load_settings(job.given).config.folder)
        refuse_foreign(folder, folder.job)
        log.info("\nJob %s", folder.root)
        try:
            with out_of_memory_advice("target"):
                outcome = self._outcome(job.given, read_json(folder.job) if folder.job.exists() else {})
        except (UserError, OSError) as error:
            outcome = {"error": with_advice(error)}
            log.warning("The job failed: %s", outcome["error"])
        if Processes().is_main:
            write_json(folder.job, {"format_version": FORMAT_VERSION, "swept": job.swept, "sweep": self.id} | outcome)
        gc.collect()
        return outcome.get("score", 0.0)  # Optuna's plugin cannot take NaN.

    def _outcome(self, given: Values, earlier: Values) -> Values:
        given = from_python({"track.group": self.folder.root.resolve().name}) | given
        if self.command == "eval":
            own = from_python({"drafter.head": self.folder.head}) if self.folder.head.exists() else {}
            workspace = Workspace(load_settings(own | given))
            inputs = (head := workspace.chosen_head()) and weights_digest(head)
        else:
            store = self._shared_store(Workspace(load_settings(given)))
            workspace = Workspace(for_command(load_settings(given | from_python({"data.store": store})), self.command))
            inputs = Store(store).identity
        # What a folder remembers does not count, as it was given the first time.
        key = digest([self.command, without(load_settings(given).overrides, "output_dir", "track"), inputs])
        if earlier.get("key") == key and (self.command == "eval" or workspace.own_head()):
            log.info("It had already finished.")
            return without(earlier, "sweep")

        results = None
        if self.command == "train":
            run.train(workspace)
        elif self.command == "run":
            results = run.run(workspace)
        elif workspace.processes.is_main:
            results = decoding.evaluate(workspace)
        if not workspace.processes.is_main:
            return {}
        if results and self.command == "eval":
            score = results.best.acceptance_length
        else:
            score = training_notes(workspace.folder.head)[SCORE]
        shortfalls = results.shortfalls if results else []
        return {"command": self.command, "key": key, "score": score, "shortfalls": shortfalls}

    def _shared_store(self, job: Workspace) -> Path:
        """The first job to come makes it, and the others wait. No job's budget pays for it, so that all train alike."""
        config = job.config
        if config.data.store and not (config.data.path or config.data.mix):
            job.require_store("To make one there, add data.path.")
        common = self.samples[0].overrides
        own = within(job.overrides, "target", "data")
        # The default head's store serves the other built-in heads too, whichever comes first.
        maker = Workspace(load_settings(from_python(own | {"output_dir": job.folder.root})))
        spec = job.source.spec
        usual = {*spec.default_taps, spec.num_layers, *maker.sketch_head(spec).taps}
        if config.data.features in ("auto", "stored") and not usual.issuperset(taps := job.sketch_head(spec).taps):
            own["head.taps"] = sorted(usual.union(taps))

        own_only = {key: value for key, value in without(own, *NOT_SHAPING).items() if common.get(key) != value}
        folder = self.folder.root / "-".join(["shared-data", *([digest(own_only)[:6]] if own_only else [])])
        store = job.store_folder if config.data.store else folder
        values = within(common, "seed", "train.batch_tokens") | self._longest() | own
        maker = Workspace(load_settings(from_python(values | {"output_dir": folder, "data.store": store})))
        with FileLock(folder.with_name(f".{folder.name}.lock")) if job.processes.is_main else nullcontext():
            job.processes.wait_for_all()
            # A store of the user's is taken as it is.
            made = maker.existing_store()
            whole = made if made and (made.is_finished or is_recording(made)) else None
            if not whole or (not config.data.store and plan_data_job(maker, maker.config, None, False)):
                run.make_data(maker)
            else:
                validation_entries(maker, whole)
        return store

    def _longest(self) -> Values:
        """There is as much data as the longest job would make for itself."""
        configs = [sample.config for sample in self.samples[1:] or self.samples]
        steps, seconds = [one.train.max_steps for one in configs], [one.seconds for one in configs]
        return {
            "train.max_steps": max(filter(None, steps)) if all(steps) else None,
            "budget": f"{max(filter(None, seconds)):f}s" if any(seconds) else None,
        }
