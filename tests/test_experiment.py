"""The stages end to end, on a random model that generates random text."""

import json
import shutil

import jax
import numpy as np
import pytest
from helpers import (
    flatten_arrays,
    load_flat_weights,
    make_tiny_config,
    make_tiny_model,
    read_metrics,
    record_compilations,
    write_gsm8k,
)

import zen_cot
from zen_cot import InputError, sharding
from zen_cot.config import STAGES
from zen_cot.data import shuffle
from zen_cot.models import networks, saving
from zen_cot.pipeline import stage_directory
from zen_cot.stages import settings
from zen_cot.stages.base import StageInputs
from zen_cot.stages.prm import PrmStage
from zen_cot.stages.scratchpad import ScratchpadStage
from zen_cot.stages.vcot import VcotStage
from zen_cot.tasks.synthetic.task import SyntheticTask
from zen_cot.training import checkpoints, loop, update


def test_run_writes_results_metrics_and_models(base_model_directory, finished_workdir):
    rows = json.loads((finished_workdir / "results.json").read_text())["rows"]
    assert [(row["name"], row["dataset"], row["n"]) for row in rows] == [
        ("scratchpad", "synthetic", 3),
        ("vcot", "synthetic", 3),
    ]
    assert {
        "gamma",
        "reward",
        "seed",
        "accuracy",
        "shortcut_rate_prm",
        "shortcut_rate_verified",
        "mean_steps",
    } <= set(rows[0])
    for stage in STAGES:
        assert [row["step"] for row in read_metrics(finished_workdir, stage)] == [1, 2, 3]
        assert list(finished_workdir.glob(f"{stage}/tensorboard/events.*"))
    assert (
        load_flat_weights(finished_workdir, "vcot")
        != load_flat_weights(finished_workdir, "scratchpad")
    ).any()


def test_truncated_rollouts_get_minimum_reward_and_are_counted(
    base_model_directory, finished_workdir, tmp_path
):
    config = make_tiny_config(base_model_directory, stage="vcot", **{"vcot.reward": "bounded"})
    with pytest.raises(InputError, match="no learning signal"):
        zen_cot.train(config, tmp_path, model=finished_workdir / "scratchpad", prm=finished_workdir)
    assert max(row["truncated"] for row in read_metrics(tmp_path, "vcot")) == 1
    for row in read_metrics(tmp_path, "vcot"):
        assert row["early_or_missing_answers"] == 1
        assert (row["accuracy"], row["reward"]) == (0, 0)
        assert np.isfinite(row["policy/loss"])


def test_run_does_not_retrain_finished_stages(base_model_directory, finished_workdir):
    before = {file: file.stat().st_mtime_ns for file in finished_workdir.glob("[psv]*/**/[!.]*")}
    results = zen_cot.run(make_tiny_config(base_model_directory), finished_workdir)
    assert {
        file: file.stat().st_mtime_ns for file in finished_workdir.glob("[psv]*/**/[!.]*")
    } == before
    assert "vcot" in str(results)


@pytest.mark.parametrize(
    "checkpoint_seconds", [0.0, 1e9], ids=["from a checkpoint", "from the start"]
)
def test_resumed_run_equals_uninterrupted_run(
    base_model_directory, finished_workdir, tmp_path, monkeypatch, checkpoint_seconds
):
    config = make_tiny_config(base_model_directory, checkpoint_seconds=checkpoint_seconds)
    for stage_type in (ScratchpadStage, PrmStage, VcotStage):

        def make_batch_or_interrupt(stage, step, params, make_batch=stage_type.make_batch):
            if step == 2:
                raise KeyboardInterrupt
            return make_batch(stage, step, params)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(stage_type, "make_batch", make_batch_or_interrupt)
            zen_cot.run(config, tmp_path)
    zen_cot.run(config, tmp_path)
    for stage in STAGES:
        np.testing.assert_array_equal(
            load_flat_weights(tmp_path, stage), load_flat_weights(finished_workdir, stage)
        )
        assert read_metrics(tmp_path, stage) == read_metrics(finished_workdir, stage)
    assert (tmp_path / "results.json").read_text() == (
        finished_workdir / "results.json"
    ).read_text()


