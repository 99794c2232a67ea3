"""The shell scripts that run on a worker. All user input is quoted with `shlex`."""

import shlex
from collections.abc import Sequence

from zen_cot.cloud.gcloud import ARCHIVE

PYTHON_VERSION = "3.14"  # As in .python-version.
_PREAMBLE = ("set -e", "mkdir -p ~/zen-cot", "cd ~/zen-cot")
_CREATE_ENVIRONMENT = (
    "python3 -m pip --version >/dev/null 2>&1"
    " || { sudo -n apt-get -qq update; sudo -n apt-get -qq install python3-pip; }",
    # The images' own Python may be too old. The latest uv can download another.
    "python3 -m pip install --quiet --upgrade --target=tools uv",
    f"tools/bin/uv venv --quiet --clear --python={PYTHON_VERSION} venv",
)
_REQUIRE_JOB = "test -e pid || { echo no job has run here >&2; exit 1; }"
_FOLLOW_LOG = "tail -n 200 -f --pid=$(cat pid) log"

FOLLOW_LOG_SCRIPT = "; ".join([*_PREAMBLE, _REQUIRE_JOB, _FOLLOW_LOG])
# JAX numbers its processes by their chips' positions, so any worker may have process 0. The job
# logs its index once it has joined the others. If it ends before that, each worker shows why.
FOLLOW_PRIMARY_LOG_SCRIPT = "; ".join(
    [
        *_PREAMBLE,
        _REQUIRE_JOB,
        'find_process() { tail -c +$(($(cat log_offset) + 1)) log | grep -q "^JAX process $1"; }',
        "until find_process || flock -n lock true; do sleep 1; done",
        "if find_process '[1-9]'; then exit; fi",
        _FOLLOW_LOG,
    ]
)
# Compute Engine runs it as root at a preemption, and waits up to 30 seconds for it. It must have no
# comma, which would end the value in gcloud's --metadata.
SHUTDOWN_SCRIPT = (
    "#!/bin/sh\n"
    "for directory in /home/*/zen-cot; do "
    'flock -n "$directory/lock" true || kill -s TERM "$(cat "$directory/job_pid")"; '
    'flock -w 25 "$directory/lock" true; '
    "done"
)
# KILL, because jax.distributed treats TERM as a preemption notice and continues.
STOP_JOB_SCRIPT = "; ".join(
    [*_PREAMBLE, "flock -n lock true || kill -s KILL -- -$(cat pid)", "flock -w 60 lock true"]
)


def build_install_script(package: str, use_constraints: bool) -> str:
    """`package` is the uploaded wheel's name, or empty for an uploaded checkout."""
    constraints = ["--constraint=source/constraints.txt"] if use_constraints else []
    options = ["--python=venv", "--reinstall-package=zen-cot", *constraints]
    marker = f"venv/python-{PYTHON_VERSION}"
    return _build_extract_script(
        "source",
        # The marker names the version, so that an environment of another Python is replaced.
        f"test -e {marker} || {{ {'; '.join(_CREATE_ENVIRONMENT)}; touch {marker}; }}",
        "tools/bin/uv pip install --quiet "
        + shlex.join([*options, f"./source/{package}".removesuffix("/") + "[tpu]"]),
    )


def build_start_script(arguments: Sequence[str]) -> str:
    wrapper = '"$@" & echo $! >job_pid; wait $!; echo "exit status $?"'
    job = ["sh", "-c", wrapper, "sh", "venv/bin/zen-cot", *arguments]
    return _build_extract_script(
        "job",
        ". job/env",
        "rm job/env",
        "test -x venv/bin/zen-cot || { echo run zen-cot tpu setup first >&2; exit 1; }",
        "test ! -d job/code || cp -R job/code/. .",
        "touch log",
        "wc -c <log >log_offset",
        # With its own session and none of ssh's streams, the job outlives the connection.
        f"PYTHONUNBUFFERED=1 nohup setsid {shlex.join(job)} </dev/null >>log 2>&1 & echo $! >pid",
    )


def _build_extract_script(directory: str, *steps: str) -> str:
    """Returns a script that takes the lock, extracts `ARCHIVE` to `directory`, and runs `steps`."""
    return "; ".join(
        [
            *_PREAMBLE,
            f'trap "rm -f ~/{ARCHIVE}" EXIT',
            "exec 9>lock",  # A job inherits the lock, and holds it until it ends.
            "flock -n 9 || { echo a job is running: see zen-cot tpu stop >&2; exit 1; }",
            f"rm -rf {directory}",
            f"mkdir {directory}",
            f"tar -xmf ~/{ARCHIVE} -C {directory}",
            *steps,
        ]
    )
