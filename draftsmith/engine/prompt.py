"""From a caller's prompt to checked token ids."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from draftsmith.errors import UserError
from draftsmith.target.chat import Chat, Message, Prompt
from draftsmith.target.messages import BROKEN_ARGUMENTS, has_broken_arguments
from draftsmith.target.spec import TargetSpec
from draftsmith.terminal import log

# As chat templates take it: a JSON schema, or a function with type hints and a docstring.
Tool = dict[str, Any] | Callable[..., Any]


def check_prompt(tokens: list[int], spec: TargetSpec, label: str = "The prompt") -> None:
    """Refuse tokens that the target cannot read, or cannot add to."""
    if not tokens:
        raise UserError(f"{label} is empty. Give at least one token.")
    if len(tokens) >= spec.context:
        raise UserError(
            f"{label} has {len(tokens):,} tokens, and the context of {spec.name} is {spec.context:,}. Shorten it."
        )
    if min(tokens) < 0 or max(tokens) >= spec.vocab_size:
        raise UserError(f"{label} has token ids outside the vocabulary of {spec.name}. Use its own tokenizer.")


def encode_prompt(chat: Chat, prompt: Prompt, tools: Sequence[Tool] | None = None) -> list[int]:
    """The prompt's tokens. Tools that would not reach them are refused."""
    if tools is not None and not _is_tool_list(tools):
        raise UserError("tools must be a list, with a JSON schema (a dict) or a Python function for each tool.")
    if _is_messages(prompt) and has_broken_arguments(prompt):
        log.warning("In the prompt, %s.", BROKEN_ARGUMENTS)
    if not tools:
        return chat.prompt_tokens(prompt)

    messages = _as_messages(prompt)
    if not chat.templated:
        raise UserError("This model has no chat template to pass tools to. Describe them in the prompt instead.")
    text = chat.render(messages, reply=True, tools=list(tools))
    without_tools = Chat(chat.tokenizer, chat.arguments | {"tools": None}, chat.processor)
    if text == without_tools.render(messages, reply=True):
        raise UserError("This model's chat template does not use tools. Describe them in the prompt instead.")
    return chat.encode(text)


def _is_tool_list(tools: object) -> bool:
    if not isinstance(tools, list | tuple):
        return False
    return all(isinstance(tool, dict) or callable(tool) for tool in tools)


def _is_messages(prompt: object) -> TypeGuard[Sequence[Message]]:
    return isinstance(prompt, Sequence) and all(isinstance(item, dict) for item in prompt)


def _as_messages(prompt: object) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if _is_messages(prompt):
        return list(prompt)
    raise UserError(
        "tools go through the chat template, so the prompt must be a string or a list of messages, not token ids."
    )
