"""PRM backbones and heads, and refreshing the PRM during VCoT."""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from helpers import (
    flatten_arrays,
    load_flat_weights,
    make_tiny_config,
    make_tiny_model,
    read_metrics,
)

import zen_cot
from zen_cot import Chain, InputError, Problem
from zen_cot.evaluation import rates
from zen_cot.inference import scoring
from zen_cot.models import networks, saving
from zen_cot.packing import Layout
from zen_cot.stages import prm_refresh
from zen_cot.stages.vcot import VcotStage
from zen_cot.training.optimizers import Optimizer

CHAIN = Chain(("a = 1", "b = 22", "c"), "7")
REFRESH = {"stage": "vcot", "vcot.label_fraction": 0.5, "vcot.baseline": "none"}


@pytest.fixture(scope="module")
def pooled_prm():
    return make_tiny_model(networks.PooledProcessRewardModel)


def test_pooled_head_with_constant_evidence_counts_each_steps_tokens(pooled_prm):
    head = {"kernel": np.zeros((64, 2), np.float32), "bias": np.float32([5, 4])}
    prm = pooled_prm.with_params(pooled_prm.params | {"step_label": head})
    (actual,) = scoring.start_label_probabilities(prm, ["p?"], [[CHAIN]], Layout(1, 160, 8))()
    token_counts = np.bincount(prm.tokenizer.encode_chain(CHAIN)[1])[1:-1, None]
    odds = np.hstack([token_counts * np.exp([0, -1]), np.ones_like(token_counts)])
    np.testing.assert_allclose(actual, odds / odds.sum(-1, keepdims=True), rtol=1e-3)


@pytest.mark.parametrize("share_steps", [False, True])
def test_pooled_scores_depend_only_on_the_steps_so_far(pooled_prm, share_steps):
    edited, layout = Chain((*CHAIN.steps[:2], "d"), "7"), Layout(1, 160, 8)
    alone = [
        scoring.start_label_probabilities(pooled_prm, ["p?"], [[x]], layout)()[0]
        for x in (CHAIN, edited)
    ]
    first, second, repeated = scoring.start_label_probabilities(
        pooled_prm, ["p?"], [[CHAIN, edited, CHAIN]], layout, share_steps
    )()
    np.testing.assert_allclose([first, second, repeated], [*alone, alone[0]], atol=1e-5)
    np.testing.assert_allclose(first[:2], second[:2], atol=1e-5)
    assert np.abs(first[2] - second[2]).max() > 1e-5


def test_pooled_prm_is_restored_with_its_head(pooled_prm, tmp_path):
    saving.save_model(pooled_prm, tmp_path)
    assert type(zen_cot.load_prm(tmp_path).network) is networks.PooledProcessRewardModel


@pytest.mark.parametrize(("backbone", "is_trained"), [("fine_tuned", True), ("frozen", False)])
def test_backbone_decides_which_weights_train(base_model_directory, tmp_path, backbone, is_trained):
    fields = {
        "stage": "prm",
        "prm.backbone": backbone,
        "prm.head": "pooled",
        "prm.policy_problems": 0,
    }
    config = make_tiny_config(base_model_directory, **fields)
    prm = zen_cot.load_prm(zen_cot.train(config, tmp_path, model=base_model_directory))
    before, after = (flatten_arrays(x.params["decoder"]) for x in (make_tiny_model(), prm))
    assert before.shape == after.shape
    assert np.array_equal(before, after) != is_trained
    assert flatten_arrays(prm.params["step_label"]).any()


def test_head_learning_rate_applies_outside_the_decoder():
    params = {"decoder": {"w": np.ones(2)}, "step_label": {"kernel": np.ones(2)}}
    transformation = Optimizer("adamw", 0.01, 10, head_learning_rate=0.2).build_transformation()
    updates, _ = transformation.update(params, transformation.init(params), params)
    np.testing.assert_allclose(jax.tree.leaves(updates), [[-0.01] * 2, [-0.2] * 2], rtol=1e-4)


