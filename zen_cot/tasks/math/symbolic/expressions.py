"""Parses tokens into a tree and evaluates it, exactly if possible. No text is executed."""

import cmath
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from zen_cot.tasks.math.symbolic import units
from zen_cot.tasks.math.symbolic.tokens import STOP, Token

MAX_TOKENS = 400
MAX_DEPTH = 60
MAX_BITS = 4096
MAX_FACTORIAL = 500

Number = Any  # A Fraction if the value is exact, or else a complex.
Tree = Token | tuple[Any, ...]  # A number or a variable, or (operation, *arguments).

CONSTANTS = {"\\pi": complex(math.pi), "i": 1j}
TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc")


def parse_tokens(tokens: Sequence[Token], tight_fractions: bool = False) -> Tree | None:
    """Returns None if invalid. With `tight_fractions`, `6 / 1/2` is 12 and `1/2x` is `1/(2x)`."""
    if len(tokens) > MAX_TOKENS:
        return None
    parser = _Parser(tokens, tight_fractions)
    try:
        tree = parser.parse_sum(0)
    except ValueError:
        return None
    return tree if len(parser.remaining) == 1 else None


def evaluate_tree(
    tree: Tree, variables: Mapping[str, Number], scaled_units: Sequence[str] | None = ("%",)
) -> Number | None:
    """Returns the value of `tree`, or None if it is undefined or overflows.

    A number is multiplied by the size of its unit if that is in `scaled_units`. None selects all.
    """
    try:
        return _evaluate_node(tree, variables, scaled_units)
    except (ArithmeticError, ValueError, KeyError):
        return None


def list_nodes(tree: Tree) -> list[Tree]:
    if isinstance(tree, Token):
        return [tree]
    return [tree, *(node for child in tree[1:] for node in list_nodes(child))]


class _Parser:
    """A recursive-descent parser. `remaining` is a stack with the next token on top."""

    def __init__(self, tokens: Sequence[Token], tight_fractions: bool):
        self.remaining = [STOP, *reversed(tokens)]
        self.tight_fractions = tight_fractions

    def accept_token(self, *texts: str) -> str:
        return self.remaining.pop().text if self.remaining[-1].text in texts else ""

    def parse_sum(self, depth: int) -> Tree:
        tree = self.parse_product(depth)
        while sign := self.accept_token("+", "-"):
            tree = (sign, tree, self.parse_product(depth))
        return tree

    def parse_product(self, depth: int) -> Tree:
        tree = self.parse_factor(depth)
        while True:
            if self.accept_token("*"):
                tree = ("*", tree, self.parse_factor(depth))
            elif self.accept_token("/", "÷"):
                denominator = self.parse_factor(depth)
                if self.tight_fractions:
                    if not self.remaining[-1].follows_space and self.accept_token("/"):
                        denominator = ("/", denominator, self.parse_factor(depth))
                    denominator = self.parse_implicit_product(denominator, depth)
                tree = ("/", tree, denominator)
            elif (product := self.parse_implicit_product(tree, depth)) is not tree:
                tree = product
            else:
                return tree

    def parse_implicit_product(
        self, tree: Tree, depth: int, kinds: str = "variable open function"
    ) -> Tree:
        while self.remaining[-1].kind in kinds.split():
            tree = ("*", tree, self.parse_factor(depth))
        return tree

    def parse_factor(self, depth: int) -> Tree:
        if depth > MAX_DEPTH:
            raise ValueError(f"expression nesting exceeds {MAX_DEPTH=}")
        if sign := self.accept_token("-", "+"):
            return ("negate" if sign == "-" else "plus", self.parse_factor(depth + 1))
        tree = self.parse_atom(depth + 1)
        if self.accept_token("!"):
            tree = ("factorial", tree)
        if self.accept_token("^"):
            tree = ("^", tree, self.parse_factor(depth + 1))
        if unit := self.accept_token("%", "°"):
            tree = ("*", tree, Token("number", "1", units=(unit,)))
        return tree

    def parse_atom(self, depth: int) -> Tree:
        if len(self.remaining) == 1 or depth > MAX_DEPTH:
            raise ValueError("expected an operand")
        token = self.remaining.pop()
        if token.kind in ("number", "variable"):
            return token
        if token.kind == "function":
            return self.parse_call(token.text, depth + 1)
        if token.kind != "open" and token.text != "|":
            raise ValueError("expected an operand")
        tree = self.parse_sum(depth)
        if not self.accept_token({"(": ")", "[": "]", "{": "}", "|": "|"}[token.text]):
            raise ValueError("expected a closing bracket")
        return ("abs", tree) if token.text == "|" else tree

    def parse_call(self, name: str, depth: int) -> Tree:
        if name in ("frac", "binom"):
            return ("/" if name == "frac" else name, self.parse_atom(depth), self.parse_atom(depth))
        if name == "sqrt":
            has_degree = self.remaining[-1].text == "["
            degree = self.parse_atom(depth) if has_degree else Token("number", "2")
            return ("root", self.parse_atom(depth), degree)
        if name in ("gcd", "lcm") and self.accept_token("("):
            tree = self.parse_sum(depth)
            while self.accept_token(","):
                tree = (name, tree, self.parse_sum(depth))
            if self.accept_token(")") and tree[0] == name:  # `gcd(12,180)` has one number.
                return tree
            raise ValueError("expected a closing bracket")
        base = self.parse_atom(depth) if name == "log" and self.accept_token("_") else None
        power = self.parse_atom(depth) if self.accept_token("^") else None
        if name in ("gcd", "lcm") or not isinstance(power, Token | None):  # sin^{-1} is arcsin.
            raise ValueError(f"unsupported call of {name}")
        if self.remaining[-1].kind == "open":
            tree = (name, self.parse_atom(depth))
        else:
            tree = (name, self.parse_implicit_product(self.parse_factor(depth), depth, "variable"))
        tree = ("/", tree, (name, base)) if base else tree
        return ("^", tree, power) if power else tree


