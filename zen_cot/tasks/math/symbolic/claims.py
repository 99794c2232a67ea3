"""Finds the chains of equalities and inequalities in a step's tokens."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from zen_cot.tasks.math.symbolic import expressions, units
from zen_cot.tasks.math.symbolic.expressions import Number, Tree
from zen_cot.tasks.math.symbolic.tokens import STOP, Token

MAX_UNIT_WORDS = 5
CONTEXT_TOKENS = 60

# Words that end a unit, because they start a new clause.
_NON_UNIT_WORDS = frozenset(
    "is are was were be has have had so then and or but which that because since if to gives get "
    "means equal we he she it they there will would than times plus minus as".split()
)
# Next to an expression, these words make it an operand of a larger one.
_PREFIX_OPERATOR_WORDS = re.compile(
    r"\b(?:twice|half|double|triple|than|times|plus|minus|by|into|(?:half|third|quarter|[a-z]{3,5}th|root"
    r"|square|cube|reciprocal|inverse|opposite|factor|multiple|divisor|sine|log)s? of(?: the)?)$"
)
_INFIX_OPERATOR_WORDS = re.compile(
    r"\b(?:to|onto|from|and|with|among|between)(?: (?:the|his|her|their|its|those|these|another)"
    r"(?: other| original| remaining| existing)?)?$"
)
_SUFFIX_OPERATOR_WORDS = re.compile(
    r"(?:times|plus|minus|squared|cubed|factorial|divided|multiplied|and a|out of|halves|thirds?"
    r"|\w+ths?(?<!months)(?<!month))\b"
)


@dataclasses.dataclass(frozen=True)
class Side:
    """One expression. If `is_ambiguous`, it can verify a relation but never refute one."""

    tokens: tuple[Token, ...]
    is_ambiguous: bool = False

    @functools.cached_property
    def trees(self) -> list[Tree]:
        """The possible parses, with standard precedence first. Empty if parsing fails."""
        has_division = any(token.text in "/÷" for token in self.tokens)
        modes = (False, True) if has_division else (False,)
        trees = [expressions.parse_tokens(self.tokens, tight_fractions=mode) for mode in modes]
        return [tree for tree in dict.fromkeys(trees) if tree]

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        names = frozenset(token.text for token in self.tokens if token.kind == "variable")
        return names.difference(expressions.CONSTANTS)

    @functools.cached_property
    def value(self) -> Number | None:
        return expressions.evaluate_tree(self.trees[0], {}) if self.trees else None

    @functools.cached_property
    def numbers(self) -> list[Token]:
        return [token for token in self.tokens if token.kind == "number"]

    @property
    def units(self) -> set[str]:
        """The first word of each number's unit, and any `%` operator."""
        signs = {token.text for token in self.tokens if token.text == "%"}
        return signs.union(*(number.units[:1] for number in self.numbers))

    @functools.cached_property
    def is_literal(self) -> bool:
        """Whether it is a single number with no operation."""
        others = [t for t in self.tokens if t.kind not in ("open", "close") and t.text != "-"]
        return len(others) == len(self.numbers) == 1

    def __str__(self) -> str:
        return "".join(f"\\{t.text} " if t.kind == "function" else t.text for t in self.tokens)


class Claim(NamedTuple):
    """`sides[0] relations[0] sides[1] ...`, with the surrounding words."""

    sides: list[Side]
    relations: list[str]
    name: str  # The words immediately before it: "total" in "So: total = 2 + 3".
    words_before: str  # Since the previous claim.
    words_after: str
    is_adjacent: bool  # Whether only `name` separates it from the previous expression.


def find_claims(tokens: list[Token]) -> Iterator[Claim]:
    """Yields a claim for each span of mathematics. A span with no relation has one side."""
    tokens = _attach_units(_merge_symbols(tokens))
    claim_end = span_end = 0
    for start, end in _find_math_spans(tokens):
        name_start = start
        while tokens[name_start - 1].kind == "word":
            name_start -= 1
        # In `add 4 pens to the 2 + 3 pens = 9`, the first number is an operand too.
        has_pending_operand = claim_end < span_end and all(
            token.kind == "word" for token in tokens[span_end:start]
        )
        name = _join_words(tokens[name_start:start])
        is_joined = has_pending_operand and bool(_INFIX_OPERATOR_WORDS.search(name))
        relation_indices = [i for i in range(start, end) if tokens[i].kind == "relation"]
        following = itertools.takewhile(lambda token: token.text != ".", tokens[end : end + 16])
        sides = []
        for left, right in itertools.pairwise([start - 1, *relation_indices, end]):
            side = tokens[left + 1 : right]
            is_ambiguous = _has_ambiguous_notation(side)
            if left < start and end > start + 1:
                preceding = tokens[name_start - 1 : start]
                is_ambiguous |= is_joined or _is_left_truncated(preceding, side)
            if right == end:
                is_ambiguous |= _is_right_truncated(tokens[end : end + 2])
            sides.append(Side(tuple(side), is_ambiguous))
        yield Claim(
            sides,
            relations=[tokens[index].text for index in relation_indices],
            name=name,
            words_before=_join_words(tokens[max(claim_end, start - CONTEXT_TOKENS) : start]),
            words_after=_join_words(following),
            is_adjacent=all(token.kind == "comma" for token in tokens[span_end:name_start]),
        )
        claim_end = end if len(sides) > 1 else claim_end
        span_end = end


