"""The VCoT stage's rewards, advantages and losses, against naive versions and TRL."""

import dataclasses
import itertools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    TOKENIZER,
    compute_naive_log_probs,
    flatten_arrays,
    make_tiny_config,
    make_tiny_model,
)

from zen_cot import Chain, Problem, RewardInput, Task, losses, rewards
from zen_cot.errors import UserCodeError
from zen_cot.inference import rollouts
from zen_cot.inference.sampler import Completion
from zen_cot.stages.base import StageInputs
from zen_cot.stages.vcot import VcotStage
from zen_cot.text import scratchpad
from zen_cot.training import loop, update

GRPO_REWARDS = [[1.0, 0.0, 0.25, 1.0], [0.0, 0.0, 1.0, -0.5]]


def make_nearby_policy(seed):
    """The policies of different seeds are close enough that only some ratios are clipped."""
    base, noise = make_tiny_model(), make_tiny_model(seed=seed + 1)
    return base.with_params(jax.tree.map(lambda x, y: x + 0.1 * y, base.params, noise.params))


def make_stage(policy, problems=(), **fields):
    overrides = {f"vcot.{name}": value for name, value in fields.items()}
    return VcotStage(make_tiny_config("unused", **overrides), StageInputs(Task(), policy, problems))


def parse_rollout(policy, problem, tokens, log_probs=()):
    completion = Completion(tokens, tokens[-1] in TOKENIZER.end_ids, log_probs)
    return rollouts.parse_rollouts(policy, Task(), [(Problem(problem, "4"), "", completion)])[0]


def compute_loss_and_gradient(stage, groups, params):
    packs = stage.build_batch(groups, {"policy": params}).packs["policy"]
    gradients = update.Gradients(stage.learners["policy"].objective, params)
    grads, parts = gradients(params, {}, update.stack_microbatches(packs))
    return {name: sum(float(part[name]) for part in parts) for name in parts[0]}, grads


def compute_naive_token_log_probs(model, params, rollout, temperature):
    prompt, tokens = TOKENIZER.encode_prompt(rollout.problem.text), rollout.completion.tokens
    padded = jnp.array([*prompt, *tokens, *[0] * (64 - len(prompt) - len(tokens))])
    log_probs = jit_naive_log_probs(model.config, params, padded, temperature)
    return log_probs[len(prompt) - 1 + np.arange(len(tokens)), np.array(tokens)]


jit_naive_log_probs = jax.jit(compute_naive_log_probs, static_argnums=0)


@pytest.mark.parametrize(
    ("loss_type", "normalization"), [("dapo", "tokens"), ("grpo", "chain_lengths")]
)
def test_grpo_loss_and_gradient_match_trl(monkeypatch, loss_type, normalization):
    batch = json.loads(Path(__file__).with_name("fixtures").joinpath("trl_grpo.json").read_text())
    reference, policy = make_nearby_policy(1), make_nearby_policy(2)
    stage = make_stage(
        reference,
        baseline="group_normalized",
        loss_normalization=normalization,
        updates=2,
        temperature=0.8,
        kl_weight=0.04,
        kl_term="token",
    )
    monkeypatch.setattr(stage, "_compute_returns", lambda *_: np.reshape(GRPO_REWARDS, (-1, 1)))
    samples = zip(batch["completions"], batch["sampled_log_probs"], strict=True)
    groups = [
        [parse_rollout(policy, problem, *sample) for sample in itertools.islice(samples, 4)]
        for problem in batch["problems"]
    ]
    metrics, grads = compute_loss_and_gradient(stage, groups, policy.params)
    expected = batch["results"][loss_type]
    print(
        f"loss {metrics['loss']:.8f}, TRL {expected['loss']:.8f}, clipped {metrics['clipped']:.2f}"
    )
    assert 0.05 < metrics["clipped"] < 0.5
    assert metrics["loss"] == pytest.approx(expected["loss"], abs=1e-5)
    np.testing.assert_allclose(
        grads["decoder"]["attention_norm"][0], expected["gradient"], atol=1e-5
    )


