"""Signals, full disks, corrupt checkpoints, raised step counts and overlong examples."""

import asyncio
import functools
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import pytest
from helpers import (
    flatten_arrays,
    load_flat_weights,
    make_tiny_config,
    read_metrics,
    run_cli,
    write_rows,
)
from orbax.checkpoint._src.path import async_path

import zen_cot
from zen_cot import InputError
from zen_cot.config import STAGES
from zen_cot.errors import Stopped
from zen_cot.stages.scratchpad import ScratchpadStage
from zen_cot.training import checkpoints, loop


def inject_at_step(monkeypatch, trigger_step, action):
    def make_batch(stage, step, params, original=ScratchpadStage.make_batch):
        if step == trigger_step:
            action()
        return original(stage, step, params)

    monkeypatch.setattr(ScratchpadStage, "make_batch", make_batch)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_resume_matches(finished_workdir, base_model_directory, directory):
    zen_cot.train(make_tiny_config(base_model_directory), directory)
    np.testing.assert_array_equal(
        load_flat_weights(directory, "scratchpad"),
        load_flat_weights(finished_workdir, "scratchpad"),
    )
    assert read_metrics(directory, "scratchpad") == read_metrics(finished_workdir, "scratchpad")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_before_exit(
    base_model_directory, finished_workdir, tmp_path, monkeypatch, signal_number
):
    handler = signal.getsignal(signal_number)
    inject_at_step(monkeypatch, 1, lambda: os.kill(os.getpid(), signal_number))
    with pytest.raises(Stopped, match="Saved at step 2"):
        zen_cot.train(make_tiny_config(base_model_directory), tmp_path)
    assert signal.getsignal(signal_number) == handler
    assert_resume_matches(finished_workdir, base_model_directory, tmp_path)


