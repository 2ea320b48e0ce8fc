"""Turn tokens into text as they come, and find stop strings in that text."""

from collections.abc import Iterable, Iterator, Sequence

from draftsmith.decode.tree import TARGET
from draftsmith.target.chat import Chat

# What a tokenizer writes for bytes that are not yet a whole character.
REPLACEMENT_CHARACTER = "\ufffd"


class Detokenizer:
    """Incremental detokenization: the cost of a token does not grow with the text."""

    def __init__(self, chat: Chat, special: bool = False, continues: bool = False) -> None:
        """`special` keeps special tokens. A text that `continues` another keeps the space that it may begin with."""
        self.chat = chat
        self.special = special
        # A token's spacing can depend on the one before it, so the last piece's tokens are decoded again.
        self.last_piece = chat.encode("a", opening=False) if continues else []
        self.waiting: list[int] = []
        self.unfinished = ""  # the text of the waiting tokens

    def add(self, token: int) -> str:
        """The text that this token finishes. A character that spans tokens waits in `unfinished` until it is whole."""
        self.waiting.append(token)
        known = self.chat.decode(self.last_piece, self.special)
        piece = self.chat.decode(self.last_piece + self.waiting, self.special)[len(known) :]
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


class TextStream:
    """The text of one generation as it may be shown: up to its first stop string, and without what may become one."""

    def __init__(self, chat: Chat, stop: Sequence[str] = (), special: bool = False, continues: bool = False) -> None:
        """`special` and `continues` are as for `Detokenizer`."""
        self.detokenizer = Detokenizer(chat, special, continues)
        self.stop = stop
        self.stopped = False
        self.held = ""

    def add(self, token: int) -> str:
        """The text that this token releases."""
        if self.stopped:
            return ""
        self.held += self.detokenizer.add(token)
        text = self.held + self.detokenizer.unfinished
        self.stopped = any(string in text for string in self.stop)
        if self.stopped:
            return cut_at_stop(text, self.stop)
        length = _safe_length(self.held, self.stop)
        released = self.held[:length]
        self.held = self.held[length:]
        return released

    def finish(self) -> str:
        """What was still held back when the generation ended."""
        return "" if self.stopped else self.held + self.detokenizer.unfinished


def text_pieces(chat: Chat, sourced: Iterable[tuple[int, str]], stop: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """Pieces of text, each with the source of the token that released it. They end before the first stop string."""
    text = TextStream(chat, stop)
    source = TARGET
    # Reading the generation to its end, even past a stop string, lets it hand back its caches.
    for token, source in sourced:
        if piece := text.add(token):
            yield piece, source
    if rest := text.finish():
        yield rest, source
