"""Resolves `vcot.reward` to a built-in reward (Eq. 3) or a user's function, and applies it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from zen_cot import losses, packing, user_code
from zen_cot.errors import InputError, UserCodeError
from zen_cot.runtime import hosts
from zen_cot.text.chains import Chain, Problem


@dataclasses.dataclass(frozen=True)
class RewardInput:
    """One sampled chain, as a reward function receives it."""

    problem: Problem
    text: str
    chain: Chain
    correct: bool
    well_formed: bool
    scores: tuple[float, ...] | None  # The PRM's q in [-1, 1] for each step. None without a PRM.
    answer_score: float | None  # None too if the PRM was not trained to score answers.
    gamma: float


def load_reward(name: str) -> Callable[..., Any]:
    reward = user_code.load_object(name) if user_code.is_reference(name) else None
    if not callable(reward := losses.REWARDS.get(name, reward)):
        raise InputError(
            f"config field vcot.reward is {name!r}; it must be one of {', '.join(losses.REWARDS)}, "
            "or a function named as FILE.py:NAME or module:NAME"
        )
    return reward


def compute_returns(
    name: str, reward: Callable[..., Any], inputs: Sequence[RewardInput], per_step: bool
) -> np.ndarray:
    """Returns [chains, columns]. Column 0 has each chain's reward.

    With `per_step`, column i has the reward from step i on, with the earlier steps left out. The
    columns after a chain's last step have its answer's.
    """
    column_count = 1 + per_step * max(len(x.chain.steps) for x in inputs)
    if name in losses.REWARDS:
        return _apply_builtin_reward(reward, inputs, column_count)
    returns = hosts.map_across_hosts(lambda own: [_call_reward(reward, x) for x in own], inputs)
    return np.array([np.pad(x, (0, column_count), "edge")[:column_count] for x in returns])


def compute_fingerprint(name: str, gamma: float) -> str:
    """Identifies a user's reward by its source, and a built-in one by its outputs."""
    if name in losses.REWARDS:
        return _probe_reward(losses.REWARDS[name], 0.3 if gamma else 0.0)
    return user_code.compute_fingerprint(name)


def _apply_builtin_reward(
    reward: Callable[..., Any], inputs: Sequence[RewardInput], column_count: int
) -> np.ndarray:
    # The PRM never sees the markup, so the format drifts unless the outcome depends on it.
    outcomes_N = np.array([x.correct and x.well_formed for x in inputs], np.float32)
    if inputs[0].scores is None:
        return np.tile(outcomes_N[:, None], column_count)
    step_counts_N1 = np.array([[len(x.chain.steps)] for x in inputs])
    # One of a few widths, so that the reward is rarely compiled again.
    steps_L = np.arange(packing.fit_width(256, step_counts_N1[:, 0]))
    is_step_NL = steps_L < step_counts_N1
    q_NL = np.zeros(is_step_NL.shape, np.float32)
    q_NL[is_step_NL] = [q for x in inputs for q in x.scores or ()]
    # 1 lowers no minimum.
    answer_q_N = np.float32([1 if x.answer_score is None else x.answer_score for x in inputs])
    columns = []
    for first_step in range(column_count):
        is_counted_NL = is_step_NL & (steps_L >= np.minimum(first_step, step_counts_N1 - 1))
        gamma = np.float32(inputs[0].gamma)
        columns.append(reward(outcomes_N, q_NL, is_counted_NL, answer_q_N, gamma))
    return np.stack(columns, -1)


def _call_reward(reward: Callable[..., Any], reward_input: RewardInput) -> list[float]:
    """Returns the reward from each step on. A single number is the answer's reward."""
    result = user_code.call_function(reward, reward_input)
    count = len(reward_input.chain.steps) + 1
    try:
        values = np.array(result, float)
    except (TypeError, ValueError):
        values = np.array(np.nan)
    if values.shape not in ((), (count,)) or not np.isfinite(values).all():
        raise UserCodeError(
            f"{user_code.describe_function(reward)}: returned {result!r:.80}; expected a finite "
            f"number, or {count} of them: one per step, then the answer's"
        )
    return np.cumsum(values.ravel()[::-1])[::-1].tolist()


@functools.cache
def _probe_reward(reward: Callable[..., jax.Array], gamma: float) -> str:
    # The legacy generator's streams are frozen across NumPy versions.
    rng, chain_count, max_step_count = np.random.RandomState(0), 256, 64
    is_step_NL = np.arange(max_step_count) <= np.arange(chain_count)[:, None] % max_step_count
    min_q_N1 = rng.uniform(-1.2, 1, (chain_count, 1))
    q_NL = np.maximum(rng.uniform(min_q_N1, 1, is_step_NL.shape), -1).astype(np.float32)
    correct_N = (rng.uniform(size=chain_count) < 0.7).astype(np.float32)
    with jax.set_mesh(None):
        rewards_N = reward(correct_N, q_NL * is_step_NL, is_step_NL, q_NL[:, -1], np.float32(gamma))
    # Rounded, since devices differ in the last bits.
    return f"{np.asarray(rewards_N, float) @ rng.uniform(size=chain_count):.4g}"
