"""Write docs/settings.md from the docstrings of the settings' fields. A test holds the two equal."""

import itertools
from pathlib import Path

from draftsmith.conf.reference import all_settings
from draftsmith.files import write_text

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """\
<!-- Written by scripts/settings_page.py. To change a setting's text, edit its field's docstring. -->
# Settings

Every command takes `key=value` settings and [Hydra's configs](experiments.md#your-own-configs). In Python they are the
`settings` of a [`Run`](python.md). `draftsmith <command> --help` lists those that the command reads.

Paths and prompts arrive as typed. Lists are written `[a,b]`, and `null` unsets. Later layers win: the defaults below,
the [head's own](heads.md), the `recipe`, what the [run folder remembers](runs.md#reopening-a-run), the file, and the
command line.
"""
HEADINGS = {
    "": "General",
    "target": "Target",
    "data": "[Data](data.md)",
    "train": "[Training](training.md)",
    "track": "[Tracking](training.md#watching-a-run)",
    "drafter": "[Drafters](decoding.md)",
    "tree": "[Trees](decoding.md#tree-size)",
    "eval": "[Evaluation](evaluation.md)",
    "export": "[Export](export.md)",
    "generate": "The `generate` command",
    "serve": "[Serving](serving.md)",
}


def section_of(key: str) -> str:
    section, dot, _ = key.partition(".")
    return section if dot else ""


def render() -> str:
    parts = [INTRODUCTION]
    for section, settings in itertools.groupby(all_settings(), key=lambda setting: section_of(setting.key)):
        rows = [f"| `{key}` | `{default}` | {meaning.replace('|', '&#124;')} |" for key, default, meaning in settings]
        parts.append(
            "\n".join([f"## {HEADINGS[section]}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
        )
    return "\n".join(parts)


if __name__ == "__main__":
    write_text(PAGE, render())
