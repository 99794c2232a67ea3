"""Validation during training, the best model, and logging to TensorBoard and Weights & Biases."""

import json
import shutil
import sys

import numpy as np
import pytest
from helpers import flatten_arrays, load_flat_weights, make_tiny_config, read_metrics, write_rows

import zen_cot
from zen_cot import InputError
from zen_cot.evaluation import rates
from zen_cot.stages.scratchpad import ScratchpadStage

FIELDS = {"validation.interval": 2, "validation.problems": 3, "validation.chains": 2}


def read_validation(directory):
    return [json.loads(line) for line in (directory / "validation.jsonl").read_text().splitlines()]


def test_validation_matches_evaluate_and_does_not_change_training(
    base_model_directory, finished_workdir, tmp_path
):
    zen_cot.run(make_tiny_config(base_model_directory, **FIELDS), tmp_path)
    np.testing.assert_array_equal(
        load_flat_weights(tmp_path, "vcot"), load_flat_weights(finished_workdir, "vcot")
    )
    assert read_metrics(tmp_path, "vcot") == read_metrics(finished_workdir, "vcot")
    records = read_validation(tmp_path / "vcot")
    assert [(x["step"], x["n"], len(x["chains"])) for x in records] == [
        (s, 3, 2) for s in (0, 2, 3)
    ]
    results = zen_cot.run(
        make_tiny_config(base_model_directory, **{"evaluation.split": "validation"}), tmp_path
    )
    for record, row in zip((records[0], records[-1]), results.rows, strict=True):
        expected = json.loads((tmp_path / row["records"]).read_text().splitlines()[0])
        assert record["chains"][0] == {"problem": expected["problem"], **expected["chains"][0]}
    (events,) = tmp_path.glob("vcot/tensorboard/events.*")
    assert b"validation/accuracy" in events.read_bytes()
    assert records[0]["chains"][0]["problem"].encode() in events.read_bytes()


def test_best_model_survives_later_steps_and_a_resume(base_model_directory, tmp_path, monkeypatch):
    accuracies = iter([0.9, 0.1, 0.5, 0.2])
    monkeypatch.setattr(rates, "summarize_records", lambda _: {"accuracy": next(accuracies)})
    config = make_tiny_config(
        base_model_directory, checkpoint_seconds=0.0, **FIELDS | {"validation.interval": 1}
    )

    def interrupt(stage, step, params, make_batch=ScratchpadStage.make_batch):
        if step == 2:
            raise KeyboardInterrupt
        return make_batch(stage, step, params)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ScratchpadStage, "make_batch", interrupt)
        zen_cot.train(config, tmp_path)
    zen_cot.train(config, tmp_path)
    directory = tmp_path / "scratchpad"
    assert [x["accuracy"] for x in read_validation(directory)] == [0.9, 0.1, 0.5, 0.2]
    best, expected = (zen_cot.load_policy(directory / name) for name in ("best", "checkpoints/2"))
    np.testing.assert_array_equal(flatten_arrays(best.params), flatten_arrays(expected.params))
    assert json.loads((directory / "best/validation.json").read_text())["step"] == 2


def test_restart_without_a_checkpoint_does_not_keep_the_earlier_best(
    base_model_directory, tmp_path
):
    zen_cot.train(make_tiny_config(base_model_directory, **FIELDS), tmp_path)
    for name in ("model", "checkpoints"):
        shutil.rmtree(tmp_path / "scratchpad" / name)
    zen_cot.train(make_tiny_config(base_model_directory, seed=2), tmp_path)
    assert [x.name for x in tmp_path.glob("scratchpad/[bv]*")] == ["best.outdated"]


def test_data_without_validation_problems_trains_with_a_warning(
    base_model_directory, tmp_path, caplog
):
    rows = [{"problem": f"{n}?", "steps": ["5."], "answer": 5, "split": "train"} for n in range(3)]
    fields = FIELDS | {"data.source": write_rows(tmp_path / "rows.jsonl", rows)}
    zen_cot.train(make_tiny_config(base_model_directory, **fields), tmp_path / "run")
    assert "No validation during training" in caplog.text


def test_wandb_receives_metrics_and_chains_offline(base_model_directory, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    environment = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": "http://127.0.0.1:1"}
    environment |= dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(tmp_path / "home"))
    for name, value in environment.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    try:
        zen_cot.train(
            make_tiny_config(base_model_directory, wandb_project="test", **FIELDS), tmp_path
        )
    finally:
        wandb.teardown()
    (log,) = tmp_path.glob("scratchpad/wandb/offline-run-*/run-*.wandb")
    assert (tmp_path / "scratchpad/wandb_id").read_text() in log.name
    assert (
        repr(read_metrics(tmp_path, "scratchpad")[-1]["policy/loss"]).encode() in log.read_bytes()
    )
    assert b"validation/accuracy" in log.read_bytes()
    tables = [json.loads(x.read_text()) for x in log.parent.rglob("*.table.json")]
    outputs = {x["output"] for row in read_validation(log.parents[2]) for x in row["chains"]}
    assert {row[1] for table in tables for row in table["data"]} == outputs


def test_missing_wandb_is_reported_before_training(base_model_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install 'zen-cot\[wandb\]'"):
        zen_cot.run(make_tiny_config(base_model_directory, wandb_project="test"), tmp_path)
    assert not list(tmp_path.glob("*/metrics.jsonl"))
