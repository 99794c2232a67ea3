"""Trains one stage in its directory, and the verb `pretrain`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from zen_cot.config import check_config, load_config
from zen_cot.errors import UserCodeError
from zen_cot.models import provenance, saving
from zen_cot.pipeline import stage_directory
from zen_cot.runtime import hosts, storage
from zen_cot.stages.base import Stage
from zen_cot.stages.pretrain import PretrainStage
from zen_cot.training import loop
from zen_cot.training.validation import Validation


def train_stage(
    stage: Stage,
    directory: Path,
    settings: Mapping[str, Any],
    description: Mapping[str, Any],
    validation: Validation | None = None,
    dtype: str = "float32",
) -> None:
    """Trains or resumes `stage`, and saves its model as `dtype`. The caller locks `directory`."""
    config = stage.config
    description = {**description, "config": config.to_dict()}
    hosts.run_on_primary_host(
        stage_directory.begin_stage, directory, stage.name, settings, description
    )
    # Also beside the checkpoints, which may be evaluated.
    hosts.run_on_primary_host(provenance.write_training_keys, directory, stage.model.training_keys)
    project, total_steps = config.get("wandb_project"), config.get(stage.name, config).steps
    wandb_settings = {"project": project, "config": config.to_dict()} if project else None
    try:
        params, history = loop.run_training(
            stage, total_steps, directory, config.checkpoint_seconds, validation, wandb_settings
        )
    except UserCodeError as error:
        hosts.run_on_primary_host(stage_directory.record_user_code_error, directory, error)
        raise
    for name, model in stage.get_auxiliary_models(params).items():
        saving.save_model(model, directory / name, dtype)
    saving.save_model(stage.get_trained_model(params, history), directory / "model", dtype)


def pretrain(config: ConfigDict, workdir: storage.Source) -> Path:
    """Trains or resumes a base model, and returns its directory."""
    check_config(config, like=load_config("base_policy"))
    directory = storage.expand_user(workdir)
    settings = stage_directory.get_stage_fields(config, "pretrain")
    with stage_directory.lock_directory(directory):
        train_stage(PretrainStage(config), directory, settings, {}, dtype="bfloat16")
    return directory / "model"
