"""Starts, reuses and stops the algebra worker processes, and reports their failures."""

import atexit
import collections
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

TIMEOUT_SECONDS = 3.0
LIMIT_EXIT_CODE = 75  # The worker exceeded its memory or recursion limit.

# Imports this copy of zen_cot without leaving its parent directory on sys.path.
_BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv[1]); import zen_cot; del sys.path[0]; "
    "from zen_cot.tasks.math import algebra_worker; "
    "algebra_worker.serve_requests(float(sys.argv[2]))"
)
# GMP and FLINT abort when an allocation fails, where Python integers raise MemoryError.
_WORKER_ENVIRONMENT = {"SYMPY_GROUND_TYPES": "python", "MPMATH_NOGMPY": "1"}


class _Worker:
    def __init__(self) -> None:
        self.stderr = tempfile.TemporaryFile()  # noqa: SIM115
        package_parent = Path(__file__).parents[3]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOTSTRAP, package_parent, str(TIMEOUT_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.stderr,
            env=os.environ | _WORKER_ENVIRONMENT,
            start_new_session=True,  # Ctrl-C in a notebook must not reach the worker.
        )
        if not self.send_request(None):
            raise self.collect_error("did not start")

    def send_request(self, request: tuple[str, str] | None) -> bytes:
        """Returns the response line, or b"" if the worker exited. None only awaits readiness."""
        assert self.process.stdin and self.process.stdout
        if request:
            # Not propagated: the command line treats BrokenPipeError as a closed standard output.
            with contextlib.suppress(BrokenPipeError):
                self.process.stdin.write(json.dumps(request).encode() + b"\n")
                self.process.stdin.flush()
        return self.process.stdout.readline()

    def collect_error(self, event: str) -> ChildProcessError:
        """Closes an exited worker. The error has its status and the last line of its stderr."""
        code = self.process.wait()
        self.stderr.seek(0)
        last_line = self.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
        self.close_files()
        cause = f"signal {-code}" if code < 0 else f"exit status {code}: {last_line}"
        return ChildProcessError(f"the grader's algebra worker {event} ({cause})")

    def close_files(self) -> None:
        for file in filter(None, (self.process.stdin, self.process.stdout, self.stderr)):
            with contextlib.suppress(BrokenPipeError):
                file.close()


_idle_workers: collections.deque[_Worker] = collections.deque()


def compare_in_worker(answer: str, gold: str) -> bool | None:
    """Returns whether `answer` equals `gold`, or None if the comparison exceeded a limit."""
    worker = _acquire_worker()
    if response := worker.send_request((answer, gold)):
        _idle_workers.append(worker)
        return bool(json.loads(response))
    error = worker.collect_error("failed")
    if worker.process.returncode in (-signal.SIGPROF, LIMIT_EXIT_CODE):
        return None
    raise error


def ensure_idle_worker() -> None:
    _idle_workers.append(_acquire_worker())


def _acquire_worker() -> _Worker:
    """A worker that exited while idle lost no request, so it is replaced without an error."""
    with contextlib.suppress(IndexError):
        while (worker := _idle_workers.pop()).process.poll() is not None:
            worker.close_files()
        return worker
    return _Worker()


@atexit.register
def stop_workers() -> None:
    while _idle_workers:
        worker = _idle_workers.pop()
        worker.process.kill()
        worker.process.wait()
        worker.close_files()


def _discard_inherited_workers() -> None:
    """A forked child that shared its parent's pipes would read the parent's responses."""
    while _idle_workers:
        worker = _idle_workers.pop()
        worker.process.returncode = 0  # The parent reaps it.
        worker.close_files()


os.register_at_fork(after_in_child=_discard_inherited_workers)
