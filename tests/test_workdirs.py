"""A work directory never presents one model or result as another."""

import os
import shutil
import signal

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
from zen_cot import InputError, losses
from zen_cot.errors import Stopped
from zen_cot.models import fingerprints, pretrained, saving
from zen_cot.stages.prm import PrmStage
from zen_cot.stages.vcot import VcotStage


@pytest.fixture
def workdir(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "run")


def send_sigterm_at_step(monkeypatch, stage_type, stop_step):
    def make_batch(stage, step, params, original=stage_type.make_batch):
        if step == stop_step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(stage, step, params)

    monkeypatch.setattr(stage_type, "make_batch", make_batch)


@pytest.mark.parametrize("stage_type", [PrmStage, VcotStage])
def test_interrupted_run_does_not_load_as_scratchpad_model(
    base_model_directory, workdir, monkeypatch, stage_type
):
    for stage in ("prm", "vcot")[stage_type is VcotStage :]:
        shutil.rmtree(workdir / stage)
    send_sigterm_at_step(monkeypatch, stage_type, 1)
    with pytest.raises(Stopped):
        zen_cot.run(make_tiny_config(base_model_directory), workdir)
    with pytest.raises(InputError, match=r"is unfinished.*run/scratchpad as the model"):
        zen_cot.export(workdir, workdir / "exported")
    with pytest.raises(InputError, match="is unfinished"):
        zen_cot.evaluate("synthetic", workdir, problems=1)
    assert zen_cot.load_policy(workdir / "scratchpad")


def test_checkpoint_loads_as_a_policy_after_a_move(workdir, finished_workdir):
    for stage in ("scratchpad", "vcot"):
        policy = zen_cot.load_policy(workdir / stage / "checkpoints/3")
        np.testing.assert_array_equal(
            flatten_arrays(policy.params), load_flat_weights(finished_workdir, stage)
        )
    assert pretrained.read_config(workdir / "vcot/checkpoints/3") == policy.config
    with pytest.raises(InputError, match="of the prm stage"):
        zen_cot.load_policy(workdir / "prm/checkpoints/3")


def test_run_that_stops_between_stages_is_unfinished(base_model_directory, workdir, monkeypatch):
    shutil.rmtree(workdir / "vcot")
    assert zen_cot.load_policy(workdir)  # As after training two stages one by one.
    monkeypatch.setattr(VcotStage, "__init__", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        zen_cot.run(make_tiny_config(base_model_directory), workdir)
    with pytest.raises(InputError, match="vcot is unfinished"):
        zen_cot.load_policy(workdir)


def test_base_model_is_identified_by_content(base_model_directory, workdir, tmp_path):
    moved = shutil.copytree(base_model_directory, tmp_path / "moved")
    for model_path in (f"{base_model_directory}/", os.path.relpath(base_model_directory), moved):
        assert zen_cot.run(make_tiny_config(model_path), workdir).rows
    zen_cot.train(make_tiny_config(moved), tmp_path / "second")
    saving.save_model(make_tiny_model(seed=1), moved)
    with pytest.raises(InputError, match=r"the model at model=.*moved has changed"):
        zen_cot.train(make_tiny_config(moved), tmp_path / "second")
    shutil.rmtree(moved)  # A finished stage does not need it.
    assert zen_cot.train(make_tiny_config(moved), tmp_path / "second")


def test_train_rejects_replaced_prm(base_model_directory, finished_workdir, tmp_path):
    prm = shutil.copytree(finished_workdir / "prm/model", tmp_path / "prm")
    arguments = (
        make_tiny_config(base_model_directory, stage="vcot"),
        tmp_path / "run",
        finished_workdir / "scratchpad",
        prm,
    )
    zen_cot.train(*arguments)
    replacement = zen_cot.load_prm(prm)
    original_hash = fingerprints.fingerprint_model(replacement)
    replacement.params["step_label"]["bias"] += 1e-3
    assert fingerprints.fingerprint_model(replacement) != original_hash
    saving.save_model(replacement, prm)
    with pytest.raises(InputError, match=r"the model at --prm=.* has changed"):
        zen_cot.train(*arguments)


def test_run_rejects_changed_reward_and_accepts_equivalent_one(
    base_model_directory, workdir, monkeypatch
):
    monkeypatch.setitem(losses.REWARDS, "sum", lambda *arrays: 2 * losses.sum_reward(*arrays) / 2)
    assert zen_cot.run(make_tiny_config(base_model_directory), workdir).rows

    def reward_with_length_penalty(correct_N, q_NL, is_step_NL, *others):
        return losses.sum_reward(correct_N, q_NL, is_step_NL, *others) - 1e-3 * is_step_NL.sum(-1)

    monkeypatch.setitem(losses.REWARDS, "sum", reward_with_length_penalty)
    with pytest.raises(InputError, match=r"the code of vcot\.reward=sum has changed"):
        zen_cot.run(make_tiny_config(base_model_directory), workdir)


def test_stage_never_starts_from_its_own_output(base_model_directory, workdir, tmp_path):
    shutil.rmtree(workdir / "vcot")
    other = tmp_path / "other"
    for steps in (2, 3):
        overrides = {"vcot.steps": steps, "vcot.lora_rank": 2}
        config = make_tiny_config(base_model_directory, stage="vcot", **overrides)
        zen_cot.train(config, workdir, model=workdir)
        zen_cot.train(config, other, model=workdir / "scratchpad", prm=workdir)
    np.testing.assert_array_equal(
        load_flat_weights(workdir, "vcot"), load_flat_weights(other, "vcot")
    )
    with_adapters = zen_cot.load_policy(other / "vcot/checkpoints/3")
    np.testing.assert_array_equal(
        flatten_arrays(with_adapters.params), load_flat_weights(other, "vcot")
    )

    shutil.rmtree(workdir / "vcot/checkpoints")
    (workdir / "vcot/model").rename(workdir / "vcot/copy")
    with pytest.raises(InputError, match="vcot stage cannot start from"):
        zen_cot.train(config, workdir, model=workdir / "vcot/copy")


def test_raising_steps_without_checkpoints_changes_nothing(
    base_model_directory, finished_workdir, workdir
):
    shutil.rmtree(workdir / "vcot/checkpoints")
    with pytest.raises(InputError, match=r"vcot\.steps cannot be raised"):
        zen_cot.run(make_tiny_config(base_model_directory, **{"vcot.steps": 4}), workdir)
    assert read_metrics(workdir, "vcot") == read_metrics(finished_workdir, "vcot")
    np.testing.assert_array_equal(
        load_flat_weights(workdir, "vcot"), load_flat_weights(finished_workdir, "vcot")
    )


def test_run_rejects_newer_format_version(base_model_directory, workdir):
    path = workdir / "vcot/settings.json"
    path.write_text(path.read_text().replace('"format_version": 2', '"format_version": 99'))
    with pytest.raises(InputError, match="later version of zen_cot"):
        zen_cot.run(make_tiny_config(base_model_directory), workdir)