def reward_each_step(sample):
    return [*(len(step) / 10 for step in sample.chain.steps), float(sample.correct)]


@pytest.mark.parametrize("uses_ratios", [False, True])
def test_per_step_loss_and_gradient_match_a_naive_version(uses_ratios):
    sampling_policy, reference, policy = map(make_nearby_policy, range(3))
    chains = [Chain(("a", "bb"), "4"), Chain(("ccc",), "5"), Chain(("d", "", "ee"), "4")]
    group = []
    for chain in chains:
        rollout = parse_rollout(policy, "p?", tokens := TOKENIZER.encode_chain(chain)[0])
        log_probs = compute_naive_token_log_probs(policy, sampling_policy.params, rollout, 0.7)
        group.append(parse_rollout(policy, "p?", tokens, log_probs.tolist()))
    # From each step on. The columns after the last step have the answer's reward.
    returns = np.array([[1.3, 1.2, 1.0, 1.0], [0.3, 0.0, 0.0, 0.0], [1.3, 1.2, 1.2, 1.0]])
    advantages = returns - (returns.sum(0) - returns) / 2

    def compute_naive_loss(params):
        total = 0
        for chain, rollout, chain_advantages in zip(chains, group, advantages, strict=True):
            steps = np.clip(TOKENIZER.encode_chain(chain)[1] - 1, 0, len(chain.steps))
            advantage = chain_advantages[steps]
            log_probs = compute_naive_token_log_probs(policy, params, rollout, 0.7)
            if not uses_ratios:
                total -= advantage @ log_probs
                continue
            ratio = jnp.exp(log_probs - np.array(rollout.completion.log_probs))
            bounded = jnp.where(advantage > 0, jnp.minimum(ratio, 1.2), jnp.maximum(ratio, 0.8))
            odds = jnp.exp(
                compute_naive_token_log_probs(policy, reference.params, rollout, 0.7) - log_probs
            )
            total += 0.5 * ratio @ (odds - jnp.log(odds) - 1) - advantage @ bounded
        return total / 3

    stage = make_stage(
        reference,
        reward=f"{__name__}:reward_each_step",
        advantage="step",
        baseline="leave_one_out",
        temperature=0.7,
        kl_term="token",
        kl_weight=0.5 * uses_ratios,
    )
    metrics, grads = compute_loss_and_gradient(stage, [group], policy.params)
    expected_loss, expected = jax.value_and_grad(compute_naive_loss)(policy.params)
    assert metrics["loss"] == pytest.approx(float(expected_loss), rel=1e-4)
    np.testing.assert_allclose(
        flatten_arrays(grads),
        flatten_arrays(expected),
        atol=1e-4 * np.abs(flatten_arrays(expected)).max(),
    )


def test_several_updates_equal_repeated_updates_on_one_batch():
    fields = {"reward": f"{__name__}:reward_each_step", "baseline": "none", "updates": 3}
    stage = make_stage(make_tiny_model(), [Problem("p?", "4")], **fields)
    learner = stage.learners["policy"]
    assert learner.optimizer.steps == 3 * stage.config.vcot.steps
    state = update.init_state(dataclasses.replace(learner, params=make_tiny_model().params))
    batch = stage.make_batch(0, {"policy": state.params})
    apply_update, losses_by_update = update.Update(learner, state), []
    for _ in range(3):
        state, parts = apply_update(state, {}, update.stack_microbatches(batch.packs["policy"]))
        losses_by_update.append(sum(float(part.get("loss", 0)) for part in parts))
    assert losses_by_update == sorted(set(losses_by_update), reverse=True)

    states = {"policy": update.init_state(learner)}
    ((_, parts),) = loop.take_steps(stage, states, range(1))
    np.testing.assert_array_equal(
        flatten_arrays(states["policy"].params), flatten_arrays(state.params)
    )
    mean_loss = sum(float(part.get("policy/loss", 0)) for part in parts)
    assert mean_loss == pytest.approx(np.mean(losses_by_update), rel=1e-5)
    assert 0 < parts[0]["entropy"] < np.log(learner.objective.network.config.vocab_size)


