"""The metrics that a VCoT step logs about its chains, including the signs of reward hacking."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from zen_cot.inference.rollouts import Rollout, verify_chains
from zen_cot.tasks.task import Task


def compute_rollout_metrics(
    task: Task, rollouts: Sequence[Rollout], scores: Sequence[np.ndarray] | None
) -> dict[str, Any]:
    """The verifier's labels are only logged: no reward depends on them."""
    verdicts = verify_chains(task, [(rollout.problem, rollout.chain) for rollout in rollouts])
    labels = np.array([step.label for verdict in verdicts for step in verdict.steps], float)
    is_decided = np.isfinite(labels)
    samples: dict[str, Any] = {
        "accuracy": [rollout.correct for rollout in rollouts],
        "grading_time_outs": [rollout.timed_out for rollout in rollouts],
        "well_formed": [rollout.well_formed for rollout in rollouts],
        "truncated": [not rollout.completion.finished for rollout in rollouts],
        "mean_steps": [len(rollout.chain.steps) for rollout in rollouts],
        "entropy": [x for rollout in rollouts for x in rollout.completion.entropies],
        "verified_quality": labels[is_decided],
    }
    if task.overrides("verify_steps"):
        pairs = zip(rollouts, verdicts, strict=True)
        samples["verified_accuracy"] = [x.correct and verdict.is_sound for x, verdict in pairs]
        samples["repeated_steps"] = labels == 0
        samples["early_or_missing_answers"] = [verdict.answer.label == -1 for verdict in verdicts]
    if scores:
        samples["flagged_chains"] = [(q[:-1] < 0).any() for q in scores]
        # If this rises above `verified_quality`, on the same steps, the policy exploits the PRM.
        step_scores = np.concatenate([q[:-1] for q in scores])
        samples["prm_score"] = step_scores[is_decided]
        samples["prm_bad_steps_found"] = step_scores[labels == -1] < 0
        samples["prm_false_alarms"] = step_scores[labels >= 0] < 0
    means = {name: float(np.mean(x)) for name, x in samples.items() if len(x)}
    return means | {
        "bad_step_count": int(np.sum(labels == -1)),
        "completion_tokens": sum(len(x.completion.tokens) for x in rollouts),
    }
