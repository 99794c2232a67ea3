"""Keeps training the PRM during VCoT, on labels for a fraction of the current policy's chains.

A fixed PRM loses recall during RL, since the reward favours exactly the errors that it misses.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from zen_cot.inference.rollouts import Rollout
from zen_cot.models.networks import Model
from zen_cot.stages.prm_trainer import ChainGroup, PrmTrainer
from zen_cot.tasks.task import Task
from zen_cot.training.optimizers import Optimizer


def make_trainer(config: ConfigDict, task: Task, prm: Model) -> PrmTrainer:
    optimizer = Optimizer(steps=config.vcot.steps, **config.vcot.prm_optimizer)
    trainer = PrmTrainer(config, task, prm, optimizer)
    # The update donates the weights that it trains, and validation scores with the original ones.
    params = jax.tree.map(jnp.copy, trainer.learner.params)
    trainer.learner = dataclasses.replace(trainer.learner, params=params)
    return trainer


def select_chains(
    groups: Sequence[Sequence[Rollout]], fraction: float, step: int, rng: np.random.Generator
) -> list[ChainGroup]:
    """Returns distinct chains to label: over steps 0 to `step`, at most `fraction` of the rollouts.

    Chains with a correct answer come first, since an error that the PRM misses there is rewarded.
    """
    quota = fraction * sum(map(len, groups))
    count = math.floor(quota * (step + 1)) - math.floor(quota * step)
    is_correct = {(index, x.chain): x.correct for index, group in enumerate(groups) for x in group}
    candidates = list(is_correct)
    shuffled = [candidates[index] for index in rng.permutation(len(candidates))]
    selected: list[ChainGroup] = [(group[0].problem, []) for group in groups]
    for index, chain in sorted(shuffled, key=lambda key: not is_correct[key])[:count]:
        selected[index][1].append((chain, ()))
    return [group for group in selected if group[1]]
