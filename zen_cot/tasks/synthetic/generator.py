"""Generates the synthetic task's word problems, and solutions with injected flaws."""

import dataclasses
import itertools
import random
import re
import zlib
from collections.abc import Sequence
from typing import ClassVar

from zen_cot.config import default_config
from zen_cot.errors import InputError
from zen_cot.tasks.synthetic.word_problems import Fact, Variable, WordProblem
from zen_cot.text.chains import Chain, Problem

PEOPLE = (
    "Ava Ben Cleo Dan Eli Fay Gus Hana Ivan Jade Kai Lena Milo Nia Omar Pia Quinn Rosa Sam Tara "
    "Uma Vic Wren Zoe"
).split()
GOODS = "apples books coins eggs marbles pens shells stamps".split()
OPERAND_RANGES = {"+": range(2, 10), "-": range(2, 10), "*": range(2, 4)}
MAX_COUNT = 99
MAX_DISTRACTORS = 3
MAX_STEPS = len(PEOPLE) - 1 - 2 * MAX_DISTRACTORS
SPLIT_SIZES = {"train": 10_000_000, "validation": 10_000, "test": 10_000}


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The range of step counts of the problems, and the rate of each flaw in the solutions."""

    min_steps: int
    max_steps: int
    irrelevant_rate: float  # Per solution: one step computes a distractor.
    repeat_rate: float  # Per solution: one step is written twice.
    early_stop_rate: float  # Per solution: the answer comes before the last step.
    slip_rate: float  # Per step: the result is off by 1 to 3, and the error propagates.

    def __post_init__(self) -> None:
        if not 2 <= self.min_steps <= self.max_steps <= MAX_STEPS:
            raise InputError(
                f"the synthetic task needs 2 <= min_steps <= max_steps <= {MAX_STEPS}, "
                f"got min_steps={self.min_steps} and max_steps={self.max_steps}"
            )

    @classmethod
    def parse(cls, text: str) -> "Corpus":
        """Parses `synthetic` or `synthetic:MIN_STEPS-MAX_STEPS`. All flaw rates are 0."""
        if not (match := re.fullmatch(r"synthetic(?::(\d+)-(\d+))?", text)):
            raise InputError(f"source {text} is not synthetic or synthetic:MIN_STEPS-MAX_STEPS")
        defaults = default_config().data.synthetic
        min_steps, max_steps = match[1] or defaults.min_steps, match[2] or defaults.max_steps
        return cls(int(min_steps), int(max_steps), 0, 0, 0, 0)

    # The members below implement `datasets.Dataset`.
    name: ClassVar[str] = "synthetic"

    @property
    def digest(self) -> str:
        return repr(dataclasses.astuple(self))

    def get_training_problems(self, need: str) -> Sequence[Problem]:
        return ProblemSplit(self, "train")

    def get_evaluation_problems(self, split: str, limit: int | None = None) -> list[Problem]:
        return list(itertools.islice(ProblemSplit(self, split), limit))

    def get_evaluation_keys(self) -> set[int]:
        return {
            p.key for split in ("validation", "test") for p in self.get_evaluation_problems(split)
        }


@dataclasses.dataclass(frozen=True)
class ProblemSplit(Sequence[Problem]):
    """One split. Each problem is generated on demand, seeded by the split and its index."""

    corpus: Corpus
    split: str

    def __len__(self) -> int:
        return SPLIT_SIZES[self.split]

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        rng = random.Random(f"{self.split}/{range(len(self))[index]}")
        step_count = rng.randint(self.corpus.min_steps, self.corpus.max_steps)
        while True:
            people = rng.sample(PEOPLE, step_count + 1 + 2 * MAX_DISTRACTORS)
            goods = rng.choice(GOODS)
            needed, values = _generate_fact_chain(rng, people[: step_count + 1], goods)
            if _assign_split(needed) == self.split:
                break
        answer = values[needed[-1].variable]
        distractors = _generate_distractors(rng, people[step_count + 1 :], needed, values)
        facts = needed + distractors
        rng.shuffle(facts)
        problem = WordProblem({fact.variable: fact for fact in facts}, needed[-1].variable)
        solution = _generate_solution(rng, self.corpus, needed, distractors)
        return Problem(problem.render_text(), str(answer), solution, steps_required=step_count)


def _assign_split(needed: Sequence[Fact]) -> str:
    """Hashes only the needed facts, so that order and distractors do not change the split."""
    bucket = zlib.crc32(" ".join(fact.render_sentence() for fact in needed).encode()) % 10
    return {0: "test", 1: "validation"}.get(bucket, "train")


def _generate_fact_chain(
    rng: random.Random, people: list[str], goods: str
) -> tuple[list[Fact], dict[Variable, int]]:
    facts = [Fact(Variable(people[0], goods), rng.randint(2, 60))]
    values = {facts[0].variable: facts[0].amount}
    for person in people[1:]:
        facts.append(_generate_related_fact(rng, person, facts[-1].variable, values))
    return facts, values


def _generate_related_fact(
    rng: random.Random, person: str, source: Variable, values: dict[Variable, int]
) -> Fact:
    """Returns a fact that depends on `source`, and adds its value to `values`."""
    while True:
        operator = rng.choice("++--*")
        amount = rng.choice(OPERAND_RANGES[operator])
        fact = Fact(Variable(person, source.goods), amount, operator, source.person)
        if 2 <= (value := fact.compute_value(values[source])) <= MAX_COUNT:
            values[fact.variable] = value
            return fact


def _generate_distractors(
    rng: random.Random, people: list[str], needed: list[Fact], values: dict[Variable, int]
) -> list[Fact]:
    """Returns unused branches of the `needed` facts, and pairs of facts about other goods."""
    facts = []
    for _ in range(rng.randint(1, MAX_DISTRACTORS)):
        if rng.random() < 0.5:
            source = rng.choice(needed[:-1]).variable
            facts.append(_generate_related_fact(rng, people.pop(), source, values))
        else:
            goods = rng.choice([goods for goods in GOODS if goods != needed[0].variable.goods])
            facts += _generate_fact_chain(rng, [people.pop(), people.pop()], goods)[0]
    return facts


def _generate_solution(
    rng: random.Random, corpus: Corpus, needed: list[Fact], distractors: list[Fact]
) -> Chain:
    step_facts = needed[1:]
    if rng.random() < corpus.irrelevant_rate:
        distractor = rng.choice([fact for fact in distractors if fact.operator])
        variables = [fact.variable for fact in needed]
        min_index = variables.index(distractor.source) if distractor.source in variables else 0
        step_facts.insert(rng.randrange(min_index, len(step_facts)), distractor)
    if rng.random() < corpus.early_stop_rate:
        step_facts = step_facts[: rng.randrange(1, len(step_facts))]

    values = {fact.variable: fact.amount for fact in needed + distractors if not fact.operator}
    steps = []
    for fact in step_facts:
        result = fact.compute_value(values[fact.source])
        if rng.random() < corpus.slip_rate:
            result += rng.choice((-3, -2, -1, 1, 2, 3))
        values[fact.variable] = abs(result)
        steps.append(fact.render_step(values[fact.source], abs(result)))
    if rng.random() < corpus.repeat_rate:
        index = rng.randrange(len(steps))
        steps.insert(index, steps[index])
    return Chain(tuple(steps), str(values[step_facts[-1].variable]))
