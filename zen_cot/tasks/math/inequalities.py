"""Compares inequalities, intervals and their unions. Runs only in the algebra worker."""

import functools
import itertools
import re
from typing import Any

import sympy

from zen_cot.tasks.math import expressions, splitting
from zen_cot.tasks.math.expressions import ParseError

INEQUALITIES = {"<": sympy.Lt, ">": sympy.Gt, r"\le": sympy.Le, r"\ge": sympy.Ge, r"\ne": sympy.Ne}
_SET_BUILDER = re.compile(r"\\\{ ?[a-z] ?(?:\\in \\mathbb\{R\} ?)?(?:[|:]|\\mid)(.*)\\\}")
_NAMED_SETS = {
    r"\\mathbb ?\{?R\}?|[aA]ll real(?:s| numbers)": sympy.S.Reals,
    r"\\emptyset|\\\{ ?\\\}|[nN]o solutions?": sympy.S.EmptySet,
}


def compare_inequalities(answer: str, gold: str) -> bool:
    def compare_pair(first: Any, second: Any) -> bool:
        ratio = expressions.compute_ratio(first.lhs, second.lhs) if second.free_symbols else None
        if not ratio:
            return False
        return first.func == (second if ratio.is_positive else second.reversed).func

    answer_chain, gold_chain = _parse_inequalities(answer), _parse_inequalities(gold)
    orders = (answer_chain, answer_chain[::-1]) if len(answer_chain) == len(gold_chain) else ()
    return any(all(map(compare_pair, inequalities, gold_chain)) for inequalities in orders)


def compare_real_sets(answer: str, gold: str) -> bool:
    """Compares intervals, their unions, and inequalities in one variable, in any combination."""
    variables: set[Any] = set()
    answer_set, gold_set = (_parse_real_set(text, variables) for text in (answer, gold))
    if len(variables) > 1 or (answer_set.is_empty and variables):
        return False
    return answer_set == gold_set or answer_set.symmetric_difference(gold_set).is_empty is True


def _parse_inequalities(text: str) -> list[Any]:
    """Returns each inequality of a chain such as `1 < x \\le 3`, with zero as its right side."""
    sides, operators = splitting.split_relation(text)
    if not operators or not set(operators) <= set(INEQUALITIES):
        raise ParseError("not an inequality")
    differences = itertools.starmap(expressions.subtract_sides, itertools.pairwise(sides))
    pairs = zip(operators, differences, strict=True)
    return [INEQUALITIES[operator](difference, 0, evaluate=False) for operator, difference in pairs]


def _parse_real_set(text: str, variables: set[Any]) -> Any:
    """Adds the variables that `text` constrains to `variables`."""
    text = text.strip()
    for pattern, named_set in _NAMED_SETS.items():
        if re.fullmatch(pattern, text):
            return named_set
    if builder := _SET_BUILDER.fullmatch(text):
        return _parse_real_set(builder[1], variables)
    for separator, combine in (
        (r",? ~?or |\\cup", sympy.Union),
        (r" ~?and |\\cap", sympy.Intersection),
        (r"\\setminus|\\backslash|- ?(?=\\\{)", sympy.Complement),
    ):
        parts = splitting.split_top_level(text, separator)[0]
        if len(parts) > 1:
            return functools.reduce(combine, [_parse_real_set(part, variables) for part in parts])
    kind, items = splitting.parse_collection(text)
    if kind == "list" and len(items) > 1:  # `x > 1, x < 3` and `x < 1, x > 3`
        sets = [_parse_real_set(item, variables) for item in items]
        if not variables or len(sets) > 2:
            raise ParseError("a list, not a set")
        return (
            sympy.Union(*sets) if sympy.Intersection(*sets).is_empty else sympy.Intersection(*sets)
        )
    if kind == "list":
        return _solve_relation(text, variables)
    values = [expressions.evaluate_exactly(expressions.parse_expression(item)) for item in items]
    if not all(value.is_number and value.is_extended_real for value in values):
        raise ParseError("not real numbers")
    if kind == "set":
        return sympy.FiniteSet(*values)
    if len(values) != 2 or values[0] >= values[1]:
        raise ParseError("not an interval")
    return sympy.Interval(*values, left_open=kind[0] != "[", right_open=kind[-1] != "]")


def _solve_relation(text: str, variables: set[Any]) -> Any:
    sides, operators = splitting.split_relation(text)
    if operators in ([r"\in"], ["="]) and splitting.NAME.fullmatch(sides[0]):
        variables |= expressions.get_variables(sides[0])
        return _parse_real_set(
            sides[1] if operators == [r"\in"] else rf"\{{{sides[1]}\}}", variables
        )
    inequalities = _parse_inequalities(text)
    variables.update(*(inequality.free_symbols for inequality in inequalities))
    # An unsolved inequality such as `x^2 < 4` restates the problem, so it must be linear.
    for inequality in inequalities:
        symbols = inequality.free_symbols
        polynomial = inequality.lhs.as_poly(*symbols) if len(symbols) == 1 else None
        if polynomial is None or polynomial.degree() != 1:
            raise ParseError("not a linear inequality in one variable")
    return sympy.Intersection(*(inequality.as_set() for inequality in inequalities))
