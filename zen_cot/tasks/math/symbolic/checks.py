"""Checks every relation in a chain, in order."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from zen_cot.tasks.math.symbolic import algebra, arithmetic, claims, tokens
from zen_cot.tasks.math.symbolic.claims import Claim, Side
from zen_cot.tasks.math.symbolic.tokens import Token

_RESULT_WORDS = re.compile(
    r"(?:(?:which|this|that) )?(?:is|gives(?: us)?|yields|simplifies to|to get)"
)
# Next to these words, a false relation is a hypothesis, a refutation or modular arithmetic.
_HYPOTHESIS_WORDS = re.compile(
    r"\b(?:if|whether|suppose(?: that)?)$|\b(?:digit|remainder of|modulo|plug)"
)
_REFUTATION_WORDS = re.compile(
    r"\b(?:not|no|false|contradict\w*|impossible|incorrect|untrue|absurd|extraneous|fails?"
    r"|\w+n't|cannot|invalid|mistake|error|wrong)\b"
)
_NONSTANDARD_ARITHMETIC = re.compile(r"mod(?:ulo)?\b|\bbase[ -]\$?\d|\bbinary\b|\boperation\b")


class RelationCheck(NamedTuple):
    left: Side
    relation: str
    right: Side
    holds: bool | None


class Step(NamedTuple):
    tokens: list[Token]
    claims: list[Claim]
    checks: list[RelationCheck]

    @property
    def sides(self) -> list[Side]:
        return [side for claim in self.claims for side in claim.sides]

    @property
    def variables(self) -> set[str]:
        return {name for side in self.sides for name in side.variables}

    @property
    def words(self) -> list[str]:
        return [token.text.lower() for token in self.tokens if token.kind == "word"]


def check_steps(problem: str, steps: Iterable[str] = ()) -> list[Step]:
    """Returns the parsed problem, whose equations are premises, followed by the parsed steps."""
    context = algebra.EquationContext()
    is_standard = not _NONSTANDARD_ARITHMETIC.search(problem)
    parsed_steps = []
    previous: Claim | None = None
    for text in (problem, *steps):
        parsed_steps.append(step := Step(tokens.tokenize(text), [], []))
        for claim in claims.find_claims(step.tokens):
            if previous:
                is_next = bool(step.claims) and step.claims[-1] is previous
                is_adjacent = claim.is_adjacent and is_next
                claim = _merge_continuation(previous, claim._replace(is_adjacent=is_adjacent))
            if not (step.claims or claim.words_before) and len(parsed_steps) > 2:
                # The previous step may introduce this claim.
                claim = claim._replace(words_before=" ".join(parsed_steps[-2].words[-12:]))
            step.claims.append(claim)
            is_refuted = _REFUTATION_WORDS.search(claim.words_after)
            is_hypothesis = _HYPOTHESIS_WORDS.search(claim.words_before)
            is_exempt = not is_standard or is_refuted or is_hypothesis
            for left, relation, right, holds in _check_claim(claim, context):
                if not holds and (is_exempt or left.is_ambiguous or right.is_ambiguous):
                    holds = None
                step.checks.append(RelationCheck(left, relation, right, holds))
            if claim.relations or len(claim.sides[0].tokens) > 2:
                previous = claim
    return parsed_steps


def _merge_continuation(previous: Claim, claim: Claim) -> Claim:
    """Prepends the last expression of `previous` to `claim`, if `claim` continues it."""
    last, (first, *rest) = previous.sides[-1], claim.sides
    if not last.trees or last.is_literal:
        return claim
    starts_with_equals = not first.tokens and not claim.words_before
    has_same_name = (  # Total = 2 + 3. Total = 5.
        f" {claim.name}".endswith(f" {previous.name}")
        and previous.name
        and (first.is_literal or not first.tokens)
        and first.tokens == previous.sides[0].tokens
        and last.value is not None
        and not _REFUTATION_WORDS.search(claim.words_before)
    )
    if rest and (starts_with_equals or has_same_name):
        return claim._replace(sides=[Side(()), last, *rest], relations=["=", *claim.relations])
    if not rest and first.is_literal and claim.is_adjacent and _RESULT_WORDS.fullmatch(claim.name):
        is_comparison = claim.words_after.startswith(("more", "less", "fewer", "of", "followed"))
        is_ambiguous = (
            is_comparison
            or len(last.numbers) < 2
            or bool(previous.relations)
            or previous.name.endswith((" of", " and"))
        )
        if last.value is not None:  # 6 * 7, which is 42.
            result = Side(first.tokens, first.is_ambiguous or is_ambiguous)
            return claim._replace(sides=[last, result], relations=["="])
    return claim


def _check_claim(claim: Claim, context: algebra.EquationContext) -> Iterator[RelationCheck]:
    for index, (left, right) in enumerate(itertools.pairwise(claim.sides)):
        relation, holds = claim.relations[index], None
        if not (left.variables or right.variables):
            holds = arithmetic.check_relation(left, relation, right, claim)
        elif relation in "=≈":
            holds = context.check_equation(left, right, claim, is_chained=index > 0)
            holds = holds if relation == "=" else holds or None
        if left.trees and right.trees:
            yield RelationCheck(left, relation, right, holds)
    first, last = claim.sides[0], claim.sides[-1]
    if len(claim.sides) > 2 and first.variables and set(claim.relations) == {"="}:
        context.check_equation(first, last, claim, is_chained=True)  # In `x = 2 + 3 = 5`, x is 5.
