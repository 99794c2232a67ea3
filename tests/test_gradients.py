import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compute_naive_chain_log_probs, flatten_arrays, make_tiny_config, make_tiny_model

from zen_cot import Problem, Task, packing
from zen_cot.inference import sampler
from zen_cot.inference.rollouts import Rollout
from zen_cot.models import networks
from zen_cot.stages.base import StageInputs
from zen_cot.stages.documents import Document, build_document_batch
from zen_cot.stages.objectives import NextTokenObjective
from zen_cot.stages.vcot import VcotStage
from zen_cot.text.chains import Chain
from zen_cot.training import update


def compute_loss_and_gradient(objective, params, packs):
    grads, metrics = update.Gradients(objective, params)(
        params, {}, update.stack_microbatches(packs)
    )
    return sum(part["loss"] for part in metrics), flatten_arrays(grads)


@pytest.fixture(scope="module")
def ragged_batch():
    model, rng = make_tiny_model(), np.random.default_rng(0)
    prompts = [rng.integers(400, size=size).tolist() for size in (9, 1, 14, 5, 16, 12)]
    prompt_indices = [0, 0, 0, 1, 2, 2, 3, 4, 4, 4, 4, 5]
    completions = [rng.integers(400, size=rng.integers(1, 90)).tolist() for _ in prompt_indices]
    weights = rng.normal(size=len(prompt_indices))

    def compute_naive_loss(params):
        segment_prompts = [prompts[prompt_index] for prompt_index in prompt_indices]
        return -weights @ compute_naive_chain_log_probs(
            model.config, params, segment_prompts, completions, 0.7
        )

    loss, grads = jax.value_and_grad(compute_naive_loss)(model.params)
    segments = [
        packing.Segment(c, {"weight": w}, index)
        for c, w, index in zip(completions, weights, prompt_indices, strict=True)
    ]
    return model, prompts, segments, loss, flatten_arrays(grads)


@pytest.mark.parametrize("layout", [packing.Layout(1, 40, 16), packing.Layout(3, 515, 32)])
def test_shared_prefix_loss_and_gradients_match_naive_decoder(ragged_batch, layout):
    model, prompts, segments, expected_loss, expected = ragged_batch
    packs = packing.pack_groups(prompts, segments, layout)
    loss, grads = compute_loss_and_gradient(
        NextTokenObjective(model.network, 0.7), model.params, packs
    )
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-4)
    np.testing.assert_allclose(grads, expected, atol=1e-4 * np.abs(expected).max())


def test_packed_document_loss_is_mean_over_completion_tokens(ragged_batch):
    model, prompts, segments, *_ = ragged_batch
    segment_prompts, completions = (
        [prompts[s.prompt] for s in segments],
        [s.tokens for s in segments],
    )
    batch = build_document_batch(
        list(map(Document, segment_prompts, completions)), packing.Layout(2, 64)
    )
    loss, _ = compute_loss_and_gradient(
        NextTokenObjective(model.network), model.params, batch.packs["policy"]
    )
    total = compute_naive_chain_log_probs(
        model.config, model.params, segment_prompts, completions
    ).sum()
    np.testing.assert_allclose(loss, -total / sum(map(len, completions)), rtol=1e-5)


class ThreeTokenTokenizer:
    """A tokenizer stub for a three-token vocabulary in which 0 is the end token."""

    preamble = ()
    end_ids = (0,)

    def encode_prompt(self, problem):
        return [1, 2]


@pytest.mark.parametrize(
    ("baseline", "kl_weight"),
    [("value", 0.0), ("value", 0.5), ("leave_one_out", 0.0), ("none", 0.0)],
)
def test_reinforce_matches_the_exact_gradient_on_an_enumerable_problem(
    monkeypatch, baseline, kl_weight
):
    """There are 15 chains of up to 3 tokens, so the expected reward is an exact sum."""
    chains = [(*start, 0) for n in range(3) for start in itertools.product((1, 2), repeat=n)]
    chains += itertools.product((1, 2), repeat=3)
    reward_by_chain = dict(
        zip(chains, np.random.default_rng(0).normal(size=len(chains)), strict=True)
    )
    start, current = make_tiny_model(vocab_size=3, seed=1), make_tiny_model(vocab_size=3, seed=2)
    policy = networks.Model(start.network, start.params, ThreeTokenTokenizer())
    temperature, sample_count = 1.3, 20_000

    def compute_log_probs(params):
        return compute_naive_chain_log_probs(
            policy.config, params, [[1, 2]] * len(chains), chains, temperature
        )

    def compute_expected_reward(params):
        log_p = compute_log_probs(params)
        rewards = np.array(list(reward_by_chain.values())) - kl_weight * (
            log_p - compute_log_probs(start.params)
        )
        return jnp.exp(log_p) @ rewards

    np.testing.assert_allclose(np.exp(compute_log_probs(current.params)).sum(), 1, rtol=1e-5)
    exact = flatten_arrays(jax.grad(compute_expected_reward)(current.params))

    fields = {
        "baseline": baseline,
        "kl_weight": kl_weight,
        "temperature": temperature,
        "width": 16,
        "rows": 64,
    }
    config = make_tiny_config(
        "unused", prompt_width=8, **{f"vcot.{name}": v for name, v in fields.items()}
    )
    stage = VcotStage(config, StageInputs(Task(), policy))
    monkeypatch.setattr(
        stage,
        "_compute_returns",
        lambda rollouts, *_: np.array(
            [[reward_by_chain[tuple(x.completion.tokens)]] for x in rollouts]
        ),
    )
    sampled = sampler.sample_completions(
        policy.with_params(current.params),
        [[1, 2]],
        sampler.Sampling(3, temperature, sample_count),
        np.random.default_rng(0),
    )
    params = {
        "policy": current.params,
        "value": make_tiny_model(networks.ValueNetwork, layers=1, vocab_size=3).params,
    }
    batch = stage.build_batch(
        [
            [
                Rollout(Problem("x"), c, "", Chain((), None), False, False, True, None)
                for c in sampled
            ]
        ],
        params,
    )
    _, estimate = compute_loss_and_gradient(
        stage.learners["policy"].objective, current.params, batch.packs["policy"]
    )
    error = np.linalg.norm(-estimate - exact) / np.linalg.norm(exact)
    print(f"relative error {error:.3f}")
    assert error < 0.05
