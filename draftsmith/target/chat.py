"""Turn a prompt into the very tokens that the target would be given."""

from collections.abc import Sequence
from typing import Any

from draftsmith.errors import UserError, first_line

Message = dict[str, Any]
Prompt = str | Sequence[Message] | Sequence[int]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How far two texts, or two lists of tokens, start alike."""
    unlike = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unlike, min(len(first), len(second)))


class Chat:
    """A tokenizer with its chat template's arguments. A base model sees the turns as plain text."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any] | None = None) -> None:
        self.tokenizer, self.arguments = tokenizer, dict(arguments or {})
        self.templated = bool(tokenizer.chat_template)

    def render(self, messages: Sequence[Message], reply: bool, tools: list[Any] | None = None) -> str:
        """The conversation as text; with `reply`, up to where the assistant starts to write."""
        try:
            if not self.templated:
                return "\n".join(message["content"] for message in messages)
            options = {**self.arguments, **({"tools": tools} if tools else {})}
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply, **options
            )
        except Exception as error:  # Templates raise what they like.
            raise UserError(
                f"The chat template refused these messages ({first_line(error)}). Each needs a role and content."
            ) from error

    def encode(self, text: str, opening: bool = True) -> list[int]:
        # A template writes its own start token.
        return self.tokenizer(text, add_special_tokens=opening and not self.templated, verbose=False).input_ids

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        turns: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        turns = turns.tolist() if hasattr(turns, "tolist") else turns
        if isinstance(turns, Sequence):
            if all(isinstance(item, int) for item in turns):
                return list(turns)
            if all(isinstance(item, dict) for item in turns):
                return self.encode(self.render(turns, reply=True))
        raise UserError("A prompt is a string, a list of messages or a flat list of token ids.")

    def around_user_turn(self) -> tuple[str, str]:
        """The text before a first user message, and the text between it and the answer."""
        marker = "<<user text>>"
        before, _, after = self.render([{"role": "user", "content": marker}], reply=True).partition(marker)
        return before, after
