"""The verb `importance`."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zen_cot.attribution import estimators, likelihood
from zen_cot.attribution.estimators import Estimator
from zen_cot.attribution.progress import show_progress
from zen_cot.data.chain_rows import Record, add_step_fields, get_chain_answer, read_answered_chain
from zen_cot.data.rows import to_input_records
from zen_cot.errors import InputError
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.inference import lengths
from zen_cot.models import pretrained
from zen_cot.models.networks import Model
from zen_cot.runtime.storage import Source
from zen_cot.tasks.registry import TaskLike, load_task
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

DEFAULT_MODE = "likelihood"
MODES = (DEFAULT_MODE, *estimators.DEFAULT_SAMPLES)


def importance(
    rows: Iterable[Mapping[str, Any]],
    model: Source | Model,
    mode: str = DEFAULT_MODE,
    *,
    samples: int | None = None,
    matrix: bool = False,
    openings: bool = True,
    seed: int = 0,
    prompt_template: str = "",
    task: TaskLike = "",
) -> list[Record]:
    """Rows {problem, steps, answer} gain `importance`, one number per step, and its two terms.

    Mode `likelihood` is the log-likelihood that the rest of the chain loses without the step. Modes
    `answer` and `resample` are Eq. 5, for which `samples=0` computes exact probabilities. `matrix`
    adds how each step and the answer depend on each earlier step.
    """
    estimator = create_estimator(mode, samples, seed, openings)
    task, input_rows = preload_task(task), to_input_records(rows)
    problems = [read_answered_chain(row, load_task(task)) for row in input_rows]
    policy = pretrained.load_policy(model, prompt_template)
    task = select_task(task, policy)
    locations = (row.location for row in input_rows)
    lengths.check_lengths([policy], zip(locations, problems, strict=True))
    results = compute_importance_fields(policy, task, problems, estimator, matrix)
    return list(map(add_step_fields, input_rows, problems, results))


def create_estimator(
    mode: str, samples: int | None, seed: int = 0, openings: bool = True
) -> Estimator | None:
    """Returns the estimator of Eq. 5, or None for mode `likelihood`."""
    if mode not in MODES:
        raise InputError(f"mode={mode!r} must be one of {', '.join(MODES)}")
    if mode != DEFAULT_MODE:
        return Estimator.create(mode, samples, seed, openings)
    if samples or not openings:
        raise InputError(
            f"mode={mode} does not sample: `samples` and `openings` need mode=resample or answer"
        )
    return None


def compute_importance_fields(
    policy: Model,
    task: Task,
    problems: Sequence[Problem],
    estimator: Estimator | None,
    matrix: bool,
) -> list[Record]:
    """Returns the fields that `importance` adds, for each problem's solution."""
    records: list[Record] = [{} for _ in problems]
    if estimator:
        with show_progress("importance", len(problems)) as on_progress:
            chain_effects = estimators.estimate_effects(
                policy, task, problems, estimator, on_progress=on_progress
            )
        for record, effects in zip(records, chain_effects, strict=True):
            record |= _describe_terms(*effects)
            if sample_count := estimator.samples:
                record["standard_errors"] = effects.compute_standard_errors(sample_count).tolist()
    if estimator and not matrix:
        return records

    problems = set_scored_answers(task, problems)
    with show_progress("step dependencies", len(problems)) as on_progress:
        outputs = likelihood.compute_dependencies(policy, problems, on_progress)
        for record, problem, output in zip(records, problems, outputs, strict=True):
            if not estimator:
                record |= _describe_terms(output.with_step, output.without_step)
                probability = math.exp(output.log_likelihoods[-1])
                record["answer_probability"] = probability if problem.answer else None
            if matrix:
                record["matrix"] = output.matrix[:, :-1].tolist()
                record["answer_effects"] = output.matrix[:, -1].tolist()
    return records


def set_scored_answers(task: Task, problems: Sequence[Problem]) -> list[Problem]:
    """Sets the answer whose likelihood is measured: a correct one, or else the chain's own."""
    targets = estimators.select_target_answers(task, problems)
    return [
        dataclasses.replace(x, answer=target or get_chain_answer(task, x.solution) or "")
        for x, target in zip(problems, targets, strict=True)
    ]


def _describe_terms(with_step: np.ndarray, without_step: np.ndarray) -> Record:
    return {
        "importance": (with_step - without_step).tolist(),
        "standard_errors": None,
        "with_step": with_step.tolist(),
        "without_step": without_step.tolist(),
    }
