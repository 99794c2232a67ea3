"""Parses ProntoQA's sentences and problems."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from zen_cot.tasks import derivations

QUERY_PREFIX = "True or false: "

_QUERY_START = re.compile(r"(?:is the following statement )?true or false\s*[:?]", re.IGNORECASE)
_PREDICATE = r"(?P<negation>not )?(?:an? )?(?P<predicate>[\w-]+)"
_RULES = (
    re.compile(rf"(?:each|every) (?P<subject>[\w-]+) is {_PREDICATE}"),
    re.compile(rf"(?:all )?(?P<subject>[\w-]+) are {_PREDICATE}"),
)
_FACT = re.compile(rf"(?P<subject>[\w-]+) is {_PREDICATE}")


class Fact(NamedTuple):
    """`Max is not sour.`"""

    entity: str
    predicate: str
    is_positive: bool

    def negate(self) -> "Fact":
        return self._replace(is_positive=not self.is_positive)


class Rule(NamedTuple):
    """`Every wumpus is an impus.`"""

    concept: str
    predicate: str
    is_positive: bool

    def get_premise(self, entity: str) -> Fact:
        return Fact(entity, self.concept, True)

    def get_conclusion(self, entity: str) -> Fact:
        return Fact(entity, self.predicate, self.is_positive)


class Theory(NamedTuple):
    rules: frozenset[Rule]
    facts: frozenset[Fact]
    query: Fact


def parse_statement(sentence: str) -> Fact | Rule | None:
    """Takes a sentence from `derivations.split_sentences`."""
    for pattern in (*_RULES, _FACT):
        if match := pattern.fullmatch(sentence.lower()):
            subject, predicate = map(_make_singular, match.group("subject", "predicate"))
            return (Fact if pattern is _FACT else Rule)(subject, predicate, not match["negation"])
    return None


def parse_theory(text: str) -> Theory | None:
    """Returns None unless `text` is rules and facts, followed by a true-or-false query."""
    context, query_text = split_query(text)
    statements = list(map(parse_statement, derivations.split_sentences(context)))
    query = next(map(parse_statement, derivations.split_sentences(query_text)), None)
    if not isinstance(query, Fact) or None in statements:
        return None
    rules = frozenset(x for x in statements if isinstance(x, Rule))
    return Theory(rules, frozenset(x for x in statements if isinstance(x, Fact)), query)


def split_query(text: str) -> tuple[str, str]:
    """Returns the text before and after `True or false:`. The second is "" without it."""
    context, query, *_ = (*_QUERY_START.split(text, maxsplit=1), "")
    return context.strip(), query.strip()


def compute_closure(rules: Iterable[Rule], facts: Iterable[Fact]) -> set[Fact]:
    """Returns `facts` and everything that follows from them."""
    rules_by_concept: dict[str, list[Rule]] = {}
    for rule in rules:
        rules_by_concept.setdefault(rule.concept, []).append(rule)
    closure, pending = set[Fact](), list(facts)
    while pending:
        if (fact := pending.pop()) not in closure:
            closure.add(fact)
            if fact.is_positive:
                applicable_rules = rules_by_concept.get(fact.predicate, ())
                pending += [rule.get_conclusion(fact.entity) for rule in applicable_rules]
    return closure


def _make_singular(word: str) -> str:
    return word.removesuffix("es") if word.endswith("uses") else word
