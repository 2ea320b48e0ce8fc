"""Turn a prompt into the very tokens that the target would be given."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from draftsmith.errors import UserError, first_line

Message = dict[str, Any]
#: One user turn, a list of messages, or token ids.
Prompt = str | Sequence[Message] | Sequence[int]


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix of two texts, or of two lists of tokens."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))


class Chat:
    """A tokenizer with its chat template's arguments. A base model sees the turns as plain text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, arguments: dict[str, Any] | None = None) -> None:
        self.tokenizer = tokenizer
        self.arguments = dict(arguments or {})
        self.templated = bool(tokenizer.chat_template)

    def render(self, messages: Sequence[Message], reply: bool, tools: list[Any] | None = None) -> str:
        """The conversation as text; with `reply`, up to where the assistant starts to write."""
        options = dict(self.arguments)
        if tools:
            options["tools"] = tools
        try:
            if not self.templated:
                return "\n".join(message["content"] for message in messages)
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=reply, **options
            )
        except Exception as error:  # Templates raise what they like.
            raise UserError(
                f"The chat template refused these messages ({first_line(error)}). Each needs a role and content."
            ) from error

    def encode(self, text: str, opening: bool = True) -> list[int]:
        """The tokens of a text. If it is the `opening` of a sequence, a base model's start token comes first."""
        add_start_token = opening and not self.templated  # A template writes its own.
        return self.tokenizer(text, add_special_tokens=add_start_token, verbose=False).input_ids

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        """The text of some tokens, without the special ones unless `special`."""
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special)

    def prompt_tokens(self, prompt: Prompt) -> list[int]:
        """The tokens up to where the assistant starts to write. Token ids are taken as they are."""
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        # Token ids may be a tensor or an array.
        items: Any = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(items, Sequence):
            if all(isinstance(item, int) for item in items):
                return list(items)
            if all(isinstance(item, dict) for item in items):
                return self.encode(self.render(items, reply=True))
        raise UserError("A prompt is a string, a list of messages or a flat list of token ids.")

    def around_user_turn(self) -> tuple[str, str]:
        """The text before a first user message, and the text between it and the answer."""
        marker = "<<user text>>"
        before, _, after = self.render([{"role": "user", "content": marker}], reply=True).partition(marker)
        return before, after
