"""What to measure, and in which engine. A plan checks its settings, so make it before any slow work."""

import os
import shlex
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import httpx

from draftsmith.errors import UserError, require_at_least, require_choice
from draftsmith.eval.config import EvalConfig
from draftsmith.integrations import SERVERS
from draftsmith.integrations.base import DRAFT_MODEL, HEAD, QUANTISED_HEAD, DraftMode, ExportedHead
from draftsmith.redaction import redact
from draftsmith.terminal import log

DEFAULT_DRAFTED = [2, 4]
DEFAULT_CONCURRENCY = [1, 4]
# The prefill gives the first token, and llama.cpp drafts nothing for the last.
LEAST_NEW_TOKENS = 4
ADDRESS_FLAGS = ("--host", "--port", "--uds", "--api-key*", "--api-prefix", "--ssl-*")
SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


class EnginePlan:
    """The `eval.*` settings of a measurement in a serving engine, with their defaults."""

    def __init__(self, config: EvalConfig) -> None:
        require_choice("eval.engine", str(config.engine), SERVERS)
        require_at_least(LEAST_NEW_TOKENS, {"eval.max_new_tokens": config.max_new_tokens})
        self.config = config
        self.integration = SERVERS[str(config.engine)]
        self.lengths = config.draft_lengths or DEFAULT_DRAFTED
        self.concurrencies = config.concurrencies or DEFAULT_CONCURRENCY
        #: Serves the target plainly, with paths that hold from any folder. Empty for running servers.
        self.command: list[str] = []
        #: What the engine is to draft with: `HEAD`, and perhaps `QUANTISED_HEAD` and `DRAFT_MODEL`.
        self.exports: dict[str, ExportedHead] = {}
        #: The `export.dtype` that `HEAD` was written with.
        self.dtype: str | None = None
        #: Why a drafting mode cannot be measured, by its name.
        self.skipped: dict[str, str] = {}
        if config.engine_command is None:
            self._check_urls()
        else:
            self.command = self._read_command(config.engine_command)

    def fit_to_block(self, depth: int) -> None:
        """For a head that drafts all its tokens in one pass: it has no more than `depth`, and the last cost little."""
        if not self.config.draft_lengths:
            self.lengths = [*(length for length in DEFAULT_DRAFTED if length < depth), depth]
        elif max(self.lengths) > depth:
            raise UserError(f"This head drafts at most {depth} tokens. Lower eval.drafted={self.lengths}.")

    def skip(self, name: str, reason: str) -> None:
        self.skipped[name] = reason
        log.warning("Skipped the mode '%s'. %s", name, reason)

    def modes(self) -> list[DraftMode]:
        """Every way of drafting that is measured, the head alone first."""
        if not self.command:
            return [DraftMode(HEAD, drafted=0)]  # Only its counters tell a running server's draft length.
        modes = self._modes_of(self.exports[HEAD])
        if quantised := self.exports.get(QUANTISED_HEAD):
            shortest = self._modes_of(quantised)[0]
            modes.insert(len(self.lengths), replace(shortest, name=QUANTISED_HEAD))
        if model := self.exports.get(DRAFT_MODEL):
            # The small model gets each mode that the head gets.
            for mode in filter(lambda mode: mode.uses_head, self._modes_of(model)):
                modes.append(replace(mode, name=mode.name.replace(HEAD, DRAFT_MODEL), uses_head=False))
        return modes

    def _modes_of(self, head: ExportedHead) -> list[DraftMode]:
        """That head alone at each length, and then the engine's other modes."""
        alone = [DraftMode(HEAD, length, self.integration.head_flags(head, length)) for length in self.lengths]
        return alone + (self.integration.other_modes(head, self.lengths) if self.config.levers else [])

    def _read_command(self, command: str) -> list[str]:
        if self.config.engine_url or self.config.plain_url:
            raise UserError("Set either eval.engine_command, or eval.engine_url and eval.plain_url, but not both.")
        try:
            words = [_with_full_path(word) for word in shlex.split(command)]
        except ValueError as error:
            raise UserError(f"eval.engine_command cannot be split into words: {error}.") from error
        if not words:
            raise UserError("eval.engine_command is empty. Give the command that serves the target plainly.")
        for word in words:
            self._check_word(word)
        if shutil.which(words[0]) is not None:
            return words
        if "=" in words[0]:
            variable = redact(words[0])
            raise UserError(f"No shell runs eval.engine_command, so start it with `env {variable}` to set a variable.")
        raise UserError(f"eval.engine_command runs {words[0]}, which was not found. Put it on PATH, or give its path.")

    def _check_word(self, word: str) -> None:
        if word in SHELL_OPERATORS:
            raise UserError(f"No shell runs eval.engine_command, so it cannot have `{word}`. Give the bare command.")
        written = word.partition("=")[0]
        flag = written.replace("_", "-")  # the engines take either spelling
        if self.integration.is_draft_flag(flag):
            raise UserError(
                f"eval.engine_command must serve the target plainly, but has {written}. "
                "Remove the draft flags: they are added for each mode, and eval.drafted sets the lengths."
            )
        if any(fnmatchcase(flag, pattern) for pattern in ADDRESS_FLAGS):
            raise UserError(
                f"eval.engine_command has {written}. Remove it: the server is started on a free port of 127.0.0.1."
            )

    def _check_urls(self) -> None:
        config = self.config
        if not (config.engine_url and config.plain_url):
            raise UserError(
                f"eval.engine={config.engine} needs eval.engine_command, the command that serves the target plainly. "
                "Or give two running servers: eval.engine_url with the head, and eval.plain_url without it."
            )
        for key, url in {"eval.engine_url": config.engine_url, "eval.plain_url": config.plain_url}.items():
            try:
                parsed = httpx.URL(url)
            except httpx.InvalidURL:
                parsed = httpx.URL()
            if parsed.scheme not in ("http", "https") or not parsed.host:
                raise UserError(f"{key} is not an address such as http://127.0.0.1:8000.")
        if config.engine_url == config.plain_url:
            raise UserError("eval.engine_url and eval.plain_url are the same. Start a second server without the head.")
        if config.draft_lengths:
            raise UserError(
                "A running server keeps the draft length that it was started with. "
                "Remove eval.drafted, or use eval.engine_command to try several lengths."
            )


def _with_full_path(word: str) -> str:
    """A bare word may be a subcommand or a program on PATH, so it counts as a path only if it is a model's folder."""
    if word.startswith("~/"):
        return str(Path(word).expanduser())
    # Unlike `Path.exists`, this takes a word that is too long for a file's name.
    if not word or not os.path.lexists(word):
        return word
    is_path = "/" in word or "." in word or Path(word, "config.json").exists()
    return str(Path(word).absolute()) if is_path else word
