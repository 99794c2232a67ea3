"""Merges a PEFT LoRA adapter that is stored with a checkpoint into its base weights."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from zen_cot.errors import InputError
from zen_cot.models.hugging_face import weight_files
from zen_cot.models.hugging_face.hf_weights import LazyTensors, remove_name_prefix
from zen_cot.runtime import storage

_DIRECTORIES = ("", "lora_adapter/")  # PEFT's layout, and verl's.
CONFIG_FILES = tuple(f"{directory}adapter_config.json" for directory in _DIRECTORIES)
WEIGHT_FILES = tuple(f"{directory}adapter_model.safetensors" for directory in _DIRECTORIES)

# Any other setting must be unset. These are implemented, or do not affect the merged weights.
_ACCEPTED_SETTINGS = """
    r lora_alpha use_rslora target_modules exclude_modules layers_to_transform layers_pattern
    task_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    lora_dropout megatron_core qalora_group_size eva_config runtime_config
""".split()
_ACCEPTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # Other initializations, such as PiSSA, also modify the base weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_FACTOR_NAME = re.compile(r"(layers\..+)\.lora_([AB])\.weight")


@dataclasses.dataclass(frozen=True)
class _AdaptedMatrix:
    """The `weight_files.Tensor` `base + scale * b @ a`."""

    base: weight_files.Tensor
    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def __getitem__(self, rows: slice) -> "_AdaptedMatrix":
        return dataclasses.replace(self, base=self.base[rows], b=self.b[rows])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.base, np.float32) + self.scale * (self.b @ self.a)


def check_has_base_model(directory: Path) -> None:
    """Rejects a directory that holds an adapter without the model that it adapts."""
    if (directory / "config.json").exists() or not (config_file := _find_config_file(directory)):
        return
    base_model = storage.read_json(config_file).get("base_model_name_or_path")
    raise InputError(
        f"{config_file} describes a PEFT adapter, but {directory} has no base model; copy the "
        f"files of base_model_name_or_path={base_model!r} into it, or merge the adapter"
    )


def merge_adapter(directory: Path, base_tensors: LazyTensors) -> LazyTensors:
    """Yields `base_tensors`, with `directory`'s adapter, if it has one, added in float32."""
    if not (config_file := _find_config_file(directory)):
        yield from base_tensors
        return
    rank, scale = _read_rank_and_scale(config_file)
    factors = _read_factors(config_file.parent / WEIGHT_FILES[0])
    for name, tensor in base_tensors:
        if pair := factors.pop(remove_name_prefix(name), None):
            expected_shapes = {"A": (rank, tensor.shape[-1]), "B": (tensor.shape[0], rank)}
            if {key: factor.shape for key, factor in pair.items()} != expected_shapes:
                raise InputError(
                    f"the adapter's factors for {name} do not have the shapes for r={rank}"
                )
            tensor = _AdaptedMatrix(tensor, pair["A"], pair["B"], scale)
        yield name, tensor
    if factors:
        raise InputError(f"the adapter targets {next(iter(factors))}, which is not a base weight")


def _find_config_file(directory: Path) -> Path | None:
    files = [directory / name for name in CONFIG_FILES if (directory / name).exists()]
    if len(files) > 1:
        raise InputError(f"found two adapters, {' and '.join(CONFIG_FILES)}; remove one")
    return files[0] if files else None


def _read_rank_and_scale(config_file: Path) -> tuple[int, float]:
    settings = storage.read_json(config_file)
    for name, value in settings.items():
        if value and name not in _ACCEPTED_SETTINGS and value not in _ACCEPTED_VALUES.get(name, ()):
            raise InputError(f"{config_file.name}: {name}={value!r} is not supported")
    rank, alpha = settings.get("r", 8), settings.get("lora_alpha", 8)  # PEFT's defaults.
    # verl's model merger writes lora_alpha=0, which would discard the adapter.
    for name, value in (("r", rank), ("lora_alpha", alpha)):
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise InputError(
                f"{config_file.name}: {name}={value!r} must be positive, as used in training"
            )
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _read_factors(file: Path) -> dict[str, dict[str, np.ndarray]]:
    """Returns the factors "A" and "B" by the name of the weight that they adapt."""
    if not file.exists():
        raise InputError(f"{file.name} is missing; pickled weights are never read")
    factors: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in weight_files.read_tensors([file]):
        decoder_name = remove_name_prefix(name.removeprefix("base_model."))
        if not (match := _FACTOR_NAME.fullmatch(decoder_name)):
            raise InputError(f"{name} in {file.name} is not a LoRA factor of a decoder layer")
        factors.setdefault(f"{match[1]}.weight", {})[match[2]] = tensor.astype(np.float32)
    return factors
