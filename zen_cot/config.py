"""The fields of an experiment with their defaults, and loading, overriding and checking them."""

import copy
import difflib
import itertools
import json
import math
import os
import runpy
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, cast

from ml_collections import ConfigDict

from zen_cot.errors import InputError, get_first_line

STAGES = ("scratchpad", "prm", "vcot")
TRAINABLE_STAGES = (*STAGES, "extractor")

_CHOICES = {
    "stage": TRAINABLE_STAGES,
    "compute.dtype": ("auto", "float32", "bfloat16"),
    "compute.attention": ("auto", "plain", "splash", "fused"),
    "compute.remat": ("elementwise", "layers"),
    "importance.mode": ("answer", "resample"),
    "prm.labels": ("verifier", "importance"),
    "vcot.credit": ("equal", "importance"),
    "prm.loss": ("cross_entropy", "paper"),
    "prm.head": ("pooled", "surprisal", "plain"),
    "prm.backbone": ("fine_tuned", "frozen", "separate"),
    "chain_format": ("scratchpad", "free_form"),
    "vcot.baseline": ("value", "leave_one_out", "group_normalized", "none"),
    "vcot.advantage": ("chain", "step"),
    "vcot.kl_term": ("reward", "token"),
    "vcot.loss_normalization": ("chains", "tokens", "chain_lengths"),
    "evaluation.split": ("validation", "test"),
    "optimizer.name": ("adamw", "muon"),
}
_NON_NEGATIVE_FIELDS = (
    "checkpoint_seconds", "warmup_steps", "weight_decay", "corpus_problems",
    "policy_problems", "language_weight", "kl_weight", "evaluation.temperature", "shots",
    "lora_rank", "importance.samples", "scratchpad.steps", "prm.steps",
    "validation.interval", "validation.chains", "prompt_width", "beam_width", "logit_tokens",
    "gamma", "head_learning_rate",
    *(f"{stage}.{size}" for stage in TRAINABLE_STAGES for size in ("rows", "width")),
)  # fmt: skip
_FRACTION_FIELDS = (
    "label_fraction", "mask_rate", "blank_rate", "irrelevant_rate", "repeat_rate",
    "early_stop_rate", "slip_rate", "clip_range",
)  # fmt: skip
_NO_LORA = {"lora_rank": 0, "lora_alpha": 16.0}
_AUTOMATIC_SHAPE = {"rows": 0, "width": 0}
_PARSERS: dict[type, Callable[[str], Any]] = {
    bool: lambda text: {"true": True, "false": False}[text.lower()],
    tuple: lambda text: tuple(json.loads(f"[{text.strip('()[]').rstrip(',')}]")),
}


def optimizer(
    name: str, learning_rate: float, warmup_steps: int, weight_decay: float = 0.0
) -> dict[str, Any]:
    return {
        "name": name,
        "learning_rate": learning_rate,
        "warmup_steps": warmup_steps,
        "weight_decay": weight_decay,
        "max_gradient_norm": 1.0,
    }


def default_config() -> ConfigDict:
    """Every field, as described in docs/configs.md. The values suit a small public model."""
    return ConfigDict(
        {
            "stage": "scratchpad",
            "seed": 0,
            "shared_seed": -1,
            "model": "HuggingFaceTB/SmolLM2-135M",
            "task": "",
            "chain_format": "scratchpad",
            "prompt_template": "",
            "prompt_width": 0,
            "max_new_tokens": 256,
            "checkpoint_seconds": 300.0,
            "wandb_project": "",
            "mesh": {"data": -1, "fsdp": 1, "expert": 1, "tensor": 1},
            "compute": {
                "dtype": "auto",
                "attention": "auto",
                "remat": "elementwise",
                "logit_tokens": 0,
            },
            "data": {
                "source": "",
                "synthetic": {
                    "min_steps": 2,
                    "max_steps": 10,
                    "irrelevant_rate": 0.25,
                    "repeat_rate": 0.08,
                    "early_stop_rate": 0.04,
                    "slip_rate": 0.03,
                },
            },
            "scratchpad": {
                "steps": 140,
                "problems": 12,
                "mask_rate": 0.1,
                "blank_rate": 0.3,
                "chain_of_thought": True,
                **_NO_LORA,
                **_AUTOMATIC_SHAPE,
                "optimizer": optimizer("adamw", 2e-4, 10),
            },
            "prm": {
                "model": "",
                "backbone": "separate",
                "trunk": "",
                "data": "",
                "steps": 72,
                "corpus_problems": 8,
                "policy_problems": 1,
                "labels": "verifier",
                "head": "surprisal",
                "head_learning_rate": 0.0,
                "loss": "cross_entropy",
                "language_weight": 1.0,
                **_NO_LORA,
                **_AUTOMATIC_SHAPE,
                "optimizer": optimizer("adamw", 5e-4, 10),
            },
            "vcot": {
                "steps": 12,
                "problems": 4,
                "group_size": 8,
                "temperature": 1.0,
                "reward": "bounded",
                "gamma": 0.3,
                "credit": "equal",
                "outcome_reward": True,
                "baseline": "value",
                "advantage": "chain",
                "loss_normalization": "chains",
                "updates": 1,
                "clip_range": 0.2,
                "kl_weight": 0.0,
                "kl_term": "reward",
                "label_fraction": 0.0,
                **_NO_LORA,
                **_AUTOMATIC_SHAPE,
                "optimizer": optimizer("adamw", 2e-6, 5),
                "value_optimizer": optimizer("adamw", 2e-4, 0),
                "prm_optimizer": optimizer("adamw", 3e-5, 5),
            },
            "importance": {"mode": "resample", "samples": 8},
            "extractor": {
                "size_ratio": 4.0,
                "steps": 120,
                "problems": 16,
                **_NO_LORA,
                **_AUTOMATIC_SHAPE,
                "optimizer": optimizer("adamw", 5e-4, 10),
            },
            "validation": {"interval": 50, "problems": 128, "chains": 4},
            "evaluation": {
                "data": "",
                "split": "test",
                "problems": 2000,
                "batch_size": 64,
                "max_new_tokens": 512,
                "temperature": 1.0,
                "samples": 1,
                "beam_width": 0,
                "shots": 0,
            },
            "sweep": {"seeds": (0, 1, 2), "studies": ()},
        }
    ).lock()


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """Loads a Python file that defines `get_config`, or the one of that name in `experiments/`.

    `overrides` maps dotted fields to values, or to their text as typed on a command line.
    """
    bundled = {
        Path(file.name).stem: str(file)
        for file in resources.files("zen_cot.experiments").iterdir()
        if file.name.endswith(".py") and not file.name.startswith("_")
    }
    file = os.path.expanduser(name)  # noqa: PTH111
    path = file if Path(file).is_file() else bundled.get(name)
    if path is None:
        raise InputError(
            f"config {name!r} is neither a file nor one of {', '.join(sorted(bundled))}"
        )
    try:
        config = ConfigDict(runpy.run_path(path)["get_config"]()).lock()
    except Exception as error:
        raise InputError(
            f"config {name}: {type(error).__name__}: {get_first_line(error)}"
        ) from error
    return with_overrides(config, overrides or {})


