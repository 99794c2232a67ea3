"""Decides whether a relation between two constant expressions holds."""

import itertools
import re
from fractions import Fraction

from zen_cot.tasks.math.symbolic import expressions, units
from zen_cot.tasks.math.symbolic.claims import Claim, Side
from zen_cot.tasks.math.symbolic.expressions import Number

_APPROXIMATION_WORDS = re.compile(r"\b(?:round|approx|about\b|roughly|nearest|estimat)")
_ROUNDED_DECIMAL = re.compile(r"\.(?:33|6[67]|\d{3})")


def is_close(a: Number, b: Number, tolerance: Fraction | float = 0) -> bool:
    """Compares fractions exactly, and other numbers up to floating-point error."""
    if isinstance(a, Fraction) and isinstance(b, Fraction):
        return a == b or abs(a - b) < tolerance
    return abs(a - b) <= tolerance + 1e-9 * max(abs(a), abs(b), 1e-3)


def check_relation(left: Side, relation: str, right: Side, claim: Claim) -> bool | None:
    """Returns True if any interpretation holds, False if none does, and None if undecidable."""
    a, b = left.value, right.value
    if a is None or b is None or relation == "≡":
        return None
    if max(abs(a), abs(b)) > 1e100 or min(abs(a) or 1, abs(b) or 1) < 1e-100:
        return (a == b and relation == "=") or None  # Outside the safe float range.
    if relation in "<>≤≥":
        if a.imag or b.imag or any(number.units for number in left.numbers + right.numbers):
            return None
        return relation in "≤≥" if is_close(a, b) else (a.real < b.real) == (relation in "<≤")
    if left.is_literal and right.is_literal:
        return _check_conversion(left, right)
    words = f"{claim.words_before} {claim.words_after}"
    is_approximate = relation == "≈" or bool(_APPROXIMATION_WORDS.search(words))
    pairs = list(itertools.product(_list_values(left), _list_values(right)))
    converted = list(itertools.product(_list_values(left, None), _list_values(right, None)))
    for x, y in converted if _has_mixed_units(left) else pairs + converted:
        right_tolerance = _compute_tolerance(left, right, y, is_approximate)
        left_tolerance = _compute_tolerance(right, left, x, is_approximate)
        if is_close(x, y, max(right_tolerance, left_tolerance)):
            return True
    # `2 + 3 = 5 * 2 = 10` continues from a result: bad notation, but not an error.
    prefixes = (Side(right.tokens[:end]) for end in range(1, min(len(right.tokens), 8)))
    if any(prefix.value == a for prefix in prefixes):
        if right is not claim.sides[-1]:
            return True
        if claim.words_after:  # `2 + 3 = 5 times 2 is 10` continues in words.
            return None
    return None if _may_be_shorthand(left, right, pairs) else False


def _list_values(side: Side, scaled_units: tuple[str, ...] | None = ("%",)) -> list[Number]:
    """Returns the possible values: `20%` is 0.2 or 20. `scaled_units=None` converts every unit."""
    scalings = [scaled_units, ()] if scaled_units and "%" in side.units else [scaled_units]
    variants = itertools.product(side.trees, scalings)
    values = (expressions.evaluate_tree(tree, {}, scaling) for tree, scaling in variants)
    return [value for value in values if value is not None and abs(value) < 1e150]


def _compute_tolerance(
    exact: Side, stated: Side, value: Number, is_approximate: bool
) -> Fraction | float:
    """Returns the error that rounding can cause in `stated`, whose value is `value`."""
    if any(number.precision < 1e-9 for number in exact.numbers + stated.numbers):
        return 1e-9 * abs(value)  # A calculator's floating-point error.
    is_sum = all(t.kind in ("number", "open", "close") or t.text in "+-" for t in exact.tokens)
    if is_sum and not is_approximate:
        return 0  # Sums of decimals are exact.
    has_rounded_operand = any(_ROUNDED_DECIMAL.search(number.text) for number in exact.numbers)
    relative_error = 0.02 if is_approximate else 0.011 if has_rounded_operand else 0
    if stated.is_literal and stated.value:
        precision = stated.numbers[0].precision * abs(value / stated.numbers[0].value)
        return precision + relative_error * abs(value) if relative_error else precision
    has_decimal = any("." in number.text for number in stated.numbers)
    return abs(value) * max(relative_error, 0.005 if has_decimal else 0)


def _check_conversion(left: Side, right: Side) -> bool | None:
    """Two literals are checked only as a unit conversion: `2 hours = 120 minutes`."""
    a, b = left.numbers[0], right.numbers[0]
    ratio = units.get_size(a.units) / units.get_size(b.units)
    if ratio == 1:
        return None
    if is_close(a.value * ratio, b.value, 0 if "%" in a.units + b.units else b.value / 50):
        return True
    same_dimension = units.get_dimension(a.units) == units.get_dimension(b.units)
    return False if same_dimension and len(a.units) == len(b.units) == 1 else None


def _has_mixed_units(side: Side) -> bool:
    """`2 hours + 30 minutes` and `5 km/hour * 3 days` are valid only with the units converted."""
    if len(side.tokens) != 3 or len(side.numbers) != 2:
        return False
    first, second = (number.units for number in side.numbers)
    if side.tokens[1].text == "*" and units.get_denominator(first):
        first = units.get_denominator(first)
    elif side.tokens[1].text == "*":
        second = units.get_denominator(second)
    return (
        side.tokens[1].text in "+-*"
        and units.get_dimension(first) == units.get_dimension(second) not in ("", "count")
        and units.get_size(first[:1]) != units.get_size(second[:1])
        and not units.get_denominator(first + second)
    )


def _may_be_shorthand(left: Side, right: Side, pairs: list[tuple[Number, Number]]) -> bool:
    """Whether a false `=` may abbreviate a true statement. `pairs` are the sides' values."""
    factors = units.get_conversion_factors(left.units | right.units)
    if any(is_close(x * factor, y, abs(y) / 200) for x, y in pairs for factor in factors):
        return True  # An implicit unit conversion: 30 * 4 = 2 hours.
    a, b = map(abs, pairs[0])
    operators = {token.text for token in left.tokens if token.kind == "operator"}
    if operators == {"/"} and len(left.numbers) == 2 and not left.numbers[0].units:
        return bool(right.units) and a < 1 < b  # A fraction of a total: 2/3 = $20.
    if left.is_literal:  # 3 boxes = 3 * 12.
        return bool(left.units) and not units.get_dimension(left.numbers[0].units)
    if operators <= {"+", "-"} and (dropped_units := left.units - right.units - {"$"}):
        return "%" in dropped_units or b > 2 * a  # 50 + 10% = 55, or 2 pens + 1 pad = $7.
    return False
