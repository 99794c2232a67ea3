"""Logging to Weights & Biases, which is the optional extra `wandb`."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zen_cot.errors import InputError, get_first_line
from zen_cot.runtime import storage


def import_wandb() -> Any:
    try:
        # Not `import wandb`: a directory of that name, as wandb leaves behind, would satisfy it.
        from wandb import sdk  # noqa: F401
    except ImportError as error:
        raise InputError("wandb_project needs wandb: pip install 'zen-cot[wandb]'") from error
    import wandb

    return wandb


def start_run(directory: Path, settings: Mapping[str, Any]) -> Any:
    """Starts the run of the stage in `directory`, or resumes it. `settings` go to `wandb.init`."""
    wandb = import_wandb()
    if not (id_path := directory / "wandb_id").exists():
        storage.write_file(id_path, uuid.uuid4().hex)
    try:
        run = wandb.init(
            **settings,
            id=id_path.read_text(),
            resume="allow",
            name=f"{directory.parent.name}/{directory.name}",
            group=directory.parent.name,
            dir=None if storage.is_remote(directory) else directory,
            reinit="create_new",
        )
    except wandb.Error as error:
        raise InputError(f"Weights & Biases: {get_first_line(error)}") from error
    # Its own step counter cannot decrease, but a resumed stage repeats some steps.
    run.define_metric("*", step_metric="step")
    return run


def write_chains(run: Any, step: int, chains: Sequence[Mapping[str, Any]]) -> None:
    columns = ["problem", "output", "prediction", "correct"]
    table = import_wandb().Table(columns, [[chain[name] for name in columns] for chain in chains])
    run.log({"step": step, "validation/chains": table})
