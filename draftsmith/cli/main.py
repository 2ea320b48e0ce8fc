"""The `draftsmith` command: parsing, messages and exit statuses."""

import argparse
import os
import signal
import sys
from pathlib import Path

from draftsmith.cli.usage import COMMANDS, build_parser
from draftsmith.conf.loader import Settings, as_yaml, load_settings
from draftsmith.conf.schema import flatten
from draftsmith.conf.sweep import Sweep
from draftsmith.conf.values import CommandLine, values_of
from draftsmith.errors import UserError, suggest, with_advice
from draftsmith.run.record import read_config_file
from draftsmith.terminal import console, printable, set_up_messages

MISTAKE = 2
# A shell reports a process that a signal ended as 128 plus the signal's number.
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(arguments: list[str] | None = None) -> int:
    # SIGTERM stops a command as Ctrl-C does.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:
        return BROKEN_PIPE
    except (UserError, OSError) as error:
        console.print(f"Error: {printable(with_advice(error))}", style="red")
        return MISTAKE
    except KeyboardInterrupt as stop:
        console.print(str(stop) or "Stopped. Finished work is kept, and the same command goes on from it.")
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


def _dispatch(arguments: list[str]) -> int:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise UserError(f"There is no command {arguments[0]!r}.{suggest(arguments[0], COMMANDS)} See --help.")
    options, words = build_parser(arguments[0] if arguments else None).parse_known_args(arguments)
    files = [word for word in words if options.command == "report" and _is_file_name(word)]
    line = _command_line(options, [word for word in words if word not in files])
    composed = line.compose()
    given = values_of(composed)
    if options.cfg:
        print(as_yaml(given, options.cfg, options.package, options.resolve), end="")
        return 0
    if options.package or options.resolve:
        raise UserError("--package and --resolve only change what --cfg prints. Add --cfg job.")
    if line.sweeps and options.command not in ("run", "train", "eval"):
        raise UserError("--multirun is for run, train and eval. Leave it out.")
    work = Sweep(line) if line.sweeps else load_settings(given)
    if isinstance(work, Settings) and work.config.dry_run and "dry_run" not in COMMANDS[options.command].keys:
        raise UserError("dry_run is for run, data and train. Leave it out.")
    set_up_messages()
    from draftsmith.cli import commands  # late, so that help and mistyped keys do not wait for torch

    if isinstance(work, Sweep):
        return commands.run_sweep(options.command, work)
    os.environ.update({name: str(value) for name, value in composed.hydra.job.env_set.items()})
    return commands.execute(options.command, work, files)


def _command_line(options: argparse.Namespace, words: list[str]) -> CommandLine:
    folders = [folder for folder in (options.config_path, options.config_dir) if folder]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"There is no folder of configs at {folder}. Check the path.")
    file = options.config
    if file and options.config_name:
        raise UserError("Give --config or --config-name, not both.")
    if name := options.config_name or (options.config_path and not file and "config"):
        paths = [folder / f"{str(name).removesuffix('.yaml')}.yaml" for folder in folders or [Path()]]
        file = next((path for path in paths if path.exists()), paths[0])
    typed = {key.lstrip("+"): text for key, _, text in (word.partition("=") for word in words)}
    primary = read_config_file(file, typed) if file else {}
    if "defaults" in primary and file.parent not in folders:
        folders.append(file.parent)
    mode = typed.get("hydra.mode") or dict(flatten(primary)).get("hydra.mode")
    return CommandLine(words, primary, folders, sweeps=options.multirun or mode == "MULTIRUN")


def _is_file_name(word: str) -> bool:
    return "=" not in word or os.path.exists(word)  # noqa: PTH110 (Path.exists raises on a name that is too long)
