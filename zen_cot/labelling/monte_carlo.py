"""Labels a step by how often the policy reaches a correct answer from it (Wang et al. 2023)."""

import itertools
from collections.abc import Sequence

from zen_cot.data import shuffle
from zen_cot.inference import rollouts
from zen_cot.inference.sampler import Sampling
from zen_cot.models.networks import Model
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement
from zen_cot.text import scratchpad
from zen_cot.text.chains import Problem

_PREFIXES_PER_BATCH = 8


def estimate_values(
    policy: Model,
    task: Task,
    problem: Problem,
    steps: tuple[str, ...],
    sampling: Sampling,
    seed: int,
) -> list[float]:
    """Returns the fraction of correct completions before the first step and after each step."""
    prefixes = [scratchpad.render_start(steps[:count]) for count in range(len(steps) + 1)]
    # Seeded by the chain, so that the estimate is independent of the other rows.
    rng = shuffle.make_rng(seed, prefixes[-1], problem.key)
    values = []
    for batch in itertools.batched(prefixes, _PREFIXES_PER_BATCH):
        groups = rollouts.sample_rollouts(
            policy, task, [problem] * len(batch), sampling, rng, _PREFIXES_PER_BATCH, batch
        )
        values += [sum(rollout.correct for rollout in group) / len(group) for group in groups]
    return values


def judge_by_values(values: Sequence[float]) -> list[Judgement]:
    """A step is -1 only if the value before it is positive and all later values are 0."""
    judgements = []
    for index, (before, after) in enumerate(itertools.pairwise(values), 1):
        if after:
            judgements.append(Judgement(1, f"{after:.0%} of completions from here are right"))
        elif before and not any(values[index:]):
            judgements.append(Judgement(-1, f"right completions fall from {before:.0%} to none"))
        else:
            judgements.append(Judgement(None, "no completion from here is right"))
    return judgements
