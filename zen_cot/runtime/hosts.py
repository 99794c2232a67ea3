"""Collective operations on Python values, for runs with one process per host.

Every host runs the same program, and must call these functions in the same order.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from zen_cot.errors import InputError, TrainingError, UserCodeError

_CHUNK_BYTES = 1 << 16  # A fixed size, so that the all-gather is compiled once.
# Errors that keep their class on every host. Subclasses precede their base class.
_ERROR_TYPES = (UserCodeError, TrainingError, InputError)


def is_primary_host() -> bool:
    return jax.process_index() == 0


def gather_from_hosts(compute_value: Callable[[], Any]) -> list[Any]:
    """Returns each host's `compute_value()`, which must be JSON-serializable.

    If it raises InputError or OSError on any host, all hosts raise the lowest such host's error:
    as UserCodeError or TrainingError if it is one, and otherwise as InputError.
    """
    if jax.process_count() == 1:
        return [compute_value()]
    try:
        local_message = {"value": compute_value()}
    except (InputError, OSError) as error:
        error_type = next((cls for cls in _ERROR_TYPES if isinstance(error, cls)), InputError)
        local_message = {"error": str(error), "error_type": _ERROR_TYPES.index(error_type)}
    messages = _all_gather_json(local_message)
    for message in messages:
        if "error" in message:
            raise _ERROR_TYPES[message["error_type"]](message["error"])
    return [message["value"] for message in messages]


def map_across_hosts[T](
    function: Callable[[Sequence[T]], Sequence[Any]], items: Sequence[T]
) -> list[Any]:
    """Returns `function(items)`, with `items` divided round-robin among the hosts.

    Results are sent as JSON, so tuples may become lists.
    """
    local_slice = slice(jax.process_index(), None, jax.process_count())
    results_by_host = gather_from_hosts(lambda: function(items[local_slice]))
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*results_by_host))
    return list(interleaved)[: len(items)]


def run_on_primary_host(function: Callable[..., object], *args: Any) -> None:
    """Calls `function(*args)` on host 0, while the other hosts wait."""

    def run_if_primary() -> None:
        if is_primary_host():
            function(*args)

    gather_from_hosts(run_if_primary)


def fetch_array(x: jax.Array, index: int | None = None) -> np.ndarray:
    """Copies `x`, or `x[index]`, to the memory of every host."""
    return np.asarray(gather_array(x, index))


def gather_array(x: jax.Array, index: int | None = None) -> Any:
    """Returns `x`, or `x[index]`, as an array that any one host can pass to `np.asarray`.

    Across hosts it stays in device memory, so that only a host that needs it copies it.
    """
    if len(x.sharding.device_set) == 1:
        return np.asarray(x)[... if index is None else index]
    if x.is_fully_addressable and index is None:
        return np.asarray(x)
    replicated = jax.NamedSharding(x.sharding.mesh, jax.P())  # type: ignore[attr-defined]
    gathered = jax.jit(_select_slice, out_shardings=replicated)(x, index)
    # Without the wait, a host that copies nothing would allocate many results at once.
    return np.asarray(gathered) if x.is_fully_addressable else gathered.block_until_ready()


def _all_gather_json(value: Any) -> list[Any]:
    """Sends `value` as a newline-terminated JSON text, in chunks padded with spaces."""
    unsent = json.dumps(value).encode() + b"\n"
    received = [b""] * jax.process_count()
    while not all(b"\n" in text for text in received):
        local_chunk = unsent[:_CHUNK_BYTES].ljust(_CHUNK_BYTES)
        unsent = unsent[_CHUNK_BYTES:]
        with jax.set_mesh(None):
            chunks = multihost_utils.process_allgather(np.frombuffer(local_chunk, np.uint8))
        received = [text + chunk.tobytes() for text, chunk in zip(received, chunks, strict=True)]
    return [json.loads(text) for text in received]


def _select_slice(x: jax.Array, index: jax.Array | None) -> jax.Array:
    return x if index is None else x[index]
