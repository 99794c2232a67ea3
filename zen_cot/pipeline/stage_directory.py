"""A stage's directory: what its weights were made from, and when they may be reused."""

import contextlib
import hashlib
import os
import platform
import re
from collections.abc import Collection, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from zen_cot import user_code
from zen_cot.config import flatten_fields
from zen_cot.errors import InputError
from zen_cot.models import saving, workdirs
from zen_cot.runtime import hosts, storage
from zen_cot.tasks import registry

FORMAT_VERSION = 2

_PACKAGES = "zen-cot jax jaxlib flax optax orbax-checkpoint numpy tokenizers sympy".split()
_POLICY = ("model", "prompt_template", "chain_format", "compute.dtype")
_SHARED = ("seed", *_POLICY, "data.synthetic.", "scratchpad.")
_SAMPLING = ("task", "max_new_tokens", "vcot.problems", "vcot.group_size", "vcot.temperature")
# The fields that shape each stage's weights, by prefix.
_DEPENDS_ON = {
    "pretrain": ("seed", "steps", "problems", "optimizer.", "corpus.", "decoder."),
    "extractor": ("seed", "model", "compute.dtype", "data.synthetic.", "extractor."),
    "base": _POLICY,
    "scratchpad": _SHARED,
    "prm": (*_SHARED, *_SAMPLING, "prm."),
    "vcot": (*_SHARED, *_SAMPLING, "shared_seed", "prm.", "vcot."),
}
# Microbatch shapes change only rounding, and data is known by its content, not its path.
_IGNORED_FIELDS = {"prm.data"} | {
    f"{stage}.{size}" for stage in _DEPENDS_ON for size in ("rows", "width")
}
# Fields that are missing from older settings.json files, with the values that those runs had.
_IMPLIED_VALUES = {
    "task": "",
    "chain_format": "scratchpad",
    "shared_seed": -1,
    "prm.model": "",
    "prm.backbone": "separate",
    "prm.head": "surprisal",
    "prm.head_learning_rate": 0.0,
    "vcot.label_fraction": 0.0,
    "vcot.advantage": "chain",
    "vcot.loss_normalization": "chains",
    "vcot.updates": 1,
    "vcot.clip_range": 0.2,
    "vcot.kl_term": "reward",
}
_ERROR_FILE = "user_code_error.txt"
MODEL_FIELDS = ("model", "prm.model", "prm.trunk", "--model", "--prm")
# Keys of settings.json that describe a stage but do not identify it.
_DESCRIPTIVE_KEYS = ("--model", "--prm", "start_model", "task_name", "config", "packages")


@contextlib.contextmanager
def lock_directory(directory: Path, wait: bool = False) -> Iterator[None]:
    """The first host holds the lock for all, and all must see the directory that it does."""
    with contextlib.ExitStack() as stack:
        hosts.run_on_primary_host(stack.enter_context, storage.lock_directory(directory, wait))
        if not all(hosts.gather_from_hosts(lambda: (directory / ".lock").exists())):
            raise InputError(
                f"not every host sees {directory}: use a gs:// path or a shared file system"
            )
        yield


def get_stage_fields(config: ConfigDict, stage: str) -> dict[str, Any]:
    fields = {
        re.sub(r"^corpus\.", "task.", name): value  # The name in stored settings.
        for name, value in flatten_fields(config.to_dict())
        if name.startswith(_DEPENDS_ON[stage]) and name not in _IGNORED_FIELDS
    }
    if fields.get("task") == registry.get_default_name(config.get("data", {}).get("source")):
        fields["task"] = ""
    if fields.get("vcot.gamma") == 0 and not user_code.is_reference(fields["vcot.reward"]):
        del fields["vcot.reward"], fields["vcot.credit"]  # Every built-in reward is the outcome.
    if not fields.get("vcot.label_fraction"):
        fields = {
            name: x for name, x in fields.items() if not name.startswith("vcot.prm_optimizer")
        }
    if "importance" in (fields.get("prm.labels"), fields.get("vcot.credit")):
        fields |= dict(flatten_fields(config.importance.to_dict(), "importance."))
    return {"format_version": FORMAT_VERSION, **fields}


def compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:12]


def read_settings(directory: Path) -> dict[str, Any]:
    """Returns what `begin_stage` recorded, or {} if the stage has not begun."""
    if not (path := directory / "settings.json").exists():
        return {}
    settings = storage.read_json(path)
    if settings.get("format_version", 0) > FORMAT_VERSION:
        raise InputError(f"{directory} was written by a later version of zen_cot")
    return settings


def read_identity(directory: Path) -> dict[str, Any]:
    """Returns the recorded settings that the names of evaluation records are a hash of."""
    settings = read_settings(directory)
    return {name: value for name, value in settings.items() if name not in _DESCRIPTIVE_KEYS}