def _join_words(tokens: Iterable[Token]) -> str:
    return " ".join(token.text.lower() for token in tokens if token.kind == "word")


def _is_left_truncated(preceding: list[Token], side: list[Token]) -> bool:
    """Whether `side` may be a suffix, as in `twice 3 + 4`, `cost - 3 + 4` or `2 * the 3 + 4`."""
    first, last, words = preceding[0], preceding[-1], _join_words(preceding)
    has_sign = len(side) > 1 and side[0].text in "+-"
    if has_sign and (side[1].follows_space or not side[0].follows_space):
        return side[1].follows_space or last.kind in ("word", "close") or side[0].text == "+"
    if first.kind == "number" and (len(side) == 1 or words in ("of", "of the", "from", "and")):
        return True
    if len(side) == 1 and last.text in ("in", "for", "after", "of", "at", "on", "with"):
        return True  # The number is part of a name: the pay for 8 hours = 8 * 12.
    if last.kind == "word" and not last.follows_space:
        return True
    return first.kind in ("operator", "close") or bool(_PREFIX_OPERATOR_WORDS.search(words))


def _is_right_truncated(following: list[Token]) -> bool:
    if following[0].kind in ("open", "word") and not following[0].follows_space:
        return True
    words = _join_words(following)
    return following[0].kind == "word" and bool(_SUFFIX_OPERATOR_WORDS.match(words))


def _has_ambiguous_notation(side: list[Token]) -> bool:
    """`20 (4 * 5)` may be a comment, `log 5` natural, `sin 30` in degrees and `i` a variable."""
    texts = [token.text for token in side]
    has_angle = any(token.units[:1] == ("°",) or token.kind == "variable" for token in side)
    pairs = itertools.pairwise(side)
    return (
        any(a.kind == "number" and b.kind == "open" and b.follows_space for a, b in pairs)
        or ("log" in texts and texts.count("log") > texts.count("_"))
        or (not has_angle and any(text in expressions.TRIGONOMETRY for text in texts))
        or not {"i", "°"}.isdisjoint(texts)
        or "^{-1}(" in "".join(texts)
        or any(a == b == "!" for a, b in itertools.pairwise(texts))
    )


def _get_bracket_content(tokens: list[Token], start: int) -> list[Token]:
    """Returns the tokens in the bracket that opens at `start`, or [] if it exceeds 30 tokens."""
    depth = 0
    for index, token in enumerate(tokens[start : start + 30], start):
        depth += (token.kind == "open") - (token.kind == "close")
        if depth == 0:
            return tokens[start + 1 : index]
    return []


def _merge_symbols(tokens: list[Token]) -> list[Token]:
    """Merges `$5`, `5%`, `2 1/2` and `f(3)` into single tokens, and drops comments: `(the tax)`."""
    merged, index = [STOP], 0
    while index < len(tokens):
        token, last = tokens[index], merged[-1]
        content = _get_bracket_content(tokens, index) if token.text == "(" else []
        has_space = token.follows_space
        if token.text == "$":
            if tokens[index + 1].kind == "number":
                index += 1
                merged.append(tokens[index]._replace(units=("$",), follows_space=has_space))
        elif token.text in "%°" and last.kind == "number":
            merged[-1] = last._replace(units=(token.text,))
        elif last.text.isdecimal() and last.kind == "number" and merged[-2].text not in "^_/" and (
            fraction := _parse_proper_fraction(tokens[index : index + 7])
        ):  # fmt: skip
            merged[-1] = last._replace(text=str(last.value + fraction))
            index += 6 if token.text == "frac" else 2
        elif content and has_space and last.kind in ("number", "word") and _is_comment(content):
            index += len(content) + 1
        elif content and not has_space and _is_call(last, content):
            merged[-1] = last._replace(text=f"{last.text[:40]}({Side(tuple(content))})")
            index += len(content) + 1
        else:
            merged.append(token)
        index += 1
    return merged