def make_reward_input(scores, correct=True):
    chain = Chain(("x",) * len(scores), "4")
    return RewardInput(Problem("p"), "", chain, correct, True, scores, 1.0, gamma=1.0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sum", [[1.5, 1.0, 1.5, 1.5], [0.2] * 4]),
        ("bounded", [[0.25, 0.25, 0.75, 0.75], [0] * 4]),
    ],
)
def test_builtin_returns_leave_out_the_earlier_steps(name, expected):
    inputs = [make_reward_input((0.5, -0.5, 0.5)), make_reward_input((0.2,), correct=False)]
    returns = rewards.compute_returns(name, losses.REWARDS[name], inputs, per_step=True)
    np.testing.assert_allclose(returns, expected, rtol=1e-6)
    chain_rewards = rewards.compute_returns(name, losses.REWARDS[name], inputs, per_step=False)
    np.testing.assert_array_equal(chain_rewards, returns[:, :1])


@pytest.mark.parametrize("result", [None, "good", np.nan, [1.0], [[1.0, 2.0]], {}])
def test_invalid_reward_names_the_function(result):
    def reward(_):
        return result

    with pytest.raises(UserCodeError, match=r"test_policy_gradient.py:\d+, in reward: returned"):
        rewards.compute_returns("x:y", reward, [make_reward_input((0.5,))], per_step=False)


def test_step_indices_of_sampled_ids_equal_those_of_the_encoded_chain():
    rng, policy = np.random.default_rng(0), make_tiny_model()
    pieces = ["1", "Step 2:", "Step", "think", " ", "\n", "é", "答", "Ava has 5", "</think>"]
    for _ in range(300):
        steps = ("".join(rng.choice(pieces, rng.integers(4))) for _ in range(rng.integers(1, 4)))
        chain = Chain(tuple(steps), "4")
        tokens, parts = TOKENIZER.encode_chain(chain)
        expected = np.clip(parts - 1, 0, len(chain.steps))
        np.testing.assert_array_equal(
            parse_rollout(policy, "p", tokens).compute_step_indices(), expected, str(chain)
        )


def test_step_indices_follow_ids_that_the_tokenizer_would_not_produce():
    parts = scratchpad.render_parts(Chain(("Ava has 5", "Ben has 4"), "4"))
    ids_by_part = [[x for character in part for x in TOKENIZER.encode(character)] for part in parts]
    tokens = [*itertools.chain(*ids_by_part), *TOKENIZER.end_ids]
    assert len(tokens) > len(TOKENIZER.encode("".join(parts))) + 1
    expected = [*np.repeat([0, 0, 1, 2], list(map(len, ids_by_part))), 2]
    assert parse_rollout(make_tiny_model(), "p", tokens).compute_step_indices().tolist() == expected


@pytest.mark.parametrize(
    ("parts", "answer"),
    [
        (["First, 2 + 1 = 3.\n\n", "Then 3 + 1 = 4.\n\n", "So it is \\boxed{4}.", ""], "4"),
        (["<think>\nTry 3. It is\nwrong.\n\n", "Try 4.\n", "</think>\nThe answer is 4.", ""], "4"),
        (["Step 1: 1\n", "Step 2: 2\n", "<answer>4</answer>"], "4"),
        (["I do not know.", ""], None),
    ],
)
def test_free_form_text_is_split_into_steps_on_its_own_ids(parts, answer):
    policy = dataclasses.replace(make_tiny_model(), chain_format="free_form")
    tokens = [*(x for part in parts for x in TOKENIZER.encode(part)), *TOKENIZER.end_ids]
    rollout = parse_rollout(policy, "p", tokens)
    indices = rollout.compute_step_indices()[:-1]
    texts = [
        TOKENIZER.decode(np.array(tokens[:-1])[indices == x].tolist()) for x in range(len(parts))
    ]
    assert (texts, len(rollout.chain.steps)) == (parts, len(parts) - 1)
    assert (rollout.chain.answer, rollout.well_formed) == (answer, answer is not None)
    assert not parse_rollout(policy, "p", tokens[:-1]).well_formed
