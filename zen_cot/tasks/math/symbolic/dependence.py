"""Traces numbers from the problem through the steps to the answer, matching by magnitude."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction

from zen_cot.tasks.math.symbolic import units
from zen_cot.tasks.math.symbolic.checks import Step
from zen_cot.tasks.math.symbolic.expressions import Number
from zen_cot.tasks.math.symbolic.tokens import Token

MAX_KNOWN_VALUES = 120  # With more known values, almost any number has a source.

# Numbers that need no source: small counts, the calendar, the clock, angles and powers of ten.
_CONSTANTS = {*range(5), 7, 10, 12, 14, 24, 28, 30, 31, 52, 60, 90, 100, 180, 360, 365, 366, 1000}
_DECIMAL_CONSTANTS = {0.01, 0.1, 0.25, 0.5, 3.14}
_CHOICE_WORDS = re.compile(
    r"\b(?:which|or|whether|\w{2,}est|most|better|cheaper|m(?:ax|in)imum|enough|cho[oi]\w+"
    r"|options?|decid\w+|until)\b"
)


def get_magnitude(value: Number | float) -> float:
    return float(f"{float(min(abs(value), 1e300)):.9g}")


def add_scaled_values(values: Iterable[float]) -> set[float]:
    """Returns `values` and their conversions to and from percentages or cents."""
    return {get_magnitude(value * scale) for value in values for scale in (1, 100, 0.01)}


def find_values(step: Step) -> set[float]:
    """Returns the numbers in `step`: in digits, in words, as a fraction or in a ratio (4:11)."""
    values = {get_magnitude(token.value) for token in step.tokens if token.kind == "number"}
    unparsed = " ".join(token.text for token in step.tokens if token.kind == "unknown")
    values |= set(map(float, re.findall(r"\d{1,9}", unparsed)))
    counts = [units.NUMBER_WORDS.get(word.removesuffix("'s"), 0) for word in step.words]
    values |= set(counts) - {0}
    values |= {tens + ones for tens, ones in itertools.pairwise(counts) if tens >= 20}
    for side in step.sides:
        for number in side.numbers:
            values.add(get_magnitude(number.value))
            if units.get_dimension(number.units) in ("count", "ratio", "money"):
                values.add(get_magnitude(number.value * units.get_size(number.units[:1])))
        if side.value is not None and len(side.numbers) <= 2 and not {"+", "*"} & set(str(side)):
            values.add(get_magnitude(side.value))
    return values


def find_results(step: Step) -> set[float]:
    """Returns the final value of each calculation in `step`."""
    sides = [claim.sides[-1] for claim in step.claims if claim.relations[-1:] in (["="], ["≈"])]
    return {get_magnitude(side.value) for side in sides if side.value is not None}


def find_operands(step: Step) -> set[float]:
    numbers = (number for side in step.sides if not side.is_literal for number in side.numbers)
    return {get_magnitude(number.value) for number in numbers}


def find_needed_steps(problem: Step, steps: list[Step], answer: set[float]) -> set[int]:
    """Returns the indices of the steps that `answer` depends on, through numbers and variables."""
    required: set[float | str] = {*answer, *problem.variables}
    indices = set()
    for index, step in reversed(list(enumerate(steps))):
        outputs = find_values(step)
        if results := find_results(step):
            outputs = results | (outputs - find_operands(step))
        rounded = {
            get_magnitude(rounding(value * scale) / scale)
            for value, scale in itertools.product(outputs, (1, 10, 100))
            for rounding in (math.floor, math.ceil)
        }
        uses_fraction = any(terms <= required for terms in _get_fraction_terms(step))
        provided = [*add_scaled_values(outputs), *rounded, *step.variables]
        if uses_fraction or not required.isdisjoint(provided):
            indices.add(index)
            required |= find_values(step) | step.variables
    return indices


def _get_fraction_terms(step: Step) -> Iterator[set[float]]:
    """Yields the terms of each fractional result: `40 * 3/4` and `40 / 4 * 3` both use 3/4."""
    for side in (claim.sides[-1] for claim in step.claims if claim.relations):
        is_fraction = any(token.text in ("/", "frac") for token in side.tokens)
        if is_fraction and isinstance(side.value, Fraction) and side.value.denominator > 1:
            for terms in ([number.value for number in side.numbers], side.value.as_integer_ratio()):
                yield set(map(get_magnitude, terms)) - {1}


def is_fully_derived(problem: Step, needed_steps: list[Step], answer: set[float]) -> bool:
    """Whether `needed_steps` alone derive `answer`, so that all other steps are irrelevant."""
    if _CHOICE_WORDS.search(" ".join(problem.words)):
        return False  # A rejected option is needed, although no later step uses its value.
    given = add_scaled_values(find_values(problem)) | {1, 2, 7, 12, 60, 100}
    derived: set[float] = set()
    for step in needed_steps:
        derived |= find_results(step)
        if not find_operands(step) <= given | derived or step.variables:
            return False
    return bool(answer & derived)


def find_unsourced_numbers(problem: Step, steps: list[Step]) -> dict[int, float]:
    """Maps a step's index to its first operand that is neither given nor derived."""
    words = {word for step in (problem, *steps) for word in step.words}
    factors = set(map(get_magnitude, units.get_conversion_factors(words)))
    known = find_values(problem) | {1}
    unsourced: dict[int, float] = {}
    if "half" in problem.words:  # An hour and a half.
        known |= {value + 0.5 for value in known if value < 20}
    if any(word.startswith(("weekday", "weekend", "friday", "sunday")) for word in problem.words):
        factors |= {5, 6}
    for index, step in enumerate(steps):
        known |= {units.NUMBER_WORDS.get(word, 1) for word in step.words}
        results = find_results(step)  # An annotation may follow the use of its result.
        for claim in (claim for claim in step.claims if claim.relations):
            if len(known) + len(results) > MAX_KNOWN_VALUES:
                return unsourced
            expression = next((s for s in claim.sides if s.trees and not s.variables), None)
            sources = known | results - {get_magnitude(claim.sides[-1].value or 0)}
            for number in expression.numbers if expression and not expression.is_literal else ():
                if index not in unsourced and not _has_source(number, sources, factors):
                    unsourced[index] = get_magnitude(number.value)
            for side in claim.sides:
                known.add(get_magnitude(side.value or 0))
                known.update(get_magnitude(number.value) for number in side.numbers)
        known |= find_values(step)
    return unsourced


