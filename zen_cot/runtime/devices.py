"""The properties of a device that automatic settings depend on."""

from typing import NamedTuple

import jax


class Device(NamedTuple):
    platform: str  # "cpu", "gpu" or "tpu".
    memory_bytes: int = 0  # Of an accelerator.
    has_fast_bfloat16: bool = False


def describe_local_device() -> Device:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return Device("cpu")
    # NVIDIA's GPUs multiply bfloat16 from Ampere on, whose compute capability is 8.0.
    is_old_gpu = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    # In whole GiB, so that a small difference between hosts or restarts changes no shape.
    memory_bytes = device.memory_stats()["bytes_limit"] >> 30 << 30
    return Device(device.platform, memory_bytes, not is_old_gpu)
