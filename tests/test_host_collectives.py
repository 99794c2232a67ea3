"""`hosts.gather_from_hosts` with a mock all-gather, in which each host is a thread."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

from zen_cot.errors import InputError, TrainingError, UserCodeError
from zen_cot.runtime import hosts


def gather_on_mock_hosts(monkeypatch, functions):
    """Returns one finished future per host. Host `i` gathers `functions[i]`."""
    host_count, local = len(functions), threading.local()
    chunks, barrier = [None] * host_count, threading.Barrier(host_count, timeout=30)

    def all_gather(chunk):
        chunks[local.index] = chunk
        barrier.wait()
        gathered = np.stack(chunks)
        barrier.wait()
        return gathered

    def run_host(index):
        local.index = index
        return hosts.gather_from_hosts(functions[index])

    monkeypatch.setattr(jax, "process_count", lambda: host_count)
    monkeypatch.setattr(multihost_utils, "process_allgather", all_gather)
    with ThreadPoolExecutor(host_count) as executor:
        return [executor.submit(run_host, index) for index in range(host_count)]


def test_every_host_receives_values_of_any_length(monkeypatch):
    long_text = "line\n" * 30_000
    futures = gather_on_mock_hosts(monkeypatch, [lambda: 7, lambda: long_text])
    assert [future.result() for future in futures] == [[7, long_text]] * 2


@pytest.mark.parametrize("failing_host", [0, 2])
@pytest.mark.parametrize(
    ("raised_type", "expected_type"),
    [
        (UserCodeError, UserCodeError),
        (TrainingError, TrainingError),
        (InputError, InputError),
        (FileNotFoundError, InputError),
    ],
)
def test_every_host_raises_the_same_class(monkeypatch, failing_host, raised_type, expected_type):
    def raise_error():
        raise raised_type("the cause")

    functions = [raise_error if index == failing_host else lambda: 1 for index in range(3)]
    errors = [future.exception() for future in gather_on_mock_hosts(monkeypatch, functions)]
    assert [(type(error), str(error)) for error in errors] == [(expected_type, "the cause")] * 3
