"""Parses a TPU slice's name into its hardware, following Google's page for each generation."""

import itertools
import math
import re
from typing import NamedTuple

from zen_cot.errors import InputError

BOOT_DISK_GIB = 100  # Of a VM of the Cloud TPU API, and the launcher's default elsewhere.


class Generation(NamedTuple):
    name: str
    device_kind: str  # As JAX reports it.
    hbm_gib: int  # Per chip.
    host_gb_per_chip: int  # A VM's memory is proportional to its chips.
    runtime: str  # For the Cloud TPU API.
    # Only a 3D torus has one. Its slice names count TensorCores, two per chip.
    max_torus_size: int = 0


class Slice(NamedTuple):
    name: str  # The value of gcloud's --accelerator-type.
    generation: Generation
    topology: tuple[int, ...]  # The chips along each physical axis.

    @property
    def topology_name(self) -> str:
        return "x".join(map(str, self.topology))

    @property
    def chip_count(self) -> int:
        return math.prod(self.topology)

    @property
    def chips_per_host(self) -> int:
        """Up to eight chips of a 2D slice share a VM. Otherwise a VM has four."""
        return self.chip_count if len(self.topology) == 2 and self.chip_count <= 8 else 4

    @property
    def host_count(self) -> int:
        """The number of VMs, each of which runs one process."""
        return self.chip_count // self.chips_per_host

    @property
    def host_memory_bytes(self) -> int:
        return self.chips_per_host * self.generation.host_gb_per_chip * 10**9


GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", "TPU v4", 32, 100, "tpu-ubuntu2204-base", max_torus_size=8192),
        Generation("v5e", "TPU v5 lite", 16, 48, "v2-alpha-tpuv5-lite"),
        Generation("v5p", "TPU v5", 95, 112, "v2-alpha-tpuv5", max_torus_size=12288),
        Generation("v6e", "TPU v6 lite", 32, 176, "v2-alpha-tpuv6e"),
    )
}
_2D_TOPOLOGIES = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_PARTIAL_CUBES = {8: (2, 2, 1), 16: (2, 2, 2), 32: (2, 2, 4), 64: (2, 4, 4)}
_CUBE_SIZE = 128  # The TensorCores of 4x4x4 chips.


def parse_slice(text: str) -> Slice:
    match = re.fullmatch(r"(v4|v5e|v5p|v6e)-([0-9]{1,9})", text.replace("v5litepod-", "v5e-"))
    if not match:
        raise InputError(f"TPU {text!r} is not v4-N, v5e-N, v5litepod-N, v5p-N or v6e-N")
    generation, size = GENERATIONS[match[1]], int(match[2])
    topologies: dict[int, tuple[int, ...]] = {math.prod(x): x for x in _2D_TOPOLOGIES}
    larger_sizes = ""
    if max_size := generation.max_torus_size:
        topologies = dict(_PARTIAL_CUBES)
        larger_sizes = f", or a multiple of {_CUBE_SIZE} up to {max_size}"
    if 0 < size <= max_size and size % _CUBE_SIZE == 0:
        topology = _arrange_cubes(size // _CUBE_SIZE)
    elif size in topologies:
        topology = topologies[size]
    else:
        sizes = ", ".join(map(str, topologies))
        raise InputError(f"TPU {text!r} has no valid size; use one of {sizes}{larger_sizes}")
    return Slice(f"{generation.name}-{size}".replace("v5e", "v5litepod"), generation, topology)


def _arrange_cubes(cube_count: int) -> tuple[int, ...]:
    """Returns the most compact topology of `cube_count` cubes of 4x4x4 chips."""
    divisors = [size for size in range(1, cube_count + 1) if cube_count % size == 0]
    shapes = itertools.combinations_with_replacement(divisors, 3)
    shape = min((shape for shape in shapes if math.prod(shape) == cube_count), key=sum)
    return tuple(4 * size for size in shape)
