"""Parses and compares single LaTeX expressions with sympy. Runs only in the algebra worker."""

import functools
import itertools
import re
from fractions import Fraction
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy

from zen_cot.tasks.math import notation, quantities

_MAX_DIGITS = 500  # Constants that agree to this many digits are equal.
_REWRITE_RULES = {
    # A mixed number, and a repeating decimal.
    r"(?<![\w.^}])(\d+)(?: ?\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))": (
        lambda match: f"({match[1]}+{'/'.join(filter(None, match.groups()[1:]))})"
    ),
    r"(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?": lambda match: (
        f"(({int(match[1] + match[2] + match[3])}-{int(match[1] + match[2] or 0)})"
        f"/{'9' * len(match[3])}{'0' * len(match[2])})"
    ),
    # The library parses `a(a+1)` as a function call, and `dx` as one symbol.
    r"(?<![\\a-zA-Z])([a-zA-Z]*[a-eijk-zA-Z]) ?(?=\([^()]*[-+])": r"\1 \\cdot ",
    r"\\int.*|(?<![\\a-zA-Z{])([a-z]*?)d ?(?=[a-z\\])(?!\\(?:cdot|times|div))": lambda match: (
        match[0] if match[1] is None else match[1] + "{d}"
    ),
    r"(\\sqrt\[[3579]\])\{-([\d.]+)\}": r"(-\1{\2})",  # The real root, not the principal one.
    r"(?<![\w.])\.(?=\d)": "0.",
    "°": r"^\\circ",
    r"\$": "",
    "%": r"\\%",
}


class ParseError(ValueError):
    """The text is not one mathematical expression."""


class _Parser(_Latex2Sympy):
    """Overrides the conversions by which the library would make different answers equal."""

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        """The library adds adjacent numbers, so that `3(4)` and `3 4` are both 7."""
        if any(a.getText().isdigit() and b.getText().isdigit() for a, b in itertools.pairwise(arr)):
            raise ParseError("expected an operator between adjacent numbers")
        return functools.reduce(lambda a, b: a * b, map(self.convert_postfix, arr))

    def convert_atom(self, atom: Any) -> Any:
        """The library drops the radix of `101_2`."""
        if (number := atom.number_subexpr()) and "_" in number.getText():
            return sympy.Symbol(re.sub("[{}]", "", number.getText()))
        return super().convert_atom(atom)


@functools.lru_cache(maxsize=1024)
def parse_expression(text: str) -> Any:
    """Returns a sympy expression or matrix. Variables are real and case-sensitive."""
    text = notation.remove_text_markers(text)
    for pattern, replacement in _REWRITE_RULES.items():
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    # The library parses `I` as the imaginary unit and `\gamma` as Euler's constant.
    text = re.sub(r"(?<![\\a-z])I|\\gamma(?![a-z(])", lambda match: _rename_symbol(match[0]), text)
    config = ConversionConfig(lowercase_symbols=False)
    try:
        expression = _Parser(is_real=True, convert_degrees=True, config=config).parse(text)
    except Exception as error:
        if type(error) is not Exception:  # The library raises plain Exception for bad syntax.
            raise
        raise ParseError(str(error)) from error
    if not isinstance(expression, sympy.Expr | sympy.MatrixBase):
        raise ParseError(f"not an expression: {text}")
    return expression.xreplace({sympy.Symbol("i", real=True): sympy.I})


def evaluate_exactly(expression: Any) -> Any:
    """Evaluates `expression` with each decimal replaced by the equal rational."""
    decimals = {number: sympy.Rational(str(number)) for number in expression.atoms(sympy.Float)}
    return expression.xreplace(decimals).doit()


def compare_expressions(answer: Any, gold: Any) -> bool:
    if answer.is_Matrix or gold.is_Matrix:
        if not (answer.is_Matrix and gold.is_Matrix and answer.shape == gold.shape):
            return False
        return all(map(compare_expressions, sympy.Matrix(answer.doit()), sympy.Matrix(gold.doit())))
    is_decimal = answer.has(sympy.Float) or gold.has(sympy.Float)
    answer, gold = evaluate_exactly(answer), evaluate_exactly(gold)
    if answer.has(sympy.nan, sympy.zoo) or gold.has(sympy.nan, sympy.zoo):
        return False
    if answer == gold:
        return True
    if is_decimal and answer.is_number and gold.is_number and answer.is_finite and gold.is_finite:
        parts = zip(_approximate_parts(answer), _approximate_parts(gold), strict=True)
        return all(quantities.compare_values(*pair, is_decimal=True) for pair in parts)
    return _is_zero(answer - gold)


def compute_ratio(answer: Any, gold: Any) -> Any:
    """Returns answer / gold if that is a finite nonzero constant, or else None."""
    ratio = sympy.simplify(answer / gold)
    return ratio if ratio.is_number and ratio.is_finite and ratio.is_zero is False else None


def get_variables(text: str) -> set[Any]:
    return parse_expression(quantities.split_unit(text)[0]).free_symbols


def subtract_sides(left: str, right: str) -> Any:
    minuend, subtrahend = (parse_expression(side) for side in (left, right))
    return evaluate_exactly(minuend) - evaluate_exactly(subtrahend)


def _rename_symbol(name: str) -> str:
    return r"\hat{" + name.removeprefix("\\") + "}"


def _approximate_parts(number: Any) -> list[Fraction]:
    parts = number.as_real_imag()
    return [Fraction(str(part if part.is_Rational else part.evalf(60))) for part in parts]


def _is_zero(difference: Any) -> bool:
    """A nonzero value at one point rejects quickly. Only simplification accepts variables."""
    variables = sorted(difference.free_symbols, key=str)
    point = {symbol: sympy.Rational(13 + 6 * index, 11) for index, symbol in enumerate(variables)}
    try:
        value = difference.xreplace(point).evalf(15, maxn=_MAX_DIGITS, strict=True)
        if value.is_number and value.is_finite and value != 0:
            return False
    except sympy.PrecisionExhausted:
        if not variables:
            return sympy.simplify(difference) == 0 or _is_negligible(difference)
    except (TypeError, ValueError):  # The point is not valid, as for the index of a sum.
        pass
    return (
        sympy.expand(difference) == 0
        or sympy.simplify(difference) == 0
        or sympy.simplify(difference.rewrite(sympy.exp)) == 0
    )


def _is_negligible(constant: Any) -> bool:
    return bool(abs(constant.evalf(_MAX_DIGITS)) < sympy.Rational(1, 10 ** (_MAX_DIGITS - 50)))
