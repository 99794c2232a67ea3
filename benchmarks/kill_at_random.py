"""Kills each stage, a sweep and a labelling job repeatedly, and compares the outputs with an
uninterrupted run's, byte for byte. Every step saves a checkpoint, so many kills interrupt a save.

python benchmarks/kill_at_random.py --scratch=DIRECTORY
"""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from absl import flags

import zen_cot
from zen_cot.config import STAGES
from zen_cot.data import rows
from zen_cot.launch import script

SCRATCH = flags.DEFINE_string("scratch", None, "A new scratch directory.", required=True)
KILLS = flags.DEFINE_integer("kills", 20, "Kills for each job.")
SEED = flags.DEFINE_integer("seed", 0, "The seed for the kill times.")

_FIELDS = {
    "model": "embedded:prm_trunk",
    "checkpoint_seconds": 0,
    "max_new_tokens": 24,
    "evaluation.max_new_tokens": 24,
    "evaluation.problems": 16,
    "evaluation.batch_size": 16,
    "prm.corpus_problems": 2,
    "scratchpad.problems": 2,
    "scratchpad.optimizer.name": "adamw",
    "vcot.problems": 2,
    "vcot.group_size": 2,
    "vcot.reward": "sum",
    "vcot.baseline": "value",
    "sweep.seeds": 0,
}


def iter_jobs(chains: Path) -> Iterator[tuple[str, list[str]]]:
    """Yields each job's directory name and command. {} is a placeholder for the directory."""

    def format_flags(steps: int) -> list[str]:
        fields = _FIELDS | {f"{stage}.steps": steps for stage in STAGES}
        return ["--config=quickstart", *(f"--config.{name}={x}" for name, x in fields.items())]

    train_flags, sweep_flags = format_flags(3 * KILLS.value), format_flags(KILLS.value)
    for stage in STAGES:
        yield "run", ["train", *train_flags, f"--config.stage={stage}", "--workdir={}"]
    yield "sweep", ["sweep", *sweep_flags, "--vary=vcot.gamma=0,1", "--workdir={}"]
    yield "labels", ["label", f"--input={chains}", "--output={}/labels.jsonl"]


def start_process(command: list[str], directory: Path) -> subprocess.Popen[bytes]:
    directory.mkdir(parents=True, exist_ok=True)
    arguments = [argument.replace("{}", str(directory)) for argument in command]
    with (directory.parent / "log").open("ab") as log:
        program = Path(sys.executable).with_name("zen-cot")
        return subprocess.Popen([program, *arguments], stdout=log, stderr=log)


def read_progress(directory: Path) -> set[object]:
    """Returns a set that gains an item with each checkpoint and each chunk of labels."""
    patterns = ("*/checkpoints/*[0-9]", "seed0/*/checkpoints/*[0-9]")
    saved: set[object] = {path for pattern in patterns for path in directory.glob(pattern)}
    return saved | {file.stat().st_size for file in directory.glob("labels*.partial")} - {0}


def read_outputs(directory: Path) -> dict[Path, bytes]:
    patterns = ("model/*", "results.json", "test-*.jsonl", "labels.jsonl")
    return {
        x.relative_to(directory): x.read_bytes() for name in patterns for x in directory.rglob(name)
    }


def main(_: dict[str, str]) -> None:
    scratch, rng = Path(SCRATCH.value), random.Random(SEED.value)
    scratch.mkdir(parents=True)
    problems = zen_cot.load_problems("synthetic", 10_000) * 4
    chains = [{"problem": p.text, "steps": list(p.solution.steps)} for p in problems]
    (scratch / "chains.jsonl").write_text(rows.format_jsonl(chains))
    for name, command in iter_jobs(scratch / "chains.jsonl"):
        reference_directory = scratch / "reference" / name
        killed_directory = scratch / "killed" / name
        kill_count = mid_save_count = 0
        while kill_count < KILLS.value:
            process = start_process(command, killed_directory)
            initial_progress = read_progress(killed_directory)
            # One kill in five comes during start-up; the others, soon after some progress.
            deadline = time.monotonic() + (rng.uniform(0, 3) if rng.random() < 0.2 else 600)
            while process.poll() is None and time.monotonic() < deadline:
                if read_progress(killed_directory) - initial_progress:
                    deadline = min(deadline, time.monotonic() + rng.uniform(0, 0.3))
                time.sleep(0.02)
            process.kill()
            if process.wait() >= 0:
                break
            kill_count += 1
            mid_save_count += any(killed_directory.rglob("*checkpoint-tmp*"))
        statuses = [
            start_process(command, directory).wait()
            for directory in (killed_directory, reference_directory)
        ]
        expected = read_outputs(reference_directory)
        if any(statuses) or not expected or read_outputs(killed_directory) != expected:
            sys.exit(f"error: {command[0]} differs from the uninterrupted run; see {scratch}")
        job = next((x.partition("=")[2] for x in command if ".stage=" in x), command[0])
        print(
            f"{job}: identical after {kill_count} kills, {mid_save_count} during a save", flush=True
        )


if __name__ == "__main__":
    script.run_script(main)
