"""Times each job on zen_cot and on its peers, one after the other, each in a separate process.

make bench DATA=DIRECTORY JOBS=vcot_step,sample_32
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from absl import flags
from works import JOBS, Work, WorkBuilder

from zen_cot.launch import cli, script

TRL_PYTHON = flags.DEFINE_string("trl_python", ".venv-trl/bin/python", "A Python with TRL.")
TUNIX_PYTHON = flags.DEFINE_string("tunix_python", ".venv-tunix/bin/python", "A Python with Tunix.")
DATA = flags.DEFINE_string(
    "data", "", "A directory with gsm8k/, math/ and prm800k/. By default, they are downloaded."
)
JOB_NAMES = flags.DEFINE_list("jobs", [], f"Any of {', '.join(JOBS)}. By default, all.")
PEERS = flags.DEFINE_bool("peers", True, "Whether to time the peers too.")
STEPS = flags.DEFINE_integer("steps", 1, "VCoT steps to time.", lower_bound=1)
OUTPUT = flags.DEFINE_string("output", "runs/bench/results.json", "The JSON file to update.")


def run_side(side: str, work: Work) -> dict[str, Any]:
    python = {"zen": sys.executable, "trl": TRL_PYTHON.value, "tunix": TUNIX_PYTHON.value}[side]
    command = [python, str(Path(__file__).with_name(f"{side}_side.py"))]
    # The peers get huge pages too.
    environment = cli.HUGE_PAGES | dict(os.environ) | {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
        assert process.stdin and process.stdout
        process.stdin.write(json.dumps(work).encode())
        process.stdin.close()
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: {work['job']} failed on the {side} side")
    result = json.loads(output)
    return result | {
        "rate": result["units"] / result["seconds"],
        "peak_gb": usage.ru_maxrss / 2**20,
    }


def compare(name: str, unit: str, work: Work, peers: dict[str, str]) -> None:
    runs = {label: run_side(side, work) for label, side in ({"zen_cot": "zen"} | peers).items()}
    output = Path(OUTPUT.value)
    output.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(output.read_bytes()) if output.exists() else {}
    results[name] = {label: run["rate"] for label, run in runs.items()}
    results.setdefault("runs", {})[name] = runs
    output.write_text(json.dumps(results, indent=2) + "\n")
    print(f"{name}, in {unit} per second")
    for label, run in runs.items():
        share = run.get("share_of_matrix_rate")
        print(
            f"  {label:13}{run['rate']:9.2f} ({runs['zen_cot']['rate'] / run['rate']:.2f}x), "
            f"compile {run['compile_seconds']:.0f} s, peak {run['peak_gb']:.1f} GiB"
            + (f", {share:.0%} of the matrix rate" if share else ""),
            flush=True,
        )


def main(_: dict[str, str]) -> None:
    if unknown := set(JOB_NAMES.value) - set(JOBS):
        sys.exit(f"error: unknown job {', '.join(unknown)}")
    works = WorkBuilder(DATA.value, STEPS.value)
    for name in JOB_NAMES.value or JOBS:
        build_work, unit, peers = JOBS[name]
        compare(name, unit, build_work(works), peers if PEERS.value else {})


if __name__ == "__main__":
    script.run_script(main)
