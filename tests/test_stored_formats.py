"""Work directories, checkpoints and prepared data of every released format open completely."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from helpers import flatten_arrays, load_flat_weights, read_metrics, write_rows

import zen_cot
from zen_cot.config import STAGES

ARCHIVES = sorted(Path(__file__).with_name("fixtures").glob("format_*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def expected(request, tmp_path, monkeypatch):
    """Extracts the archive into the current directory, and returns what the release computed."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def build_config(fields, **overrides):
    as_tuples = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    return zen_cot.load_config("quickstart", as_tuples | overrides)


def read_result_rows(workdir):
    return json.loads(Path(workdir, "results.json").read_text())["rows"]


def get_modification_times(workdir):
    return {path: path.stat().st_mtime_ns for path in Path(workdir).rglob("*.safetensors")}


@pytest.mark.parametrize("source", ["run", "export"])
def test_stored_models_compute_the_same_outputs(expected, source):
    (scored,) = zen_cot.score([expected["chain"]], source)
    np.testing.assert_allclose(scored["scores"], expected["scores"], atol=1e-5)
    (measured,) = zen_cot.importance([expected["chain"]], source, "answer")
    np.testing.assert_allclose(measured["without_step"], expected["answer_probabilities"], 1e-3)


def test_prepared_data_keeps_every_field(expected):
    for split, stored in expected["problems"].items():
        problems = zen_cot.load_problems("prepared", 99, split)
        assert (
            json.loads(json.dumps([dataclasses.astuple(x)[: len(stored[0])] for x in problems]))
            == stored
        )


@pytest.mark.parametrize("source", ["problems.jsonl", "prepared"])
def test_finished_run_is_not_trained_again(expected, source):
    stored_rows, modification_times = read_result_rows("run"), get_modification_times("run")
    results = zen_cot.run(build_config(expected["config"], **{"data.source": source}), "run")
    assert get_modification_times("run") == modification_times
    for row, stored in zip(results.rows, stored_rows, strict=True):
        assert (row["name"], row["mean_steps"]) == (stored["name"], stored["mean_steps"])
    assert Path("run/report/index.html").exists()


def test_interrupted_run_resumes_from_its_checkpoint(expected):
    stored_metrics = read_metrics(Path("interrupted"), "vcot")
    zen_cot.run(build_config(expected["config"]), "interrupted")
    assert read_metrics(Path("interrupted"), "vcot")[:2] == stored_metrics
    resumed, uninterrupted = (
        load_flat_weights(Path(workdir), "vcot") for workdir in ("interrupted", "run")
    )
    np.testing.assert_allclose(resumed, uninterrupted, atol=1e-4)


@pytest.mark.parametrize("stage", STAGES)
def test_last_checkpoint_restores_the_finished_model(expected, stage):
    stored_weights = load_flat_weights(Path("run"), stage)
    shutil.rmtree(f"run/{stage}/model")
    zen_cot.train(build_config(expected["config"], stage=stage), "run")
    np.testing.assert_array_equal(load_flat_weights(Path("run"), stage), stored_weights)


def test_interrupted_run_loads_only_by_its_checkpoint(expected):
    with pytest.raises(zen_cot.InputError, match=r"unfinished.*interrupted/vcot/checkpoints/2"):
        zen_cot.load_policy("interrupted")
    policy = zen_cot.load_policy("run/vcot/checkpoints/3")
    np.testing.assert_array_equal(
        flatten_arrays(policy.params), load_flat_weights(Path("run"), "vcot")
    )


def test_evaluate_excludes_training_problems_of_stored_run(expected):
    rows = [
        json.loads(line) | {"split": None}
        for line in Path("problems.jsonl").read_text().splitlines()
    ]
    path = write_rows(Path("mixed.jsonl"), rows[9:])  # Two of the seven are training problems.
    assert zen_cot.evaluate(path, "run", max_new_tokens=2)["n"] == 5


def test_finished_sweep_is_not_trained_again(expected):
    stored_rows, modification_times = read_result_rows("sweep"), get_modification_times("sweep")
    rows = zen_cot.sweep(build_config(expected["sweep_config"]), "sweep", {"vcot.gamma": [0.3, 1]})
    assert get_modification_times("sweep") == modification_times
    assert [row["records"] for row in rows] == [row["records"] for row in stored_rows]
    assert read_result_rows("sweep") == rows
