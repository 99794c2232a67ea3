"""End-to-end runs in subprocesses: two hosts on loopback, signals, kills and a bucket."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fake_gcs import fake_gcs
from helpers import load_flat_weights, make_tiny_config, make_tiny_model, read_metrics

import zen_cot
from zen_cot.config import STAGES
from zen_cot.models import saving

FIELDS = {"mesh.fsdp": 2, "mesh.tensor": 2, "checkpoint_seconds": 0.0, "sweep.seeds": (1,)}
FIELDS |= {"max_new_tokens": 6, "evaluation.max_new_tokens": 6}


@pytest.fixture(scope="module")
def config_path(tmp_path_factory):
    """A config file that logs each problem that this host reads, each answer that it grades
    and each weight file that it writes.
    """
    directory = tmp_path_factory.mktemp("config")
    saving.save_model(make_tiny_model(), directory / "model")
    (directory / "tiny.py").write_text(f"""
import os, signal, sys
from ml_collections import ConfigDict
from zen_cot.models import saving
from zen_cot.tasks.synthetic import generator
from zen_cot.tasks.math import grader

def log_calls(function, count):
    def wrapper(*args):
        with open(os.environ.get("NOTES", os.devnull), "a") as file:
            print(function.__name__, count(*args), file=file)
        return function(*args)
    return wrapper

if "NOTES" in os.environ:
    generator.ProblemSplit.__getitem__ = log_calls(
        generator.ProblemSplit.__getitem__, lambda problems, index: int(problems.split == "train")
    )
    grader._grade_in_process = log_calls(grader._grade_in_process, lambda *pair: 1)
    saving._write_tensors = log_calls(saving._write_tensors, lambda file, arrays: file)
    saving.FILE_BYTES = 10_000
if os.environ.get("PREEMPTED_HOST") in sys.argv:
    os.kill(os.getpid(), signal.SIGTERM)

def get_config():
    return ConfigDict({make_tiny_config(directory / "model", **FIELDS).to_dict()!r})
