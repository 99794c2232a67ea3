"""Step scores, rewards, advantages and losses, on arrays. Equation numbers are the paper's.

Shape suffixes: N chains, L steps, K chains of a group, B rows, T tokens, E experts.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

MIN_SCORE = 1e-4  # So that a correct chain always earns more than a wrong one.
STD_EPSILON = 1e-4  # As in TRL.


# Eq. 1 and 2: the PRM.


def step_quality(probs_3: Any) -> Any:
    """Eq. 1: q = P(+1) - P(-1), from the probabilities of the labels -1, 0 and +1."""
    return probs_3[..., 2] - probs_3[..., 0]


def prm_cross_entropy(logits_3: Array, labels: Array) -> Array:
    """The default in place of Eq. 2: three-way cross-entropy for each step."""
    return -(jax.nn.one_hot(labels + 1, 3) * jax.nn.log_softmax(logits_3)).sum(-1)


def prm_paper_loss(logits_3: Array, labels: Array) -> Array:
    """Eq. 2 as printed, for each step."""
    q = step_quality(jax.nn.softmax(logits_3))
    return -labels * jax.nn.log_sigmoid(q) - (1 - labels**2) * jnp.log1p(-(jax.nn.sigmoid(q) ** 2))


PRM_LOSSES = {"cross_entropy": prm_cross_entropy, "paper": prm_paper_loss}


# Eq. 3: rewards.


def weight_by_importance(q: Any, importance: Any) -> Any:
    """Scales a positive score by its step's importance, from 0 to 1. A negative one is kept."""
    return np.where(q < 0, q, q * importance)


@jax.jit
def sum_reward(
    correct_N: Array, q_NL: Array, is_step_NL: Array, answer_q_N: Array, gamma: ArrayLike
) -> Array:
    """Eq. 3: the outcome plus gamma times the sum of the step scores."""
    del answer_q_N  # The paper scores steps only.
    return correct_N + gamma * jnp.sum(q_NL, -1, where=is_step_NL)


@jax.jit
def bounded_reward(
    correct_N: Array, q_NL: Array, is_step_NL: Array, answer_q_N: Array, gamma: ArrayLike
) -> Array:
    """The outcome times the minimum score, the answer's included, to the power gamma.

    Scores are scaled to [0, 1]. More steps cannot raise a minimum, and a chain that is wrong or has
    no steps earns 0 whatever its scores, so neither padding nor an early stop is rewarded.
    """
    min_q_N = jnp.minimum(jnp.min(q_NL, -1, where=is_step_NL, initial=1.0), answer_q_N)
    return correct_N * is_step_NL.any(-1) * jnp.maximum((1 + min_q_N) / 2, MIN_SCORE) ** gamma


REWARDS = {"sum": sum_reward, "bounded": bounded_reward}


# Eq. 4: advantages. These run in NumPy, so that a batch of a new size compiles nothing.


def leave_one_out_baseline(rewards_K: np.ndarray) -> np.ndarray:
    """Returns, for each chain of a group, the mean reward of the others."""
    return (rewards_K.sum(-1, keepdims=True) - rewards_K) / (rewards_K.shape[-1] - 1)


def compute_advantages(
    rewards_K: np.ndarray, baseline: str, values: np.ndarray | float = 0.0
) -> np.ndarray:
    """Returns R - b(x), with groups on the last axis. `values` are the value network's b(x)."""
    if baseline in ("value", "none"):
        return rewards_K - values
    # Equal rewards then give exactly 0, and their chains are skipped in the update.
    rewards_K = rewards_K - rewards_K[..., :1]
    if baseline == "leave_one_out":
        return rewards_K - leave_one_out_baseline(rewards_K)
    # GRPO (Shao et al. 2024).
    std_1 = rewards_K.std(-1, ddof=1, keepdims=True)
    return (rewards_K - rewards_K.mean(-1, keepdims=True)) / (std_1 + STD_EPSILON)


# The weight of each token of a chain in the batch's loss, from the chains' token counts.
LOSS_NORMALIZATIONS = {
    "chains": lambda lengths_N: np.full(len(lengths_N), 1 / len(lengths_N)),  # Eq. 4.
    "tokens": lambda lengths_N: np.full(len(lengths_N), 1 / lengths_N.sum()),
    "chain_lengths": lambda lengths_N: 1 / (len(lengths_N) * lengths_N),
}


def reinforce_weights(advantages: Any, token_weights: Any) -> Any:
    """Returns the weights with which the gradient of `next_token_loss` is that of Eq. 4."""
    return advantages * token_weights


# Losses, for each token.


def next_token_loss(log_probs: Array, weights: Array) -> Array:
    """Weighted cross-entropy. With `reinforce_weights`, it is the policy-gradient loss."""
    return -weights * log_probs


def clipped_ratio_loss(ratios: Array, advantages: Array, clip_range: float) -> Array:
    """The PPO surrogate (Schulman et al. 2017), where a ratio is p / p at the time of sampling."""
    clipped_ratios = jnp.clip(ratios, 1 - clip_range, 1 + clip_range)
    return -jnp.minimum(ratios * advantages, clipped_ratios * advantages)


def token_kl_loss(log_probs: Array, reference_log_probs: Array, ratios: Array) -> Array:
    """A non-negative estimate of KL(policy, reference). `ratios` make its gradient unbiased too."""
    difference = reference_log_probs - log_probs
    return ratios * (jnp.expm1(difference) - difference)


def value_loss(values: Array, returns: Array) -> Array:
    """Minimal where the value is the expected reward, b(x) of Eq. 4."""
    return 0.5 * (values - returns) ** 2


def balance_loss(chosen_BTE: Array, probs_BTE: Array, segments_BT: Array) -> Array:
    """The experts' balance loss (Fedus et al. 2021), which is 1 when their loads are equal.

    Loads are counted within each sequence, so the loss does not depend on the packing.
    """
    same_BTT = (segments_BT[:, :, None] == segments_BT[:, None]).astype(jnp.float32)
    load_BTE = same_BTT @ chosen_BTE
    return probs_BTE.shape[-1] * (load_BTE * probs_BTE).sum(-1) / load_BTE.sum(-1)
