"""What to measure, and in which engine. A plan checks itself, so build it before any slow work."""

import dataclasses
import json
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import httpx

from draftsmith.errors import UserError, require_at_least, require_choice
from draftsmith.eval.engines.base import HEAD, QUANTISED_HEAD, Engine, ExportedHead, Setting
from draftsmith.eval.engines.llama_cpp import LlamaCpp
from draftsmith.eval.engines.sglang import Sglang
from draftsmith.eval.engines.vllm import Vllm

ENGINES: dict[str, Engine] = {"llama.cpp": LlamaCpp(), "vllm": Vllm(), "sglang": Sglang()}

DEFAULT_DRAFTED = (2, 4)
DEFAULT_CONCURRENCY = (1, 4)
# The prompt's pass gives the first token, and llama.cpp drafts nothing for the last.
LEAST_NEW_TOKENS = 4
ADDRESS_FLAGS = ("--host", "--port", "--uds", "--api-key*", "--api-prefix", "--ssl-*")
SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


@dataclass(frozen=True)
class Plan:
    """Either `command`, or `url` and `plain_url`. Messages name the fields by their `eval.*` keys."""

    engine: str
    command: str | None = None
    """Serves the target plainly. It is split as a shell would split it, but no shell runs it."""
    url: str | None = None
    """A running server that drafts, at a length of its own. No other client should use it meanwhile."""
    plain_url: str | None = None
    """A running server of the same model that does not draft."""
    drafted: Sequence[int] = ()
    """Empty takes `DEFAULT_DRAFTED`."""
    concurrency: Sequence[int] = ()
    """Empty takes `DEFAULT_CONCURRENCY`."""
    max_new_tokens: int = 128
    levers: bool = True
    """Whether to try the engine's other ways to draft, beside the head alone."""
    side_by_side: bool = False
    """Keep the plain server loaded beside each drafting one, and alternate between them at every request.

    That needs fewer starts and withstands a noisy machine better, but the model must fit in memory twice. On a GPU,
    vLLM and SGLang claim most of it for one server, and llama.cpp quietly gives the second one fewer layers there.
    """
    start_timeout: float = 900.0
    """Seconds for a server to load its model and compile."""
    request_timeout: float = 600.0
    """Seconds for the answers to requests that were sent together."""

    def __post_init__(self) -> None:
        require_choice("eval.engine", self.engine, ENGINES)
        require_at_least(LEAST_NEW_TOKENS, {"eval.max_new_tokens": self.max_new_tokens})
        _check_counts("eval.drafted", self.drafted)
        _check_counts("eval.concurrency", self.concurrency)
        if self.command is None:
            self._check_urls()
        else:
            self._check_command()

    @property
    def words(self) -> list[str]:
        """The command's words, with paths that hold from any folder."""
        try:
            words = shlex.split(self.command or "")
        except ValueError as error:
            raise UserError(f"eval.engine_command cannot be split into words: {error}.") from error
        return [_with_full_path(word) for word in words]

    @property
    def loads(self) -> list[int]:
        """The numbers of requests to send at once, rising."""
        return sorted(set(self.concurrency or DEFAULT_CONCURRENCY))

    def settings(self, head: ExportedHead, quantised_head: ExportedHead | None = None) -> list[Setting]:
        """Every way of drafting that the command is started with, the head alone first."""
        engine = ENGINES[self.engine]
        lengths = sorted(set(self.drafted or DEFAULT_DRAFTED))
        head = _absolute(head)
        settings = [Setting(HEAD, drafted, engine.head_flags(head, drafted)) for drafted in lengths]
        if quantised_head is not None:
            flags = engine.head_flags(_absolute(quantised_head), lengths[0])
            settings.append(Setting(QUANTISED_HEAD, lengths[0], flags))
        if self.levers:
            settings += engine.levers(head, lengths)
        return settings

    def _check_command(self) -> None:
        if self.url or self.plain_url:
            raise UserError("Set either eval.engine_command, or eval.engine_url and eval.plain_url, but not both.")
        words = self.words
        if not words:
            raise UserError("eval.engine_command is empty. Give the command that serves the target plainly.")
        for word in words:
            self._check_word(word)
        if shutil.which(words[0]) is not None:
            return
        if "=" in words[0]:
            raise UserError(f"No shell runs eval.engine_command, so start it with `env {words[0]}` to set a variable.")
        raise UserError(f"eval.engine_command runs {words[0]}, which was not found. Put it on PATH, or give its path.")

    def _check_word(self, word: str) -> None:
        if word in SHELL_OPERATORS:
            raise UserError(f"No shell runs eval.engine_command, so it cannot have `{word}`. Give the bare command.")
        written = word.partition("=")[0]
        flag = written.replace("_", "-")  # the engines take either spelling
        if is_draft_flag(self.engine, flag):
            raise UserError(
                f"eval.engine_command must serve the target plainly, but has {written}. "
                "Remove the draft flags: they are added for each setting, and eval.drafted sets the lengths."
            )
        if any(fnmatchcase(flag, pattern) for pattern in ADDRESS_FLAGS):
            raise UserError(
                f"eval.engine_command has {written}. Remove it: the server is started on a free port of 127.0.0.1."
            )

    def _check_urls(self) -> None:
        if not (self.url and self.plain_url):
            raise UserError(
                f"eval.engine={self.engine} needs eval.engine_command, the command that serves the target plainly. "
                "Or give two running servers: eval.engine_url with the head, and eval.plain_url without it."
            )
        _check_url("eval.engine_url", self.url)
        _check_url("eval.plain_url", self.plain_url)
        if self.url == self.plain_url:
            raise UserError("eval.engine_url and eval.plain_url are the same. Start a second server without the head.")
        if self.drafted:
            raise UserError(
                "A running server keeps the draft length that it was started with. "
                "Remove eval.drafted, or use eval.engine_command to try several lengths."
            )


def is_draft_flag(engine: str, flag: str) -> bool:
    return any(fnmatchcase(flag, pattern) for pattern in ENGINES[engine].draft_flags)


def with_head_path(flags: Sequence[str], old: Path, new: Path) -> list[str]:
    """Draft flags that name another export. The path is a word of its own, or a string in JSON."""
    old_string = json.dumps(str(old))
    new_string = json.dumps(str(new))
    return [str(new) if flag == str(old) else flag.replace(old_string, new_string) for flag in flags]


def _with_full_path(word: str) -> str:
    """A bare word may be a subcommand or a program on PATH, so it counts as a path only if it is a model's folder."""
    if word.startswith("~/"):
        return str(Path(word).expanduser())
    path = Path(word)
    # Unlike `Path.exists`, this takes a word that is too long for a file's name.
    if not word or not os.path.lexists(word):
        return word
    is_path = "/" in word or "." in word or (path / "config.json").exists()
    return str(path.absolute()) if is_path else word


def _absolute(head: ExportedHead) -> ExportedHead:
    """So that the advised command works from any folder."""
    return dataclasses.replace(head, path=head.path.absolute())


def _check_counts(key: str, counts: Sequence[int]) -> None:
    if not all(type(count) is int and count >= 1 for count in counts):
        raise UserError(f"{key} must be a list of whole numbers from 1 up, not {list(counts)}.")


def _check_url(key: str, url: str) -> None:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise UserError(f"{key}={url} is not an address: {error}.") from error
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise UserError(f"{key}={url} is not an address such as http://127.0.0.1:8000.")