""")
    return str(directory / "tiny.py")


@pytest.fixture
def start_hosts():
    """Starts a verb on hosts that have four devices in total, and kills them at teardown."""
    processes = []

    def start_processes(host_count, *arguments, env=(), log_prefix=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            cluster_flags = [
                f"--coordinator=127.0.0.1:{listener.getsockname()[1]}",
                f"--processes={host_count}",
            ]
        for host in range(host_count):
            host_env = {"JAX_NUM_CPU_DEVICES": str(4 // host_count), **dict(env)}
            processes.append(
                subprocess.Popen(
                    [Path(sys.executable).with_name("zen-cot"), *arguments]
                    + [*cluster_flags, f"--process_id={host}"] * (host_count > 1),
                    env=os.environ
                    | host_env
                    | ({"NOTES": f"{log_prefix}{host}"} if log_prefix else {}),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                )
            )
        return processes[-host_count:]

    yield start_processes
    for process in processes:
        process.kill()
        process.communicate()


def wait_for_exit(processes, expected_status=0):
    outputs = [process.communicate(timeout=600) for process in processes]
    for process, (_, stderr) in zip(processes, outputs, strict=True):
        assert process.returncode == expected_status, stderr
        assert "Traceback" not in stderr
    return outputs


def wait_for_first_step(processes, directory):
    while not any(file.stat().st_size for file in directory.glob("metrics.jsonl")):
        assert all(process.poll() is None for process in processes), processes[0].communicate()
        time.sleep(0.005)


def test_two_hosts_match_one_and_resume_exactly_after_kill(config_path, start_hosts, tmp_path):
    def start_run(name, **options):
        return start_hosts(
            2, "run", f"--config={config_path}", f"--workdir={tmp_path / name}", **options
        )

    single_host, uninterrupted, interrupted = (
        tmp_path / name for name in ("alone", "whole", "broken")
    )
    (first, _), (second, _) = wait_for_exit(start_run("whole", log_prefix=tmp_path / "notes"))
    assert "shortcuts" in first
    assert "shortcuts" not in second
    zen_cot.run(zen_cot.load_config(config_path), single_host)
    for stage in STAGES:
        for actual, expected in zip(
            read_metrics(uninterrupted, stage), read_metrics(single_host, stage), strict=True
        ):
            assert actual == pytest.approx(expected, rel=1e-4, abs=1e-6)
        np.testing.assert_allclose(
            load_flat_weights(uninterrupted, stage),
            load_flat_weights(single_host, stage),
            atol=1e-4,
        )
        assert len(list(uninterrupted.glob(f"{stage}/tensorboard/*"))) == 1
    call_logs = [(tmp_path / f"notes{host}").read_text() for host in range(2)]
    assert [text.count("__getitem__ 1") for text in call_logs] == [14, 14]  # Of 12 + 6 + 4 + 6.
    assert [text.count("_grade_in_process") for text in call_logs] == [14, 12]  # Of 8 + 12 + 3 + 3.
    shards = sorted(uninterrupted.glob("scratchpad/model/model-*.safetensors"))
    assert len(shards) > 2
    for host, text in enumerate(call_logs):
        assert [shard for shard in shards if str(shard) in text] == shards[host::2]

    hosts = start_run("broken")
    wait_for_first_step(hosts, interrupted / "scratchpad")
    hosts[1].send_signal(signal.SIGTERM)  # As a preemption does, to one host.
    assert all(
        "Saved at step" in stderr for _, stderr in wait_for_exit(hosts, 128 + signal.SIGTERM)
    )
    hosts = start_run("broken")
    wait_for_first_step(hosts, interrupted / "vcot")
    hosts[1].kill()
    time.sleep(1)
    hosts[0].kill()  # Otherwise it exits only after JAX's heartbeat timeout.
    hosts[0].wait()
    assert not (interrupted / "vcot/model").exists()
    wait_for_exit(start_run("broken"))
    for stage in STAGES:
        np.testing.assert_array_equal(
            load_flat_weights(interrupted, stage), load_flat_weights(uninterrupted, stage)
        )
        assert read_metrics(interrupted, stage) == read_metrics(uninterrupted, stage)
    assert (interrupted / "results.json").read_text() == (
        uninterrupted / "results.json"
    ).read_text()


def test_preemption_notice_before_training_stops_both_hosts(config_path, start_hosts, tmp_path):
    """The loop has no signal handler yet, so the notice arrives through JAX and Orbax."""
    flags = [f"--config={config_path}", f"--workdir={tmp_path}", "--config.checkpoint_seconds=999"]
    hosts = start_hosts(2, "train", *flags, env={"PREEMPTED_HOST": "--process_id=1"})
    outputs = wait_for_exit(hosts, 128 + signal.SIGTERM)
    assert all(f"\nJAX process {i} of 2\n" in f"\n{x[1]}" for i, x in enumerate(outputs))
    assert all("Saved at step 1." in stderr for _, stderr in outputs)
    assert (tmp_path / "scratchpad/checkpoints/1").exists()


def test_two_hosts_sweep_and_evaluate_in_a_bucket(config_path, start_hosts, tmp_path):
    field = "scratchpad.chain_of_thought"  # Without one, a run has a single stage.
    sweep = ["sweep", f"--config={config_path}", f"--vary={field}=false", "--workdir=gs://bucket/a"]
    (row,) = zen_cot.sweep(zen_cot.load_config(config_path), tmp_path, {field: [False]})
    model = f"gs://bucket/a/{Path(row['records']).parent}"
    options = ["--data=synthetic", "--problems=3", "--max_new_tokens=6", "--seed=1"]
    with fake_gcs() as env:
        (tables, _), _ = wait_for_exit(start_hosts(2, *sweep, env=env))
        mesh = "--mesh=fsdp=2,tensor=2"
        (stdout, _), _ = wait_for_exit(
            start_hosts(2, "evaluate", f"--model={model}", *options, mesh, env=env)
        )
        wait_for_exit(
            start_hosts(1, "export", f"--model={model}", f"--output={tmp_path}/out", env=env)
        )
    assert tables.strip() == (tmp_path / "report/tables.md").read_text().strip()
    assert json.loads(stdout)["n"] == 3
    expected = load_flat_weights((tmp_path / row["records"]).parent, "model")
    np.testing.assert_allclose(load_flat_weights(tmp_path, "out"), expected, atol=1e-4)
