"""From recorded rounds to metrics."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from draftsmith.eval.results import Difference, Entry, Metrics
from draftsmith.eval.spec_bench import task_names
from draftsmith.eval.turns import Answer, Turn

LOOP_NGRAM = 8
BOOTSTRAP_RESAMPLES = 1000


def loops(tokens: list[int]) -> bool:
    """Whether at least half of an output's 8-grams repeat an earlier one."""
    ngrams = [tuple(tokens[start : start + LOOP_NGRAM]) for start in range(len(tokens) - LOOP_NGRAM + 1)]
    return bool(ngrams) and len(set(ngrams)) <= len(ngrams) / 2


def interval(numerators: Sequence[ArrayLike], denominators: Sequence[ArrayLike]) -> list[float] | None:
    """The 95% bootstrap interval, over prompts, of a product of sums divided by another.

    Each numerator and denominator has a value for each prompt. None if fewer than two prompts count.
    """
    values = np.array([*numerators, *denominators], dtype=float)  # [factors, prompts]
    # An answer with no rounds says nothing, and a resample of such answers would divide by zero.
    values = values[:, values.all(axis=0)]
    if values.shape[1] < 2:
        return None

    def ratio_of_sums(*samples: NDArray[np.float64], axis: int) -> NDArray[np.float64]:
        sums = np.array([sample.sum(axis) for sample in samples])  # [factors, resamples]
        return sums[: len(numerators)].prod(axis=0) / sums[len(numerators) :].prod(axis=0)

    result = stats.bootstrap(
        tuple(values), ratio_of_sums, paired=True, n_resamples=BOOTSTRAP_RESAMPLES, method="percentile", rng=0
    )
    return [float(bound) for bound in result.confidence_interval]


def acceptance(lengths: list[list[int]]) -> tuple[float, list[float] | None]:
    """The acceptance length and its interval, from the new tokens of each round of each answer.

    Rounds are pooled over the answers, as in Spec-Bench.
    """
    decoded = [sum(answer) for answer in lengths]
    rounds = [len(answer) for answer in lengths]
    return _ratio(sum(decoded), sum(rounds)) or 1.0, interval([decoded], [rounds])


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    if numerator is None or not denominator:
        return None
    return numerator / denominator


class _Answers:
    """One contender's answers to some turns. Lists have an item for each turn."""

    def __init__(self, turns: list[Turn], label: str) -> None:
        self.answers: list[Answer] = [turn["answers"][label] for turn in turns]
        self.tokens = [answer["tokens"] for answer in self.answers]
        self.lengths = [answer["lengths"] for answer in self.answers]
        self.decoded = [sum(lengths) for lengths in self.lengths]
        self.seconds = [answer["seconds"] for answer in self.answers]
        self.new_tokens = sum(len(tokens) for tokens in self.tokens)
        self.rounds = sum(len(lengths) for lengths in self.lengths)
        self.first_seconds = sum(answer["first_seconds"] for answer in self.answers)

    @property
    def decoding_speed(self) -> float | None:
        """Tokens a second, after the first token."""
        return _ratio(sum(self.decoded), sum(self.seconds))

    @property
    def end_to_end_speed(self) -> float | None:
        """Tokens a second, with the time of reading the prompts."""
        return _ratio(self.new_tokens, self.first_seconds + sum(self.seconds))

    def acceptance_by_depth(self) -> list[float]:
        """The share of rounds that accept at least 1, 2, ... drafted tokens."""
        accepted = np.array([length - 1 for lengths in self.lengths for length in lengths], dtype=int)
        return [float((accepted >= depth).mean()) for depth in range(1, accepted.max(initial=0) + 1)]

    def mean_tree_size(self) -> float:
        verified = sum(answer.get("verified", 0) for answer in self.answers)
        return _ratio(verified, self.rounds) or 1.0

    def time_split(self) -> dict[str, float | None] | None:
        """The shares of drafting, verifying and the rest. None for a decoder that does not time them."""
        total = sum(self.seconds)
        draft = sum(answer.get("draft_seconds", 0.0) for answer in self.answers)
        verify = sum(answer.get("verify_seconds", 0.0) for answer in self.answers)
        if not verify:
            return None
        return {"draft": draft / total, "verify": verify / total, "rest": (total - draft - verify) / total}


@dataclass
class Comparison:
    """A contender and the baselines at its temperature, each by its label."""

    label: str
    plain: str
    generate: str | None
    greedy: bool

    def metrics(self, turns: list[Turn]) -> Metrics:
        own = _Answers(turns, self.label)
        plain = _Answers(turns, self.plain)
        acceptance_length, acceptance_interval = acceptance(own.lengths)
        identical = sum("difference" not in answer for answer in own.answers)
        metrics = Metrics(
            acceptance_length=acceptance_length,
            acceptance_length_interval=acceptance_interval,
            tokens_per_second=own.decoding_speed,
            speedup=_ratio(own.decoding_speed, plain.decoding_speed),
            speedup_interval=interval([own.decoded, plain.seconds], [own.seconds, plain.decoded]),
            end_to_end_speedup=_ratio(own.end_to_end_speed, plain.end_to_end_speed),
            time_to_first_token=own.first_seconds / len(turns),
            identical_outputs=identical if self.greedy else None,
            prompts=len(turns),
            new_tokens=own.new_tokens,
            rounds=own.rounds,
        )
        if self.generate:
            generate = _Answers(turns, self.generate)
            identical = sum(ours == theirs for ours, theirs in zip(own.tokens, generate.tokens, strict=True))
            metrics.speedup_over_generate = _ratio(own.decoding_speed, generate.decoding_speed)
            metrics.identical_to_generate = identical if self.greedy else None
        return metrics

    def entry(self, turns: list[Turn], description: dict[str, Any]) -> Entry:
        """The contender's whole entry. `description` holds the fields that do not depend on the answers."""
        own = _Answers(turns, self.label)
        plain = _Answers(turns, self.plain)
        rounds_per_second = _ratio(own.rounds, sum(own.seconds))
        not_looping = [turn for turn in turns if not loops(turn["answers"][self.label]["tokens"])]
        categories = [turn["category"] for turn in turns]
        return Entry(
            **description,
            **self.metrics(turns).model_dump(exclude_unset=True),
            acceptance_by_depth=own.acceptance_by_depth(),
            mean_tree_size=own.mean_tree_size(),
            time_split=own.time_split(),
            # The tokens that plain decoding writes in the time of one round.
            break_even_acceptance=_ratio(plain.decoding_speed, rounds_per_second),
            looping_share=1 - len(not_looping) / len(turns),
            without_loops=self.metrics(not_looping) if not_looping else None,
            differences=self._differences(turns),
            categories=self._metrics_by_group(turns, categories),
            tasks=self._metrics_by_group(turns, task_names(categories)),
        )

    def _metrics_by_group(self, turns: list[Turn], group_of_turn: list[str]) -> dict[str, Metrics]:
        groups: dict[str, list[Turn]] = {}
        for turn, group in zip(turns, group_of_turn, strict=True):
            groups.setdefault(group, []).append(turn)
        return {group: self.metrics(members) for group, members in groups.items()}

    def _differences(self, turns: list[Turn]) -> list[Difference]:
        return [
            Difference(question=turn["question"], turn=turn["turn"], **turn["answers"][self.label]["difference"])
            for turn in turns
            if "difference" in turn["answers"][self.label]
        ]
