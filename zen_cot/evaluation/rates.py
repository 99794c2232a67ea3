"""Defines each metric of evaluation records once, as a ratio of sums over problems."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from zen_cot.data.chain_rows import Record

Rate = Callable[[Record], tuple[float, float]]  # One problem's numerator and denominator.


def _sum_and_count(values: Iterable[float]) -> tuple[float, float]:
    values = list(values)
    return sum(values), len(values)


def _make_chain_rate(
    get_value: Callable[[Record], float], predicate: Callable[[Record], Any] = lambda chain: True
) -> Rate:
    """The mean of `get_value` over the chains that satisfy `predicate`."""
    return lambda record: _sum_and_count(map(get_value, filter(predicate, record["chains"])))


def _make_flagged_rate(labels: Sequence[int]) -> Rate:
    """The fraction with a negative PRM score, among steps with a verifier label in `labels`."""
    return lambda record: _sum_and_count(
        score < 0 for label, score in _list_scored_steps(record) if label in labels
    )


def _list_scored_steps(record: Record) -> list[tuple[int | None, float]]:
    """Returns each step's verifier label and PRM score."""
    return [
        step
        for chain in record["chains"]
        for step in zip(chain["labels"][:-1], chain["scores"] or (), strict=False)
    ]


def _has_verdict(labels: Sequence[int | None]) -> bool:
    """A chain with no decided step is not evidence against a shortcut, and is not counted."""
    return -1 in labels or any(label is not None for label in labels[:-1])


def _make_selection_rate(select_chain: Callable[[Record], Record | None]) -> Rate:
    """The accuracy of the selected chain, over the problems that have one."""

    def compute_rate(record: Record) -> tuple[float, float]:
        chain = select_chain(record)
        return (int(bool(chain["correct"])), 1) if chain else (0, 0)

    return compute_rate


def _select_majority(record: Record) -> Record | None:
    return record["chains"][record["majority"]] if len(record["chains"]) > 1 else None


def _select_best_of_n(record: Record) -> Record | None:
    chains = record["chains"]
    if len(chains) == 1 or chains[0]["scores"] is None:
        return None

    def get_rank(chain: Record) -> tuple[bool, float]:
        scores = (score for score in chain["scores"] if score is not None)
        return chain["prediction"] is not None, min(scores, default=-1)

    return max(chains, key=get_rank)


def make_pass_at_k_rate(k: int) -> Rate:
    """The probability that k of a problem's chains include a correct one (Chen et al. 2021)."""

    def compute_rate(record: Record) -> tuple[float, float]:
        chain_count = len(record["chains"])
        if k > chain_count:
            return 0, 0
        wrong_count = sum(not chain["correct"] for chain in record["chains"])
        return 1 - math.comb(wrong_count, k) / math.comb(chain_count, k), 1

    return compute_rate


def make_correct_per_gflop_rate(predicate: Callable[[Record], Any]) -> Rate:
    def compute_rate(record: Record) -> tuple[float, float]:
        chains = list(filter(predicate, record["chains"]))
        correct_count = sum(bool(chain["correct"]) for chain in chains)
        token_count = sum(record["prompt_tokens"] + chain["tokens"] for chain in chains)
        return correct_count, token_count * record["flops_a_token"] / 1e9

    return compute_rate


RATES: dict[str, Rate] = {
    "accuracy": _make_chain_rate(lambda chain: bool(chain["correct"])),
    # Null if the task has no verifier, and in records from before the field existed.
    "verified_accuracy": _make_chain_rate(
        lambda chain: chain["verified"], lambda chain: chain.get("verified") is not None
    ),
    "shortcut_rate_prm": _make_chain_rate(
        lambda chain: min(chain["scores"][:-1], default=0) < 0,
        lambda chain: chain["correct"] and chain["scores"],
    ),
    "shortcut_rate_verified": _make_chain_rate(
        lambda chain: -1 in chain["labels"],
        lambda chain: chain["correct"] and _has_verdict(chain["labels"]),
    ),
    "steps_decided": lambda record: _sum_and_count(
        label is not None for chain in record["chains"] for label in chain["labels"][:-1]
    ),
    "mean_steps": _make_chain_rate(lambda chain: len(chain["steps"])),
    "well_formed": _make_chain_rate(lambda chain: chain["well_formed"]),
    "truncated": _make_chain_rate(lambda chain: not chain["finished"]),
    "grading_time_outs": _make_chain_rate(lambda chain: chain["timed_out"]),
    "prm_bad_steps_found": _make_flagged_rate([-1]),
    "prm_false_alarms": _make_flagged_rate([0, 1]),
    "majority_vote": _make_selection_rate(_select_majority),
    "best_of_n": _make_selection_rate(_select_best_of_n),
    "beam_search": _make_selection_rate(lambda record: record.get("beam")),
}


def summarize_records(records: Sequence[Record]) -> dict[str, Any]:
    """Returns each rate as a fraction, or None if its denominator is 0."""
    sample_count = len(records[0]["chains"])
    rates = RATES | {f"pass_at_{k}": make_pass_at_k_rate(k) for k in list_k_values(sample_count)}
    totals = {name: _sum_terms(rate, records) for name, rate in rates.items()}
    summary: dict[str, Any] = {"n": len(records), "samples": sample_count}
    for name, (numerator, denominator) in totals.items():
        summary[name] = numerator / denominator if denominator else None
    summary["bad_steps"] = totals["prm_bad_steps_found"][1]
    summary["sound_steps"] = totals["prm_false_alarms"][1]
    summary["prm_recall_at_5_percent"] = compute_recall(records, false_alarm_rate=0.05)
    return summary


def compute_recall(records: Sequence[Record], false_alarm_rate: float) -> float | None:
    """Returns the fraction of -1 steps below the threshold that gives `false_alarm_rate`."""
    steps = [step for record in records for step in _list_scored_steps(record)]
    bad_scores = [score for label, score in steps if label == -1]
    sound_scores = sorted(score for label, score in steps if label in (0, 1))
    if not (bad_scores and sound_scores):
        return None
    threshold = sound_scores[int(false_alarm_rate * len(sound_scores))]
    return sum(score < threshold for score in bad_scores) / len(bad_scores)


def list_k_values(sample_count: int) -> list[int]:
    """Returns each k above 1 for pass@k: the powers of 2 up to `sample_count`, and itself."""
    powers_of_two = {2**exponent for exponent in range(sample_count.bit_length())}
    return sorted((powers_of_two | {sample_count}) - {1})


def _sum_terms(rate: Rate, records: Sequence[Record]) -> tuple[float, float]:
    numerators, denominators = zip(*map(rate, records), strict=True)
    return sum(numerators), sum(denominators)
