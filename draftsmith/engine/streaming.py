"""Turn tokens into text as they come, and find stop strings in that text."""

from collections.abc import Iterable, Iterator, Sequence

from draftsmith.spec.tree import TARGET
from draftsmith.target.chat import Chat

# What a tokenizer writes for bytes that are not yet a whole character.
REPLACEMENT_CHARACTER = "\ufffd"
#: A character has at most four bytes, so it lies within this many tokens.
CHARACTER_TOKENS = 4
#: Text that never ends on a whole character is released after this many tokens, but for its last character.
MOST_PENDING = 16


class Detokenizer:
    """Incremental detokenization: the cost of a token does not grow with the text."""

    def __init__(self, chat: Chat, special: bool = False, continues: bool = False) -> None:
        """`special` keeps special tokens. A text that `continues` another keeps the space that it may begin with."""
        self.chat = chat
        self.special = special
        # A token's spacing can depend on the one before it, so the last piece's tokens are decoded again.
        self.context = chat.encode("a", opening=False) if continues else []
        self.pending: list[int] = []
        self.released = len(self._decode(self.context))  # characters of the text of both lists
        self.unfinished = ""  # the rest of that text

    def add(self, token: int) -> str:
        """The text that this token finishes. A character that spans tokens waits in `unfinished` until it is whole."""
        piece = self._decode([*self.context, *self.pending, token])[self.released :]
        # A skipped token has no text even when doubled, unlike a space that a tokenizer strips from the start.
        if piece == self.unfinished and not self._decode([token, token]):
            return ""
        self.pending.append(token)
        if piece and not piece.endswith(REPLACEMENT_CHARACTER):
            return self._release(piece, self.pending, unfinished="")
        if len(self.pending) > MOST_PENDING:
            return self._release(piece[:-1], self.pending[-CHARACTER_TOKENS:], unfinished=piece[-1:])
        self.unfinished = piece
        return ""

    def _release(self, piece: str, context: list[int], unfinished: str) -> str:
        self.context = context
        self.pending = []
        self.released = len(self._decode(context)) - len(unfinished)
        self.unfinished = unfinished
        return piece

    def _decode(self, tokens: list[int]) -> str:
        return self.chat.decode(tokens, self.special)


def _safe_length(text: str, stop: Sequence[str]) -> int:
    """How much of `text` comes before any ending that may grow into a stop string."""
    for start in range(len(text)):
        if any(string.startswith(text[start:]) for string in stop):
            return start
    return len(text)


class TextStream:
    """The text of one generation as it may be shown: up to its first stop string, and without what may become one."""

    def __init__(
        self, chat: Chat, stop: Sequence[str] = (), min_tokens: int = 0, special: bool = False, continues: bool = False
    ) -> None:
        """A stop string counts if it ends after `min_tokens` tokens. The other options are the `Detokenizer`'s."""
        self.detokenizer = Detokenizer(chat, special, continues)
        self.stop = stop
        self.min_tokens = min_tokens
        self.length = 0
        self.stopped = False
        self.held = ""

    def add(self, token: int) -> str:
        """The text that this token releases."""
        if self.stopped:
            return ""
        self.length += 1
        if self.stop and self.detokenizer.special and not self.detokenizer.chat.decode([token, token]):
            # The engine does not see special tokens, so no stop string may be found in their spelling.
            released, self.held = self.held + self.detokenizer.add(token), ""
            return released
        searched = len(self.held) + len(self.detokenizer.unfinished.rstrip(REPLACEMENT_CHARACTER))
        self.held += self.detokenizer.add(token)
        if self.length > self.min_tokens:
            # One token can both complete a stop string and begin a character.
            text = self.held + self.detokenizer.unfinished
            starts = [text.find(string, max(0, searched - len(string) + 1)) for string in self.stop]
            if max(starts, default=-1) >= 0:
                self.stopped = True
                return text[: min(start for start in starts if start >= 0)]
        length = _safe_length(self.held, self.stop)
        released = self.held[:length]
        self.held = self.held[length:]
        return released

    def finish(self) -> str:
        """What was still held back when the generation ended."""
        return "" if self.stopped else self.held + self.detokenizer.unfinished


class StopStrings(TextStream):
    """Tells the engine where a generation ends, by the rule that also cuts its text."""

    def completed_by(self, token: int) -> bool:
        """Call this once for each generated token, in order."""
        self.add(token)
        return self.stopped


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
