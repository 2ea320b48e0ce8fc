"""What an evaluation records. A `Turn` is one line of `rounds.jsonl`, and all metrics follow from these."""

from typing import Any, NotRequired, TypedDict


class TimedAnswer(TypedDict):
    """One variant's answer to one prompt. The prefill gives the first token, and is not a round."""

    tokens: list[int]
    lengths: list[int]
    """The new tokens of each round."""
    first_seconds: float
    """The time to the first token."""
    seconds: float
    """The time of all rounds."""
    draft_seconds: NotRequired[float]
    verify_seconds: NotRequired[float]
    verified: NotRequired[int]
    """The nodes of all rounds' trees."""
    sources: NotRequired[list[str]]
    """For each token, the drafter that supplied it, or `target`."""
    tree: NotRequired[dict[str, Any]]
    """One round's `tokens`, `parents`, `sources` and accepted `path`, for the report to draw."""
    difference: NotRequired[dict[str, Any]]
    """Where the answer diverges from that of plain decoding, if it does."""


class ChainReplay(TypedDict):
    """How the head alone drafts a greedy answer, in chains."""

    tokens: list[int]
    lengths: list[list[int]]
    """For 1, 2, ... drafted tokens a round, the new tokens of each round."""


class Turn(TypedDict):
    """One prompt, and every variant's answer to it."""

    question: Any
    """The question's label."""
    turn: int
    """Counted from 1."""
    category: str
    prompt: str
    """The last message."""
    prompt_tokens: int
    prompt_ids: list[int]
    """The whole conversation, as the target read it."""
    images: NotRequired[int]
    """How many it has."""
    answers: dict[str, TimedAnswer]
    """By the variant's label."""
    chain: NotRequired[ChainReplay]
