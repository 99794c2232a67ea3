"""Tests identities, and implications between equations, at fixed sample points."""

import functools
import itertools
import re
import zlib
from collections.abc import Mapping

from zen_cot.tasks.math.symbolic import arithmetic, expressions
from zen_cot.tasks.math.symbolic.claims import Claim, Side
from zen_cot.tasks.math.symbolic.expressions import Number, Tree
from zen_cot.tasks.math.symbolic.tokens import Token

POINT_COUNT = 5
MAX_PREMISES = 12  # The number of earlier equations that can imply a new one.
MAX_OPERATIONS = 400_000  # Tree nodes evaluated per chain.

_INITIAL_GUESSES = (0.6 + 0.01j, -1.7 + 0.3j, 7.3 - 0.2j, -23 - 0.5j, 170 + 1j)
_PIECEWISE = ("|", "floor", "ceil")
_REWRITE_WORDS = re.compile(r"\b(?:simplif|expand|combin|distribut|factor|rearrang|rewrit|collect)")
_NEW_CASE_WORDS = re.compile(
    r"\b(?:or|and)$|\b(?:if|when|case|let|suppose|assum|try|check|test|other|another|either|also"
    r"|similarly|equations|set|deriv|differentiat|mod|however|but|instead|convert|substitut|plug"
    r"|(?:first|second|third|original) equation|round|integer|consider|given|using|since|know"
    r"|compar|replac)"
)


class Equation:
    """`left = right`, with its cached residuals and roots."""

    def __init__(self, left: Tree, right: Tree):
        self.left, self.right = left, right
        nodes = expressions.list_nodes(left) + expressions.list_nodes(right)
        self.node_count = len(nodes)
        self.names = [n.text for n in nodes if isinstance(n, Token) and n.kind == "variable"]
        self.variables = set(self.names).difference(expressions.CONSTANTS)
        self.roots: list[complex] | None = None

    def evaluate_sides(self, point: Mapping[str, Number]) -> tuple[complex, complex] | None:
        left, right = (expressions.evaluate_tree(tree, point) for tree in (self.left, self.right))
        if left is None or right is None or max(abs(left), abs(right)) > 1e100:
            return None
        return complex(left), complex(right)

    @functools.cached_property
    def residuals(self) -> list[complex]:
        """`left - right` at each sample point, rounded to 0 if close. Empty if any is undefined."""
        points = (_make_sample_point(self.variables, index) for index in range(POINT_COUNT))
        pairs = filter(None, map(self.evaluate_sides, points))
        defined = [0j if arithmetic.is_close(a, b) else a - b for a, b in pairs]
        return defined if len(defined) == POINT_COUNT else []

    @property
    def is_identity(self) -> bool:
        return self.residuals == [0] * POINT_COUNT