@pytest.mark.parametrize(
    ("max_file_bytes", "message"), [(20_000, "step 3 was not saved"), (1, "training stopped")]
)
def test_full_disk_preserves_previous_checkpoint(
    base_model_directory, finished_workdir, tmp_path, monkeypatch, max_file_bytes, message
):
    monkeypatch.setattr(loop, "tqdm", functools.partial(loop.tqdm, file=io.StringIO()))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size():
        wait_until((tmp_path / "scratchpad/checkpoints/2").exists)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))

    inject_at_step(monkeypatch, 2, limit_file_size)
    try:
        with pytest.raises(InputError, match=rf"{message}.* step 2 is whole.*too large"):
            zen_cot.train(make_tiny_config(base_model_directory, checkpoint_seconds=0.0), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        monkeypatch.undo()
    assert_resume_matches(finished_workdir, base_model_directory, tmp_path)


def test_training_continues_while_a_checkpoint_is_written(
    base_model_directory, finished_workdir, tmp_path, monkeypatch
):
    """The save of step 1 cannot commit until step 2 has donated the saved arrays' buffers."""
    directory, is_step_2_done = tmp_path / "scratchpad", threading.Event()
    was_committed_early = []

    def save_checkpoint(checkpointer, step, states, original=checkpoints.save_checkpoint):
        if step == 2:
            jax.block_until_ready(states)
            was_committed_early.append((directory / "checkpoints/1").exists())
            is_step_2_done.set()
        original(checkpointer, step, states)

    async def rename_when_released(*args, original=async_path.rename):
        await asyncio.to_thread(is_step_2_done.wait, 30)
        await original(*args)

    monkeypatch.setattr(checkpoints, "KEPT_COUNT", 3)
    monkeypatch.setattr(checkpoints, "save_checkpoint", save_checkpoint)
    monkeypatch.setattr(async_path, "rename", rename_when_released)
    zen_cot.train(make_tiny_config(base_model_directory, checkpoint_seconds=0.0), tmp_path)
    assert was_committed_early == [False]
    for name in ("model", "checkpoints/2", "checkpoints/3"):
        shutil.rmtree(directory / name)
    assert_resume_matches(finished_workdir, base_model_directory, tmp_path)


def test_non_finite_step_is_skipped_and_counted(
    base_model_directory, tmp_path, monkeypatch, caplog
):
    params_by_step = []

    def make_batch(stage, step, params, original=ScratchpadStage.make_batch):
        params_by_step.append(flatten_arrays(params))
        batch = original(stage, step, params)
        if step == 1:
            batch.packs["policy"][0].microbatches[0].fields["weight"][:] = np.inf
        return batch

    monkeypatch.setattr(ScratchpadStage, "make_batch", make_batch)
    zen_cot.train(make_tiny_config(base_model_directory), tmp_path)
    assert (params_by_step[0] != params_by_step[1]).any()
    np.testing.assert_array_equal(params_by_step[1], params_by_step[2])
    assert (
        np.isfinite(final_params := load_flat_weights(tmp_path, "scratchpad")).all()
        and (final_params != params_by_step[2]).any()
    )
    assert [row.get("not_finite") for row in read_metrics(tmp_path, "scratchpad")] == [
        None,
        1,
        None,
    ]
    assert "at step 2, so its gradient was not applied" in caplog.text


def find_largest_file(directory):
    return max((x for x in directory.rglob("*") if x.is_file()), key=lambda x: x.stat().st_size)


def flip_one_bit(directory):
    content = bytearray((file := find_largest_file(directory)).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    "corrupt",
    [
        flip_one_bit,
        lambda directory: os.truncate(find_largest_file(directory), 100),
        lambda directory: [x.write_bytes(b"") for x in directory.rglob("*") if x.is_file()],
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_corrupt_checkpoint_falls_back_to_previous(
    base_model_directory, finished_workdir, tmp_path, caplog, corrupt
):
    shutil.copytree(finished_workdir / "scratchpad", tmp_path / "scratchpad")
    shutil.rmtree(tmp_path / "scratchpad/model")
    corrupt(tmp_path / "scratchpad/checkpoints/3")
    assert_resume_matches(finished_workdir, base_model_directory, tmp_path)
    assert "step 3 is damaged" in caplog.text
    assert "Resuming from step 2" in caplog.text


def test_raising_steps_resumes_and_archives_outdated_stages(
    base_model_directory, finished_workdir, tmp_path
):
    shutil.copytree(finished_workdir, tmp_path, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"scratchpad\.steps was 3, is 2"):
        zen_cot.run(make_tiny_config(base_model_directory, **{"scratchpad.steps": 2}), tmp_path)
    zen_cot.run(make_tiny_config(base_model_directory, **{"prm.steps": 4}), tmp_path)
    assert read_metrics(tmp_path, "prm")[:3] == read_metrics(finished_workdir, "prm")
    assert len(read_metrics(tmp_path, "prm")) == 4
    assert read_metrics(tmp_path, "vcot") != read_metrics(finished_workdir, "vcot")
    (outdated,) = tmp_path.glob("vcot.outdated-*")
    np.testing.assert_array_equal(
        load_flat_weights(tmp_path, outdated.name), load_flat_weights(finished_workdir, "vcot")
    )
    assert zen_cot.load_prm(tmp_path / "prm/model-at-step-3")
    recorded = json.loads((tmp_path / "vcot/settings.json").read_text())
    assert (recorded["format_version"], recorded["config"]["prm"]["steps"]) == (2, 4)
    assert recorded["packages"]["numpy"] == np.__version__


def test_long_examples_are_counted_and_resume_at_epoch_boundary_is_exact(
    base_model_directory, tmp_path, monkeypatch, caplog
):
    texts = ["Ava has 5 pens. " * 600, *(f"What is {n}?" for n in range(3))]
    rows = [
        {"problem": x, "steps": ["5."], "labels": [1], "answer": 5, "split": "train"} for x in texts
    ]
    rows += [{"problem": x, "answer": 1, "split": x} for x in ("validation", "test")]
    fields = {"data.source": write_rows(tmp_path / "rows.jsonl", rows), "checkpoint_seconds": 0.0}
    fields |= {"prm.corpus_problems": 4, "prm.policy_problems": 0, "vcot.steps": 2}
    config = make_tiny_config(base_model_directory, **fields)
    zen_cot.run(config, tmp_path / "whole")
    counts = [sum(row["too_long"] for row in read_metrics(tmp_path / "whole", x)) for x in STAGES]
    assert counts == [3, 3, 1]
    assert "Left out 1 of a batch's 4 examples" in caplog.text

    inject_at_step(monkeypatch, 0, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Stopped):
        zen_cot.train(config, tmp_path / "broken")
    zen_cot.train(config, tmp_path / "broken")
    assert read_metrics(tmp_path / "broken", "scratchpad") == read_metrics(
        tmp_path / "whole", "scratchpad"
    )


def test_unreachable_hub_gives_one_line_error(tmp_path):
    closed_port_env = {"HF_ENDPOINT": "http://127.0.0.1:1", "HF_HOME": str(tmp_path)}
    result = run_cli("solve", "--model=no/model", "--problem=x", env=os.environ | closed_port_env)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "no/model is not a folder, and the hub did not give it" in result.stderr


@pytest.mark.parametrize("verb", ["solve", "importance"])
def test_overlong_rows_are_reported_before_inference(base_model_directory, tmp_path, verb):
    row = {"problem": "Ava has 5 pens. " * 300, "steps": ["5."], "answer": 5}  # It fits.
    rows = [row] * 600 + [row | {"problem": "x" * 3000}, row | {"problem": "x" * 10_000_000}]
    result = run_cli(
        verb, f"--model={base_model_directory}", f"--input={write_rows(tmp_path / 'a.jsonl', rows)}"
    )
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert "a.jsonl, line 601 is too long for the model's 2048 positions" in result.stderr
    assert "so are 1 more" in result.stderr


def test_sigint_in_gc_callback_stops_the_command():
    code = """
import gc, signal, time, zen_cot.launch.script
def main(_):
    gc.callbacks.append(lambda *_: (gc.callbacks.clear(), signal.raise_signal(signal.SIGINT)))
    gc.collect()
    for _ in range(1000):
        time.sleep(0.01)
zen_cot.launch.script.run_script(main)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "")


def test_out_of_memory_gives_one_line_error():
    code = "import jax.numpy as j, zen_cot.launch.script as s; s.run_script(lambda _:j.ones(2**46))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert result.stderr.splitlines()[-1].startswith("error: out of memory")
