"""The grammar of the synthetic task, and its exact step verifier."""

import re
from typing import NamedTuple

from zen_cot.tasks.verdict import Judgement, Mistake, Verdict
from zen_cot.text.chains import Chain

RELATIONS = {"+": "more", "-": "fewer", "*": "times as many"}

_FACT = re.compile(
    r"(\w+) has (\d{1,9}) (?:(\w+)|(more|fewer) (\w+) than (\w+)|(times as many) (\w+) as (\w+))"
)
_QUESTION = re.compile(r"How many (\w+) does (\w+) have\?")
_STEP = re.compile(r"(\w+) has (\d{1,9}) ([-+*]) (\d{1,9}) = (\d{1,9}) (\w+)\.")


class Variable(NamedTuple):
    """The number of `goods` that `person` has."""

    person: str
    goods: str


class Fact(NamedTuple):
    """Defines `variable` as `amount`, or as `source <operator> amount` if it has an operator."""

    variable: Variable
    amount: int
    operator: str = ""
    source_person: str = ""

    @property
    def source(self) -> Variable:
        return Variable(self.source_person, self.variable.goods)

    def compute_value(self, value: int) -> int:
        results = {"+": value + self.amount, "-": value - self.amount, "*": value * self.amount}
        return results[self.operator]

    def render_sentence(self) -> str:
        person, goods = self.variable
        if not self.operator:
            return f"{person} has {self.amount} {goods}."
        preposition = "as" if self.operator == "*" else "than"
        relation = f"{RELATIONS[self.operator]} {goods} {preposition}"
        return f"{person} has {self.amount} {relation} {self.source_person}."

    def render_step(self, value: int, result: int) -> str:
        person, goods = self.variable
        return f"{person} has {value} {self.operator} {self.amount} = {result} {goods}."


class WordProblem(NamedTuple):
    facts: dict[Variable, Fact]
    target: Variable

    def render_text(self) -> str:
        question = f"How many {self.target.goods} does {self.target.person} have?"
        return " ".join([*(fact.render_sentence() for fact in self.facts.values()), question])

    def find_needed_facts(self) -> list[Fact]:
        """Returns the facts that `target` depends on, in dependency order, or [] if undefined."""
        path: list[Fact] = []
        variable = self.target
        while variable in self.facts and len(path) < len(self.facts):
            path.append(self.facts[variable])
            if not path[-1].operator:
                return path[::-1]
            variable = path[-1].source
        return []


def parse_problem(text: str) -> WordProblem | None:
    """Returns None unless `text` is in the synthetic grammar and needs at least one step."""
    *sentences, question = " ".join(text.split()).split(". ")
    question_match = _QUESTION.fullmatch(question)
    operators = {words: operator for operator, words in RELATIONS.items()}
    facts = {}
    for sentence in sentences:
        if not (match := _FACT.fullmatch(sentence)):
            return None
        person, amount, *rest = filter(None, match.groups())
        relation, goods, source_person = rest if len(rest) == 3 else ("", rest[0], "")
        variable = Variable(person, goods)
        facts[variable] = Fact(variable, int(amount), operators.get(relation, ""), source_person)
    if not question_match or len(facts) < len(sentences):
        return None
    problem = WordProblem(facts, Variable(question_match[2], question_match[1]))
    return problem if len(problem.find_needed_facts()) > 1 else None


def verify_chain(problem: WordProblem, chain: Chain) -> Verdict:
    """Labels every step. A step that correctly uses an incorrect result is not an error."""
    needed = {fact.variable for fact in problem.find_needed_facts()}
    known = {variable: fact.amount for variable, fact in problem.facts.items() if not fact.operator}
    steps = [_verify_step(problem, needed, known, step) for step in chain.steps]
    if problem.target not in known:
        answer = Judgement(-1, f"no step reaches {problem.target.person}")
    elif chain.answer != str(known[problem.target]):
        answer = Judgement(-1, f"the steps give {known[problem.target]}")
    else:
        answer = Judgement(1, "follows from the steps")
    return Verdict(steps, answer)


def _verify_step(
    problem: WordProblem, needed: set[Variable], known: dict[Variable, int], step: str
) -> Judgement:
    """Labels `step`, and records its result in `known`."""
    if not (match := _STEP.fullmatch(step)):
        return Judgement(-1, "not in the task's step format")
    variable = Variable(match[1], match[6])
    value, operator, amount, result = int(match[2]), match[3], int(match[4]), int(match[5])
    fact = problem.facts.get(variable)
    if fact is None or not fact.operator:
        return Mistake(-1, "no fact leads to it")
    previous_result = known.get(variable)
    known[variable] = result
    if operator != "-" and amount != fact.amount:  # Addition and multiplication are commutative.
        value, amount = amount, value
    if (operator, amount) != (fact.operator, fact.amount):
        return Mistake(-1, "misreads the problem")
    if value != known.get(fact.source):
        return Mistake(-1, f"{fact.source_person} is not known to have {value}")
    if result != fact.compute_value(value):
        return Mistake(-1, f"wrong arithmetic: expected {fact.compute_value(value)}")
    if variable not in needed:
        return Judgement(-1, "irrelevant to the question")
    if previous_result == result:
        return Judgement(0, "repeats an earlier step")
    return Judgement(1, "correct and needed")
