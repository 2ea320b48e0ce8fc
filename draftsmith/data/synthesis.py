"""The rule for synthetic prompts, which the local target and a server both follow.

Given a chat template up to where the user's text begins, a chat model writes a user's turn (Magpie, Xu et al., 2024).
A row is a list of `Span`s, each a few given tokens and then sampled ones. The last is the answer.

Most prompts are a short request. Some are a document with a task after it, whose answer teaches a head to copy from far
back. The target computes as much for a sampled word as for a word of the answer, so both are supervised.
"""

import random
from typing import NamedTuple

from draftsmith.data.config import ResolvedDataConfig
from draftsmith.data.document import MIN_ANSWER_TOKENS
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
# A document starts with one of these and a random word, which sets its topic.
DOCUMENT_OPENERS = (
    "Summarize this article.\n\n", "Read the following news report.\n\n", "Here is a passage from an encyclopedia.\n\n",
    "Answer from this text.\n\n", "Document:\n", "",
)  # fmt: skip
# The target finishes those that have no full stop.
DOCUMENT_TASKS = (
    "Summarize the text above.", "What are the main points?", "Rewrite this more clearly.",
    "List the names and facts in this text.", "Question: Who", "Question: What", "According to the text, why",
)  # fmt: skip
DOCUMENT_SHARE = 1 / 6  # of the rows, and about a quarter of the tokens
#: The shortest and the longest document, in lengths of the longest request.
DOCUMENT_LENGTHS = (1, 5)
MAX_QUESTION_TOKENS = 16
TOPIC_LETTERS = 5  # at least
TOPIC_DRAWS = 100
PROMPT_TEMPERATURE = 1.0  # whatever the answers' is: greedy prompts would all be alike
MIN_CANDIDATES = 32  # sampling draws from this many tokens, or from data.top_k if that is more
MAX_PROMPT_TOKENS = 256
MAX_BASE_PROMPT_TOKENS = 16  # a base model only needs a few words to continue from
MIN_PROMPT_TOKENS = 4


def row_rng(seed: int, row: int) -> random.Random:
    """Each row draws from its own stream, so that batching and resuming do not change it."""
    return random.Random(f"{seed}/{row}")


class Span(NamedTuple):
    """A part of a row. After the `given` tokens, the target samples until an end token comes."""

    given: list[int]
    most: int
    #: For this many tokens, the end tokens are held back.
    least: int = 0


class Synthesizer:
    """The tokens around a first user turn. A base model has none, and starts from its start token."""

    def __init__(self, chat: Chat, stops: set[int], config: ResolvedDataConfig) -> None:
        self.chat = chat
        self.config = config
        self.before, after = chat.around_user_turn(config.system)
        special = {token for token, added in chat.tokenizer.added_tokens_decoder.items() if added.special}
        #: Any of these ends a span of a prompt, and is not kept.
        self.end_tokens = stops | special
        self.closing = chat.encode(after, opening=False)
        # Answers are what a head drafts, so a request may cost at most a third of what an answer may.
        third = min(config.max_length, config.max_new_tokens) // 3
        if chat.templated:
            self.opening = chat.encode(self.before) or [_start_token(chat)]
            self.max_tokens = min(third, MAX_PROMPT_TOKENS)
            openers = [chat.encode_after(self.before, opener) for opener in OPENERS]
        else:
            self.opening = chat.encode(self.before) if config.system else [_start_token(chat)]
            self.max_tokens = min(third, MAX_BASE_PROMPT_TOKENS)
            openers = []
        self.openers = [opener for opener in openers if len(opener) < self.max_tokens]
        #: The most tokens of a prompt with a document.
        self.document_room = config.max_length - config.max_new_tokens
        needed = len(self.opening) + self.max_tokens + len(self.closing) + MIN_ANSWER_TOKENS
        if config.has_synthetic_prompts and needed > config.max_length:
            raise UserError(f"Synthetic prompts need {needed} tokens with this chat template. Raise data.max_length.")

    def spans(self, prompt: list[int] | None, rng: random.Random) -> list[Span]:
        """Those of one row. With a `prompt`, that is only its answer."""
        spans = [] if prompt else self._user_turn(rng)
        # With nothing to sample, the last words of a user's turn come with those that close it.
        last_words = spans.pop().given if spans and not spans[-1].most else []
        return [*spans, Span(prompt or last_words + self.closing, self.config.max_new_tokens)]

    def _user_turn(self, rng: random.Random) -> list[Span]:
        has_documents = self.chat.templated and self.max_tokens >= MAX_QUESTION_TOKENS and self.document_room > 0
        if has_documents and rng.random() < DOCUMENT_SHARE and (document := self._document(rng)):
            return document
        opener = rng.choice(self.openers) if self.openers and rng.random() < OPENER_SHARE else []
        most = self.max_tokens - len(opener)
        return [Span(self.opening + opener, most, least=min(most, max(0, MIN_PROMPT_TOKENS - len(opener))))]

    def _document(self, rng: random.Random) -> list[Span]:
        """Empty if a row has no room for one."""
        start = self.opening + self.chat.encode_after(self.before, rng.choice(DOCUMENT_OPENERS) + self._topic(rng))
        words = rng.choice(DOCUMENT_TASKS)
        task = Span(self.chat.encode_after(".", f"\n\n{words}"), 0 if words[-1] in ".?" else MAX_QUESTION_TOKENS)
        room = self.document_room - len(start) - len(task.given) - task.most - len(self.closing)
        length = min(room, rng.randint(*(self.max_tokens * factor for factor in DOCUMENT_LENGTHS)))
        return [Span(start, most=length, least=length), task] if length >= self.max_tokens else []

    def _topic(self, rng: random.Random) -> str:
        """A word of the vocabulary, if one is found."""
        for _ in range(TOPIC_DRAWS):
            word = self.chat.decode([rng.randrange(self.chat.tokenizer.vocab_size)]).strip()
            if word.isalpha() and len(word) >= TOPIC_LETTERS:
                return word.capitalize()
        return ""


def _start_token(chat: Chat) -> int:
    """What a text starts from. Models with no start token saw the end token between documents."""
    return next((token for token in (chat.tokenizer.bos_token_id, chat.tokenizer.eos_token_id) if token is not None), 0)
