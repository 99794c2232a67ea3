"""Reads the problem and chain in an input row, and adds per-step results to the row."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

from zen_cot.data import fields, task_formats
from zen_cot.data.columns import ALIASES
from zen_cot.data.rows import InputRecord, add_fields
from zen_cot.errors import InputError
from zen_cot.tasks import calls
from zen_cot.tasks.task import Task
from zen_cot.text import segmentation
from zen_cot.text.chains import Chain, Problem

Record = dict[str, Any]


def read_problem(row: InputRecord, task: Task | None = None) -> Problem:
    """Reads the problem's text, its gold answer if it has one, and its extra columns."""
    if name := task_formats.find_task_format(row, task):
        return task_formats.TASK_FORMATS[name].convert(row)
    text, gold = fields.read_problem_text(row), fields.read_gold(row, task)
    return Problem(text, gold, extra_columns=fields.read_extra_columns(row))


def read_chain(row: InputRecord, task: Task | None = None) -> Problem:
    """Reads the problem and its steps. Without `steps`, the solution is split into steps.

    The gold answer and the extra columns are read only for a `task`.
    """
    if (name := task_formats.find_task_format(row, task)) and not row.has_field("steps"):
        return task_formats.TASK_FORMATS[name].convert(row)
    text, prediction = fields.read_problem_text(row), row.get_optional_text("prediction") or None
    if row.get_value(*ALIASES["steps"]) is None and (solution := fields.read_solution(row)):
        (step_texts,) = segmentation.split_steps([solution])
        prediction = prediction or _extract_solution_answer(solution, task)
    else:
        step_texts = fields.read_steps(row)
    chain = Chain(tuple(map(fields.normalize_spaces, step_texts)), prediction)
    if task is None:
        return Problem(text, solution=chain)
    gold = ""
    with contextlib.suppress(InputError):  # Steps can be verified without a readable answer.
        gold = _read_answer_column(row, task)
    return Problem(text, gold, chain, extra_columns=fields.read_extra_columns(row))


def read_answered_chain(row: InputRecord, task: Task | None = None) -> Problem:
    """Like `read_chain`, but raises InputError if the task needs a gold answer that is missing."""
    gold = _read_answer_column(row, task)
    if not gold and (task is None or task.requires_gold_answer):
        raise row.make_missing_error('no text in "answer"')
    return dataclasses.replace(read_chain(row, task), answer=gold)


def add_step_fields(row: InputRecord, problem: Problem, results: Mapping[str, Any]) -> Record:
    """Adds per-step `results`, and also `steps` if `read_chain` derived them from a solution."""
    if row.get_value(*ALIASES["steps"]) is None:
        results = {"steps": list(problem.solution.steps), **results}
    return add_fields(row, results)


def get_chain_answer(task: Task, chain: Chain) -> str | None:
    """Returns `chain.answer`, or else the answer that the task extracts from the steps."""
    return chain.answer or calls.extract_answer(task, "\n".join(chain.steps))


def _read_answer_column(row: InputRecord, task: Task | None) -> str:
    # A gold answer taken from the chain's own solution would make every chain correct.
    return fields.read_gold(row, task) if fields.has_answer_column(row) else ""


def _extract_solution_answer(solution: str, task: Task | None) -> str | None:
    if task is not None and task.overrides("extract_answer"):
        return calls.extract_answer(task, solution)
    return fields.find_marked_answer(solution) or None
