"""The verb `grade`. It does not import JAX."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from zen_cot.data import fields
from zen_cot.data.chain_rows import Record
from zen_cot.data.rows import InputRecord, add_fields, to_input_records
from zen_cot.errors import InputError
from zen_cot.tasks import calls
from zen_cot.tasks.math import grader
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

if TYPE_CHECKING:
    from zen_cot.tasks.registry import TaskLike


def grade(rows: Iterable[Mapping[str, Any]], task: "TaskLike" = "") -> list[Record]:
    """Rows {output, answer} gain `prediction`, `correct` (None if ungradable) and `timed_out`."""
    task, input_rows = load_grading_task(task), to_input_records(rows)
    predictions = [calls.extract_answer(task, fields.read_output(row, task)) for row in input_rows]
    # Decided once, because a file may have millions of rows.
    gold_task = task if fields.has_custom_answers(task) else None
    golds = [fields.read_gold(row, gold_task) for row in input_rows]
    is_gradable = [bool(gold) or not task.requires_gold_answer for gold in golds]
    if task.overrides("grade_answer"):
        problems = map(_read_problem, input_rows, golds)
        grades = calls.grade_answers(task, zip(problems, predictions, strict=True))
    else:  # The default grader needs no Problem.
        grades = grader.grade_answers(zip(predictions, golds, strict=True))
    records = []
    for row, prediction, gradable, result in zip(
        input_rows, predictions, is_gradable, grades, strict=True
    ):
        correct = result.correct if gradable else None
        results = {"prediction": prediction, "correct": correct, "timed_out": result.timed_out}
        records.append(add_fields(row, results))
    return records


def load_grading_task(task: "TaskLike") -> Task:
    """Imports the registry, and so every verifier, only if `task` needs to be resolved."""
    if isinstance(task, Task):
        return task
    if task == "":  # The base class grades as `math` does.
        return Task()
    from zen_cot.tasks import registry

    return registry.load_task(task)


def _read_problem(row: InputRecord, gold: str) -> Problem:
    try:
        text = fields.read_problem_text(row)
    except InputError:  # The text is optional.
        text = ""
    return Problem(text, gold, extra_columns=fields.read_extra_columns(row))
