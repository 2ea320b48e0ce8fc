"""Turn tokens into text as they come, and find stop strings in that text."""

from collections.abc import Iterable, Iterator, Sequence

from draftsmith.decode.tree import TARGET
from draftsmith.target.chat import Chat

# What a tokenizer writes for bytes that are not yet a whole character.
REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    """Incremental detokenization: the cost of a token does not grow with the text."""

    def __init__(self, chat: Chat) -> None:
        self.chat = chat
        # A token's spacing can depend on the one before it, so the last piece's tokens are decoded again.
        self.last_piece: list[int] = []
        self.waiting: list[int] = []
        self.unfinished = ""  # the text of the waiting tokens

    def add(self, token: int) -> str:
        """The text that this token finishes. A character that spans tokens waits in `unfinished` until it is whole."""
        self.waiting.append(token)
        known = self.chat.decode(self.last_piece)
        piece = self.chat.decode(self.last_piece + self.waiting)[len(known) :]
        if not piece or piece.endswith(REPLACEMENT_CHARACTER):
            self.unfinished = piece
            return ""
        self.last_piece = self.waiting
        self.waiting = []
        self.unfinished = ""
        return piece


class StopStrings:
    """Watches one generation's text for any of some strings."""

    def __init__(self, chat: Chat, strings: Sequence[str]) -> None:
        self.strings = strings
        self.detokenizer = Detokenizer(chat)
        self.longest = max(map(len, strings))
        self.tail = ""  # as much of the finished text as a later match could reach back to

    def completed_by(self, token: int) -> bool:
        """Call this once for each generated token, in order."""
        finished = self.tail + self.detokenizer.add(token)
        self.tail = finished[-self.longest :]
        # One token can both complete a stop string and begin a character.
        text = finished + self.detokenizer.unfinished
        return any(string in text for string in self.strings)


def cut_at_stop(text: str, stop: Sequence[str]) -> str:
    """The text before the earliest stop string, or all of it."""
    starts = [text.index(string) for string in stop if string in text]
    return text[: min(starts, default=len(text))]


def _safe_length(text: str, stop: Sequence[str]) -> int:
    """How much of `text` comes before any ending that may grow into a stop string."""
    for start in range(len(text)):
        if any(string.startswith(text[start:]) for string in stop):
            return start
    return len(text)


def text_pieces(chat: Chat, sourced: Iterable[tuple[int, str]], stop: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """Pieces of text, each with the source of the token that released it. They end before the first stop string."""
    detokenizer = Detokenizer(chat)
    held = ""
    source = TARGET
    for token, source in sourced:
        held += detokenizer.add(token)
        text = held + detokenizer.unfinished
        if any(string in text for string in stop):
            # The generation ends at this token. Reading it to its end lets it hand back its caches.
            continue
        length = _safe_length(held, stop)
        if length:
            yield held[:length], source
            held = held[length:]
    rest = cut_at_stop(held + detokenizer.unfinished, stop)
    if rest:
        yield rest, source
