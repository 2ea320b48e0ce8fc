"""The commands, the settings that each reads, and their `--help`."""

import argparse
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import draftsmith
from draftsmith.conf.reference import all_settings
from draftsmith.conf.schema import is_under
from draftsmith.errors import UserError

MODEL = "target.name=HuggingFaceTB/SmolLM2-135M-Instruct"
HELP_WIDTH = 94

COMMON_KEYS = ("output_dir", "seed", "target")
DATA_KEYS = (*COMMON_KEYS, "head", "recipe", "budget", "dry_run", "data")
TRAINING_KEYS = (*DATA_KEYS, "train", "track")
DECODING_KEYS = (*COMMON_KEYS, "drafter", "tree")
WANDB_KEYS = ("track.wandb", "track.project", "track.name", "track.group", "track.tags")


class Command(NamedTuple):
    """A subcommand. `keys` are the settings that it reads."""

    summary: str
    keys: tuple[str, ...]
    examples: list[str]


COMMANDS = {
    "run": Command(
        "make data, train a head, tune and evaluate it",
        (*TRAINING_KEYS, "drafter.model", "drafter.lookup", "tree", "eval"),
        [f"{MODEL} budget=10m output_dir=runs/a", "recipe=qwen3-8b dry_run=true"],
    ),
    "data": Command(
        "read or synthesise prompts, and store the target's answers and features",
        (*DATA_KEYS, "train.max_steps"),
        [f"{MODEL} data.path=chats.jsonl output_dir=runs/a", f"{MODEL} data.path=chats.jsonl data.preview=true"],
    ),
    "train": Command(
        "train a head; the same command resumes, and a larger budget goes on",
        TRAINING_KEYS,
        [
            f"{MODEL} budget=30m output_dir=runs/b",
            "budget=1h output_dir=runs/b",
            f"{MODEL} data.store=runs/a/data train.max_steps=500 output_dir=runs/c",
        ],
    ),
    "tune": Command(
        "fit the tree to this machine and drafter", (*DECODING_KEYS, "data.store", "train.proxy"), ["output_dir=runs/a"]
    ),
    "eval": Command(
        "time tree decoding beside plain decoding",
        (*DECODING_KEYS, "train.proxy", "eval", *WANDB_KEYS),
        [
            "output_dir=runs/a eval.path=questions.jsonl",
            f"{MODEL} drafter.head=runs/a/head 'eval.nodes=[4,8,16]' eval.min_speedup=1.2",
        ],
    ),
    "export": Command(
        "write a head in a serving engine's format",
        ("output_dir", "target.name", "target.adapter", "target.trust_remote_code", "drafter.head", "export"),
        ["output_dir=runs/a export.format=vllm"],
    ),
    "generate": Command(
        "stream an answer, drafted tokens coloured",
        (*DECODING_KEYS, "prompt", "generate"),
        ["drafter.head=runs/a/head 'prompt=Why is the sky blue?'"],
    ),
    "serve": Command(
        "answer OpenAI-compatible requests over HTTP",
        ("output_dir", "target", "drafter", "tree", "serve", "data.max_length", "data.top_k"),
        ["output_dir=runs/a", f"{MODEL} drafter.head=runs/a/head serve.port=8080 serve.record=traffic"],
    ),
    "report": Command(
        "compare runs in one page: their evaluations, or else their held-out scores",
        ("output_dir",),
        ["runs/a/results.json runs/b/results.json output_dir=runs/both"],
    ),
    "doctor": Command(
        "check this machine's fast paths, and print their speed",
        ("target.device",),
        ["", "target.device=cpu"],
    ),
}


class _OnePath(argparse.Action):
    """argparse would keep the last of several, and drop the others without a word."""

    def __call__(self, parser: Any, options: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if getattr(options, self.dest):
            raise UserError(f"Give {flag} once. A config includes others with `defaults: [team, _self_]`.")
        setattr(options, self.dest, Path(value).expanduser())


def build_parser(chosen: str | None) -> argparse.ArgumentParser:
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "draftsmith",
        description=draftsmith.__doc__,
        epilog=f"example:\n  draftsmith run {COMMANDS['run'].examples[0]}",
        formatter_class=as_written,
    )
    parser.add_argument("--version", action="version", version=draftsmith.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        examples = "\n".join(f"  draftsmith {name} {example}" for example in command.examples)
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            usage=f"draftsmith {name} [options] [key=value ...]",
            allow_abbrev=False,
            description=f"{command.summary}\n\nexamples:\n{examples}",
            epilog=_settings_help(command) if name == chosen else None,
            formatter_class=as_written,
        )
        _add_options(subparser)
    return parser


def _add_options(parser: argparse.ArgumentParser) -> None:
    """Hydra's, under its own names."""
    add = parser.add_argument
    add("--config", metavar="FILE", action=_OnePath, help="a YAML file of settings; the command line wins")
    add("--config-dir", "-cd", metavar="DIR", action=_OnePath, help="a folder with your own configs and groups")
    add("--config-path", "-cp", metavar="DIR", action=_OnePath, help="the same, and its config.yaml is read by default")
    add("--config-name", "-cn", metavar="NAME", action=_OnePath, help="the config in that folder to start from")
    add("--multirun", "-m", action="store_true", help="sweep run, train or eval, as in train.lr=1e-3,3e-3")
    add("--cfg", "-c", choices=["job", "hydra", "all"], help="print the settings, and do nothing")
    add("--resolve", action="store_true", help="with --cfg, resolve interpolations")
    add("--package", "-p", metavar="KEY", help="with --cfg, print only this part")


def _settings_help(command: Command) -> str:
    lines = ["settings, with their defaults:"]
    for key, default, meaning in all_settings():
        if is_under(key, *command.keys):
            lines += [f"  {key}={default}", textwrap.indent(textwrap.fill(meaning, HELP_WIDTH), " " * 6)]
    return "\n".join(lines)
