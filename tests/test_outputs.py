"""Row commands never destroy data, and resume only the job that was interrupted."""

import dataclasses
import gzip
import json
import os
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import make_tiny_model, run_cli, write_rows

from zen_cot import InputError
from zen_cot.launch import outputs
from zen_cot.launch import rows as row_commands

ROWS = [{"problem": f"q{n}", "steps": ["1 + 1 = 2"]} for n in range(4)]


@pytest.fixture(autouse=True)
def input_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "in.jsonl", ROWS)


@pytest.fixture
def run_job(monkeypatch):
    """Runs a job that tags each row, and that fails at the third row if `fails` is set."""

    def run(tag, source="in.jsonl", output="out.jsonl", models=(), fails=False):
        def tag_rows(batch):
            if fails and batch[0]["problem"] == "q2":
                raise KeyboardInterrupt
            return [{"tag": tag} for _ in batch]

        values = types.SimpleNamespace(
            input=source, output=output, get_flags_for_module=lambda _: []
        )
        monkeypatch.setattr(row_commands, "flags", types.SimpleNamespace(FLAGS=values))
        job = row_commands.Job(tag_rows, models, has_length_limit=False)
        row_commands.run_job(len, lambda: job, chunk_size=2)

    return run


def read_tags():
    return [json.loads(line)["tag"] for line in Path("out.jsonl").read_text().splitlines()]


def test_output_may_not_be_the_input(monkeypatch):
    Path("symbolic.jsonl").symlink_to("in.jsonl")
    Path("hard.jsonl").hardlink_to("in.jsonl")
    with Path("in.jsonl").open("a+") as file:
        monkeypatch.setattr(sys, "stdin", file)
        monkeypatch.setattr(sys, "stdout", file)
        for source in ("in.jsonl", "-"):
            for output in ("./in.jsonl", "symbolic.jsonl", "hard.jsonl", None):
                with pytest.raises(InputError, match="is the input file"):
                    outputs.check_output(source, output)


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("locked.jsonl", "read-only"),
        ("a.CSV", "not written as .csv"),
        ("a.parquet", "not written as .parquet"),
        ("a.tsv.gz", "not written as .tsv"),
        ("a.jsonl.zst", "not written as .zst"),
        ("gs://bucket/a.jsonl", "local path"),
    ],
)
def test_unusable_output_is_rejected(run_job, output, cause):
    Path("locked.jsonl").touch(0o444)
    with pytest.raises(InputError, match=cause):
        run_job("a", output=output)
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "locked.jsonl"]


def test_output_suffix_selects_format(run_job):
    for name in ("out.jsonl", "out.jsonl.gz", "out.json", "out.json.gz"):
        run_job("a", output=name)
    assert gzip.decompress(Path("out.jsonl.gz").read_bytes()) == Path("out.jsonl").read_bytes()
    assert gzip.decompress(Path("out.json.gz").read_bytes()) == Path("out.json").read_bytes()
    assert json.loads(Path("out.json").read_text()) == [{"tag": "a"}] * 4
    assert len(list(Path().iterdir())) == 5


def test_command_expands_home_directory(tmp_path):
    environment = os.environ | {"HOME": str(tmp_path)}
    run_cli("verify", "--input=~/in.jsonl", "--output=~/new/out.jsonl", env=environment, check=True)
    assert len(Path("new/out.jsonl").read_text().splitlines()) == 4


def test_job_resumes_with_equivalent_paths(run_job):
    with pytest.raises(KeyboardInterrupt):
        run_job("first", fails=True)
    run_job("second", "./in.jsonl", "./out.jsonl")
    assert read_tags() == ["first", "first", "second", "second"]


def test_job_restarts_after_code_change(run_job, tmp_path, monkeypatch):
    monkeypatch.setattr(row_commands.zen_cot, "__file__", str(tmp_path / "__init__.py"))
    Path("grader.py").write_text("version = 1")
    with pytest.raises(KeyboardInterrupt):
        run_job("first", fails=True)
    Path("grader.py").write_text("version = 2")
    run_job("second")
    assert read_tags() == ["second"] * 4


def test_job_resumes_only_with_same_model(run_job):
    model = make_tiny_model()
    with pytest.raises(KeyboardInterrupt):
        run_job("first", models=[model, None], fails=True)
    run_job("second", models=[replace_weights(model), None])
    assert read_tags() == ["second"] * 4
    run_job("third", models=[model, None])
    assert read_tags() == ["first", "first", "third", "third"]


def replace_weights(model):
    return dataclasses.replace(
        model, params=jax.tree.map(lambda x: np.asarray(x) + 1, model.params)
    )
