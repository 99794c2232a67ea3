import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import flatten_arrays

from zen_cot import losses
from zen_cot.kernels.log_probs import compute_log_probs

LOGITS = jnp.log(jnp.array([0.1, 0.2, 0.7]))


def compute_reward(name, correct, scores, answer=1.0, gamma=0.3):
    q = np.full((1, 32), 0.77, np.float32)  # Padding must not count.
    q[0, : len(scores)] = scores
    is_step = np.arange(32)[None] < len(scores)
    return float(
        losses.REWARDS[name](np.float32([correct]), q, is_step, np.float32([answer]), gamma)[0]
    )


def test_step_quality_matches_worked_number():
    assert losses.step_quality(jnp.exp(LOGITS)) == pytest.approx(0.6)


@pytest.mark.parametrize(("label", "probability"), [(-1, 0.1), (0, 0.2), (1, 0.7)])
def test_prm_cross_entropy_is_negative_log_probability(label, probability):
    assert losses.prm_cross_entropy(LOGITS, jnp.array(label)) == pytest.approx(
        -math.log(probability)
    )


@pytest.mark.parametrize(("label", "expected"), [(1, 0.43749), (-1, -0.43749), (0, 0.53935)])
def test_prm_paper_loss_matches_worked_numbers(label, expected):
    # sigmoid(0.6) = 0.645656
    assert losses.prm_paper_loss(LOGITS, jnp.array(label)) == pytest.approx(expected, abs=1e-4)


def test_sum_reward_matches_the_papers_formula():
    assert compute_reward("sum", 0, [0.9] * 10) == pytest.approx(2.7)
    assert compute_reward("sum", 1, [0.9, -0.5, 0.6], answer=-1) == pytest.approx(1.3)
    assert compute_reward("sum", 0, []) == 0


def test_bounded_reward_uses_minimum_score():
    assert compute_reward("bounded", 1, [0.9, 0.5, 0.8]) == pytest.approx(0.75**0.3)
    assert compute_reward("bounded", 1, [0.9], answer=-0.5) == pytest.approx(0.25**0.3)
    assert compute_reward("bounded", 1, []) == 0
    assert (
        compute_reward("bounded", 0, [1.0]) == 0 < compute_reward("bounded", 1, [-1.0], gamma=1.0)
    )
    assert (
        compute_reward("bounded", 1, [-1.0], gamma=0.0)
        == compute_reward("sum", 1, [-1.0], gamma=0.0)
        == 1
    )


def test_bounded_reward_does_not_increase_with_padding_or_early_stop():
    rng = np.random.default_rng(0)
    for _ in range(200):
        scores = rng.uniform(-1, 1, rng.integers(1, 12)).tolist()
        gamma, answer, correct = rng.random(), rng.uniform(-1, 1), rng.integers(2)
        original_reward = compute_reward("bounded", correct, scores, answer, gamma)
        for extra_scores in ([1.0] * 5, scores[-1:], scores):
            assert (
                compute_reward("bounded", correct, scores + extra_scores, answer, gamma)
                <= original_reward
            )
        for truncated_scores in ([], [1.0], scores[:1]):
            assert compute_reward("bounded", 0, truncated_scores, 1.0, gamma) <= original_reward


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        ("none", [1, 2, 6]),
        ("leave_one_out", [-3, -1.5, 4.5]),
        ("group_normalized", np.array([-2, -1, 3]) / (7**0.5 + 1e-4)),  # The variance is 14 / 2.
    ],
)
def test_compute_advantages_matches_worked_numbers(baseline, expected):
    advantages = losses.compute_advantages(np.float32([[1, 2, 6]]), baseline)
    np.testing.assert_allclose(advantages, [expected], rtol=1e-6)


@pytest.mark.parametrize("baseline", ["leave_one_out", "group_normalized"])
def test_equal_rewards_have_exactly_zero_advantage(baseline):
    rewards = np.random.default_rng(0).random((100, 1), np.float32).repeat(7, 1)
    assert not losses.compute_advantages(rewards, baseline).any()


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected_loss", "expected_gradient"),
    [(1.1, 2, -2.2, -2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -2), (0.5, -2, 1.6, 0), (1.5, -2, 3, 2)],
)
def test_clipped_ratio_loss_matches_worked_numbers(
    ratio, advantage, expected_loss, expected_gradient
):
    result = jax.value_and_grad(losses.clipped_ratio_loss)(ratio, advantage, 0.2)
    np.testing.assert_allclose(result, (expected_loss, expected_gradient), rtol=1e-6)


def test_token_kl_loss_has_the_value_and_gradient_of_the_exact_kl_in_expectation():
    rng = np.random.default_rng(0)
    logits, sampled, reference = jax.nn.log_softmax(rng.normal(size=(3, 5)))

    def compute_exact_kl(logits):
        log_probs = jax.nn.log_softmax(logits)
        return jnp.exp(log_probs) @ (log_probs - reference)

    def compute_expected_loss(logits):
        log_probs = jax.nn.log_softmax(logits)
        ratios = jnp.exp(log_probs - sampled)
        return jnp.exp(sampled) @ losses.token_kl_loss(log_probs, reference, ratios)

    actual, expected = (
        flatten_arrays(jax.value_and_grad(f)(logits))
        for f in (compute_expected_loss, compute_exact_kl)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("target_rate", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("hint", ["none", "exact", "wrong"])
def test_chunked_log_probs_and_gradients_match_a_full_softmax(target_rate, hint):
    rng = np.random.default_rng(0)
    shapes = [(8, 75, 6), (11, 6), (8, 75)]
    hidden, unembed, weights = (rng.normal(size=shape).astype("f") for shape in shapes)
    targets = np.where(rng.random((8, 75)) < target_rate, rng.integers(11, size=(8, 75)), -1)
    cotangent = None if hint == "none" else jnp.array(weights)

    def reduce_loss(log_probs):
        return (weights * (log_probs if hint == "exact" else jnp.sin(log_probs))).sum()

    def compute_full_loss(hidden, unembed):
        log_probs = jax.nn.log_softmax(hidden @ unembed.T / 0.6)
        return reduce_loss((jax.nn.one_hot(targets, 11) * log_probs).sum(-1))

    def compute_chunked_loss(hidden, unembed):
        return reduce_loss(
            compute_log_probs(hidden, unembed, jnp.array(targets), cotangent, 0.6, 32)
        )

    actual, expected = (
        flatten_arrays(jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, unembed))
        for f in (compute_chunked_loss, compute_full_loss)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_log_prob_gradient_does_not_materialize_full_logits():
    row_count, width, vocab_size = 8, 1024, 151_936
    shapes = [((row_count, width, 16), "f"), ((vocab_size, 16), "f"), ((row_count, width), "i")]
    gradient = jax.grad(
        lambda *args: jnp.exp(compute_log_probs(*args, None, 1.0, 32)).sum(), (0, 1)
    )
    program = jax.jit(gradient).lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * row_count * width * vocab_size / 8
