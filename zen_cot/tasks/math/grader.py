"""The outcome reward: whether answers equal their gold answers, from any thread or process."""

import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from zen_cot.tasks.math import answers, comparators, worker_pool
from zen_cot.text import chains

MAX_ANSWER_CHARACTERS = 2000
_PAIRS_PER_WORKER = 32  # Fewer pairs take less time than starting another worker.


class Grade(NamedTuple):
    correct: bool
    timed_out: bool = False  # The comparison exceeded a limit, and `correct` is False by default.


def grade_answers(pairs: Iterable[tuple[str | None, str]]) -> list[Grade]:
    """Grades each (answer, gold) pair. A gold string may hold several accepted answers.

    Raises ChildProcessError if a pair needs algebra and the worker process fails.
    """
    pairs = list(pairs)
    grades = {pair: _grade_in_process(*pair) for pair in pairs}
    if algebra_pairs := [pair for pair, result in grades.items() if result is None]:
        worker_count = min(os.cpu_count() or 1, 1 + len(algebra_pairs) // _PAIRS_PER_WORKER)
        with ThreadPoolExecutor(worker_count) as pool:
            results = pool.map(_grade_with_algebra, algebra_pairs)
            grades.update(zip(algebra_pairs, results, strict=True))
    return [grades[pair] or Grade(False) for pair in pairs]


def warm_up() -> None:
    """Starts a worker now, so that a later `grade_answers` call does not wait for one."""
    worker_pool.ensure_idle_worker()


def _grade_in_process(answer: str | None, gold: str) -> Grade | None:
    """Grades a pair in this process. Returns None if it needs algebra."""
    if not answer:
        return Grade(False)
    grades = [_grade_without_algebra(answer, accepted) for accepted in _split_gold(gold)]
    if None in grades and Grade(True) not in grades:
        return None
    return max(filter(None, grades), default=Grade(False))


def _split_gold(gold: str) -> list[str]:
    accepted_answers = filter(None, chains.split_accepted_answers(gold))
    # `find_gold` returns a solution that ends in `#### B` unchanged.
    return [answers.find_marked_word(accepted) or accepted for accepted in accepted_answers]


def _grade_without_algebra(answer: str, gold: str) -> Grade | None:
    if max(len(answer), len(gold)) > MAX_ANSWER_CHARACTERS:
        return Grade(True) if answer == gold else Grade(False, timed_out=True)
    is_equal = comparators.compare_answers(answer, gold)
    return None if is_equal is None else Grade(is_equal)


@functools.lru_cache(maxsize=1 << 14)
def _grade_with_algebra(pair: tuple[str, str]) -> Grade:
    answer, gold = pair
    timed_out = False
    for accepted in _split_gold(gold):
        result = _grade_without_algebra(answer, accepted)
        if result is None:
            is_equal = worker_pool.compare_in_worker(answer, accepted)
            result = Grade(bool(is_equal), timed_out=is_equal is None)
        if result.correct:
            return result
        timed_out |= result.timed_out
    return Grade(False, timed_out)
