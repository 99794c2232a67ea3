"""Resolves a work directory, a stage directory or an export to the model that it contains."""

import os
from collections.abc import Sequence
from pathlib import Path

from zen_cot.errors import InputError
from zen_cot.models.saving import is_saved
from zen_cot.runtime import storage

POLICY_STAGES = ("vcot", "scratchpad")  # Latest first.
_SCHEDULED_FILE = ".scheduled"


def find_model_directory(path: Path, stages: Sequence[str]) -> Path:
    """Returns the model of the first of `stages` that has one, or else `path`'s own.

    An unfinished stage raises InputError: an earlier stage's model is never substituted.
    """
    _check_finished(path)
    # A run that stopped in the PRM stage has not reached VCoT either.
    for stage in ("scratchpad", "prm", "vcot") if "vcot" in stages else stages:
        _check_finished(path / stage)
    candidates = (directory for stage in stages for directory in _list_candidates(path, stage))
    for directory in filter(is_saved, (*candidates, path / "model", path)):
        return directory
    raise InputError(f"{path} contains no config.json and no finished {' or '.join(stages)} stage")


def has_prm(source: storage.Source) -> bool:
    """Returns whether a work directory or an export includes a PRM."""
    return any(map(is_saved, _list_candidates(storage.resolve_path(source), "prm")))


def mark_scheduled(stage_directory: Path) -> None:
    """Makes a stage count as unfinished before it begins, until it has a model."""
    if not is_saved(stage_directory / "model"):
        storage.write_file(stage_directory / _SCHEDULED_FILE, "")


def describe_source(source: storage.Source, stage_directory: Path) -> str:
    """Returns a path to `source` that is valid from any directory, and if the workdir moves."""
    path = storage.resolve_path(source)
    if path.parent.parent == stage_directory.parent and path.name == "model":
        return f"../{path.parent.name}/model"
    return str(path.absolute() if not storage.is_remote(path) and path.exists() else source)


def list_checkpoint_steps(stage_directory: Path) -> list[int]:
    """Omits unfinished saves, which Orbax marks by name on a disk, and by a file in a bucket."""
    if storage.is_remote(stage_directory):
        paths = [file.parent for file in stage_directory.glob("checkpoints/*/commit_success.txt")]
    else:
        paths = list(stage_directory.glob("checkpoints/*"))
    return [int(path.name) for path in paths if path.name.isdecimal()]


def _check_finished(directory: Path) -> None:
    has_begun = any((directory / name).exists() for name in ("settings.json", _SCHEDULED_FILE))
    if not has_begun or is_saved(directory / "model") or is_saved(directory):
        return
    steps = list_checkpoint_steps(directory)
    alternatives = [directory / "checkpoints" / str(max(steps))] if steps else []
    if is_saved(directory.parent / "scratchpad" / "model"):
        alternatives.append(directory.parent / "scratchpad")
    paths = " or ".join(map(os.fspath, alternatives))
    hint = f", or pass {paths} as the model" if alternatives else ""
    raise InputError(f"the stage in {directory} is unfinished: resume its training{hint}")


def _list_candidates(path: Path, stage: str) -> tuple[Path, Path]:
    """Returns the directory of a stage's model in a work directory, and in an export."""
    return path / stage / "model", path / stage
