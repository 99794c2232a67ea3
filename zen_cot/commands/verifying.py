"""The verb `verify`. It does not import JAX."""

from collections.abc import Iterable, Mapping
from typing import Any

from zen_cot.data.chain_rows import Record, add_step_fields, read_chain
from zen_cot.data.rows import to_input_records
from zen_cot.tasks import calls
from zen_cot.tasks.registry import TaskLike, load_task


def verify(rows: Iterable[Mapping[str, Any]], task: TaskLike = "") -> list[Record]:
    """Rows {problem, steps} gain a label and a reason for each step, and `first_error`."""
    records, task = [], load_task(task)
    for row in to_input_records(rows):
        problem = read_chain(row, task)
        verdict = calls.verify_chain(task, problem, problem.solution)
        results = {
            "labels": [judgement.label for judgement in verdict.steps],
            "reasons": [judgement.reason for judgement in verdict.steps],
            "first_error": verdict.first_error,
        }
        records.append(add_step_fields(row, problem, results))
    return records
