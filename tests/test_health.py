"""A stage that diverges or learns nothing stops with its cause, and a healthy one does not."""

import jax
import numpy as np
import pytest
from helpers import make_tiny_config, make_tiny_model, read_metrics, write_rows

import zen_cot
from zen_cot import InputError
from zen_cot.errors import TrainingError
from zen_cot.stages import health as stage_health
from zen_cot.training import health
from zen_cot.training.optimizers import Optimizer

CONFIG = make_tiny_config("unused", **{"vcot.steps": 100, "vcot.problems": 4})
HEALTHY = {"accuracy": 0.5, "well_formed": 1, "truncated": 0, "rewarded": 0.5, "reward": 0.5}
HEALTHY |= {"skipped": 0.5, "policy/gradient_norm": 1.0}
NO_REWARD = HEALTHY | {"rewarded": 0, "reward": 0, "skipped": 1, "policy/gradient_norm": 0}


def find_failure(check, history, *arguments):
    """Returns the step at which `check` first raises and its message, or (None, "")."""
    for step in range(1, len(history) + 1):
        try:
            check(history[:step], *arguments)
        except TrainingError as error:
            return step, str(error)
    return None, ""


@pytest.mark.parametrize(
    ("row", "expected_step", "cause"),
    [
        (HEALTHY, None, ""),
        ({"too_long": 4}, 5, "no problem leaves max_new_tokens=24"),
        (NO_REWARD | {"truncated": 1, "accuracy": 0, "well_formed": 0}, 5, "was truncated"),
        (NO_REWARD | {"well_formed": 0}, 5, "scratchpad format"),
        (HEALTHY | {"well_formed": 0}, 5, "scratchpad format"),  # Step scores alone, under `sum`.
        (NO_REWARD | {"accuracy": 0}, 50, "right answer"),
        (NO_REWARD | {"accuracy": 0, "policy/gradient_norm": 1e-3}, 50, "right answer"),  # KL.
        (HEALTHY | {"skipped": 1, "policy/gradient_norm": 0}, 50, "equalled its baseline"),
        (HEALTHY | {"policy/gradient_norm": 0}, 5, "vcot.temperature"),
    ],
)
def test_check_vcot_signal_names_the_cause(row, expected_step, cause):
    step, message = find_failure(stage_health.check_vcot_signal, [row] * 100, CONFIG)
    assert (step, cause in message) == (expected_step, True)


def test_check_vcot_signal_accepts_rare_rewards():
    history = [NO_REWARD | {"accuracy": 0}] * 100
    history[40] = HEALTHY
    assert find_failure(stage_health.check_vcot_signal, history, CONFIG)[0] is None


@pytest.mark.parametrize(
    ("later", "cause"),
    [
        ({"accuracy": 0, "well_formed": 0, "reward": 0}, "well_formed fell from 1.00 to 0.00"),
        ({"accuracy": 0, "reward": 0}, "accuracy fell from 0.50 to 0.00"),
        ({"accuracy": 0, "reward": 3}, None),  # Reward hacking is a result.
    ],
)
def test_check_vcot_collapse_requires_a_falling_reward(later, cause):
    history = [HEALTHY] + [HEALTHY | later] * 30
    step, message = find_failure(stage_health.check_vcot_collapse, history, 8)
    assert (step < 12 and cause in message) if cause else step is None


@pytest.mark.parametrize("accuracy", [0.02, 0.1, 0.5])
def test_check_vcot_collapse_ignores_sampling_noise(accuracy):
    """The worst case: all chains of a problem are right or wrong together."""
    rng = np.random.default_rng(0)
    for values in rng.binomial(4, accuracy, (20, 60)) / 4:
        history = [HEALTHY | {"accuracy": value, "reward": value} for value in values]
        assert find_failure(stage_health.check_vcot_collapse, history, 4)[0] is None


