"""A data set whose problems come from `Task.generate_problem`."""

import dataclasses
import functools
import hashlib
import itertools
import json
import random
from collections.abc import Sequence
from typing import ClassVar

from zen_cot.data.splits import EVALUATION_SPLITS
from zen_cot.errors import InputError
from zen_cot.tasks import calls
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

SPLIT_SIZES = {"train": 10_000_000, "validation": 2000, "test": 2000}
_MAX_ATTEMPTS = 1000  # To generate a problem that belongs to a given split.
_DIGEST_PROBLEM_COUNT = 256


def get_split(problem: Problem) -> str:
    """Assigns by a hash of the text, so that no problem is in two splits."""
    return {0: "test", 1: "validation"}.get(problem.key % 10, "train")


@dataclasses.dataclass(frozen=True)
class GeneratedSplit(Sequence[Problem]):
    """Generates each problem on demand, from its index alone."""

    task: Task
    split: str
    excluded_keys: frozenset[int] = frozenset()

    def __len__(self) -> int:
        return SPLIT_SIZES[self.split]

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        index = range(len(self))[index]  # Checks the bounds, and resolves a negative index.
        rng = random.Random(f"{self.split}/{index}")
        for _ in range(_MAX_ATTEMPTS):
            problem = calls.generate_problem(self.task, rng)
            if get_split(problem) == self.split and problem.key not in self.excluded_keys:
                return problem
        raise InputError(
            f"none of {_MAX_ATTEMPTS} generated problems belongs to the {self.split} split: "
            "generate_problem must return many different texts"
        )


@dataclasses.dataclass(frozen=True)
class GeneratedDataset:
    task: Task
    excluded_keys: frozenset[int] = frozenset()  # Of problems that training must skip.
    name: ClassVar[str] = "generated"

    def __post_init__(self) -> None:
        if not self.task.overrides("generate_problem"):
            raise InputError("the source `generated` needs a task that defines generate_problem")

    @functools.cached_property
    def digest(self) -> str:
        """Hashes the first problems, so that an edit to another method is no change of data."""
        problems = self._generate_first_problems()
        if problems != self._generate_first_problems():
            raise InputError("generate_problem must take all its randomness from its rng argument")
        try:  # Hosts exchange problems as JSON, and the repr of a set differs between processes.
            extra_columns = json.dumps([problem.extra_columns for problem in problems])
        except TypeError as error:
            raise InputError(f"a generated problem's extra_columns are invalid: {error}") from error
        return hashlib.sha256(ascii([problems, extra_columns]).encode()).hexdigest()[:12]

    def get_training_problems(self, required_field: str) -> Sequence[Problem]:
        problems = GeneratedSplit(self.task, "train", self.excluded_keys)
        if required_field == "answer" and not calls.can_grade(self.task, problems[0]):
            raise InputError("a generated problem has no answer; set requires_gold_answer = False")
        if required_field != "answer" and not problems[0].solution.steps:
            field = "scratchpad.steps" if required_field == "solution" else "prm.corpus_problems"
            raise InputError(f"a generated problem has no solution; give it one, or set {field}=0")
        if required_field == "solution" and not problems[0].solution.answer:
            raise InputError("a generated solution has no answer; use Chain(steps, answer)")
        return problems

    def get_evaluation_problems(self, split: str, limit: int | None = None) -> list[Problem]:
        """Returns distinct problems, so fewer than `limit` if the task has few."""
        problems: dict[int, Problem] = {}
        for problem in GeneratedSplit(self.task, split):
            if len(problems) == limit:
                break
            problems.setdefault(problem.key, problem)
        return list(problems.values())

    def get_evaluation_keys(self) -> set[int]:
        splits = map(self.get_evaluation_problems, EVALUATION_SPLITS)
        return {problem.key for problem in itertools.chain(*splits)}

    def _generate_first_problems(self) -> list[Problem]:
        return list(
            itertools.islice(
                GeneratedSplit(self.task, "train", self.excluded_keys), _DIGEST_PROBLEM_COUNT
            )
        )