def _evaluate_node(
    tree: Tree, variables: Mapping[str, Number], scaled_units: Sequence[str] | None
) -> Number:
    if isinstance(tree, Token):
        if tree.kind == "variable":
            return CONSTANTS.get(tree.text) or variables[tree.text]
        if tree.units and (scaled_units is None or tree.units[0] in scaled_units):
            return tree.value * units.get_size(tree.units)
        return tree.value
    name, *arguments = tree
    scaled_units = None if name in TRIGONOMETRY else scaled_units
    value = _OPERATIONS[name](
        *(_evaluate_node(argument, variables, scaled_units) for argument in arguments)
    )
    in_range = _count_bits(value) <= MAX_BITS if isinstance(value, Fraction) else abs(value) < 1e300
    if not in_range:
        raise OverflowError
    return value


def _count_bits(value: Fraction) -> int:
    return max(value.numerator.bit_length(), value.denominator.bit_length())


def _compute_power(base: Number, exponent: Number) -> Number:
    if isinstance(base, Fraction) and isinstance(exponent, Fraction):
        if exponent.denominator == 1:
            if (_count_bits(base) - 1) * abs(exponent) > MAX_BITS or _count_bits(exponent) > 64:
                raise OverflowError
            return base**exponent.numerator
        if base < 0 and exponent.denominator % 2:  # An odd root of a negative number is real.
            return complex((-1) ** (exponent.numerator % 2) * float(-base) ** float(exponent))
    return complex(base) ** complex(exponent)


def _to_integer(value: Number, limit: float = math.inf) -> int:
    if not isinstance(value, Fraction) or value.denominator != 1 or abs(value) > limit:
        raise ValueError(f"expected an integer with magnitude at most {limit}")
    return value.numerator


def _to_real(value: Number) -> Fraction | float:
    return value if isinstance(value, Fraction) else round(value.real, 9)


_OPERATIONS: dict[str, Callable[..., Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "^": _compute_power,
    "negate": operator.neg,
    "plus": operator.pos,
    "root": lambda x, n: _compute_power(x, 1 / n),
    "abs": lambda x: abs(x) if isinstance(x, Fraction) else complex(abs(x)),
    "floor": lambda x: Fraction(math.floor(_to_real(x))),
    "ceil": lambda x: Fraction(math.ceil(_to_real(x))),
    "factorial": lambda n: Fraction(math.factorial(_to_integer(n, MAX_FACTORIAL))),
    "binom": lambda n, k: Fraction(math.comb(_to_integer(n, 1e9), _to_integer(k, MAX_FACTORIAL))),
    "gcd": lambda a, b: Fraction(math.gcd(_to_integer(a), _to_integer(b))),
    "lcm": lambda a, b: Fraction(math.lcm(_to_integer(a), _to_integer(b))),
    "sin": cmath.sin,
    "cos": cmath.cos,
    "tan": cmath.tan,
    "cot": lambda x: cmath.cos(x) / cmath.sin(x),
    "sec": lambda x: 1 / cmath.cos(x),
    "csc": lambda x: 1 / cmath.sin(x),
    "ln": lambda x: cmath.log(complex(x)),
    "log": lambda x: cmath.log10(complex(x)),
}