def with_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Returns a validated copy of `config` with `overrides` applied."""
    config, fields = copy.deepcopy(config), dict(flatten_fields(config.to_dict()))
    for field, value in overrides.items():
        _check_known(field, fields)
        field_type = type(fields[field])
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        try:
            parsed = (
                _PARSERS.get(field_type, field_type)(value) if isinstance(value, str) else value
            )
            config.update_from_flattened_dict({field: parsed})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"config field {field} takes {field_type.__name__}, not {value!r}"
            ) from error
    check_config(config, like=config)
    return config


def grid(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Returns a sweep's points: every combination of the fields' values."""
    return [dict(zip(values, point, strict=True)) for point in itertools.product(*values.values())]


def check_config(config: ConfigDict, like: ConfigDict) -> None:
    """Raises InputError if a value is out of range, or the fields differ from those of `like`."""
    if missing_sections := sorted(set(like) - set(config)):
        raise InputError(
            f"this config is not for this verb: it lacks {', '.join(missing_sections)}"
        )
    fields, known_fields = (dict(flatten_fields(tree.to_dict())) for tree in (config, like))
    if missing_fields := [field for field in known_fields if field not in fields]:
        raise InputError(
            f"the config lacks {', '.join(missing_fields)}: start from default_config()"
        )
    for field, value in fields.items():
        _check_known(field, known_fields)
        if expected := _describe_valid_values(field, value):
            raise InputError(
                f"config field {field} is {json.dumps(value, default=str)}; it must be {expected}"
            )


def check_dtype(dtype: str, choices: Sequence[str] = _CHOICES["compute.dtype"]) -> None:
    if dtype not in choices:
        raise InputError(f"dtype is {dtype}; it must be one of {', '.join(choices)}")


def flatten_fields(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten_fields(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _check_known(field: str, fields: Mapping[str, Any]) -> None:
    if field not in fields:
        close_matches = difflib.get_close_matches(field, fields, n=1)
        raise InputError(
            f"unknown config field {field}"
            + (f"; did you mean {close_matches[0]}?" if close_matches else "")
        )


def _is_study(study: Any) -> bool:
    match study:
        case [str(), [*points]] | [str(), [*points], int()]:
            return all(isinstance(point, Mapping) for point in points)
    return False


def _describe_valid_values(field: str, value: Any) -> str | None:
    for suffix, choices in _CHOICES.items():
        if field.endswith(suffix) and value not in choices:
            return "one of " + ", ".join(choices)
    if not isinstance(value, str | tuple | int | float):
        return "text, a number or a tuple"
    if field == "sweep.studies" and not all(map(_is_study, cast(tuple, value))):
        return "a tuple of (name, points) or (name, points, how many seeds)"
    if isinstance(value, str | bool | tuple) or field.startswith("mesh."):
        return None
    if field == "seed":
        return None if 0 <= value < 2**32 else "from 0 to 2**32 - 1"
    if field == "shared_seed":
        return None if -1 <= value < 2**32 else "from 0 to 2**32 - 1, or -1"
    if field.endswith(_FRACTION_FIELDS):
        return None if 0 <= value <= 1 else "from 0 to 1"
    if field.endswith(_NON_NEGATIVE_FIELDS):
        return None if 0 <= value < math.inf else "0 or more"
    return None if 0 < value < math.inf else "above 0"
