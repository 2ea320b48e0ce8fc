"""The rule for invented prompts, which the local target and a server both follow.

Given a chat template up to where the user's text begins, a chat model writes a user's turn (Magpie, Xu et al., 2024).
The prompt starts with `start`, is sampled until an end token comes or `room` runs out, and is then given `closing`.
"""

import random

from draftsmith.data.render import MIN_ANSWER_TOKENS
from draftsmith.errors import UserError
from draftsmith.target.chat import Chat

# Left to itself, a model asks few kinds of question. Most prompts therefore start with one of these.
OPENERS = (
    "Write a", "Write a short story about", "Write an email to", "Write a Python function that", "Write a program to",
    "Implement a", "Explain", "Explain the difference between", "Describe", "Compare", "List", "Suggest", "Give me",
    "Summarize the following text:", "Rewrite this sentence:", "Translate this sentence into", "Imagine you are",
    "Extract the", "Who", "When did", "Where is", "Why", "What is", "What are the", "How does", "How can I",
    "How many", "Solve", "Find the", "If a", "A shop sells", "There are", "Create a", "Can you help me", "I am",
)  # fmt: skip
OPENER_SHARE = 0.75
PROMPT_TEMPERATURE = 1.0  # whatever the answers' is: greedy prompts would all be alike
MIN_CANDIDATES = 32  # sampling draws from this many tokens, or from data.top_k if that is more
MAX_PROMPT_TOKENS = 256
MAX_BASE_PROMPT_TOKENS = 16  # a base model only needs a few words to continue from
MIN_PROMPT_TOKENS = 4


def row_rng(seed: int, row: int) -> random.Random:
    """Each row draws from its own stream, so that batching and resuming do not change it."""
    return random.Random(f"{seed}/{row}")


class Invention:
    """The tokens around a first user turn. A base model has none, and starts from its start token."""

    def __init__(self, chat: Chat, stops: set[int], max_answer_tokens: int, system: str | None = None) -> None:
        before, after = chat.around_user_turn(system)
        special = {token for token, added in chat.tokenizer.added_tokens_decoder.items() if added.special}
        self.end_tokens = stops | special
        self.closing = chat.encode(after, opening=False)
        # Only answers are supervised, so a prompt may cost at most a third of what an answer may.
        third = max_answer_tokens // 3
        if chat.templated:
            self.opening = chat.encode(before) or [_start_token(chat)]
            self.max_tokens = min(third, MAX_PROMPT_TOKENS)
            openers = [chat.encode_after(before, opener) for opener in OPENERS]
        else:
            self.opening = chat.encode(before) if system else [_start_token(chat)]
            self.max_tokens = min(third, MAX_BASE_PROMPT_TOKENS)
            openers = []
        self.openers = [opener for opener in openers if len(opener) < self.max_tokens]

    @property
    def max_prompt_length(self) -> int:
        """The most tokens that a finished prompt has, with those of the template."""
        return len(self.opening) + self.max_tokens + len(self.closing)

    def start(self, rng: random.Random) -> list[int]:
        """The tokens from which a prompt is sampled: the template's opening and, mostly, an opener."""
        if self.openers and rng.random() < OPENER_SHARE:
            return self.opening + rng.choice(self.openers)
        return list(self.opening)

    def room(self, prompt: list[int]) -> int:
        """How many more tokens may be sampled for an unfinished prompt."""
        return self.max_tokens - self._user_tokens(prompt)

    def shortfall(self, prompt: list[int]) -> int:
        """For how many more tokens the end tokens are held back."""
        return max(0, MIN_PROMPT_TOKENS - self._user_tokens(prompt))

    def is_too_short(self, prompt: list[int]) -> bool:
        return self.shortfall(prompt) > 0

    def check_fits(self, max_length: int) -> None:
        needed = self.max_prompt_length + MIN_ANSWER_TOKENS
        if needed > max_length:
            raise UserError(f"Invented prompts need {needed} tokens with this chat template. Raise data.max_length.")

    def is_end(self, token: int) -> bool:
        """Whether a sampled token ends the prompt. It is not kept: `closing` takes its place."""
        return token in self.end_tokens

    def _user_tokens(self, prompt: list[int]) -> int:
        return len(prompt) - len(self.opening)


def _start_token(chat: Chat) -> int:
    """What a text starts from. Models with no start token saw the end token between documents."""
    for token in (chat.tokenizer.bos_token_id, chat.tokenizer.eos_token_id):
        if token is not None:
            return token
    return 0
