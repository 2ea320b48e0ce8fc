"""Each command calls a stage of the run, prints what it returns, and gives the exit status."""

import itertools
import shlex
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from draftsmith.conf.loader import Settings
from draftsmith.conf.sweep import Sweep
from draftsmith.data.preview import preview
from draftsmith.doctor.checks import run_checks
from draftsmith.doctor.machine import describe_machine, speed_table
from draftsmith.engine.generation import Generation, sourced_tokens
from draftsmith.engine.params import SamplingParams
from draftsmith.engine.prompt import check_prompt
from draftsmith.engine.streaming import text_pieces
from draftsmith.errors import UserError, explained
from draftsmith.eval.report.render import print_report, rendered, report_of, write_report
from draftsmith.eval.results import Results
from draftsmith.files import read_json
from draftsmith.layout import RunFolder
from draftsmith.memory import out_of_memory_advice, share_one_heap
from draftsmith.ownership import refuse_foreign
from draftsmith.run import decoding, exporting
from draftsmith.run import run as stages
from draftsmith.run.comparing import names_of
from draftsmith.run.drafters import serving_commands
from draftsmith.run.dry_run import dry_run_lines
from draftsmith.run.settings import for_command
from draftsmith.run.summary import summary
from draftsmith.run.sweep import run_jobs
from draftsmith.run.workspace import Workspace
from draftsmith.target.devices import choose_device
from draftsmith.terminal import console, log, printable
from draftsmith.train.tracking import log_report, start_wandb

COLOURS = {"head": "cyan", "lookup": "yellow", "model": "green", "grammar": "magenta"}


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


@out_of_memory_advice("target")
def execute(command: str, settings: Settings, files: list[str]) -> int:
    makes_data = command in ("run", "data", "train")
    workspace = Workspace(for_command(settings, command) if makes_data else settings)
    config = workspace.config
    if config.dry_run:
        _say(*dry_run_lines(workspace))
    elif makes_data and config.data.preview:
        Console(soft_wrap=True).print(preview(lambda: workspace.target, workspace.resolve_data(config), config.seed))
    elif command in ("run", "train"):
        results = stages.run(workspace) if command == "run" else stages.train(workspace)
        status = _print_evaluation(results, workspace) if isinstance(results, Results) else 0
        if workspace.processes.is_main:
            _say(f"Head: {workspace.folder.head}")
        return status
    elif command == "eval":
        return _print_evaluation(decoding.evaluate(workspace), workspace)
    elif command == "doctor":
        return doctor(config.target.device)
    elif command == "report":
        report(workspace.folder, files)
    else:
        STAGES[command](workspace)
    return 0


def run_sweep(command: str, sweep: Sweep) -> int:
    """Run the jobs, and end with one table and one report."""
    runs, errors, shortfalls = run_jobs(command, sweep)
    folder, track = RunFolder(sweep.folder), sweep.common.config.track
    page = summary(runs, by_evaluation=command == "eval")
    page = page._replace(notes=errors + shortfalls + page.notes)
    write_report(page, folder)
    if track.wandb:
        tracker = start_wandb(replace(track, group=track.group or folder.root.resolve().name), folder.root, {})
        tables = {table.title: table.rows for table in page.tables}
        log_report(tracker, "sweep", tables, rendered(page._replace(examples=None)))
        tracker.finish()
    print()
    print_report(summary(runs, for_page=False, by_evaluation=command == "eval"))
    if command != "eval" and len(runs) > 1:
        words = ["draftsmith", "eval", f"eval.compare={folder.root}", f"output_dir={folder.root / 'compared'}"]
        _say(f"Time the heads: {shlex.join(words)}")
    _end_report(folder, errors + shortfalls)
    return 2 if errors else int(bool(shortfalls))


def export(workspace: Workspace) -> None:
    exported = exporting.export(workspace, workspace.config.export)
    _say(f"Exported to {exported.folder}.")
    _say("Checked: the head was read back, and on made-up input computes what its source does, up to rounding.\n")
    _say(f"{exported.advice}\n")
    _say("To serve it all the same:\n" if exported.use_head is False else "Serve it with:\n")
    _say(str(exported))


