"""`--multirun`: run the jobs, and end with one table and one report."""

import functools
import shlex
import uuid
from dataclasses import replace

from draftsmith.cli.messages import set_up_messages
from draftsmith.conf.sweep import Job, Sweep
from draftsmith.errors import UserError, first_line
from draftsmith.eval.outputs import keep_earlier_evaluation
from draftsmith.eval.report.render import print_report, rendered, write_report
from draftsmith.files import read_json
from draftsmith.layout import RunFolder
from draftsmith.ownership import refuse_foreign
from draftsmith.run.summary import summary
from draftsmith.run.sweep import Jobs
from draftsmith.terminal import console, printable
from draftsmith.train.tracking import log_report, start_wandb


def _run_job(jobs: Jobs, job: Job) -> float:
    jobs.join_the_launchers_tasks()
    set_up_messages()  # A launcher may call this in a new process.
    return jobs.run(job)


def run_sweep(command: str, sweep: Sweep) -> int:
    """Jobs of earlier commands in the same folder are in the table too, unless they failed."""
    jobs = Jobs(command, sweep.samples, uuid.uuid4().hex)
    folder = jobs.folder
    refuse_foreign(folder, folder.report, folder.markdown)
    if folder.results.exists():  # The sweep's report is to take the place of that evaluation's.
        keep_earlier_evaluation(folder)
    try:
        sweep.run(functools.partial(_run_job, jobs))
    except RuntimeError as error:
        if not (type(error).__module__.startswith("submitit") or "srun" in str(error)):
            raise
        fix = f"See the logs in {folder.root / '.submitit'}, and hydra.launcher.timeout_min. The same command goes on."
        raise UserError(f"submitit could not finish a job ({first_line(error)}). {fix}") from error

    ended = {path: read_json(RunFolder(path).job) for path in folder.jobs()}
    names = {path: str(path.relative_to(folder.root)) for path in ended}
    now = {names[path]: job for path, job in ended.items() if job.get("sweep") == jobs.id}
    errors = [f"{name} failed: {job['error']}" for name, job in now.items() if "error" in job]
    shortfalls = [f"{name}: {one}" for name, job in now.items() for one in job.get("shortfalls", [])]
    runs = {names[path]: path for path, job in ended.items() if job.get("command") == command}
    if not runs:
        raise UserError(f"No job finished. {' '.join(errors[:1])}")

    report = summary(runs, by_evaluation=command == "eval")
    report = report._replace(notes=errors + shortfalls + report.notes)
    write_report(report, folder)
    if sweep.common.config.track.wandb:
        track = sweep.common.config.track
        tracker = start_wandb(replace(track, group=track.group or folder.root.resolve().name), folder.root, {})
        log_report(
            tracker, "sweep", {one.title: one.rows for one in report.tables}, rendered(report._replace(examples=None))
        )
        tracker.finish()
    print()
    print_report(summary(runs, for_page=False, by_evaluation=command == "eval"))
    if command != "eval" and len(runs) > 1:
        words = ["draftsmith", "eval", f"eval.compare={folder.root}", f"output_dir={folder.root / 'compared'}"]
        print(printable(f"Time the heads: {shlex.join(words)}"))
    print(printable(f"Report: {folder.report}, and {folder.markdown.name} beside it"))
    for line in errors + shortfalls:
        console.print(printable(line), style="red")
    return 2 if errors else int(bool(shortfalls))
