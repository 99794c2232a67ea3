"""RoPE's frequencies, and the types of scaling that config.json can specify for them.

The shape suffix F is half the head size. A scaling divides each frequency by a divisor between 1
and its `factor`, and `compute_unscaled_weights` returns the weight of the undivided frequency.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from zen_cot.errors import InputError

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class LinearRope(NamedTuple):
    factor: float

    def compute_unscaled_weights(self, frequencies_F: np.ndarray, theta: float) -> np.ndarray:
        return np.zeros_like(frequencies_F)


class Llama3Rope(NamedTuple):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int

    def compute_unscaled_weights(self, frequencies_F: np.ndarray, theta: float) -> np.ndarray:
        cycles_F = self.original_max_position_embeddings * frequencies_F / (2 * np.pi)
        return np.interp(cycles_F, [self.low_freq_factor, self.high_freq_factor], [0, 1])


class YarnRope(NamedTuple):
    """Peng et al. 2023."""

    factor: float
    original_max_position_embeddings: int
    attention_factor: float  # Multiplies the queries and the keys.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True

    def compute_unscaled_weights(self, frequencies_F: np.ndarray, theta: float) -> np.ndarray:
        # The fractional indices of the frequencies with `beta` cycles in the original length.
        count, length = len(frequencies_F), self.original_max_position_embeddings
        start, stop = (
            count * math.log(length / (2 * math.pi * beta), theta)
            for beta in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, stop = math.floor(start), math.ceil(stop)
        start, stop = max(start, 0), min(stop, 2 * count - 1)
        return 1 - np.clip((np.arange(count) - start) / (stop - start or 1e-3), 0, 1)


RopeScaling = LinearRope | Llama3Rope | YarnRope
_SCALING_TYPES: dict[str, type[RopeScaling]] = {
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
}


def compute_frequencies(head_dim: int, theta: float, scaling: RopeScaling | None) -> np.ndarray:
    frequencies_F = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    if scaling:
        weights_F = scaling.compute_unscaled_weights(frequencies_F, theta)
        frequencies_F *= weights_F + (1 - weights_F) / scaling.factor
    return frequencies_F.astype(np.float32)


def parse_scaling(parameters: Mapping[str, Any], settings: Mapping[str, Any]) -> RopeScaling | None:
    """`parameters` is `rope_scaling` or `rope_parameters`, and `settings` is all of config.json."""
    fields = {key: x for key, x in parameters.items() if x is not None and key != "rope_theta"}
    rope_type = fields.pop("rope_type", fields.pop("type", "default"))
    if fields.get("partial_rotary_factor") == 1:
        del fields["partial_rotary_factor"]
    if rope_type == "default" and not fields:
        return None
    if not (scaling_type := _SCALING_TYPES.get(rope_type)):
        raise InputError(
            f"rope_type={rope_type!r} with rope_scaling or rope_parameters {fields} "
            "is not supported"
        )
    if _ORIGINAL_LENGTH in scaling_type._fields:
        nested_length = fields.get(_ORIGINAL_LENGTH, settings.get("max_position_embeddings"))
        fields[_ORIGINAL_LENGTH] = settings.get(_ORIGINAL_LENGTH, nested_length)
    for key, value in fields.items():
        if not (isinstance(value, int | float) and value >= 0):
            raise InputError(f"{key}={value!r} of rope_type={rope_type!r} must be a number >= 0")
    if not fields.get("factor"):
        raise InputError(f"rope_type={rope_type!r} requires a positive factor")
    if scaling_type is YarnRope:
        fields.setdefault("attention_factor", _pop_attention_factor(fields))
    required_keys = set(scaling_type._fields) - set(scaling_type._field_defaults)
    if missing_keys := required_keys - set(fields):
        raise InputError(f"rope_type={rope_type!r} requires {min(missing_keys)}")
    if unknown_keys := set(fields) - set(scaling_type._fields):
        raise InputError(f"{min(unknown_keys)} of rope_type={rope_type!r} is not supported")
    return scaling_type(**fields)


def format_scaling(scaling: RopeScaling | None) -> dict[str, Any] | None:
    """Returns the value of `rope_scaling` in config.json."""
    for rope_type, scaling_type in _SCALING_TYPES.items():
        if isinstance(scaling, scaling_type):
            return {"rope_type": rope_type, **scaling._asdict()}
    return None


def _pop_attention_factor(fields: dict[str, Any]) -> float:
    """Removes `mscale` and `mscale_all_dim`, and returns YaRN's default `attention_factor`."""
    slope = 0.1 * math.log(max(fields["factor"], 1))
    mscale, mscale_all_dim = fields.pop("mscale", 0), fields.pop("mscale_all_dim", 0)
    if mscale and mscale_all_dim:
        return (1 + slope * mscale) / (1 + slope * mscale_all_dim)
    return 1 + slope