@pytest.mark.parametrize(
    ("sound", "bad", "total_steps", "expected_step", "cause"),
    [
        (40, 4, 72, None, ""),
        (0, 0, 72, 10, "160 chains had only 0 labelled steps"),
        (0, 0.25, 72, 10, "only 2 labelled steps"),
        (1, 0.25, 1000, None, ""),  # Sparse, but the stage sees 1,250 labels.
        (0, 4, 72, 72, "all 288 step labels are -1"),
        (50, 0, 72, 40, "none of 2000 step labels is -1"),
        (20, 0, 3, None, ""),  # Too few to conclude anything.
    ],
)
def test_check_prm_labels_requires_both_classes(sound, bad, total_steps, expected_step, cause):
    history = [{"chains": 16, "sound_labels": sound, "bad_labels": bad}] * min(total_steps, 100)
    step, message = find_failure(stage_health.check_prm_labels, history, total_steps)
    assert (step, cause in message) == (expected_step, True)


@pytest.mark.parametrize(
    ("losses", "expected_step"), [([2] + [9] * 20, 10), ([2] * 10 + [90] * 3 + [2] * 10, None)]
)
def test_check_supervised_distinguishes_divergence_from_a_spike(losses, expected_step):
    history = [{"policy/loss": loss, "policy/gradient_norm": 1} for loss in losses]
    assert find_failure(health.check_supervised, history, "policy", False)[0] == expected_step


@pytest.mark.parametrize(
    ("stage", "overrides", "cause"),
    [
        ("vcot", {"vcot.reward": "bounded", "vcot.kl_weight": 0.1}, "no learning signal"),
        ("scratchpad", {"scratchpad.optimizer.learning_rate": 4e4}, "diverged: .* of step 1 is"),
    ],
)
def test_failed_stage_saves_no_model(
    base_model_directory, finished_workdir, tmp_path, stage, overrides, cause
):
    config = make_tiny_config(base_model_directory, stage=stage, **overrides)
    inputs = (
        {"model": finished_workdir / "scratchpad", "prm": finished_workdir}
        if stage == "vcot"
        else {}
    )
    for _ in range(2):  # The same command does not resume past the check.
        with pytest.raises(TrainingError, match=cause):
            zen_cot.train(config, tmp_path, **inputs)
    with pytest.raises(InputError, match="unfinished"):
        zen_cot.load_policy(tmp_path)
    assert all(np.isfinite(row["policy/loss"]) for row in read_metrics(tmp_path, stage))


@pytest.mark.parametrize(
    ("stage", "problem", "cause"),
    [
        ("scratchpad", "Pick one. " * 2000, "every example is longer"),
        ("prm", "Pick one.", "no usable labels: 6 chains had only 0 labelled steps"),
    ],
    ids=["too_long", "unlabelled"],
)
def test_stage_without_usable_examples_stops(base_model_directory, tmp_path, stage, problem, cause):
    rows = [
        {"problem": f"{problem} {split}", "steps": ["It is blue."], "answer": "B", "split": split}
        for split in ("train", "validation", "test")
    ]
    overrides = {"data.source": write_rows(tmp_path / "rows.jsonl", rows), "prm.policy_problems": 0}
    with pytest.raises(TrainingError, match=cause):
        zen_cot.train(
            make_tiny_config(base_model_directory, stage=stage, **overrides),
            tmp_path / "run",
            model=base_model_directory,
        )
    assert not (tmp_path / "run" / stage / "model").exists()


def test_solve_rejects_a_policy_with_non_finite_logits():
    policy = make_tiny_model()
    policy.params["decoder"]["final_norm"] *= np.inf
    with pytest.raises(InputError, match="logits are not finite"):
        zen_cot.solve(policy, "p", max_new_tokens=2)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_weight_decay_skips_norm_scales_and_biases(name):
    params = make_tiny_model(family="qwen2").params
    optimizer = Optimizer(
        name, learning_rate=0.1, steps=10, weight_decay=0.5
    ).build_transformation()
    updates, _ = optimizer.update(
        jax.tree.map(np.zeros_like, params), optimizer.init(params), params
    )
    for weight in ("attention_norm", "final_norm", "qkv_bias"):
        assert not updates["decoder"][weight].any()
    np.testing.assert_allclose(updates["decoder"]["qkv"], -0.05 * params["decoder"]["qkv"], 1e-5)
