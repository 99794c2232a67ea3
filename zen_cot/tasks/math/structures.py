"""Compares lists, tuples and equations by their elements. Runs only in the algebra worker.

Each element is compared by the type of the corresponding gold element.
"""

import contextlib
import itertools
import re
from typing import Any

import sympy

from zen_cot.tasks.math import (
    comparators,
    expressions,
    inequalities,
    notation,
    quantities,
    splitting,
)
from zen_cot.tasks.math.expressions import ParseError


def compare_answers(answer: str, gold: str) -> bool:
    answer = comparators.remove_option_label(notation.normalize_answer(answer))
    return _compare(answer, notation.normalize_answer(gold))


def _compare(answer: str, gold: str) -> bool:
    if (is_equal := comparators.compare_normalized(answer, gold)) is not None:
        return is_equal
    # A comparison returns False or raises ParseError if the pair does not have its structure.
    for compare in (
        _compare_collections,
        _compare_relations,
        inequalities.compare_real_sets,
        _compare_values,
    ):
        with contextlib.suppress(ParseError):
            if compare(answer, gold):
                return True
    return False


def _compare_collections(answer: str, gold: str) -> bool:
    (answer_kind, answer_items), (gold_kind, gold_items) = map(
        splitting.parse_collection, (answer, gold)
    )
    if answer_items == [answer] and gold_items == [gold]:
        return False
    kinds = {answer_kind, gold_kind}
    # `1/2 or 0.5` is one value.
    if kinds == {"list"} and 1 in (len(answer_items), len(gold_items)):
        return all(itertools.starmap(_compare, itertools.product(answer_items, gold_items)))
    if len(kinds) > 1 and kinds not in ({"list", "set"}, {"list", "tuple"}):
        return False
    if len(answer_items) != len(gold_items):
        return False
    if answer_kind == "list" and _has_distinct_names(answer_items):
        answer_items = sorted(answer_items, key=lambda item: item.lstrip("\\"))
    elif _has_distinct_names(gold_items):  # `x = 1, y = 2` does not equal `2, 1`.
        return all(map(_compare, answer_items, gold_items))
    # `A, C` is a set of options, but `C, A, B` is a ranking.
    is_letters = all(re.fullmatch("[A-Z]", item) for item in gold_items)
    if (is_letters and gold_items != sorted(gold_items)) or not kinds <= {"list", "set"}:
        return all(map(_compare, answer_items, gold_items))
    return _compare_unordered(answer_items, gold_items)


def _has_distinct_names(items: list[str]) -> bool:
    """Whether each item assigns another variable. `x_1` and `x_2` are roots of one variable."""
    names = {item.partition("=")[0].partition("_")[0].strip() for item in items if "=" in item}
    return len(names) == len(items)


def _compare_unordered(answer_items: list[str], gold_items: list[str]) -> bool:
    unmatched = list(answer_items)
    for gold in gold_items:
        match = next((answer for answer in unmatched if _compare(answer, gold)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _compare_relations(answer: str, gold: str) -> bool:
    answer_sides, answer_operators = splitting.split_relation(answer)
    gold_sides, gold_operators = splitting.split_relation(gold)
    operators = {*answer_operators, *gold_operators}
    if not operators:
        return False
    if not operators.isdisjoint(inequalities.INEQUALITIES):
        return inequalities.compare_inequalities(answer, gold)
    if not gold_operators:
        return any(_compare(value, gold) for value in _get_values(answer_sides, answer_operators))
    gold_values = _get_values(gold_sides, gold_operators)
    if not answer_operators:
        # The left side of `|AB| = 5` names a value, but that of `2x + y = 5` does not.
        is_named = splitting.NAME.fullmatch(gold_sides[0]) or not (
            re.search(r"[-+]|(?<![_{])\d", gold_sides[0])
            and expressions.get_variables(gold_sides[0])
        )
        return bool(is_named) and any(_compare(answer, value) for value in gold_values)
    if splitting.NAME.fullmatch(gold_sides[0]) and _compare(answer_sides[0], gold_sides[0]):
        answer_values = _get_values(answer_sides, answer_operators)
        if any(itertools.starmap(_compare, itertools.product(answer_values, gold_values))):
            return True
    return len(answer_sides) == len(gold_sides) and _compare_equations(answer_sides, gold_sides)


def _get_values(sides: list[str], operators: list[str]) -> list[str]:
    """Returns the result that `x = 2 + 3 = 5` states, or both forms of `1/3 \\approx 0.33`."""
    previous, last = sides[-2:]
    if splitting.NAME.fullmatch(previous) and previous != r"\pi":
        return [last]
    if operators[-1] == r"\approx":
        exact, rounded = (
            expressions.parse_expression(quantities.split_unit(side)[0])
            for side in (previous, last)
        )
        is_close = exact.is_number and rounded.is_number and abs(exact - rounded) <= abs(exact) / 50
        return [previous, last] if is_close else [previous]
    if quantities.parse_quantities(previous):  # `5 = 6` is a hedge.
        return [last] if _compare(last, previous) else []
    # `a + b = 5` states a value, but `x^2 - 4 = 0` is an equation to be solved.
    is_unsolved = (
        len(sides) == 2 and re.search(r"\d", previous) and expressions.get_variables(previous)
    )
    return [] if is_unsolved and not _compare(last, previous) else [last]


def _compare_equations(answer_sides: list[str], gold_sides: list[str]) -> bool:
    """Equations are equal side by side, or if one is a constant multiple of the other."""
    if any(all(map(_compare, sides, gold_sides)) for sides in (answer_sides, answer_sides[::-1])):
        return True
    if len(gold_sides) > 2:
        return False
    answer, gold = (
        expressions.subtract_sides(*answer_sides),
        expressions.subtract_sides(*gold_sides),
    )
    if answer.is_Matrix or gold.is_Matrix or not gold.free_symbols:
        return False
    numerators = (sympy.together(difference).as_numer_denom()[0] for difference in (answer, gold))
    return expressions.compute_ratio(*numerators) is not None


def _compare_values(answer: str, gold: str) -> bool:
    if any(splitting.split_top_level(text, splitting.RELATION)[1] for text in (answer, gold)):
        return False
    (answer_value, answer_unit), (gold_value, gold_unit) = map(_parse_value, (answer, gold))
    if not quantities.compare_units(answer_unit, gold_unit):
        return False
    scales = quantities.get_percent_scales(answer_unit, gold_unit)
    return any(
        expressions.compare_expressions(answer_value * scale, gold_value) for scale in scales
    )


def _parse_value(text: str) -> tuple[Any, quantities.Unit]:
    terms = quantities.parse_quantities(text) or []
    if len(terms) == 1 and not terms[0].unit.is_ambiguous:
        value, is_decimal, unit = terms[0]
        rational = sympy.Rational(value)
        return sympy.Float(rational, 80) if is_decimal else rational, unit
    text, unit = quantities.split_unit(text)
    if len(splitting.parse_collection(text).items) > 2 and ":" in text:
        raise ParseError("a ratio of several terms")
    return expressions.parse_expression(text), unit
