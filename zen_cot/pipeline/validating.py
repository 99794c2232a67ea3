"""Builds the validation that a policy's stage runs during training."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zen_cot.data import held_out
from zen_cot.data.datasets import Dataset
from zen_cot.errors import InputError, UserCodeError, warn_once
from zen_cot.evaluation import rates, solver
from zen_cot.inference import lengths
from zen_cot.models import saving
from zen_cot.models.networks import Params
from zen_cot.pipeline.stage_directory import compute_digest
from zen_cot.stages import settings
from zen_cot.stages.base import Stage
from zen_cot.tasks import calls
from zen_cot.training.validation import Validation


def make_validation(stage: Stage, dataset: Dataset) -> Validation | None:
    """Returns None for a stage that trains no policy, or that is shorter than the interval."""
    config, task, prm = stage.config, stage.inputs.task, stage.inputs.prm
    interval = config.validation.interval
    if stage.learner_name != "policy" or not 0 < interval <= config[stage.name].steps:
        return None
    try:
        problems = dataset.get_evaluation_problems("validation", config.validation.problems)
    except UserCodeError:
        raise
    except InputError as error:
        warn_once(f"No validation during training: {error}")
        return None
    decoding = dataclasses.replace(settings.make_decoding(config), samples=1, beam_width=0)
    is_trained = held_out.compute_trained_mask(problems, stage.model.training_keys)
    problems = lengths.filter_problems_by_length(
        [stage.model, prm] if prm else [stage.model],
        [
            x
            for x, skip in zip(problems, is_trained, strict=True)
            if calls.can_grade(task, x) and not skip
        ],
        decoding.max_new_tokens,
    )
    if not problems:
        warn_once(f"No validation during training: {dataset.name} has no usable validation problem")
        return None

    def evaluate(params: Mapping[str, Params]) -> dict[str, Any]:
        policy, layout = (
            stage.model.with_params(params["policy"]),
            settings.get_layout(config, "prm"),
        )
        records = solver.solve_problems(policy, prm, task, problems, decoding, layout)
        examples = records[: config.validation.chains]
        chains = [{"problem": record["problem"], **record["chains"][0]} for record in examples]
        return rates.summarize_records(records) | {"chains": chains}

    def save_model(params: Mapping[str, Params], directory: Path) -> None:
        saving.save_model(stage.model.with_params(params["policy"]), directory)

    return Validation(interval, evaluate, save_model, compute_digest([problems, decoding]))
