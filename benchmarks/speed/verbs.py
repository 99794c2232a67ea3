"""Times the verbs on an input and on one ten times its size, as commands and from Python.

A command's time includes starting, loading and compiling, with the compilation cache in its current
state. The Python calls run in sequence in this process, and share that cache. Needs GNU time.

python benchmarks/speed/verbs.py --run=runs/quickstart --gsm8k=DIRECTORY
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

import zen_cot
from zen_cot.data import rows
from zen_cot.launch import cli, script

RUN = flags.DEFINE_string("run", None, "A finished quickstart.", required=True)
GSM8K = flags.DEFINE_string("gsm8k", None, "Has GSM8K's train.jsonl.", required=True)
VERBS = flags.DEFINE_list("verbs", [], "By default, all.")


def iter_jobs(
    scale: int, scratch: Path
) -> Iterator[tuple[str, int, dict[str, Any], dict[str, Any]]]:
    """Yields each verb, its input size, its flags, and its function's arguments."""
    run = RUN.value
    gsm8k_rows = list(rows.read_rows(Path(GSM8K.value, "train.jsonl")))
    texts = [
        {"problem": x["question"], "steps": x["answer"].split("\n")[:-1]}
        | dict.fromkeys(("output", "solution", "answer"), x["answer"])
        for x in gsm8k_rows
    ]
    problems = zen_cot.load_problems("synthetic", 400 * scale)
    chains = [
        {"problem": p.text, "steps": list(p.solution.steps), "answer": p.answer} for p in problems
    ]

    def make_row_job(verb: str, input_rows: list[Any], **options: str) -> Any:
        path = scratch / f"{verb}.jsonl"
        path.write_text(rows.format_jsonl(input_rows))
        return verb, len(input_rows), {"input": path, **options}, {"rows": input_rows, **options}

    yield make_row_job("grade", texts[: 700 * scale])
    yield make_row_job("extract", texts[: 700 * scale])
    yield make_row_job("verify", texts[: 200 * scale])
    yield make_row_job("score", chains, prm=run)
    yield make_row_job("importance", chains[: 100 * scale], model=run)
    verb, size, flag_values, arguments = make_row_job("label", chains[: 4 * scale], model=run)
    yield (
        verb,
        size,
        flag_values | {"methods": "monte_carlo"},
        arguments | {"methods": ["monte_carlo"]},
    )
    verb, size, flag_values, _ = make_row_job("solve", chains[: 100 * scale], model=run)
    yield verb, size, flag_values, {"model": run, "problems": problems[:size]}
    options = {"data": "synthetic", "model": run, "problems": 100 * scale, "max_new_tokens": 128}
    yield "evaluate", 100 * scale, options, options
    source = scratch / "grade.jsonl"
    yield (
        "prepare",
        700 * scale,
        {"input": source, "output": scratch / "a"},
        {"sources": str(source), "output": scratch / "b"},
    )
    config = zen_cot.load_config("quickstart", {"scratchpad.steps": 8 * scale})
    flag_values = {
        "config": "quickstart",
        "config.scratchpad.steps": 8 * scale,
        "workdir": scratch / "c",
    }
    yield "train", 8 * scale, flag_values, {"config": config, "workdir": scratch / "d"}
    name, tpu = {1: ("zen_7b", "v5p-32"), 10: ("zen_72b", "v5p-256")}[scale]
    yield (
        "plan",
        7 * scale,
        {"config": name, "tpu": tpu},
        {"config": zen_cot.load_config(name), "tpu": tpu},
    )
    if scale == 1:
        yield "report", 1, {"workdir": run}, {"workdir": run}
        yield (
            "export",
            1,
            {"model": run, "output": scratch / "e"},
            {"model": run, "output": scratch / "f"},
        )


def time_command(*arguments: str) -> tuple[float, float]:
    """Returns seconds and peak GiB. A direct child would inherit this process's peak RSS."""
    program = Path(sys.executable).with_name("zen-cot")
    start = time.perf_counter()
    process = subprocess.run(
        ["time", "-f", "\n%M", program, *arguments],
        capture_output=True,
        check="--help" not in arguments,
    )
    return time.perf_counter() - start, int(process.stderr.split()[-1]) / 2**20


def main(_: dict[str, str]) -> None:
    print(f"slowest --help: {max(time_command(verb, '--help')[0] for verb in cli.VERBS):.2f} s")
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            for verb, size, flag_values, arguments in iter_jobs(scale, Path(scratch)):
                if VERBS.value and verb not in VERBS.value:
                    continue
                seconds, peak_gib = time_command(
                    verb, *(f"--{name}={x}" for name, x in flag_values.items())
                )
                start = time.perf_counter()
                getattr(zen_cot, verb)(**arguments)
                python_seconds = time.perf_counter() - start
                print(
                    f"{verb:11}{size:6}: command {seconds:5.1f} s, {peak_gib:.2f} GiB; "
                    f"Python {python_seconds:5.1f} s",
                    flush=True,
                )


if __name__ == "__main__":
    script.run_script(main)
