"""A timer that excludes JAX's compile time, so that no work is repeated as a warm-up."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable, Iterator

import jax

COMPILE_EVENTS = {
    "/jax/core/compile/jaxpr_trace_duration",
    "/jax/core/compile/jaxpr_to_mlir_module_duration",
    "/jax/core/compile/backend_compile_duration",
}


@dataclasses.dataclass
class Clock:
    """Set when the block exits. The two fields sum to its wall time."""

    seconds: float = math.nan
    compile_seconds: float = math.nan


def compute_union_length(spans: Iterable[tuple[float, float]]) -> float:
    """Returns the time covered by any span. A sum would count a nested trace twice."""
    length, max_end = 0.0, -math.inf
    for start, end in sorted(spans):
        length += max(0.0, end - max(start, max_end))
        max_end = max(max_end, end)
    return length


def wait_for_live_arrays() -> None:
    for array in jax.live_arrays():
        # Another thread may have donated it since.
        with contextlib.suppress(RuntimeError):
            array.block_until_ready()


@contextlib.contextmanager
def measure_time() -> Iterator[Clock]:
    """Times a block, with tracing, lowering and compiling counted separately."""
    clock = Clock()
    spans: list[tuple[float, float]] = []
    start_times: list[float] = []

    def record_start(event: str, value: float, **_: str | int) -> None:
        if event in COMPILE_EVENTS:
            # Asynchronous work that overlaps a compile would otherwise be excluded too.
            if not start_times:
                wait_for_live_arrays()
            start_times.append(time.time())

    def record_span(event: str, start_time: float, end_time: float, **_: str | int) -> None:
        if event in COMPILE_EVENTS and start_times:
            spans.append((start_times.pop(), end_time))

    wait_for_live_arrays()
    jax.monitoring.register_scalar_listener(record_start)
    jax.monitoring.register_event_time_span_listener(record_span)
    start = time.time()  # JAX's spans use this clock.
    try:
        yield clock
        wait_for_live_arrays()
    finally:
        # Tunix clears every listener when its training ends.
        with contextlib.suppress(AssertionError, ValueError):
            jax.monitoring.unregister_scalar_listener(record_start)
        with contextlib.suppress(AssertionError, ValueError):
            jax.monitoring.unregister_event_time_span_listener(record_span)
    clock.compile_seconds = compute_union_length(spans)
    clock.seconds = time.time() - start - clock.compile_seconds
