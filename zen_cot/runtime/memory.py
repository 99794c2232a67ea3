"""Returns the compiler's freed memory to the operating system."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def trim_heap_after_compilations() -> Iterator[None]:
    """glibc keeps what the compiler has freed: 0.7 GiB for a 30-layer sampler.

    Arrays are mapped separately from that heap, so they would never reuse it.
    """
    is_glibc = platform.libc_ver()[0] == "glibc"

    def trim_heap(event: str, duration_secs: float, **_: str | int) -> None:
        if is_glibc and event == "/jax/core/compile/backend_compile_duration" and duration_secs > 1:
            ctypes.CDLL(None).malloc_trim(0)

    jax.monitoring.register_event_duration_secs_listener(trim_heap)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(trim_heap)
