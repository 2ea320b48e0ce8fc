"""The `draftsmith` command: parsing, messages and exit statuses."""

import argparse
import os
import signal
import sys
from pathlib import Path

from draftsmith.cli.messages import set_up_messages
from draftsmith.cli.usage import COMMANDS, build_parser
from draftsmith.conf.loader import as_yaml, load_settings
from draftsmith.conf.sweep import Sweep
from draftsmith.conf.values import CommandLine, values_of
from draftsmith.errors import UserError, suggest
from draftsmith.files import os_error_advice
from draftsmith.run.record import read_config_file
from draftsmith.terminal import console, printable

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
        message = os_error_advice(error) if isinstance(error, OSError) else str(error)
        console.print(f"Error: {printable(message)}", style="red")
        return MISTAKE
    except KeyboardInterrupt as stop:
        console.print(str(stop) or "Stopped. Finished work is kept, and the same command goes on from it.")
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


def _dispatch(arguments: list[str]) -> int:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise UserError(f"There is no command {arguments[0]!r}.{suggest(arguments[0], COMMANDS)} See --help.")
    for flag in ("--config", "--config-dir", "--config-name"):
        if [word.partition("=")[0] for word in arguments].count(flag) > 1:
            raise UserError(f"Give {flag} once. A config includes others with `defaults: [team, _self_]`.")
    options, words = build_parser(arguments[0] if arguments else None).parse_known_args(arguments)
    files = [word for word in words if options.command == "report" and _is_file_name(word)]
    line = _command_line(options, [word for word in words if word not in files])
    composed = line.compose()
    given = values_of(composed)
    if options.cfg:
        print(as_yaml(given, options.cfg, options.package, options.resolve), end="")
        return 0
    if line.sweeps:
        if options.command not in ("run", "train", "eval"):
            raise UserError("--multirun is for run, train and eval. Leave it out.")
        sweep = Sweep(line)
        from draftsmith.cli.sweep import run_sweep

        set_up_messages()
        return run_sweep(options.command, sweep)
    settings = load_settings(given)
    if settings.config.dry_run and "dry_run" not in COMMANDS[options.command].keys:
        raise UserError("dry_run=true is for run, data and train. Leave it out.")
    os.environ.update({name: str(value) for name, value in composed.hydra.job.env_set.items()})
    set_up_messages()
    # Imported late, so that help and mistyped keys do not wait for torch.
    from draftsmith.cli.commands import execute
    from draftsmith.memory import out_of_memory_advice

    with out_of_memory_advice("target"):
        return execute(options.command, settings, files)


def _command_line(options: argparse.Namespace, words: list[str]) -> CommandLine:
    folders = [folder for folder in (options.config_path, options.config_dir) if folder]
    for folder in folders:
        if not folder.expanduser().is_dir():
            raise UserError(f"There is no folder of configs at {folder}. Check the path.")
    file = options.config
    if file and options.config_name:
        raise UserError("Give --config or --config-name, not both.")
    if name := options.config_name or (options.config_path and not file and "config"):
        paths = [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders or [Path()]]
        file = next((path for path in paths if path.expanduser().exists()), paths[0])
    typed = {key.lstrip("+"): text for key, _, text in (word.partition("=") for word in words)}
    primary = read_config_file(file, typed) if file else {}
    if "defaults" in primary and file.parent not in folders:
        folders.append(file.parent)
    mode = typed.get("hydra.mode") or (primary.get("hydra") or {}).get("mode")
    return CommandLine(words, primary, folders, sweeps=options.multirun or mode == "MULTIRUN")


def _is_file_name(word: str) -> bool:
    return "=" not in word or os.path.exists(word)  # noqa: PTH110 (Path.exists raises on a name that is too long)
