"""The interface that a task implements. Other packages call it through `tasks.calls`."""

import random
from collections.abc import Sequence

from zen_cot.tasks.math import answers, grader
from zen_cot.tasks.verdict import Verdict
from zen_cot.text.chains import Chain, Problem

# -1, 0, 1 or None, alone or with a reason.
StepLabel = int | tuple[int | None, str] | None


class Task:
    """Defines which answers and steps are correct. A subclass overrides any of these methods."""

    # False if `grade_answer` needs no gold answer, so that problems without one are used too.
    requires_gold_answer = True

    def grade_answer(self, problem: Problem, answer: str) -> bool | grader.Grade:
        """Returns whether `answer` is correct. The default compares it with `problem.answer`.

        Raise `TimeoutError` to count the answer as wrong and report it as `timed_out`.
        """
        return grader.grade_answers([(answer, problem.answer)])[0]

    def verify_steps(self, problem: Problem, chain: Chain) -> Sequence[StepLabel] | Verdict:
        """Returns a label for each of `chain.steps`, then for whether `chain.answer` follows.

        1 is correct and needed, 0 adds nothing new, -1 is wrong or irrelevant, None is undecided.
        """
        return [(None, "the task has no step verifier")] * (len(chain.steps) + 1)

    def extract_answer(self, text: str) -> str | None:
        """Returns the answer in a model's text. The default is tagged, boxed or announced."""
        return answers.find_answer(text)

    def generate_problem(self, rng: random.Random) -> Problem:
        """Returns a problem that depends on `rng` alone. Scratchpad training needs its solution."""
        raise NotImplementedError

    def overrides(self, method_name: str) -> bool:
        """Returns whether this task replaces the default implementation of a method."""
        return getattr(type(self), method_name) is not getattr(Task, method_name)
