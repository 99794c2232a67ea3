"""Checks on the metrics of a stage that raise TrainingError when it diverges or learns nothing."""

import math
from collections.abc import Sequence

import numpy as np
from absl import logging

from zen_cot.errors import TrainingError

History = Sequence[dict[str, float]]  # The metrics of every step so far, resumed ones included.

MAX_NON_FINITE_STEPS = 5  # Consecutive.
MIN_GRADIENT_NORM = 1e-10  # Adam's epsilon absorbs a smaller gradient.
WINDOW_STEPS = 10  # Checks average over this many steps, so that one unusual batch stops nothing.
DIVERGENCE_ADVICE = "lower the learning rate, in a new workdir"


def drop_non_finite(
    metrics: dict[str, float], history: History, total_steps: int
) -> dict[str, float]:
    """Replaces non-finite metrics with `not_finite`. The update has already skipped such a step."""
    names = [name for name, value in metrics.items() if not math.isfinite(value)]
    if not names:
        return metrics
    cause = f"{names[0]} is {metrics[names[0]]} at step {len(history) + 1}"
    limit = min(total_steps, MAX_NON_FINITE_STEPS)
    if sum("not_finite" in row for row in history[len(history) + 1 - limit :]) == limit - 1:
        raise TrainingError(
            f"{cause}, and {limit} steps in a row were not finite: {DIVERGENCE_ADVICE}"
        )
    logging.warning("%s, so its gradient was not applied.", cause)
    return {name: value for name, value in metrics.items() if name not in names} | {"not_finite": 1}


def check_update_size(history: History) -> None:
    """An update with a larger norm than the weights erases them, even if the loss stays finite."""
    for name, value in history[-1].items():
        if name.endswith("/relative_update") and value > 1:
            raise TrainingError(
                f"training diverged: the update of step {len(history)} is {value:.3g} times the "
                f"norm of the {name.partition('/')[0]} weights; {DIVERGENCE_ADVICE}"
            )


def check_supervised(history: History, learner_name: str, is_final: bool) -> None:
    """Requires a gradient, and a loss that is not far above that of the first step."""
    if len(history) < WINDOW_STEPS and not is_final:
        return
    if not any(has_gradient(row, learner_name) for row in history):
        cause = "no example has a target"
        if all(row.get("too_long") and f"{learner_name}/loss" not in row for row in history):
            cause = "every example is longer than the model's positions"
        raise TrainingError(f"no gradient in {len(history)} steps: {cause}")
    losses = get_values(history, f"{learner_name}/loss")
    # The median ignores a spike from which training recovers.
    if losses.size and (recent_loss := np.median(losses[-WINDOW_STEPS:])) > 2 * losses[0] + 1:
        raise TrainingError(
            f"training diverged: {learner_name}/loss rose from {losses[0]:.3g} to "
            f"{recent_loss:.3g} by step {len(history)}; {DIVERGENCE_ADVICE}"
        )


def has_gradient(metrics: dict[str, float], learner_name: str) -> bool:
    return metrics.get(f"{learner_name}/gradient_norm", 0) > MIN_GRADIENT_NORM


def get_values(history: History, name: str) -> np.ndarray:
    """Returns a metric's values, from the steps that logged it."""
    return np.array([row[name] for row in history if name in row])