def generate(workspace: Workspace) -> None:
    config = workspace.config
    options = config.generate
    params = SamplingParams(**{key: value for key, value in vars(options).items() if key != "images"}, seed=config.seed)
    chat = workspace.source.chat
    question: dict[str, object] = {"role": "user", "content": _prompt_text(config.prompt)}
    prompt = chat.prompt_tokens([question | {"images": options.images} if options.images else question])
    check_prompt(prompt, workspace.source.spec)
    llm = decoding.open_llm(workspace)

    output = Console()
    rounds, kept_rounds = itertools.tee(llm.generate_rounds(prompt, params))
    for piece, source in text_pieces(chat, sourced_tokens(rounds)):
        if output.is_terminal:
            output.out(printable(piece), style=COLOURS.get(source), end="", highlight=False)
        else:
            print(piece, end="", flush=True)
    print()

    generation = Generation("", list(kept_rounds))
    if generation.rounds:
        speed = (len(generation.tokens) - 1) / sum(round_.seconds for round_ in generation.passes[1:])
        lossy = " (lossy)" if llm.lossy else ""
        legend = "".join(f"; {COLOURS[name]} is from the {name}" for name in llm.names if output.is_terminal)
        acceptance = f"acceptance length {generation.acceptance_length:.2f}{lossy}"
        log.info("%d tokens, %s, %.1f tokens/s%s.", len(generation.tokens), acceptance, speed, legend)


def _prompt_text(prompt: str | None) -> str:
    if prompt is None and not sys.stdin.isatty():
        with explained("The piped prompt cannot be read", "Save it as UTF-8.", UnicodeError):
            prompt = sys.stdin.read().removeprefix("\N{BYTE ORDER MARK}").strip()
    if not prompt:
        raise UserError("There is no prompt. Add 'prompt=<your text>', or pipe it in.")
    return prompt


def serve(workspace: Workspace) -> None:
    from draftsmith.run.serving import open_server  # late, so that no other command waits for FastAPI

    share_one_heap()
    with open_server(workspace) as server, server.handling_signals():
        print(f"Serving at {server.url}/v1", flush=True)
        server.run()


def report(folder: RunFolder, files: list[str]) -> None:
    named = [Path(file).expanduser() for file in files] or [folder.root]
    paths = [path for one in named for path in _finished_jobs(one) or [one]]
    runs = dict(zip(names_of(paths), paths, strict=True))
    page = summary(runs)
    refuse_foreign(folder, folder.report, folder.markdown)
    write_report(page, folder)
    print_report(summary(runs, for_page=False))
    _end_report(folder, [])


def _finished_jobs(path: Path) -> list[Path]:
    jobs = [] if RunFolder(path).results.exists() else RunFolder(path).jobs()
    return [job for job in jobs if "error" not in read_json(RunFolder(job).job)]


def doctor(device_name: str) -> int:
    """Plain text, to be pasted into a bug report."""
    device = choose_device(device_name)
    for title, fact in describe_machine(device).items():
        _say(f"{title + ':':<12}{fact}")
    _say("")
    failed = False
    for title, (state, detail) in run_checks(device):
        failed |= state == "FAILED"
        _say(f"{state:<8}{title}. {detail}".rstrip().replace(str(Path.home()), "~"))
    _say("", *speed_table(device))
    return int(failed)


def _print_evaluation(results: Results, workspace: Workspace) -> int:
    print_report(report_of({"": results}, for_page=False))
    _say(*serving_commands(workspace, results))
    _end_report(workspace.folder, results.shortfalls)
    return int(bool(results.shortfalls))


def _end_report(folder: RunFolder, failures: list[str]) -> None:
    _say(f"Report: {folder.report}, and {folder.markdown.name} beside it")
    for failure in failures:
        console.print(printable(failure), style="red")


STAGES: dict[str, Callable[[Workspace], object]] = {
    "data": stages.make_data,
    "tune": decoding.tune,
    "export": export,
    "generate": generate,
    "serve": serve,
}
