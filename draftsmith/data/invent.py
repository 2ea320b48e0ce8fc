"""How an invented prompt starts and ends."""

import random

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


class Invention:
    """The tokens around a first user turn. A base model has none, and starts from its start token."""

    def __init__(self, chat: Chat, stops: set[int], room: int) -> None:
        tokenizer, (before, after) = chat.tokenizer, chat.around_user_turn()
        start = next((token for token in (tokenizer.bos_token_id, tokenizer.eos_token_id) if token is not None), 0)
        self.opening = (chat.encode(before) if chat.templated else []) or [start]
        self.closing = chat.encode(after, opening=False)
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.enders = stops | special
        self.longest = min(room // 3, 256) if chat.templated else min(room // 3, 16)
        openers = [chat.encode(opener, opening=False) for opener in OPENERS] if chat.templated else []
        self.openers = [opener for opener in openers if len(opener) < self.longest]

    @staticmethod
    def chance(seed: int, row: int) -> random.Random:
        """Each row draws from its own stream, so that batching and resuming do not change it."""
        return random.Random(f"{seed}/{row}")

    def start(self, chance: random.Random) -> list[int]:
        return self.opening + (chance.choice(self.openers) if self.openers and chance.random() < OPENER_SHARE else [])
