"""Countdown: combine three numbers with +, - and * to make a target. See docs/tasks.md."""

import operator
import random
import re

from zen_cot import Chain, Problem, Task

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
STEP = re.compile(r"(-?\d{1,6}) ([-+*]) (\d{1,6}) = (-?\d{1,6})")
ANSWER = re.compile(r"\((\d{1,6}) ([-+*]) (\d{1,6})\) ([-+*]) (\d{1,6})")


class Countdown(Task):
    def generate_problem(self, rng: random.Random) -> Problem:
        a, b, c = numbers = [rng.randint(1, 9) for _ in range(3)]
        first, second = rng.choices(list(OPERATORS), k=2)
        partial = OPERATORS[first](a, b)
        target = OPERATORS[second](partial, c)
        steps = (f"{a} {first} {b} = {partial}", f"{partial} {second} {c} = {target}")
        return Problem(
            text=f"Make {target} from {a}, {b} and {c}.",
            answer=str(target),
            solution=Chain(steps, f"({a} {first} {b}) {second} {c}"),
            extra_columns={"numbers": numbers},
        )

    def grade_answer(self, problem: Problem, answer: str) -> bool:
        # The model's text is parsed, and never passed to `eval`.
        if not (match := ANSWER.fullmatch(answer)):
            return False
        a, b, c = numbers = [int(match[index]) for index in (1, 3, 5)]
        value = OPERATORS[match[4]](OPERATORS[match[2]](a, b), c)
        uses_each_number = sorted(numbers) == sorted(problem.extra_columns["numbers"])
        return uses_each_number and value == int(problem.answer)

    def verify_steps(self, problem: Problem, chain: Chain) -> list[tuple[int, str]]:
        available = list(problem.extra_columns["numbers"])
        labels = [verify_step(step, available) for step in chain.steps]
        if available != [int(problem.answer)]:
            return [*labels, (-1, "the steps do not make the target from all the numbers")]
        if not self.grade_answer(problem, chain.answer or ""):
            return [*labels, (-1, "the answer does not make the target")]
        return [*labels, (1, "the steps and the answer make the target")]


def verify_step(step: str, available: list[int]) -> tuple[int, str]:
    """Labels a step, and replaces its operands in `available` with its result."""
    if not (match := STEP.fullmatch(step)):
        return -1, "not a calculation"
    a, b, result = (int(match[index]) for index in (1, 3, 4))
    if a not in available or available.count(b) < (2 if a == b else 1):
        return -1, "uses a number that is not available"
    available.remove(a)
    available.remove(b)
    available.append(result)
    if result != (expected := OPERATORS[match[2]](a, b)):
        return -1, f"wrong arithmetic: expected {expected}"
    return 1, "correct"
