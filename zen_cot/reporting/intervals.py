"""95% intervals over both problems and seeds.

Problems take Bayesian-bootstrap weights, and the spread between seeds takes Student's t
distribution. The draws depend only on the problems and the seed count, so two models that were
evaluated on the same problems get the same draws, and their difference is paired.

Shape suffixes: B draws, S seeds, N problems.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zen_cot.evaluation.rates import Rate, Record

DRAW_COUNT = 2000
_MAX_LOG_SCALE = 30  # Student's t with one degree of freedom would overflow `exp`.


class Estimate(NamedTuple):
    """`low_draws` add one failure to the data, and `high_draws` one success.

    As in Clopper and Pearson's interval, each bound of a comparison then allows for an unfavourable
    problem that the sample missed. A prior that both models shared would cancel.
    """

    value: float
    interval: tuple[float, float]
    low_draws: np.ndarray
    high_draws: np.ndarray

    def compute_difference(self, other: "Estimate") -> "Estimate":
        draws = self.low_draws - other.high_draws, self.high_draws - other.low_draws
        value = self.value - other.value
        return Estimate(value, _compute_interval(value, *draws), *draws)

    def compute_relative_reduction(self, other: "Estimate") -> "Estimate | None":
        if not other.value:
            return None
        draws = 1 - self.high_draws / other.low_draws, 1 - self.low_draws / other.high_draws
        value = 1 - self.value / other.value
        return Estimate(value, _compute_interval(value, *draws), *draws)


def estimate_rate(
    rate: Rate, records_by_seed: Sequence[Sequence[Record]], is_proportion: bool = True
) -> Estimate | None:
    """Each seed's records are of the same problems. Returns None if there is nothing to count."""
    counts_SN2 = np.array(
        [[rate(record) for record in records] for records in records_by_seed], float
    )
    numerator, denominator = counts_SN2.sum((0, 1))
    if not denominator:
        return None
    value = numerator / denominator
    count_per_problem = denominator / counts_SN2[..., 1].any(0).sum()
    if is_proportion:
        counts_SN2[..., 1] -= counts_SN2[..., 0]  # Successes and failures.
    problems_key = zlib.crc32("".join(record["problem"] for record in records_by_seed[0]).encode())
    sums_B2 = _draw_problem_weights(problems_key, len(records_by_seed[0])) @ counts_SN2.sum(
        0, np.float32
    )
    scales_B2 = _draw_seed_scales(counts_SN2.sum(1))

    def draw_rates(*extra_counts: np.ndarray | float) -> np.ndarray:
        first, second = ((sums_B2[:, i] + extra_counts[i]) * scales_B2[:, i] for i in range(2))
        return first / (first + second if is_proportion else second)

    if not is_proportion:
        draws = draw_rates(0, 0)
        return Estimate(value, _compute_interval(value, draws, draws), draws, draws)
    rng = np.random.default_rng([problems_key, 1])
    prior_counts_2B = count_per_problem * rng.gamma(0.5, size=(2, DRAW_COUNT))
    jeffreys_B = draw_rates(*prior_counts_2B)
    prior_total_B = prior_counts_2B.sum(0)
    interval = _compute_interval(value, jeffreys_B, jeffreys_B)
    return Estimate(value, interval, draw_rates(0, prior_total_B), draw_rates(prior_total_B, 0))


def _compute_interval(value: float, low_B: np.ndarray, high_B: np.ndarray) -> tuple[float, float]:
    return min(value, np.percentile(low_B, 2.5)), max(value, np.percentile(high_B, 97.5))


def _draw_seed_scales(totals_S2: np.ndarray) -> np.ndarray:
    """Draws factors for the two totals, from the t distribution of the mean of their logarithms."""
    if (seed_count := len(totals_S2)) == 1:
        return np.ones((DRAW_COUNT, 2))
    rng, logs_S2 = np.random.default_rng(seed_count), np.log(totals_S2 + 0.5)
    normal_BS = rng.standard_normal((DRAW_COUNT, seed_count))
    t_BS = normal_BS / np.sqrt(seed_count * rng.chisquare(seed_count - 1, (DRAW_COUNT, 1)))
    return np.exp(np.clip(t_BS @ (logs_S2 - logs_S2.mean(0)), -_MAX_LOG_SCALE, _MAX_LOG_SCALE))


@functools.lru_cache(maxsize=2)
def _draw_problem_weights(problems_key: int, problem_count: int) -> np.ndarray:
    rng = np.random.default_rng(problems_key)
    return rng.standard_exponential((DRAW_COUNT, problem_count), np.float32)
