"""From recorded rounds to metrics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from draftsmith.eval.results import GENERATE, PLAIN, Difference, Pair, VariantEntry, VariantMetrics, label_of
from draftsmith.eval.turns import Turn
from draftsmith.eval.variants import Variant
from draftsmith.intervals import interval

LOOP_NGRAM = 8
# Spec-Bench reports these eight categories as one task.
MT_BENCH_CATEGORIES = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
SPEC_BENCH_CATEGORIES = MT_BENCH_CATEGORIES | {"translation", "summarization", "qa", "math_reasoning", "rag"}
# A user's own prompts may well have one or two of those names.
MIN_SPEC_BENCH_CATEGORIES = 3


def grouped(items: list[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups: dict[Any, list[Any]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def loops(tokens: list[int]) -> bool:
    """Whether at least half of an output's 8-grams repeat an earlier one."""
    ngrams = [tuple(tokens[start : start + LOOP_NGRAM]) for start in range(len(tokens) - LOOP_NGRAM + 1)]
    return bool(ngrams) and len(set(ngrams)) <= len(ngrams) / 2


def acceptance(lengths: list[list[int]]) -> dict[str, Any]:
    """The acceptance length and its interval, from the new tokens of each round of each answer.

    Rounds are pooled over the answers, as in Spec-Bench.
    """
    decoded = [sum(answer) for answer in lengths]
    rounds = [len(answer) for answer in lengths]
    length = _ratio(sum(decoded), sum(rounds)) or 1.0
    return {"acceptance_length": length, "acceptance_length_interval": interval([decoded], [rounds])}


def variant_entry(turns: list[Turn], variant: Variant) -> VariantEntry:
    label = variant.label
    own = _Answers(turns, label)
    plain = _Answers(turns, label_of(PLAIN, variant.temperature))

    def by_group(key: Callable[[Turn], str]) -> dict[str, VariantMetrics]:
        return {group: _metrics(members, variant) for group, members in grouped(turns, key).items()}

    accepted = np.array([length - 1 for lengths in own.lengths for length in lengths], dtype=int)  # in each round
    not_looping = [turn for turn in turns if not loops(turn["answers"][label]["tokens"])]
    categories = {turn["category"] for turn in turns}
    is_spec_bench = categories <= SPEC_BENCH_CATEGORIES and len(categories) >= MIN_SPEC_BENCH_CATEGORIES
    tasks = dict.fromkeys(MT_BENCH_CATEGORIES, "mt_bench") if is_spec_bench else {}
    return VariantEntry(
        **variant.describe(),
        **_metrics(turns, variant).model_dump(exclude_unset=True),
        acceptance_by_depth=[float((accepted >= depth).mean()) for depth in range(1, accepted.max(initial=0) + 1)],
        mean_tree_size=_ratio(sum(answer.get("verified", 0) for answer in own.answers), sum(own.rounds)) or 1.0,
        time_split=own.time_split(),
        # The tokens that plain decoding writes in the time of one round.
        break_even_acceptance=_ratio(plain.decoding_speed, _ratio(sum(own.rounds), sum(own.seconds))),
        looping_share=1 - len(not_looping) / len(turns),
        without_loops=_metrics(not_looping, variant) if not_looping else None,
        differences=[
            Difference(question=turn["question"], turn=turn["turn"], **answer["difference"])
            for turn, answer in zip(turns, own.answers, strict=True)
            if "difference" in answer
        ],
        categories=by_group(lambda turn: turn["category"]),
        tasks=by_group(lambda turn: tasks.get(turn["category"], turn["category"])),
        turns=by_group(lambda turn: "first" if turn["turn"] == 1 else "later"),
    )


def paired(turns: list[Turn], name: str, other: str) -> Pair:
    """Both answered the same prompts one after the other, so what a prompt or a moment does to both cancels."""
    own, theirs = _Answers(turns, name), _Answers(turns, other)
    return Pair(
        name=name,
        other=other,
        speedup=own.end_to_end_speed / theirs.end_to_end_speed,
        speedup_interval=own.end_to_end_interval(theirs),
        acceptance_ratio=acceptance(own.lengths)["acceptance_length"] / acceptance(theirs.lengths)["acceptance_length"],
        acceptance_ratio_interval=interval([own.decoded, theirs.rounds], [own.rounds, theirs.decoded]),
    )


def _metrics(turns: list[Turn], variant: Variant) -> VariantMetrics:
    """A variant against the baselines at its temperature."""
    temperature = variant.temperature
    own = _Answers(turns, variant.label)
    plain = _Answers(turns, label_of(PLAIN, temperature))

    def identical_to(other: _Answers) -> int:
        return sum(a == b for a, b in zip(own.tokens, other.tokens, strict=True))

    metrics = VariantMetrics(
        **acceptance(own.lengths),
        tokens_per_second=own.decoding_speed,
        speedup=_ratio(own.decoding_speed, plain.decoding_speed),
        speedup_interval=interval([own.decoded, plain.seconds], [own.seconds, plain.decoded]),
        end_to_end_speedup=own.end_to_end_speed / plain.end_to_end_speed,
        end_to_end_interval=own.end_to_end_interval(plain),
        latency_median=float(np.median(own.latencies)),
        latency_p95=float(np.percentile(own.latencies, 95)),
        time_to_first_token=float(np.mean([answer["first_seconds"] for answer in own.answers])),
        identical_outputs=identical_to(plain) if variant.repeats_plain else None,
        prompts=len(turns),
        new_tokens=sum(own.new_tokens),
        rounds=sum(own.rounds),
    )
    if label_of(GENERATE, temperature) in turns[0]["answers"]:
        generate = _Answers(turns, label_of(GENERATE, temperature))
        metrics.speedup_over_generate = _ratio(own.decoding_speed, generate.decoding_speed)
        metrics.identical_to_generate = None if temperature else identical_to(generate)
    return metrics


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


class _Answers:
    """One variant's answers to some turns. Lists have an item for each turn."""

    def __init__(self, turns: list[Turn], label: str) -> None:
        self.answers = [turn["answers"][label] for turn in turns]
        self.tokens = [answer["tokens"] for answer in self.answers]
        self.lengths = [answer["lengths"] for answer in self.answers]
        self.decoded = [sum(lengths) for lengths in self.lengths]
        self.seconds = [answer["seconds"] for answer in self.answers]
        self.new_tokens = [len(tokens) for tokens in self.tokens]
        self.rounds = [len(lengths) for lengths in self.lengths]
        self.latencies = [answer["first_seconds"] + answer["seconds"] for answer in self.answers]
        # Tokens a second, without the prefill and its token, and with them.
        self.decoding_speed = _ratio(sum(self.decoded), sum(self.seconds))
        self.end_to_end_speed = sum(self.new_tokens) / sum(self.latencies)

    def end_to_end_interval(self, other: "_Answers") -> list[float] | None:
        return interval([self.new_tokens, other.latencies], [self.latencies, other.new_tokens])

    def time_split(self) -> dict[str, float | None] | None:
        """The shares of drafting, verifying and the rest. None for a decoder that does not time them."""
        total = sum(self.seconds)
        draft = sum(answer.get("draft_seconds", 0.0) for answer in self.answers)
        verify = sum(answer.get("verify_seconds", 0.0) for answer in self.answers)
        if not verify:
            return None
        return {"draft": draft / total, "verify": verify / total, "rest": (total - draft - verify) / total}
