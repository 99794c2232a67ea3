"""Loads the policy in a training checkpoint, `STAGE/checkpoints/STEP`."""

import dataclasses
from pathlib import Path
from typing import Any

import jax

from zen_cot.errors import InputError, get_first_line, is_out_of_memory
from zen_cot.models import lora, provenance, workdirs
from zen_cot.models.networks import Model
from zen_cot.runtime import storage


def is_checkpoint(path: Path) -> bool:
    is_step = path.parent.name == "checkpoints" and path.name.isdecimal()
    return is_step and (path.parent.parent / "settings.json").exists()


def find_start_model(checkpoint: Path) -> storage.Source:
    """Returns the model that has the checkpoint's config, tokenizer and frozen weights."""
    workdir = checkpoint.parent.parent.parent
    settings = _read_settings(checkpoint)
    if (stage := _get_stage(settings)) not in workdirs.POLICY_STAGES:
        raise InputError(f"{checkpoint} is of the {stage} stage, which does not train a policy")
    if source := settings.get("start_model"):  # Written by `workdirs.describe_source`.
        return workdir / source.removeprefix("../") if source.startswith("../") else source
    # Format 1 has no `start_model`. It stores paths as typed, relative to the current directory.
    default = settings["model"] if stage == "scratchpad" else workdir / "scratchpad" / "model"
    return settings["--model"] or default


def read_prompt_template(checkpoint: Path) -> str:
    return _read_settings(checkpoint)["prompt_template"]


def restore_policy(checkpoint: Path, start_model: Model) -> Model:
    """Returns `start_model` with the checkpoint's weights and its stage's training metadata."""
    from orbax.checkpoint import v1 as ocp  # Slow to import.

    settings = _read_settings(checkpoint)
    stage = _get_stage(settings)
    model = lora.add_adapters(
        start_model, settings[f"{stage}.lora_rank"], settings[f"{stage}.lora_alpha"], 0
    )
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding),
        lora.split_trainable(model.config, model.params)[0],
    )
    context = ocp.Context()
    context.pytree.loading.partial_load = True  # Without the optimizer's state.
    try:
        with jax.set_mesh(None), context:
            path = checkpoint if storage.is_remote(checkpoint) else checkpoint.absolute()
            restored = ocp.load(path, {"state": {"policy": {"params": shapes}}})
    except Exception as error:  # TensorStore and Orbax raise many exception types.
        if is_out_of_memory(error):
            raise
        raise InputError(f"{checkpoint} cannot be read: {get_first_line(error)}") from error
    decoder = model.params["decoder"] | restored["state"]["policy"]["params"]["decoder"]
    policy = dataclasses.replace(
        model,
        params={"decoder": decoder},
        is_foreign=False,
        training_keys=provenance.read_training_keys(checkpoint.parent.parent),
        task_name=settings.get("task_name", start_model.task_name),
        chain_format=settings.get("chain_format", start_model.chain_format),
    )
    return lora.merge_adapters(policy)


def _read_settings(checkpoint: Path) -> dict[str, Any]:
    return storage.read_json(checkpoint.parent.parent / "settings.json")


def _get_stage(settings: dict[str, object]) -> str:
    """A stage's settings include those of the stages before it."""
    stages = ("extractor", "vcot", "prm", "scratchpad")
    return next((stage for stage in stages if f"{stage}.steps" in settings), "pretrain")
