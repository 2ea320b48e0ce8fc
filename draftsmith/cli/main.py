"""The `draftsmith` command."""

import argparse
import importlib
import io
import logging
import os
import signal
import sys
import textwrap
from typing import NamedTuple

import draftsmith
from draftsmith.cli.config import Config, load_config, to_yaml
from draftsmith.errors import UserError, suggest
from draftsmith.terminal import console, log, printable

MODEL = "target.name=HuggingFaceTB/SmolLM2-135M-Instruct"


class Command(NamedTuple):
    function: str
    summary: str
    examples: list[str]


COMMANDS = {
    "run": Command(
        "pipeline.run",
        "make data, train a head, tune and evaluate it",
        [f"{MODEL} budget=10m output_dir=runs/a", "recipe=qwen3-8b dry_run=true"],
    ),
    "data": Command(
        "training.data",
        "read or invent prompts, and store the target's answers and features",
        [f"{MODEL} data.path=chats.jsonl output_dir=runs/a", f"{MODEL} data.path=chats.jsonl data.preview=true"],
    ),
    "train": Command(
        "training.train",
        "train a head; the same command again resumes",
        [
            f"{MODEL} head=dflash budget=30m output_dir=runs/b",
            f"{MODEL} data.store=runs/a/data train.max_steps=500 output_dir=runs/c",
        ],
    ),
    "tune": Command("decoding.tune", "fit the tree to this machine and drafter", ["output_dir=runs/a"]),
    "eval": Command(
        "decoding.evaluate",
        "time tree decoding beside plain decoding",
        [
            "output_dir=runs/a eval.path=questions.jsonl",
            f"{MODEL} drafter.head=runs/a/head 'eval.nodes=[4,8,16]' eval.min_speedup=1.2",
        ],
    ),
    "export": Command(
        "exporting.export", "write a head in a serving engine's format", ["output_dir=runs/a export.format=vllm"]
    ),
    "generate": Command(
        "decoding.generate",
        "stream an answer, drafted tokens coloured",
        ["drafter.head=runs/a/head 'prompt=Why is the sky blue?'"],
    ),
    "report": Command(
        "decoding.report",
        "compare results files in one page",
        ["runs/a/results.json runs/b/results.json output_dir=runs/both"],
    ),
}


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    example = f"example:\n  draftsmith run {COMMANDS['run'].examples[0]}"
    parser = argparse.ArgumentParser("draftsmith", description=draftsmith.__doc__, epilog=example, formatter_class=raw)
    parser.add_argument("--version", action="version", version=draftsmith.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    settings = "settings, with their defaults:\n" + textwrap.indent(to_yaml(Config()), "  ")
    groups = "groups:\n  head=medusa|hydra|eagle|eagle3|dflash|dspark\n  recipe=<a file in draftsmith/conf/recipe>"
    for name, command in COMMANDS.items():
        examples = "examples:\n" + "\n".join(f"  draftsmith {name} {example}" for example in command.examples)
        texts = {"description": f"{command.summary}\n\n{examples}", "epilog": f"{groups}\n\n{settings}"}
        usage = f"draftsmith {name} [--config FILE] [key=value ...]"
        child = commands.add_parser(name, help=command.summary, usage=usage, formatter_class=raw, **texts)  # type: ignore[arg-type]
        child.add_argument("--config", metavar="FILE", help="a YAML file of settings; those on the command line win")
    return parser


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warns = record.levelno >= logging.WARNING
        console.print(
            ("Warning: " if warns else "") + printable(record.getMessage()), style="yellow" if warns else None
        )


def _set_up_messages() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot show
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    from transformers.utils import logging as their_logging

    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        their_logging.set_verbosity_error()
    if not console.is_terminal:
        their_logging.disable_progress_bar()


def _dispatch(arguments: list[str]) -> int:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise UserError(f"There is no command {arguments[0]!r}.{suggest(arguments[0], COMMANDS)} See --help.")
    options, words = _parser().parse_known_args(arguments)
    files = [word for word in words if options.command == "report" and ("=" not in word or os.path.exists(word))]  # noqa: PTH110
    request = load_config([word for word in words if word not in files], options.config)
    if request.config.dry_run and options.command not in ("run", "data", "train"):
        raise UserError("dry_run=true is for run, data and train. Leave it out.")
    _set_up_messages()
    # Commands are imported late, so that help and typing mistakes do not wait for torch.
    module, function = ("dry_run.dry_run" if request.config.dry_run else COMMANDS[options.command].function).split(".")
    return getattr(importlib.import_module(f"draftsmith.cli.{module}"), function)(request, *files) or 0


def main(arguments: list[str] | None = None) -> int:
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except UserError as error:
        console.print(f"Error: {printable(str(error))}", style="red")
        return 2
    except BrokenPipeError:
        return 141
    except OSError as error:
        console.print(
            f"Error: {printable(str(error))}. Check the path, its permissions and free disk space.", style="red"
        )
        return 2
    except KeyboardInterrupt as stop:
        console.print(str(stop) or "Stopped. Finished work is kept, and the same command goes on from it.")
        return 130
    finally:
        signal.signal(signal.SIGTERM, before)
