"""The verb `solve`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from zen_cot.data import chain_rows, fields
from zen_cot.data.rows import InputRecord, add_fields, to_list
from zen_cot.data.task_formats import TASK_FORMATS
from zen_cot.errors import InputError
from zen_cot.evaluation import solver
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.models import pretrained, workdirs
from zen_cot.models.networks import Model
from zen_cot.reporting.display import AnnotatedChain
from zen_cot.runtime import storage
from zen_cot.runtime.storage import Source
from zen_cot.tasks.registry import TaskLike, load_task
from zen_cot.text.chains import Problem

ProblemLike = str | Problem | Mapping[str, Any]


def solve(
    model: Source | Model,
    problems: ProblemLike | Iterable[ProblemLike],
    prm: Source | Model | None = None,
    *,
    temperature: float = 0.0,
    max_new_tokens: int = 256,
    seed: int = 0,
    prompt_template: str = "",
    task: TaskLike = "",
) -> list[AnnotatedChain]:
    """Returns a sampled, scored and verified chain for each problem.

    A problem is text, a `Problem`, or a row, whose own fields are kept in its record.
    `prm` defaults to a work directory's own.
    """
    decoding = solver.Decoding(max_new_tokens, temperature, seed=seed)
    task, items = preload_task(task or find_format_task(model)), to_list(problems)
    parsed = [to_problem(item, f"row {number}", task) for number, item in enumerate(items, 1)]
    policy, prm = load_policy_and_prm(model, prm, prompt_template)
    records = solver.solve_problems(policy, prm, select_task(task, policy), parsed, decoding)
    return [
        AnnotatedChain(
            add_fields(
                item if isinstance(item, Mapping) else {},
                {"problem": record["problem"], **record["chains"][0]},
            )
        )
        for item, record in zip(items, records, strict=True)
    ]


def find_format_task(model: Source | Model) -> str:
    """Returns the task that `model` was trained on if it has its own row format, or else ""."""
    name = model.task_name if isinstance(model, Model) else ""
    if isinstance(model, str | os.PathLike) and storage.resolve_path(model).exists():
        name = pretrained.read_task_name(model)
    return name if name in TASK_FORMATS else ""


def to_problem(value: ProblemLike, position: str, task: TaskLike = "") -> Problem:
    """`position` locates `value` in error messages."""
    if isinstance(value, Mapping):
        row = value if isinstance(value, InputRecord) else InputRecord(value, "", position)
        return chain_rows.read_problem(row, load_task(task))
    if isinstance(value, str):
        value = Problem(fields.normalize_spaces(value))
    if not isinstance(value, Problem):
        raise InputError(
            f"{position}: a problem must be text, a Problem or a dictionary, "
            f"not {type(value).__name__}"
        )
    if not value.text.strip():
        raise InputError("a problem has no text")
    return value


def load_policy_and_prm(
    model: Source | Model, prm: Source | Model | None, prompt_template: str = ""
) -> tuple[Model, Model | None]:
    for name, value in (("model", model), ("prm", prm or "")):
        if not isinstance(value, str | os.PathLike | Model):
            raise InputError(
                f"{name} must be a path, a name or a Model, not {type(value).__name__}"
            )
    if prm is None and not isinstance(model, Model) and workdirs.has_prm(model):
        prm = model
    policy = pretrained.load_policy(model, prompt_template)
    return policy, None if prm is None else pretrained.load_prm(prm)
