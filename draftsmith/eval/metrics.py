"""From recorded rounds to figures."""

from typing import Any

import numpy as np
from scipy import stats

from draftsmith.eval.runner import Turn

# Spec-Bench reports these eight as one task.
MT_BENCH = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}
LOOP_GRAM = 8


def loops(tokens: list[int]) -> bool:
    """Whether at least half of an output's runs of 8 tokens repeat an earlier run."""
    grams = [tuple(tokens[start : start + LOOP_GRAM]) for start in range(len(tokens) - LOOP_GRAM + 1)]
    return bool(grams) and len(set(grams)) <= len(grams) / 2


def _ratio(top: float, bottom: float) -> float | None:
    return float(top / bottom) if bottom else None


def interval(tops: list[Any], bottoms: list[Any]) -> list[float] | None:
    """The 95% bootstrap interval, over prompts, of a product of sums divided by another."""
    columns = np.array(tops + bottoms, dtype=float)
    columns = columns[:, columns.all(axis=0)]
    if columns.shape[1] < 2:
        return None

    def statistic(*samples: Any, axis: int) -> Any:
        sums = np.array([sample.sum(axis) for sample in samples])
        return sums[: len(tops)].prod(axis=0) / sums[len(tops) :].prod(axis=0)

    result = stats.bootstrap(tuple(columns), statistic, paired=True, n_resamples=1000, method="percentile", rng=0)
    return [float(bound) for bound in result.confidence_interval]


def _columns(turns: list[Turn], label: str) -> dict[str, Any]:
    answers = [turn["answers"][label] for turn in turns]
    names = ("seconds", "first_seconds", "draft_seconds", "verify_seconds", "verified")
    columns = {name: np.array([answer.get(name, 0.0) for answer in answers]) for name in names}
    columns["decoded"] = np.array([sum(answer["lengths"]) for answer in answers])
    columns["rounds"] = np.array([len(answer["lengths"]) for answer in answers])
    columns["tokens"] = np.array([len(answer["tokens"]) for answer in answers])
    return columns


def core_figures(turns: list[Turn], label: str, plain: str, generate: str | None, greedy: bool) -> dict[str, Any]:
    own, base = _columns(turns, label), _columns(turns, plain)
    total, plains = ({name: float(column.sum()) for name, column in side.items()} for side in (own, base))
    whole, plain_whole = (side["seconds"] + side["first_seconds"] for side in (total, plains))
    figures = {
        "acceptance_length": _ratio(total["decoded"], total["rounds"]) or 1.0,
        "acceptance_length_interval": interval([own["decoded"]], [own["rounds"]]),
        "tokens_per_second": _ratio(total["decoded"], total["seconds"]),
        "speedup": _ratio(total["decoded"] * plains["seconds"], total["seconds"] * plains["decoded"]),
        "speedup_interval": interval([own["decoded"], base["seconds"]], [own["seconds"], base["decoded"]]),
        "end_to_end_speedup": _ratio(total["tokens"] * plain_whole, whole * plains["tokens"]),
        "time_to_first_token": _ratio(total["first_seconds"], len(turns)),
        "identical_outputs": sum("difference" not in turn["answers"][label] for turn in turns) if greedy else None,
        "prompts": len(turns),
        "new_tokens": int(total["tokens"]),
        "rounds": int(total["rounds"]),
    }
    if generate:
        theirs = _columns(turns, generate)
        figures["speedup_over_generate"] = _ratio(
            total["decoded"] * theirs["seconds"].sum(), total["seconds"] * theirs["decoded"].sum()
        )
        same = sum(turn["answers"][label]["tokens"] == turn["answers"][generate]["tokens"] for turn in turns)
        figures["identical_to_generate"] = same if greedy else None
    return figures


def all_figures(turns: list[Turn], label: str, plain: str, generate: str | None, greedy: bool) -> dict[str, Any]:
    def of(chosen: list[Turn]) -> dict[str, Any]:
        return core_figures(chosen, label, plain, generate, greedy)

    def grouped(keys: list[str]) -> dict[str, Any]:
        return {
            key: of([turn for turn, its in zip(turns, keys, strict=True) if its == key]) for key in dict.fromkeys(keys)
        }

    total, base = ({name: column.sum() for name, column in _columns(turns, side).items()} for side in (label, plain))
    lengths = np.array([length for turn in turns for length in turn["answers"][label]["lengths"]])
    straight = [turn for turn in turns if not loops(turn["answers"][label]["tokens"])]
    categories = [turn["category"] for turn in turns]
    merges = len(MT_BENCH & set(categories)) > 2
    split = {"draft": total["draft_seconds"], "verify": total["verify_seconds"]}
    split["rest"] = total["seconds"] - sum(split.values())
    return of(turns) | {
        "acceptance_by_depth": [float((lengths > depth).mean()) for depth in range(1, lengths.max(initial=1))],
        "mean_tree_size": _ratio(total["verified"], total["rounds"]) or 1.0,
        "time_split": {name: _ratio(part, total["seconds"]) for name, part in split.items()}
        if split["verify"]
        else None,
        "break_even_acceptance": _ratio(total["seconds"] * base["decoded"], total["rounds"] * base["seconds"]),
        "looping_share": 1 - len(straight) / len(turns),
        "without_loops": of(straight) if straight else None,
        "differences": [
            {"question": turn["question"], "turn": turn["turn"], **turn["answers"][label]["difference"]}
            for turn in turns
            if "difference" in turn["answers"][label]
        ],
        "categories": grouped(categories),
        "tasks": grouped(["mt_bench" if merges and name in MT_BENCH else name for name in categories]),
    }