def test_2x2_mesh_matches_single_device(base_model_directory, finished_workdir, tmp_path):
    zen_cot.run(
        make_tiny_config(base_model_directory, **{"mesh.fsdp": 2, "mesh.tensor": 2}), tmp_path
    )
    for stage in STAGES:
        for actual, expected in zip(
            read_metrics(tmp_path, stage), read_metrics(finished_workdir, stage), strict=True
        ):
            assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)
        np.testing.assert_allclose(
            load_flat_weights(tmp_path, stage),
            load_flat_weights(finished_workdir, stage),
            atol=1e-4,
        )


def load_training_problems(config):
    return settings.load_dataset(config, SyntheticTask()).get_training_problems("answer")


def make_vcot_stage(config):
    prm = make_tiny_model(networks.ProcessRewardModel)
    inputs = StageInputs(
        SyntheticTask(), make_tiny_model(), load_training_problems(config), prm=prm
    )
    return VcotStage(config, inputs)


def init_states(stage):
    return {name: update.init_state(learner) for name, learner in stage.learners.items()}


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_checkpoint_restores_onto_another_mesh_with_sharded_moments(tmp_path, optimizer):
    config = make_tiny_config("unused", **{"vcot.optimizer.name": optimizer})
    with (
        jax.set_mesh(sharding.make_mesh(1, 2, 2)),
        checkpoints.open_checkpoints(tmp_path) as checkpointer,
    ):
        saved = jax.tree.map(lambda x: x + 1, init_states(make_vcot_stage(config)))
        checkpoints.save_checkpoint(checkpointer, 5, saved)
    with (
        jax.set_mesh(sharding.make_mesh(1, 4, 1)),
        checkpoints.open_checkpoints(tmp_path) as checkpointer,
    ):
        step, restored = checkpoints.restore_checkpoint(
            checkpointer, init_states(make_vcot_stage(config))
        )
    assert step == 5
    np.testing.assert_array_equal(flatten_arrays(restored), flatten_arrays(saved))
    matrices = [x for x in jax.tree.leaves(restored["policy"].optimizer) if x.ndim == 3]
    assert len(matrices) >= 5
    for x in matrices:
        assert x.sharding.mesh.shape["fsdp"] == 4
        assert x.addressable_shards[0].data.size == x.size / 4


def test_no_recompilation_after_first_step_or_gamma_change():
    counts = []
    with jax.set_mesh(sharding.make_mesh(2, 2, 1)):
        for gamma in (0.3, 1.0):
            stage = make_vcot_stage(make_tiny_config("unused", **{"vcot.gamma": gamma}))
            states = init_states(stage)
            with record_compilations() as compilations:
                counts += [len(compilations) for _ in loop.take_steps(stage, states, range(3))]
    assert counts[0] > 0
    assert counts == [counts[0]] * 3 + [0] * 3


@pytest.mark.parametrize("blank_rate", [0.0, 1.0])
def test_mask_token_is_an_input_but_never_a_target(blank_rate):
    rates = {"scratchpad.mask_rate": 1.0 - blank_rate, "scratchpad.blank_rate": blank_rate}
    config, model = make_tiny_config("unused", **rates), make_tiny_model()
    problems = load_training_problems(config)
    stage = ScratchpadStage(config, StageInputs(SyntheticTask(), model, corpus=problems))
    (pack,) = stage.make_batch(0, {}).packs["policy"]
    (mask_id,) = model.tokenizer.encode("<mask>")
    assert (
        sum((microbatch.tokens == mask_id).sum() for microbatch in pack.microbatches)
        == config.scratchpad.problems
    )
    assert not any(
        (microbatch.fields["target"] == mask_id).any() for microbatch in pack.microbatches
    )
    text = "".join(
        model.tokenizer.decode(microbatch.tokens[0].tolist()) for microbatch in pack.microbatches
    )
    sampled_problems = shuffle.sample_batch(
        problems, config.scratchpad.problems, config.seed, "scratchpad", 0
    )
    masked_step_count = sum(
        len(problem.solution.steps) for problem in sampled_problems
    ) - text.count(" = ")
    assert masked_step_count == len(sampled_problems) * (1 - blank_rate)


def test_train_accepts_models_from_another_run(base_model_directory, finished_workdir, tmp_path):
    config = make_tiny_config(base_model_directory, stage="vcot")
    with pytest.raises(InputError, match="no finished scratchpad stage"):
        zen_cot.train(config, tmp_path)
    zen_cot.train(config, tmp_path, model=finished_workdir / "scratchpad", prm=finished_workdir)
    np.testing.assert_array_equal(
        load_flat_weights(tmp_path, "vcot"), load_flat_weights(finished_workdir, "vcot")
    )


