"""Keep the secrets of a serve command or an address out of what is stored and shared."""

import re
from collections.abc import Sequence

HIDDEN = "HIDDEN"
# Flags and variables such as `--hf-token` and `AWS_SECRET_ACCESS_KEY`, but not `--max-num-batched-tokens`.
# `-hft` is llama.cpp's short form of `--hf-token`.
SECRET_NAME = r"(?:[\w.-]*(?:key|token|secret|password|passwd|credentials?)|-hft)"
SECRET_FLAG = re.compile(rf"(?=-){SECRET_NAME}", re.IGNORECASE)
SECRET_VALUES = [
    re.compile(rf"^((?:[\w-]+=)?{SECRET_NAME}=).+", re.IGNORECASE | re.DOTALL),  # also `--env=HF_TOKEN=...`
    re.compile(rf'("{SECRET_NAME}"\s*:\s*")(?:[^"\\]|\\.)*', re.IGNORECASE),  # in JSON
    re.compile(r"(://)[^/\s]+(?=@)"),  # an address's user and password
    re.compile(r"(://[^?\s\"]+\?)[^\s\"]+"),  # an address's query, which may be a signature
]


def redact(word: str) -> str:
    """One word of a command, or an address, with `HIDDEN` in place of each secret."""
    for pattern in SECRET_VALUES:
        word = pattern.sub(rf"\g<1>{HIDDEN}", word)
    return word


def redact_words(words: Sequence[str]) -> list[str]:
    """A command with `HIDDEN` in place of each secret. They are told by the name of their flag or variable."""
    redacted = []
    previous = ""
    for word in words:
        is_secret = SECRET_FLAG.fullmatch(previous) and not word.startswith("--")
        redacted.append(HIDDEN if is_secret else redact(word))
        previous = word
    return redacted