def test_select_chains_prefers_distinct_correct_chains_within_the_quota():
    def make_rollout(text):
        return SimpleNamespace(problem=Problem("p"), chain=Chain((text,), "1"), correct=text < "c")

    groups, rng = [list(map(make_rollout, "aaaaabcdef"))], np.random.default_rng(0)
    selections = [prm_refresh.select_chains(groups, 0.25, step, rng) for step in range(4)]
    texts = [[chain.steps[0] for chain, _ in selected[0][1]] for selected in selections]
    assert list(map(len, texts)) == [2, 3, 2, 3]
    assert all(set(x[:2]) == {"a", "b"} for x in texts)


def test_refresh_trains_a_copy_of_the_prm_and_resumes_exactly(
    base_model_directory, finished_workdir, tmp_path, monkeypatch
):
    config = make_tiny_config(base_model_directory, checkpoint_seconds=0.0, **REFRESH)
    inputs = {"model": finished_workdir / "scratchpad", "prm": finished_workdir}
    zen_cot.train(config, tmp_path / "unbroken", **inputs)
    metrics = read_metrics(tmp_path / "unbroken", "vcot")
    assert [row["labelled_chains"] for row in metrics] == [2, 2, 2]
    assert all(0 <= row["prm_bad_steps_found"] <= 1 for row in metrics)

    def make_batch_or_interrupt(stage, step, params, make_batch=VcotStage.make_batch):
        if step == 2:
            raise KeyboardInterrupt
        return make_batch(stage, step, params)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(VcotStage, "make_batch", make_batch_or_interrupt)
        zen_cot.train(config, tmp_path / "resumed", **inputs)
    zen_cot.train(config, tmp_path / "resumed", **inputs)
    assert read_metrics(tmp_path / "resumed", "vcot") == metrics
    unbroken, resumed = (
        flatten_arrays(zen_cot.load_prm(tmp_path / name / "vcot/refreshed_prm").params)
        for name in ("unbroken", "resumed")
    )
    np.testing.assert_array_equal(unbroken, resumed)
    assert not np.array_equal(unbroken, load_flat_weights(finished_workdir, "prm"))

    fixed_config = make_tiny_config(base_model_directory, **REFRESH | {"vcot.label_fraction": 0.0})
    zen_cot.train(fixed_config, tmp_path / "fixed", **inputs)
    fixed_rewards = [row["reward"] for row in read_metrics(tmp_path / "fixed", "vcot")]
    assert metrics[0]["reward"] == fixed_rewards[0]
    assert metrics[1]["reward"] != fixed_rewards[1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prm.steps": 0}, "needs a PRM"),
        ({"task": "zen_cot:Task"}, "defines verify_steps"),
        ({"prm.backbone": "frozen", "prm.lora_rank": 2}, "lora_rank must be 0"),
    ],
)
def test_inconsistent_settings_are_refused(base_model_directory, tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        zen_cot.run(make_tiny_config(base_model_directory, **REFRESH | fields), tmp_path)


def test_seeds_share_the_stages_before_rl(base_model_directory, finished_workdir, tmp_path):
    config = make_tiny_config(base_model_directory, shared_seed=1, **{"sweep.seeds": (0, 1)})
    rows = zen_cot.sweep(config, tmp_path, vary={"vcot.gamma": [0.3]})
    stages = sorted(f"{x.parent.name}/{x.name.partition('-')[0]}" for x in tmp_path.glob("seed*/*"))
    assert stages == ["seed0/vcot", "seed1/prm", "seed1/scratchpad", "seed1/vcot"]
    assert sorted((x["name"], x["seed"]) for x in rows) == [
        ("scratchpad", 1),
        ("vcot", 0),
        ("vcot", 1),
    ]
    (directory,) = tmp_path.glob("seed1/vcot-*")
    np.testing.assert_array_equal(
        load_flat_weights(directory, "model"), load_flat_weights(finished_workdir, "vcot")
    )
    assert json.loads((directory / "settings.json").read_text())["shared_seed"] == 1


def test_compute_recall_at_a_false_alarm_rate():
    scores, labels = [*range(20), -1, 0.5, 1, 7], [1] * 20 + [-1] * 4
    records = [{"chains": [{"scores": [*scores, 0], "labels": [*labels, 1]}]}]
    assert rates.compute_recall(records, 0.05) == 0.5
    assert rates.compute_recall([{"chains": [{"scores": None, "labels": [1, 1]}]}], 0.05) is None