def test_chat_template_persists_through_every_stage(base_model_directory, tmp_path):
    shutil.copytree(base_model_directory, tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text("[{{ messages[0].content }}] ")
    zen_cot.run(make_tiny_config(tmp_path / "base", prompt_template="chat"), tmp_path / "run")
    for template in ("", "chat"):
        policy = zen_cot.load_policy(tmp_path / "run", template)
        assert policy.tokenizer.prompt_template == "[{problem}] "


def test_run_rejects_changed_training_settings_but_accepts_new_evaluation(
    base_model_directory, finished_workdir, tmp_path
):
    shutil.copytree(finished_workdir, tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"vcot\.gamma was 0\.3, is 0\.5"):
        zen_cot.run(make_tiny_config(base_model_directory, **{"vcot.gamma": 0.5}), tmp_path)
    with pytest.raises(InputError, match=r"(?=.*vcot\.gamma was)(?=.*scratchpad\.steps was)"):
        zen_cot.run(
            make_tiny_config(base_model_directory, **{"vcot.gamma": 0.5, "scratchpad.steps": 1}),
            tmp_path,
        )
    assert (
        zen_cot.run(
            make_tiny_config(base_model_directory, **{"evaluation.problems": 4}), tmp_path
        ).rows[0]["n"]
        == 4
    )


def test_train_accepts_moved_data_and_rejects_modified_data(base_model_directory, tmp_path):
    def train_on_source(source):
        config = make_tiny_config(base_model_directory, **{"data.source": source})
        return zen_cot.train(config, tmp_path / "run")

    assert train_on_source(write_gsm8k(tmp_path / "here")) == train_on_source(
        write_gsm8k(tmp_path / "there")
    )
    edited = tmp_path / "there/train.jsonl"
    edited.write_bytes(edited.read_bytes().replace(b"*2", b"*3"))
    with pytest.raises(InputError, match="training_data was"):
        train_on_source(f"gsm8k:{edited.parent}")


def test_run_rejects_locked_workdir(base_model_directory, tmp_path):
    with stage_directory.lock_directory(tmp_path), pytest.raises(InputError, match="another run"):
        zen_cot.run(make_tiny_config(base_model_directory), tmp_path)


def test_non_finite_run_stops_without_checkpoint(tmp_path):
    model = make_tiny_model()
    overflowing = jax.tree.map(lambda x: x * 1e30, model.params)
    saving.save_model(model.with_params(overflowing), tmp_path / "base")
    with pytest.raises(InputError, match="3 steps in a row were not finite"):
        zen_cot.run(make_tiny_config(tmp_path / "base"), tmp_path / "run")
    assert not list(tmp_path.glob("run/scratchpad/checkpoints/*"))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"vcot.reward": "mean"}, "one of sum, bounded"),
        ({"task": "maths"}, "one of math, synthetic"),
        ({"prm.steps": 0, "vcot.outcome_reward": False}, "needs a PRM"),
        ({"chain_format": "free_form", "vcot.credit": "importance"}, "chain_format=scratchpad"),
        ({"mesh.fsdp": 3}, "does not divide 4"),
        ({"mesh.data": -1, "mesh.fsdp": -1}, "does not divide 4"),
        ({"max_new_tokens": 5000}, "2048 positions"),
        ({"evaluation.max_new_tokens": 2040}, "the problem .* 2048 positions.*; so are 2 more"),
        ({"data.synthetic.max_steps": 40}, "max_steps"),
        ({"prm.trunk": "/no/such/trunk"}, "not a folder"),
        ({"vcot.baseline": "leave_one_out", "vcot.group_size": 1}, "group_size"),
    ],
)
def test_run_rejects_invalid_config_before_training(
    base_model_directory, tmp_path, overrides, cause
):
    with pytest.raises(InputError, match=cause):
        zen_cot.run(make_tiny_config(base_model_directory, **overrides), tmp_path)
    assert not list(tmp_path.glob("*/metrics.jsonl"))


def test_mesh_must_divide_model_dimensions():
    with (
        jax.set_mesh(sharding.make_mesh(1, 1, 4)),
        pytest.raises(InputError, match="mlp dimension"),
    ):
        make_tiny_model(mlp_width=6)