def _has_source(number: Token, known: set[float], factors: set[float]) -> bool:
    """Whether `number` is in `known` up to scale or unit, or is one operation from it."""
    value = get_magnitude(number.value)
    if value in known or value in factors | _CONSTANTS | _DECIMAL_CONSTANTS:
        return True
    candidates = add_scaled_values(known) | {1 / other for other in known if other}
    if any(abs(value - other) < number.precision * 0.999 for other in candidates):
        return True
    if any(get_magnitude(value / factor) in known for factor in factors | {0.5, 2, 7, 12, 52, 60}):
        return True
    values = [value, value / 100] if "%" in number.units or 100 in known else [value]
    return any(_is_derivable(value, known) for value in values)


def is_unsupported(answer: set[float], earlier: list[Step]) -> bool:
    """Whether `earlier` has calculations, and `answer` is not near or derivable from its values."""
    known = {value for step in earlier for value in find_values(step) | find_results(step)}
    if len(answer) != 1 or len(known) > MAX_KNOWN_VALUES or not any(map(find_results, earlier)):
        return False
    value = min(answer)
    is_near = any(abs(value - other) < 1 for other in add_scaled_values(known))
    return not is_near and not _is_derivable(value, known | {12, 60})


def _is_derivable(value: float, known: set[float]) -> bool:
    """Whether one arithmetic operation on two values in `known` gives `value`."""
    operands = (b for a in known if a for b in (value - a, value + a, value / a, value * a))
    return any(get_magnitude(operand) in known for operand in operands)
