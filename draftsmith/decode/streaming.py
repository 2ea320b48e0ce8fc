"""Turn rounds of tokens into text as they come."""

from collections.abc import Iterable, Iterator

from draftsmith.target.chat import Chat


def text_pieces(chat: Chat, sourced: Iterable[tuple[int, str]]) -> Iterator[tuple[str, str]]:
    """Text with the source of its last token. A character that spans tokens waits until it is whole."""
    tokens: list[int] = []
    start = shown = 0  # decoding starts one piece back, as a token's spacing can depend on the one before
    source = "target"
    for token, source in sourced:
        tokens.append(token)
        before, text = chat.decode(tokens[start:shown]), chat.decode(tokens[start:])
        if len(text) > len(before) and not text.endswith("\ufffd"):
            yield text[len(before) :], source
            start, shown = shown, len(tokens)
    if rest := chat.decode(tokens[start:])[len(chat.decode(tokens[start:shown])) :]:
        yield rest, source