class EquationContext:
    """The equations of the problem and of the preceding steps."""

    def __init__(self) -> None:
        self.equations: list[Equation] = []
        self.definitions: dict[str, Tree] = {}
        self.previous: Equation | None = None  # The previous equation, if it was unambiguous.
        self.operation_count = 0

    def check_equation(
        self, left: Side, right: Side, claim: Claim, is_chained: bool
    ) -> bool | None:
        """Records the equation even if it fails, so that its consequences are not errors too."""
        previous, self.previous = self.previous, None
        self.operation_count += POINT_COUNT * len(left.tokens + right.tokens)
        if self.operation_count > MAX_OPERATIONS or not left.trees or not right.trees:
            return None
        parses = [Equation(*trees) for trees in itertools.product(left.trees, right.trees)]
        if any(equation.is_identity for equation in parses):
            self.previous = None if is_chained else previous
            return True
        if not (new := parses[0]).residuals:
            return None
        texts = {token.text for token in left.tokens + right.tokens}
        # The root search misses roots of periodic and piecewise functions.
        is_solvable = not is_chained and texts.isdisjoint((*expressions.TRIGONOMETRY, *_PIECEWISE))
        # A chained equality need not be an identity if a premise constrains its variables.
        is_constrained = any(premise.variables <= new.variables for premise in self.equations)
        holds: bool | None = None
        if any(self._is_implied(equation, right) for equation in parses):
            holds = True
        elif _is_false_identity(new, left, right, claim, is_chained and not is_constrained) or (
            previous and is_solvable and self._is_invalid_rewrite(previous, new, claim)
        ):
            holds = False if self.operation_count <= MAX_OPERATIONS else None
        self.equations = [*self.equations[1 - MAX_PREMISES :], new]
        if is_solvable and not (left.is_ambiguous or right.is_ambiguous):
            self.previous = new
        if len(left.tokens) == 1 and left.variables - right.variables:
            self.definitions[left.tokens[0].text] = new.right
        return holds

    def _is_implied(self, new: Equation, stated: Side) -> bool:
        """Whether `new` follows by substitution, linear combination or a shared root."""
        if self._substitute_definitions(new, set()).is_identity:
            return True
        related = [premise for premise in self.equations if premise.variables & new.variables]
        self.operation_count += 2 * len(related) ** 2
        premise_pairs = itertools.combinations_with_replacement(related, 2)
        if any(_is_linear_combination([*pair], new) for pair in premise_pairs):
            return True
        is_decimal = stated.is_literal and "." in str(stated)
        tolerance = float(stated.numbers[0].precision) if is_decimal else 1e-7
        for premise in reversed(related):
            premise = self._substitute_definitions(premise, new.variables)
            if premise.variables == new.variables and not premise.is_identity:
                pairs = itertools.product(self._find_roots(premise), self._find_roots(new))
                if any(abs(a - b) < tolerance + 1e-6 * abs(a) for a, b in pairs):
                    return True
                if any(_is_root(premise, root) for root in self._find_roots(new)):
                    return True
        return False

    def _is_invalid_rewrite(self, premise: Equation, new: Equation, claim: Claim) -> bool:
        """Whether `new`, which no premise implies, is presented as a rewrite of `premise`."""
        if premise.variables != new.variables or _NEW_CASE_WORDS.search(claim.words_before):
            return False
        is_definition = isinstance(premise.left, Token) and premise.left.kind == "variable"
        if is_definition and new.node_count >= premise.node_count:
            return False  # After `x = 2 * 3`, anything but a simpler form is another case.
        # With several variables, the next equation is usually a new constraint.
        is_rewrite = len(new.variables) == 1 or _REWRITE_WORDS.search(claim.words_before)
        return bool(is_rewrite and self._find_roots(premise) and self._find_roots(new))

    def _substitute_definitions(self, equation: Equation, kept_variables: set[str]) -> Equation:
        for _ in range(3):
            names = (equation.variables - kept_variables) & self.definitions.keys()
            trees = {name: self.definitions[name] for name in names}
            if not names:
                break
            sizes = {name: len(expressions.list_nodes(tree)) for name, tree in trees.items()}
            node_count = equation.node_count + sum(sizes.get(name, 0) for name in equation.names)
            self.operation_count += node_count * POINT_COUNT
            if node_count > expressions.MAX_TOKENS or self.operation_count > MAX_OPERATIONS:
                break
            left = _replace_variables(equation.left, trees)
            equation = Equation(left, _replace_variables(equation.right, trees))
        return equation

    def _find_roots(self, equation: Equation) -> list[complex]:
        """Solves for the first variable by the secant method, with the others at a sample point."""
        if equation.roots is not None:
            return equation.roots
        equation.roots = []
        for guess in _INITIAL_GUESSES:
            x, step, last_residual = guess, 0.1 + 0j, None
            for _ in range(40):
                self.operation_count += equation.node_count
                if self.operation_count > MAX_OPERATIONS:
                    break
                if not (pair := equation.evaluate_sides(_make_point_at(equation, x))):
                    break
                residual = pair[0] - pair[1]
                if abs(residual) <= 1e-13 * max(abs(pair[0]), 1):
                    if abs(x) < 1e12:
                        equation.roots.append(x)
                    break
                if residual == last_residual:
                    break
                if last_residual is not None:
                    step = step * residual / (last_residual - residual)
                x, last_residual = x + step, residual
        return equation.roots


def _make_sample_point(names: set[str], index: int) -> dict[str, Number]:
    """Returns positive pseudorandom values that are the same in every process."""
    return {
        name: complex(0.3 + zlib.crc32(ascii((name, index)).encode()) ** 2 % 99991 / 40009)
        for name in names
    }


def _make_point_at(equation: Equation, x: complex) -> dict[str, Number]:
    return {**_make_sample_point(equation.variables, 0), min(equation.variables): x}


def _is_root(equation: Equation, x: complex) -> bool:
    pair = equation.evaluate_sides(_make_point_at(equation, x))
    return pair is not None and arithmetic.is_close(*pair, 1e-7)


def _replace_variables(tree: Tree, trees: Mapping[str, Tree]) -> Tree:
    if isinstance(tree, Token):
        return trees.get(tree.text, tree)
    return (tree[0], *(_replace_variables(child, trees) for child in tree[1:]))


def _is_linear_combination(premises: list[Equation], new: Equation) -> bool:
    """Whether `new` is in the span of `premises`, by Gaussian elimination on residuals."""
    rows = [equation.residuals for equation in (*premises, new)]
    rows = [[value / max(map(abs, row)) for value in row] for row in rows if any(row)]
    while len(rows) > 1:
        first, *rows = rows
        pivot = max(range(POINT_COUNT), key=lambda index: abs(first[index]))
        if abs(first[pivot]) > 1e-9:
            rows = [
                [a - b * row[pivot] / first[pivot] for a, b in zip(row, first, strict=True)]
                for row in rows
            ]
    return any(new.residuals) and max(map(abs, rows[0])) < 1e-11


def _is_false_identity(
    new: Equation, left: Side, right: Side, claim: Claim, is_unconstrained: bool
) -> bool:
    """Whether `new` is presented as an identity rather than as a constraint."""
    if left.variables != right.variables or min(len(left.tokens), len(right.tokens)) < 3:
        return False
    if any(token.text in ("sqrt", *_PIECEWISE) for token in left.tokens + right.tokens):
        return False  # It may hold on a part of the domain.
    if all(arithmetic.is_close(new.residuals[0], residual) for residual in new.residuals):
        return not re.search("equation|either|case", claim.words_before)  # Else a rejected case.
    return is_unconstrained and not _NEW_CASE_WORDS.search(claim.words_before)
