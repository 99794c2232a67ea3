"""Step importance for sampled chains, as step labels and reward weights use it."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from zen_cot.attribution import estimators
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Chain, Problem


def estimate_chain_effects(
    policy: Model,
    task: Task,
    chains: Sequence[tuple[Problem, Chain]],
    correct: Sequence[bool],
    estimator: estimators.Estimator,
    layout: Layout,
) -> list[estimators.Effects]:
    """Estimates the effects in the correct chains. Those in the other chains are 0."""
    correct_problems = [
        _attach_chain(task, problem, chain)
        for (problem, chain), is_correct in zip(chains, correct, strict=True)
        if is_correct
    ]
    effects = iter(estimators.estimate_effects(policy, task, correct_problems, estimator, layout))
    return [
        next(effects) if is_correct else estimators.Effects(*np.zeros((2, len(chain.steps))))
        for (_, chain), is_correct in zip(chains, correct, strict=True)
    ]


def _attach_chain(task: Task, problem: Problem, chain: Chain) -> Problem:
    # The chain's spelling of the answer is more likely than the gold's, and the default grader
    # treats the two alike. A user's grader must receive the real gold answer.
    answer = problem.answer if task.overrides("grade_answer") else chain.answer or ""
    return dataclasses.replace(problem, answer=answer, solution=chain)
