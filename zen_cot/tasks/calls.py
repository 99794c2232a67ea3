"""Calls a task's methods, and validates and normalizes what they return."""

import random
from collections.abc import Iterable
from typing import Any, NoReturn

from zen_cot import user_code
from zen_cot.errors import UserCodeError
from zen_cot.tasks.math import grader
from zen_cot.tasks.math.grader import Grade
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement, Mistake, Verdict
from zen_cot.text.chains import Chain, Problem, format_scalar


def grade_answers(task: Task, pairs: Iterable[tuple[Problem, str | None]]) -> list[Grade]:
    """Grades each (problem, answer) pair. A missing answer is wrong, and the task is not asked."""
    if not task.overrides("grade_answer"):  # The default grader runs a batch in parallel.
        return grader.grade_answers((answer, problem.answer) for problem, answer in pairs)
    return [
        _grade_answer(task, problem, answer)
        if answer and can_grade(task, problem)
        else Grade(False)
        for problem, answer in pairs
    ]


def can_grade(task: Task, problem: Problem) -> bool:
    return bool(problem.answer) or not task.requires_gold_answer


def verify_chain(task: Task, problem: Problem, chain: Chain) -> Verdict:
    labels = user_code.call_function(task.verify_steps, problem, chain)
    if isinstance(labels, Verdict):
        return labels
    step_count = len(chain.steps)
    expected = f"{step_count + 1} labels of -1, 0, 1 or None: one per step, then the answer's"
    items = list(labels) if isinstance(labels, Iterable) else []
    pairs = [item if isinstance(item, tuple | list) else (item, "") for item in items]
    if len(pairs) != step_count + 1 or not all(map(_is_judgement, pairs)):
        _raise_bad_result(task.verify_steps, labels, expected)
    *steps, answer = (
        (Mistake if label == -1 else Judgement)(None if label is None else int(label), str(reason))
        for label, reason in pairs
    )
    return Verdict(steps, answer)


def extract_answer(task: Task, text: str) -> str | None:
    answer = user_code.call_function(task.extract_answer, text)
    if not isinstance(answer, str | int | float | None):
        _raise_bad_result(task.extract_answer, answer, "text or None")
    return format_scalar(answer) or None


def generate_problem(task: Task, rng: random.Random) -> Problem:
    problem = user_code.call_function(task.generate_problem, rng)
    if not isinstance(problem, Problem):
        _raise_bad_result(task.generate_problem, problem, "a zen_cot.Problem")
    return problem


def _grade_answer(task: Task, problem: Problem, answer: str) -> Grade:
    try:
        result = user_code.call_function(task.grade_answer, problem, answer)
    except UserCodeError as error:
        if isinstance(error.__cause__, TimeoutError):
            return Grade(False, timed_out=True)
        raise
    if isinstance(result, Grade):
        return result
    if not (_is_boolean(result) or (isinstance(result, int) and result in (0, 1))):
        _raise_bad_result(task.grade_answer, result, "True or False")
    return Grade(bool(result))


def _is_judgement(pair: Any) -> bool:
    # False would pass for 0, which is "adds nothing new" and not "wrong".
    return len(pair) == 2 and pair[0] in (-1, 0, 1, None) and not _is_boolean(pair[0])


def _is_boolean(value: object) -> bool:
    return type(value).__name__ == "bool"  # Also NumPy's, without the time that its import takes.


def _raise_bad_result(method: Any, result: object, expected: str) -> NoReturn:
    location = user_code.describe_function(method)
    raise UserCodeError(f"{location}: returned {result!r:.80}; expected {expected}")
