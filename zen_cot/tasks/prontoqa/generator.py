"""Generates problems like ProntoQA's: fictional names, one distractor rule, sentences shuffled."""

import random

from zen_cot.tasks import derivations
from zen_cot.tasks.prontoqa.statements import QUERY_PREFIX, Fact, Rule
from zen_cot.text.chains import Chain, Problem

MAX_HOPS = 5

_ENTITIES = "Alex Fae Max Polly Rex Sally Sam Stella Wren".split()
_CONCEPTS = "dumpus impus jompus numpus rompus tumpus vumpus wumpus yumpus zumpus".split()
# A problem takes at most one property from each family, so its rules do not conflict in meaning.
_PROPERTY_FAMILIES = [
    family.split()
    for family in (
        "blue brown orange red",
        "large small",
        "liquid luminous metallic wooden",
        "opaque transparent",
        "feisty happy nervous shy",
        "bright dull",
        "bitter sour spicy sweet",
        "earthy floral fruity",
        "cold hot temperate",
        "aggressive amenable angry kind mean",
    )
]
_MAX_DEPTH = len(_CONCEPTS) - 2  # Subtype rules. One concept ends the hierarchy, one distracts.


def generate_problem(rng: random.Random) -> Problem:
    hop_count, entity = rng.randint(1, MAX_HOPS), rng.choice(_ENTITIES)
    depth = rng.randint(hop_count, _MAX_DEPTH) if rng.random() < 0.6 else _MAX_DEPTH
    distractor, *concepts = rng.sample(_CONCEPTS, depth + 2)
    subtype_rules = [Rule(concepts[i], concepts[i + 1], True) for i in range(depth)]
    property_rules = [
        Rule(concept, rng.choice(family), rng.random() < 2 / 3)
        for concept, family in zip(concepts, rng.sample(_PROPERTY_FAMILIES, depth), strict=False)
    ]
    first = rng.randint(0, depth - hop_count)
    last = first + hop_count - 1
    goal = property_rules[last] = property_rules[last]._replace(is_positive=rng.random() < 0.5)
    rules = [
        *subtype_rules,
        *property_rules,
        Rule(distractor, goal.predicate, not goal.is_positive),
    ]
    rng.shuffle(rules)
    sentences = {rule: _format_rule(rule, rng) for rule in rules}

    given, query = (
        Fact(entity, concepts[first], True),
        Fact(entity, goal.predicate, rng.random() < 0.5),
    )
    context = " ".join([*sentences.values(), _format_fact(given)])
    steps = tuple(
        derivations.format_step(sentences[rule], _format_fact(rule.get_conclusion(entity)))
        for rule in (*subtype_rules[first:last], goal)
    )
    text, answer = (
        f"{context} {QUERY_PREFIX}{_format_fact(query)}",
        query.is_positive == goal.is_positive,
    )
    return Problem(text, str(answer), Chain(steps, str(answer)), steps_required=hop_count)


def _format_fact(fact: Fact) -> str:
    return f"{fact.entity} is {_format_predicate(fact)}."


def _format_rule(rule: Rule, rng: random.Random) -> str:
    if rng.random() < 0.5:
        return f"{rng.choice(('Each', 'Every'))} {rule.concept} is {_format_predicate(rule)}."
    return f"{rule.concept.capitalize()}es are {_format_predicate(rule, is_plural=True)}."


def _format_predicate(statement: Fact | Rule, is_plural: bool = False) -> str:
    word = statement.predicate
    if word in _CONCEPTS:
        word = f"{word}es" if is_plural else f"{'an' if word[0] == 'i' else 'a'} {word}"
    return word if statement.is_positive else f"not {word}"
