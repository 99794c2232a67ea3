"""Checks a new machine: its mesh, its attention kernels, the three stages, a resume, and its speed.

make accelerator-check

It downloads nothing. On a TPU, it needs a slice of one host.
"""

import multiprocessing
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from zen_cot.config import STAGES
from zen_cot.errors import get_first_line
from zen_cot.launch import script

_SCRATCHPAD_STEPS = 12
_FIELDS = {
    "compute.dtype": "auto",
    "checkpoint_seconds": 0,
    "data.synthetic.max_steps": 3,
    "max_new_tokens": 16,
    "prm.trunk": "",
    "prm.corpus_problems": 2,
    "prm.steps": 2,
    "scratchpad.optimizer.name": "adamw",
    "scratchpad.problems": 4,
    "scratchpad.steps": _SCRATCHPAD_STEPS,
    "vcot.baseline": "none",
    "vcot.group_size": 2,
    "vcot.problems": 2,
    "vcot.reward": "sum",  # It gives a random model's text a gradient.
    "vcot.steps": 2,
    "evaluation.batch_size": 4,
    "evaluation.max_new_tokens": 16,
    "evaluation.problems": 4,
    **{f"{stage}.rows": 1 for stage in STAGES},
}
# A resumed run's distance from an uninterrupted one, over that one's distance from the start. It is
# 0 on a CPU, but a GPU's reductions need not be deterministic.
_RESUME_TOLERANCE = 0.05

Results = Iterator[tuple[bool, str]]


def call_in_new_process(function_name: str, *args: Any) -> Any:
    """Only one process can hold a TPU, so this one never starts JAX."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_call_device_function, function_name, *args).result()


def check_training() -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        base, reference, killed = (Path(scratch, name) for name in ("base", "reference", "killed"))
        mesh = call_in_new_process("save_small_model", base)
        fields = _FIELDS | {"model": base} | {f"mesh.{axis}": size for axis, size in mesh.items()}
        flags = ["--config=quickstart", *(f"--config.{name}={x}" for name, x in fields.items())]

        def start_verb(verb: str, workdir: Path) -> subprocess.Popen[bytes]:
            command = [str(Path(sys.executable).with_name("zen-cot")), verb, f"--workdir={workdir}"]
            with Path(scratch, "log").open("wb") as log:
                return subprocess.Popen([*command, *flags], stdout=log, stderr=log)

        def run_verb(verb: str, workdir: Path) -> None:
            if status := start_verb(verb, workdir).wait():
                sys.stderr.write(Path(scratch, "log").read_text()[-3000:])
                raise RuntimeError(f"zen-cot {verb} exited with status {status}")

        run_verb("run", reference)
        step_size = _measure_distance(reference / "vcot/model", reference / "scratchpad/model")
        yield step_size > 0, "three stages and an evaluation, with automatic dtype and attention"

        process = start_verb("train", killed)
        while process.poll() is None and not any(killed.glob("*/checkpoints/*[0-9]")):
            time.sleep(0.01)
        process.kill()
        process.wait()
        saved_step = max(int(x.name) for x in killed.glob("*/checkpoints/*[0-9]"))
        metrics_file = killed / "scratchpad/metrics.jsonl"
        saved_metrics = metrics_file.read_text().splitlines()[:saved_step]
        run_verb("train", killed)
        # A restart from step 0 would have logged other times.
        has_resumed = metrics_file.read_text().splitlines()[:saved_step] == saved_metrics
        expected = reference / "scratchpad/model"
        error = _measure_distance(killed / "scratchpad/model", expected)
        error /= _measure_distance(base, expected)
        yield (
            has_resumed and saved_step < _SCRATCHPAD_STEPS and error < _RESUME_TOLERANCE,
            f"SIGKILL and resume at step {saved_step} of {_SCRATCHPAD_STEPS}: "
            f"{f'{error:.2%} from' if error else 'identical to'} an uninterrupted run",
        )


def main(_: dict[str, str]) -> None:
    checks: dict[str, Callable[[], Results]] = {
        "mesh": lambda: call_in_new_process("check_mesh"),
        "kernels": lambda: call_in_new_process("check_kernels"),
        "training": check_training,
        "speed": lambda: call_in_new_process("check_speed"),
    }
    start_time, failure_count = time.monotonic(), 0
    for name, run_check in checks.items():
        for passed, description in _catch_errors(name, run_check):
            failure_count += not passed
            elapsed = time.monotonic() - start_time
            print(f"{elapsed:4.0f} s  {'ok  ' if passed else 'FAIL'}  {description}", flush=True)
    if failure_count:
        sys.exit(f"error: {failure_count} check(s) failed")


def _catch_errors(name: str, run_check: Callable[[], Results]) -> Results:
    try:
        yield from run_check()
    except Exception as error:  # The other checks may show the cause.
        traceback.print_exception(error)
        yield False, f"{name}: {type(error).__name__}: {get_first_line(error)}"


def _call_device_function(name: str, *args: Any) -> Any:
    import device_checks

    result = getattr(device_checks, name)(*args)
    return list(result) if isinstance(result, Iterator) else result


def _measure_distance(first_directory: Path, second_directory: Path) -> float:
    first, second = (
        safetensors.numpy.load_file(directory / "model.safetensors")
        for directory in (first_directory, second_directory)
    )
    return float(np.sqrt(sum(np.square(first[name] - second[name]).sum() for name in first)))


if __name__ == "__main__":
    script.run_script(main)
