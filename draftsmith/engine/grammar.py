"""Constrained decoding with llguidance.

A grammar masks the target's logits at accepted nodes, which alone decides the output. It also revises each tree before
it is verified: drafts that it forbids go, and tokens that it forces are drafted, so that they cost no pass.
"""

import functools
import heapq
import json
import re
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.hf import from_tokenizer
from torch import Tensor

from draftsmith.engine.params import SamplingParams
from draftsmith.errors import UserError, explained
from draftsmith.spec.tree import GRAMMAR, PADDING, SOURCES, DraftTree
from draftsmith.target.chat import HEADER_TOKENS, Chat, shared_length
from draftsmith.target.info import TargetInfo
from draftsmith.target.reasoning import TAG, Reasoning
from draftsmith.transfers import send

#: As `json.dumps` writes. Free whitespace would leave little to force, and lets a model write blanks without end.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LONGEST_GRAMMAR = 100_000  # characters
LONGEST_FAULT = 200  # characters of llguidance's message, which may quote the whole grammar
TRIAL_TOKENS = 4
ANY_TEXT = r"/(.|\n)*/"
BLANKS = r"/\s{1,8}/?"


class Grammar:
    """Follows one answer, which begins at `start` among its sequence's tokens."""

    def __init__(self, matcher: LLMatcher, start: int, stops: frozenset[int]) -> None:
        self.matcher = matcher
        self.stops = stops
        self.read = start
        #: What the matcher has consumed beyond the `read` tokens of the sequence.
        self.drafts: list[int] = []

    def mask(self, logits: Tensor, tokens: list[int], drafts: list[int]) -> None:
        """Rule out, in one row of `logits`, what may not follow the sequence's `tokens` and these `drafts`."""
        self._seek(tokens, drafts)
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), dtype=np.uint8)
        if self.matcher.is_error():
            raise UserError(f"The grammar cannot go on ({_fault(self.matcher)}). Simplify it.")
        logits.masked_fill_(send(allowed[: len(logits)] == 0, logits.device), -torch.inf)

    def as_processor(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The mask for transformers' `generate`, one token at a time."""
        self.mask(scores[0], input_ids[0].tolist(), [])
        return scores

    def revise(self, tokens: list[int], tree: DraftTree[np.ndarray], max_depth: int) -> None:
        """Grow one `tree` again, best first and in place, from its allowed drafts and the forced tokens."""
        drafted, parents, scores, sources = (part.tolist() for part in tree)
        children: dict[int | None, dict[int, int]] = defaultdict(dict)
        for node in range(1, len(drafted)):
            if scores[node] > 0:
                children[parents[node]][drafted[node]] = node
        tree.tokens[1:], tree.scores[1:] = PADDING, 0

        # Each has its negated score, its parent, the drafts up to it, and the node that it was in the tree, if any.
        waiting: list[tuple[float, int, list[int], int | None]] = [(-1.0, -1, [], 0)]
        for node in range(len(drafted)):
            if not waiting:
                break
            cost, parent, path, old = heapq.heappop(waiting)
            if path:
                tree.tokens[node], tree.parents[node], tree.scores[node] = path[-1], parent, -cost
                tree.sources[node] = SOURCES.index(GRAMMAR) if old is None else sources[old]
            if len(path) >= max_depth:
                continue
            self._seek(tokens, path)
            if forced := self.matcher.compute_ff_tokens():
                shares = {forced[0]: 1.0}
            else:
                shares = self._allowed({token: scores[one] / scores[old] for token, one in children[old].items()})
            for token, share in shares.items():
                heapq.heappush(waiting, (cost * share, node, [*path, token], children[old].get(token)))

    def _allowed(self, shares: dict[int, float]) -> dict[int, float]:
        """The probability of forbidden tokens goes to all others, drafted or not. Nothing follows a stop token."""
        allowed = {token: share for token, share in shares.items() if self.matcher.validate_tokens([token])}
        undrafted = max(0.0, 1 - sum(shares.values()))
        total = undrafted + sum(allowed.values())
        return {token: share / total for token, share in allowed.items() if token not in self.stops}

    def _seek(self, tokens: list[int], drafts: list[int]) -> None:
        wanted = tokens[self.read :] + drafts
        shared = shared_length(self.drafts, wanted)
        if shared < len(self.drafts):
            self.matcher.rollback(len(self.drafts) - shared)
        if shared < len(wanted):
            self.matcher.consume_tokens(wanted[shared:])
        self.read, self.drafts = len(tokens), drafts


class GrammarCompiler:
    """Writes and compiles grammars, in llguidance's dialect of Lark, for one tokenizer. Any thread may call it."""

    def __init__(self, chat: Chat, vocab_size: int, stops: frozenset[int]) -> None:
        if not stops:
            raise UserError("The model has no stop token, so it cannot end where a grammar does. Give it eos_token_id.")
        self.chat = chat
        self.stops = stops
        self.marks = Reasoning(chat).marks
        with explained("llguidance cannot read this model's tokenizer", "Decode without a grammar."):
            self.tokenizer = from_tokenizer(chat.tokenizer, max(vocab_size, len(chat.tokenizer)), sorted(stops))
        added = chat.tokenizer.added_tokens_decoder
        self.special = {one.content: token for token, one in added.items() if self.tokenizer.is_special_token(token)}
        self._special_pattern = re.compile(f"({'|'.join(map(re.escape, self.special)) or '(?!)'})")
        self._compiled = functools.lru_cache(maxsize=16)(self._compile)

    def grammar(self, params: SamplingParams, prompt: list[int]) -> Grammar:
        """For the answer to `prompt`. A model that thinks is held to the grammar only after its thought."""
        if params.json_schema is not None:
            rules = f"answer: {json_rule(json.loads(params.json_schema))}"
        elif params.regex is not None:
            rules = f"answer: /{regex_to_lark(params.regex)}/"
        else:
            rules = str(params.lark)
        if len(rules) > LONGEST_GRAMMAR:
            raise UserError(f"The schema or regex has over {LONGEST_GRAMMAR:,} characters. Shorten it.")
        start_rule = self._start_rule(prompt, may_call=params.lark is not None)
        return Grammar(self._compiled(f"{start_rule}\n{rules}").deep_copy(), len(prompt), self.stops)

    def literal(self, text: str) -> str:
        """What matches only this text, whose special tokens are matched as tokens."""
        pieces = filter(None, self._special_pattern.split(text))
        return " ".join(
            f"<[{self.special[one]}]>" if one in self.special else json.dumps(one, ensure_ascii=False) for one in pieces
        )

    def text_or(self, name: str, mark: str, rest: str) -> str:
        """The rule `name`, for any text. If that has `mark`, the rule `rest` follows it."""
        others = {token for text, token in self.special.items() if token not in self.stops and text not in mark}
        # As ranges in one terminal, since a model may have thousands.
        firsts, lasts = (sorted(token for token in others if token + step not in others) for step in (-1, 1))
        ranges = ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
        pieces = f"({ANY_TEXT} <[{ranges}]>)*" if others else ""
        return f"{name}: {pieces} ({ANY_TEXT} | marked {rest})\n{self._text_through('marked', mark)}"

    def _text_through(self, name: str, mark: str) -> str:
        """The rule `name`, for any text up to and with the first `mark`. No text holds a special token."""
        lazy = "" if self._special_pattern.search(mark) else "[lazy]"
        return f"{name}{lazy}: {ANY_TEXT} {self.literal(mark)}"

    def _start_rule(self, prompt: list[int], may_call: bool) -> str:
        marks = self.marks
        ending = self.chat.decode(prompt[-HEADER_TOKENS:], special=True).rstrip()
        if marks is None or ending.endswith((marks.closing, marks.end)) or not self.chat.awaits_answer(prompt):
            return "start: answer"
        announcement = marks.closing.removeprefix(marks.end)
        if may_call and (channel := TAG.match(marks.opening)):
            announcement = announcement.partition(channel.group())[0]  # gpt-oss has another channel for calls.
        thought = f"thought {self.literal(announcement)} {BLANKS}"
        if not ending.endswith(marks.opening):
            thought = f"({self.literal(marks.opening)} {thought})?"
        return f"start: {thought} answer\n{self._text_through('thought', marks.end)}"

    def _compile(self, lark: str) -> LLMatcher:
        """llguidance releases the GIL meanwhile. Some grammars reach its limits only when they are followed."""
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.tokenizer, LLMatcher.grammar_from_lark(lark), log_level=0, limits=limits)
        matcher.compute_bitmask()
        trial = matcher.deep_copy()
        for _ in range(TRIAL_TOKENS):
            trial.consume_token(int(np.frombuffer(trial.compute_logit_bias(), dtype=np.uint8).argmax()))
            if trial.is_stopped():
                break
        if trial.is_error():
            raise UserError(f"llguidance cannot keep to this schema or regex ({_fault(trial)}). Simplify it.")
        return matcher


_compiler = functools.lru_cache(maxsize=2)(GrammarCompiler)


def compiler_for(target: TargetInfo) -> GrammarCompiler:
    """The first call for a target takes about a second."""
    return _compiler(target.chat, target.spec.vocab_size, frozenset(target.stop_tokens))


def json_rule(schema: dict[str, Any]) -> str:
    """What matches the JSON of this schema. Its own `x-guidance` replaces our layout."""
    return f"%json {json.dumps({'x-guidance': JSON_LAYOUT} | schema, ensure_ascii=False)}"


def _fault(matcher: LLMatcher) -> str:
    """Without the numbered lines of the grammar, which the user never wrote."""
    message = re.split(r"\n\s*\d+ \||<non-verbose/>", matcher.get_error())[0]
    return " ".join(re.sub(r"at \d+\(\d+\): ", "", message).split())[:LONGEST_FAULT]
