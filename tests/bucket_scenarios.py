"""Scenarios in a faulty bucket, which test_buckets.py runs as `bucket_scenarios.py NAME...`.

The clients read their endpoints once per process, so they are imported after the fake has started.
"""

import asyncio
import contextlib
import os
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from fake_gcs import FAULTS, RandomFaults, fake_gcs

from zen_cot import InputError
from zen_cot.runtime import storage

fault_choosers = [lambda method, url: None]


@contextlib.contextmanager
def inject_faults(choose_fault):
    fault_choosers.append(choose_fault)
    try:
        yield choose_fault
    finally:
        fault_choosers.pop()


def inject_outage(url_part=""):
    return inject_faults(lambda method, url: 503 if url_part in url else None)


def shorten_client_delays():
    import aiohttp
    import fsspec
    import gcsfs.retry

    os.environ["TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS"] = "1"
    fsspec.config.conf["gcs"] = {"requests_timeout": aiohttp.ClientTimeout(sock_read=0.2)}
    gcsfs.retry.asyncio = types.SimpleNamespace(sleep=lambda seconds: asyncio.sleep(0.001))


def set_renewal_seconds(seconds):
    return mock.patch("zen_cot.runtime.buckets.RENEWAL_SECONDS", seconds)


def write_files(directory, contents):
    for name, text in contents.items():
        storage.write_file(directory / name, text)


def read_files(directory):
    files = [file for pattern in ("*", "*/*", "*/*/*") for file in directory.glob(pattern)]
    return {str(x.relative_to(directory)): x.read_text() for x in files if not x.is_dir()}


def check_outage_raises_os_error(root):
    storage.write_file(root / "a/b", "text")
    operations = [(root / "a/b").read_bytes, (root / "a").is_dir, (root / "a").exists]
    operations += [lambda: list(root.glob("a/*")), lambda: storage.write_file(root / "c", "")]
    for operation in operations:
        with inject_outage(), pytest.raises(OSError, match="Service Unavailable, 503"):
            operation()


def check_move_replaces_destination(root):
    write_files(root / "best", {"a": "old", "stale": "old"})
    contents = {"a": "new", "b/c": "new", "d": "new"}
    write_files(root / "best.partial", contents)
    with inject_outage("best.partial/d"), pytest.raises(OSError):
        storage.move_entry(root / "best.partial", root / "best")
    assert read_files(root / "best") == {"a": "new", "b/c": "new"}
    with inject_faults(lambda method, url: "response timeout" if "moveTo" in url else None):
        storage.move_entry(root / "best.partial", root / "best")
    assert read_files(root) == {f"best/{name}": text for name, text in contents.items()}


def check_lock_rejects_second_run(root):
    with set_renewal_seconds(0.5), storage.lock_directory(root):
        with pytest.raises(InputError, match="another run"), storage.lock_directory(root):
            pass
        assert (root / ".lock").exists()
    assert not (root / ".lock").exists()


def check_lock_admits_one_waiter(root):
    """Four waiters find the same expired lease, as after a kill."""
    storage.write_file(root / ".lock", "of a killed run")
    holders, holder_counts, barrier = set(), [], threading.Barrier(4)

    def hold_lock(index):
        barrier.wait()
        with storage.lock_directory(root, wait=True):
            holders.add(index)
            storage.write_file(root / str(index), "")
            time.sleep(0.2)
            holder_counts.append(len(holders))
            holders.remove(index)

    with (
        set_renewal_seconds(0.75),
        inject_faults(RandomFaults(0.15, seed=0)) as faults,
        ThreadPoolExecutor(4) as executor,
    ):
        list(executor.map(hold_lock, range(4)))
    assert holder_counts == [1] * 4
    assert set(faults.counts) == set(FAULTS)


def check_run_stops_writing_after_losing_its_lock(root):
    with set_renewal_seconds(0.05), storage.lock_directory(root):
        with inject_outage():
            time.sleep(0.3)
        storage.write_file(root / "file", "after an outage")  # No other run has taken the lock.
        storage.resolve_path(root / ".lock").write_text("of another run")
        time.sleep(0.3)
        with pytest.raises(InputError, match="another run took it"):
            storage.write_file(root / "file", "too late")
    assert read_files(root) == {"file": "after an outage", ".lock": "of another run"}


def check_checkpoints_survive_faults(root):
    import jax.numpy as jnp
    from orbax.checkpoint._src.serialization import tensorstore_utils

    from zen_cot.models import workdirs
    from zen_cot.training import checkpoints

    retries = {"max_retries": 4, "initial_delay": "1ms", "max_delay": "2ms"}
    tensorstore_utils._DEFAULT_OCDBT_TS_CONTEXT["gcs_request_retries"] = retries

    def make_state(step):
        return {"weights": jnp.arange(64.0) * step}

    def save_steps(*steps):
        with checkpoints.open_checkpoints(root / "checkpoints") as checkpointer:
            for step in steps:
                checkpoints.save_checkpoint(checkpointer, step, make_state(step))

    def restore_step():
        with checkpoints.open_checkpoints(root / "checkpoints") as checkpointer:
            step, state = checkpoints.restore_checkpoint(checkpointer, make_state(0))
        assert (state["weights"] == make_state(step)["weights"]).all()
        return step

    with inject_faults(RandomFaults(0.1, seed=0)) as faults:
        save_steps(1, 2, 3)
        assert restore_step() == 3
    assert set(faults.counts) == set(FAULTS)

    # An outage of the commit file, of the metadata, or of the arrays is no damage.
    for url_part in ("/3/commit_success", "/3/state/_METADATA", "/3/state/manifest", "/3/"):
        expected_error = pytest.raises((InputError, OSError), match=r"unreachable|request failed")
        with inject_outage(url_part), expected_error:
            restore_step()
    with (
        inject_outage("/4/state/ocdbt"),
        pytest.raises(InputError, match="step 4 was not saved, and the checkpoint of step 3 is"),
    ):
        save_steps(4)
    assert (root / "checkpoints/4").exists()
    assert sorted(workdirs.list_checkpoint_steps(root)) == [2, 3]
    assert restore_step() == 3


if __name__ == "__main__":
    with fake_gcs(lambda *request: fault_choosers[-1](*request)) as env:
        os.environ.update(env)
        shorten_client_delays()
        for scenario in sys.argv[1:]:
            globals()[scenario](storage.resolve_path(f"gs://bucket/{scenario}"))
