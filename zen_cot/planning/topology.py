"""Stand-ins for a TPU slice's devices, on which JAX's own code arranges the mesh."""

import dataclasses
import itertools

from zen_cot.cloud.slices import Slice


@dataclasses.dataclass(frozen=True)
class StandInDevice:
    """The attributes of `jax.Device` that `mesh_utils` and `sharding.arrange_devices` read."""

    id: int
    process_index: int
    platform: str
    device_kind: str
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0  # JAX presents the two cores of a v4 or v5p chip as one device.
    slice_index: int = 0


def list_devices(hardware: Slice) -> list[StandInDevice]:
    """Returns one device per chip. Each host of a multi-host slice has a 2x2x1 block of them."""
    width, height, depth = (*hardware.topology, 1)[:3]
    coordinates = [(x, y, z) for z, y, x in itertools.product(*map(range, (depth, height, width)))]
    if hardware.host_count > 1:
        coordinates.sort(key=lambda xyz: (xyz[2], xyz[1] // 2, xyz[0] // 2))
    device_kind = hardware.generation.device_kind
    return [
        StandInDevice(index, index // hardware.chips_per_host, "tpu", device_kind, xyz)
        for index, xyz in enumerate(coordinates)
    ]
