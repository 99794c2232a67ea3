"""The verb `export`."""

import os
from collections.abc import Mapping
from pathlib import Path

from zen_cot import sharding
from zen_cot.commands import solving
from zen_cot.config import check_dtype
from zen_cot.errors import InputError
from zen_cot.models import saving
from zen_cot.models.networks import Model
from zen_cot.pipeline import stage_directory
from zen_cot.runtime import hosts, storage
from zen_cot.runtime.storage import Source

# Exists from before an export's first file is written until after its last.
INCOMPLETE_MARKER = ".zen_cot_export_incomplete"
_LOCK_FILE, _PRM_DIRECTORY = ".lock", "prm"


def export(
    model: Source | Model,
    output: Source,
    prm: Source | Model | None = None,
    *,
    dtype: str = "float32",
    mesh: Mapping[str, int] | None = None,
) -> Path:
    """Writes the policy as a Hugging Face directory, with the PRM, if there is one, in `prm/`.

    `output` must be new, empty, or hold only an interrupted export. With `dtype="bfloat16"`,
    weights are rounded stochastically, so that updates below its precision survive on average.
    """
    check_dtype(dtype, ("float32", "bfloat16"))
    directory = storage.resolve_path(output)
    hosts.gather_from_hosts(lambda: _check_overwritable(directory))
    with sharding.use_mesh(mesh):
        policy, prm = solving.load_policy_and_prm(model, prm)
        hosts.run_on_primary_host(_mark_incomplete, directory)
        with stage_directory.lock_directory(directory):
            hosts.run_on_primary_host(_delete_interrupted_export, directory)
            if prm:
                saving.save_model(prm, directory / _PRM_DIRECTORY, dtype, stochastic_rounding=True)
            saving.save_model(policy, directory, dtype, stochastic_rounding=True)
            hosts.run_on_primary_host(_finish_export, directory)
    return directory


def _list_files(directory: Path) -> list[Path]:
    """Returns the entries of `directory`, with `prm/` replaced by its entries."""
    entries = []
    for entry in directory.glob("*"):
        is_prm = entry.name == _PRM_DIRECTORY and entry.is_dir() and not os.path.islink(entry)  # noqa: PTH114
        entries += list(entry.glob("*")) if is_prm else [entry]
    return entries


def _check_overwritable(directory: Path) -> None:
    if directory.is_file():
        raise InputError(f"output={directory} is a file")
    is_interrupted = (directory / INCOMPLETE_MARKER).exists()
    for file in _list_files(directory):
        name = _get_destination_name(file)
        is_export_file = name == _LOCK_FILE or saving.is_output_file(name)
        if name != INCOMPLETE_MARKER and not (is_interrupted and is_export_file):
            raise InputError(f"output={directory} is not empty: it contains {file}")


def _get_destination_name(file: Path) -> str:
    """Returns the name of `file`, or of its destination if it is a temporary file of `storage`."""
    return file.name[1:].removesuffix(".partial") if file.match(".*.partial") else file.name


def _mark_incomplete(directory: Path) -> None:
    _check_overwritable(directory)  # Files may have appeared while the models were loading.
    storage.write_file(directory / INCOMPLETE_MARKER, "Run the export again to complete it.\n")


def _delete_interrupted_export(directory: Path) -> None:
    _check_overwritable(directory)  # The lock's previous holder may have completed the export.
    # config.json marks a model as complete, so it is deleted first.
    for file in sorted(_list_files(directory), key=lambda file: file.name != "config.json"):
        if saving.is_output_file(_get_destination_name(file)):
            file.unlink()


def _finish_export(directory: Path) -> None:
    (directory / INCOMPLETE_MARKER).unlink()
    if not storage.is_remote(directory):  # A bucket's lock is deleted when it is released.
        (directory / _LOCK_FILE).unlink(missing_ok=True)