def _parse_proper_fraction(tokens: list[Token]) -> Fraction | None:
    text = " ".join(token.text for token in tokens) + " "
    match = re.match(r"frac { ([0-9]+) } { ([0-9]+) } |([0-9]+) / ([0-9]+) ", text)
    numerator, denominator = map(int, filter(None, match.groups())) if match else (0, 0)
    return Fraction(numerator, denominator) if numerator < denominator else None


def _is_comment(content: list[Token]) -> bool:
    kinds = {token.kind for token in content}
    has_calculation = "relation" in kinds or ("operator" in kinds and content[0].kind != "word")
    return "word" in kinds and not has_calculation


def _is_call(name: Token, content: list[Token]) -> bool:
    """`f(x + 1)` and `a(2)` are function calls, but `a(x + 1)` is a product."""
    is_variable = name.kind == "variable" and name.text != "\\pi"
    is_argument_list = len(content) == 1 or any(token.kind == "comma" for token in content)
    return is_variable and (is_argument_list or name.text[0] in "fghpFGHPQT")


def _attach_units(tokens: list[Token]) -> list[Token]:
    """Copies the words after a number to its `units`, and drops them if an expression continues."""
    merged: list[Token] = []
    index = 0
    while index < len(tokens):
        token = tokens[index]
        index = end = index + 1
        while token.kind in ("number", "close", "variable") and _is_unit(tokens, end, end > index):
            end += 1
        words = tuple(word.text.lower() for word in tokens[index:end])
        if words and token.kind == "number":
            is_scale = words[0] in ("thousand", "million", "billion")  # Replaces `$` in $2 million.
            token = token._replace(units=words if is_scale else token.units + words)
            token = _merge_compound_quantity(token, merged)
        merged.append(token)
        next_kinds = ["operator"] if token.kind == "variable" else ["operator", "relation", "close"]
        if words and (len(words) > MAX_UNIT_WORDS or tokens[end].kind not in next_kinds):
            merged += [word._replace(kind="word") for word in tokens[index:end]]
        index = end
    return merged


def _merge_compound_quantity(token: Token, merged: list[Token]) -> Token:
    """Converts `1 hour and 20 minutes` to 80 minutes, and removes the hour from `merged`."""
    start = -3 if merged[-1].text == "and" else -2
    if len(merged) > 3 and len((first := merged[start]).units) == 1 and merged[-1].kind == "word":
        ratio = units.get_size(first.units) / units.get_size(token.units)
        if (
            ratio > 1
            and units.get_dimension(first.units) == units.get_dimension(token.units) != ""
            and merged[start - 1].text != "/"
            # Excludes `$2 or 200 cents`, which states one amount twice.
            and merged[start + 1].text.lower() == first.units[0]
        ):
            del merged[start:]
            return token._replace(text=str(first.value * ratio + token.value))
    return token


def _is_unit(tokens: list[Token], index: int, after_word: bool) -> bool:
    token, last = tokens[index], tokens[index - 1]
    if token.kind == "word":
        word = token.text.lower()
        is_attached = not token.follows_space and last.text != "/"  # 5kg has a unit, unlike 6th.
        return word in units.UNITS or not (is_attached or word in _NON_UNIT_WORDS)
    if token.text == "/":
        return tokens[index + 1].kind == "word" and (after_word or not token.follows_space)
    if token.text == "^" or last.text == "^":  # cm^2
        return after_word and tokens[index + (token.text == "^")].text in ("2", "3")
    return token.kind == "variable" and token.follows_space and token.text.lower() in units.UNITS


def _find_math_spans(tokens: list[Token]) -> Iterator[tuple[int, int]]:
    """Yields the spans between words, stops, commas and brackets that contain non-mathematics."""
    boundaries: set[int] = set()
    open_brackets: list[int] = []
    commas: list[int] = []
    for index, token in enumerate(tokens):
        if token.kind == "open":
            open_brackets.append(index)
        elif token.kind == "close" and open_brackets:
            start = open_brackets.pop()
            while commas and commas[-1] > start:
                commas.pop()
        elif token.kind == "comma":
            commas.append(index)
        elif token.kind in ("word", "stop", "close", "relation"):
            boundaries.update(open_brackets, commas, [] if token.kind == "relation" else [index])
            open_brackets, commas = [], []
    for left, right in itertools.pairwise(sorted(boundaries)):
        if right > left + 1:
            yield left + 1, right