def list_changes(stored: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, str]:
    """Describes each field of `settings` that differs from `stored`.

    Where both have a fingerprint of a model or a reward, it decides, and the name does not.
    """
    old_hashes, new_hashes = (each.get("fingerprints", {}) for each in (stored, settings))
    changes = {}
    for name in {**settings, **new_hashes}:
        if name in ("format_version", "fingerprints"):
            continue
        old, new = (x.get(name, _IMPLIED_VALUES.get(name)) for x in (stored, settings))
        is_renamed = _normalize_value(name, old) != _normalize_value(name, new)
        old_hash, new_hash = old_hashes.get(name), new_hashes.get(name)
        is_changed = old_hash != new_hash if old_hash and new_hash else is_renamed
        if is_changed:
            edit = "the model at" if name in MODEL_FIELDS else "the code of"
            changes[name] = (
                f"{name} was {old!r}, is {new!r}"
                if is_renamed
                else f"{edit} {name}{f'={new}' if new else ''} has changed"
            )
    return changes


def find_updates(directory: Path, settings: Mapping[str, Any]) -> list[str]:
    """Returns the step counts that have risen, and the user's code that has been edited, since the
    directory's weights were trained.

    Any other change raises InputError, since those weights would not match their settings.
    """
    if not has_weights(directory):
        return []
    stored = read_settings(directory)
    changes = list_changes(stored, settings)
    edits = [name for name in changes if _is_code_edit(name, stored, settings)]
    if (directory / _ERROR_FILE).exists():  # The edit fixes an exception, so training resumes.
        for name in {"task", "vcot.reward"}.intersection(edits):
            edits.remove(name)
            del changes[name]
    updates = edits + [
        name
        for name in changes
        if name.rpartition(".")[2] == "steps" and settings[name] > stored.get(name, settings[name])
    ]
    for flag, stage in (("--model", "scratchpad"), ("--prm", "prm")):
        # The flag may name this work directory, whose earlier stage has been trained again.
        if (edits or f"{stage}.steps" in updates) and directory.name != stage:
            changes.pop(flag, None)
    if refused := [change for name, change in changes.items() if name not in updates]:
        raise InputError(
            f"{directory} was made with other settings ({'; '.join(refused)}): use a new workdir"
        )
    return updates


def check_resumable(directory: Path, stage: str, settings: Mapping[str, Any]) -> None:
    """Raises InputError unless `begin_stage` can continue or replace what the directory holds."""
    updates = find_updates(directory, settings)
    if updates and not _is_outdated(stage, updates) and not _has_checkpoint(directory):
        raise InputError(
            f"{updates[0]} cannot be raised, since {directory / 'checkpoints'} has no checkpoint: "
            f"train in a new workdir, with --model={directory} to start from these weights"
        )


def begin_stage(
    directory: Path, stage: str, settings: Mapping[str, Any], description: Mapping[str, Any]
) -> None:
    """Records what is about to be trained, and moves outdated weights to another directory."""
    check_resumable(directory, stage, settings)
    updates, stored = find_updates(directory, settings), read_settings(directory)
    format_version = get_format_version(directory, stage, settings)
    if _is_outdated(stage, updates):
        destination = directory.with_name(f"{directory.name}.outdated-{compute_digest(stored)}")
        logging.warning("%s changed: moving %s to %s.", updates[0], directory, destination.name)
        # settings.json moves last, so that a half-moved directory is still known as outdated.
        entries = sorted(directory.iterdir(), key=lambda p: (p.name == "settings.json", p.name))
        for entry in (entry for entry in entries if entry.name != ".lock"):
            storage.move_entry(entry, destination / entry.name)
    elif updates and saving.is_saved(directory / "model"):
        storage.move_entry(directory / "model", directory / f"model-at-step-{stored[updates[0]]}")
    packages = {"python": platform.python_version()} | {n: metadata.version(n) for n in _PACKAGES}
    storage.write_json(
        directory / "settings.json",
        {**settings, "format_version": format_version, **description, "packages": packages},
    )
    (directory / _ERROR_FILE).unlink(missing_ok=True)


def record_user_code_error(directory: Path, error: Exception) -> None:
    """Lets the stage resume after the next edit to the user's code."""
    storage.write_file(directory / _ERROR_FILE, f"{error}\n")


def get_format_version(directory: Path, stage: str, settings: Mapping[str, Any]) -> int:
    """A stage that resumes keeps the version, and so the defaults, with which it began."""
    if has_weights(directory) and not _is_outdated(stage, find_updates(directory, settings)):
        return read_settings(directory)["format_version"]
    return FORMAT_VERSION


def has_weights(directory: Path) -> bool:
    return saving.is_saved(directory / "model") or _has_checkpoint(directory)


def _has_checkpoint(directory: Path) -> bool:
    return bool(workdirs.list_checkpoint_steps(directory))


def _is_outdated(stage: str, updates: Collection[str]) -> bool:
    """Returns whether the stage must start again. More steps of its own only extend it."""
    return bool(set(updates) - {f"{stage}.steps", "steps"})


def _is_code_edit(name: str, stored: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Returns whether the changed field `name` comes from the same user's code, since edited."""
    if name == "rejected_solutions":
        return True
    if name in ("training_data", "prm_data"):
        return all(str(x.get(name)).startswith("generated-") for x in (stored, settings))
    field = "task" if name == "prm.task" else name
    reference = settings.get(field, "") if field in ("task", "vcot.reward") else ""
    return user_code.is_reference(reference) and stored.get(field) == reference


def _normalize_value(name: str, value: Any) -> Any:
    return os.path.realpath(value) if value and name in MODEL_FIELDS else value
