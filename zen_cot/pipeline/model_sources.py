"""Resolves the models that a stage starts from, and fingerprints them."""

import os
from pathlib import Path

from zen_cot.config import STAGES
from zen_cot.errors import InputError
from zen_cot.models import fingerprints, pretrained, prm_formats, saving, workdirs
from zen_cot.runtime import storage


def resolve_model(source: str, workdir: Path, stage: str) -> storage.Source:
    """Returns `source`, unless it would make `stage` start from its own or a later stage's output.

    `workdir` itself stands for the scratchpad model, whatever has been trained there since.
    """
    if stage not in STAGES:
        return source
    path, root = (Path(os.path.realpath(storage.resolve_path(each))) for each in (source, workdir))
    if path == root and stage != "scratchpad":
        return workdirs.find_model_directory(workdir, ("scratchpad",))
    outputs = [root / name for name in STAGES[STAGES.index(stage) :]]
    if (path == root and not saving.is_saved(workdir)) or any(map(path.is_relative_to, outputs)):
        raise InputError(
            f"the {stage} stage cannot start from {source}, which it or a later stage writes to: "
            "use another workdir"
        )
    return source


def fingerprint_source(
    source: str, workdir: Path, stage: str, stages: tuple[str, ...]
) -> str | None:
    """Returns None for a hub model or a missing one, which are then compared by name."""
    format_name, source = prm_formats.split_source(source)
    if not (source.startswith("embedded:") or storage.resolve_path(source).exists()):
        return None
    try:
        resolved = source if stages == ("prm",) else resolve_model(source, workdir, stage)
        directory = pretrained.locate_model(resolved, stages)
        return format_name + fingerprints.fingerprint_directory(directory)
    except InputError:  # Reported when the model is loaded. A finished stage does not need it.
        return None
