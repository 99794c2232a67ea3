"""Simulates how often the report's paired 95% interval contains the true gain.

python benchmarks/interval_coverage.py
"""

import itertools

import numpy as np
from absl import app, flags
from scipy.special import expit, logit

from zen_cot.reporting import intervals

TRIALS = flags.DEFINE_integer("trials", 4000, "Simulated evaluations for each setting.")

_PROBLEM_COUNTS = (15, 30, 100, 200, 500, 2000)
_ACCURACY_PAIRS = ((0.5, 0.5), (0.5, 0.7), (0.7, 0.98), (0.9, 0.9), (0.9, 0.95), (0.98, 0.98))
_COUPLINGS = (0.0, 0.8)  # The fraction of problems on which both models draw the same number.


def compute_gain_interval(
    before_SN: np.ndarray, after_SN: np.ndarray, trial: int
) -> tuple[float, float]:
    """Each trial has different problem texts, and so different bootstrap draws."""
    before, after = (
        intervals.estimate_rate(
            lambda record: (record["correct"], 1),
            [[{"problem": str(trial), "correct": x} for x in row] for row in correct_SN.tolist()],
        )
        for correct_SN in (before_SN, after_SN)
    )
    assert before and after
    return after.compute_difference(before).interval


def measure_one_seed(problem_count: int, accuracies: tuple[float, float], coupling: float) -> float:
    rng, covered_count = np.random.default_rng(0), 0
    for trial in range(TRIALS.value):
        first, second, coupled = rng.random((3, 1, problem_count))
        second = np.where(coupled < coupling, first, second)
        trial_key = 8 * trial // TRIALS.value  # Few keys, so that the weights stay cached.
        low, high = compute_gain_interval(first < accuracies[0], second < accuracies[1], trial_key)
        covered_count += low <= accuracies[1] - accuracies[0] <= high
    return covered_count / TRIALS.value


def measure_several_seeds(seed_count: int, logit_spread: float) -> float:
    """Two equally good methods, whose accuracy on 500 problems varies by seed around 90%."""
    rng, covered_count = np.random.default_rng(0), 0
    for trial in range(TRIALS.value):
        accuracies = expit(rng.normal(logit(0.9), logit_spread, (2, seed_count, 1)))
        before, after = rng.random((2, seed_count, 500)) < accuracies
        low, high = compute_gain_interval(before, after, 8 * trial // TRIALS.value)
        covered_count += low <= 0 <= high
    return covered_count / TRIALS.value


def main(_: list[str]) -> None:
    for problem_count in _PROBLEM_COUNTS:
        settings = itertools.product(_ACCURACY_PAIRS, _COUPLINGS)
        coverages = [measure_one_seed(problem_count, *setting) for setting in settings]
        print(f"n={problem_count}: lowest {min(coverages):.1%}, mean {np.mean(coverages):.1%}")
    for seed_count, logit_spread in itertools.product((2, 3, 5), (0.0, 0.5)):
        coverage = measure_several_seeds(seed_count, logit_spread)
        print(f"{seed_count} seeds, spread {logit_spread}: {coverage:.1%}")


if __name__ == "__main__":
    app.run(main)
