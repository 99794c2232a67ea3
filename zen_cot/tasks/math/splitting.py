"""Splits normalized answer text into the items of a collection or the sides of a relation."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from zen_cot.tasks.math import notation, quantities
from zen_cot.tasks.math.expressions import ParseError

_NESTING = r"(?P<open>[(\[{]|\\begin|\\langle)|(?P<close>[)\]}]|\\end|\\rangle)"
_LIST_SEPARATOR = r"[,;] ?(?:~?(?:and|or) )?|(?:(?<=\))| ~?)(?:and|or)\b"
RELATION = r"[=<>]|\\(?:le|ge|ne|in|approx)(?![a-zA-Z])"
_IDENTIFIER = r"(?:\\(?:angle|overline|vec) ?)?\{?~?\\?[a-zA-Z][a-zA-Z ]*\}?(?:_\w|_\{[^{}]*\})?'*"
NAME = re.compile(rf"{_IDENTIFIER}(?:\^\{{-1\}})?(?:\([^()]*\))?|\((?:{_IDENTIFIER},? ?)++\)")
_BRACKETS = re.compile(r"([(\[]|\\?\{|\\langle)(.*?)([)\]]|\\?\}|\\rangle)")
_COLUMN_VECTOR = re.compile(r"\\begin\{([pb]matrix)\}((?:(?!\\end)[^&])*)\\end\{\1\}")


class Collection(NamedTuple):
    kind: str  # "list" without brackets, "set", "tuple", or an interval's brackets such as "[)".
    items: list[str]


def split_top_level(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Returns the parts of `text` and the separators between them, ignoring those in brackets."""
    parts, separators, depth, start = [], [], 0, 0
    for match in re.finditer(f"{_NESTING}|{separator}", text):
        depth += bool(match["open"]) - bool(match["close"])
        if not depth and not match.lastgroup:
            parts.append(text[start : match.start()])
            separators.append(match[0].strip())
            start = match.end()
    parts.append(text[start:])
    return [part.strip().lstrip(notation.TEXT_MARKER) for part in parts], separators


def parse_collection(text: str) -> Collection:
    """Returns the kind and the items of `text`. A single value is a list of one item."""
    if quantities.parse_quantities(text):  # Its commas separate thousands.
        return Collection("list", [text])
    if vector := _COLUMN_VECTOR.fullmatch(text):
        return Collection(
            "tuple", [item.strip() for item in vector[2].split(r"\\") if item.strip()]
        )
    brackets = _BRACKETS.fullmatch(text)
    # In `(1, 2), (3, 4)`, the first bracket closes before the end.
    if brackets and _is_balanced(brackets[2]):
        items = _split_items(brackets[2])
        kind = brackets[1] + brackets[3]
        if "{" in kind:
            return Collection("set", [*itertools.chain(*map(_expand_signs, items))])
        if len(items) > 1 and r"\pm" not in text:
            is_interval = len(items) == 2 and kind in ("[]", "[)", "(]")
            return Collection(kind if is_interval else "tuple", items)
    if len(items := split_top_level(text, ":")[0]) > 2:
        return Collection("ratio", items)
    return Collection("list", [*itertools.chain(*map(_expand_signs, _split_items(text)))])


def _is_balanced(text: str) -> bool:
    depth_changes = (1 if match["open"] else -1 for match in re.finditer(_NESTING, text))
    depths = [0, *itertools.accumulate(depth_changes)]
    return min(depths) == depths[-1] == 0


def _split_items(text: str) -> list[str]:
    if ", " in text:  # Then a comma with no space separates thousands.
        text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text)
    return split_top_level(text, _LIST_SEPARATOR)[0]


def _expand_signs(text: str) -> Iterator[str]:
    if not re.search(r"\\pm(?![a-z])", text):
        yield text
        return
    for sign, opposite in ("+-", "-+"):
        yield from _expand_signs(text.replace(r"\pm", sign, 1).replace(r"\mp", opposite))


def split_relation(text: str) -> tuple[list[str], list[str]]:
    """Returns the sides and operators of a chain. `x = 1, 2` has two sides."""
    sides, operators = split_top_level(text, RELATION)
    if any(
        len(_split_items(side)) > 1 and not quantities.parse_quantities(side) for side in sides[:-1]
    ):
        raise ParseError("a list of relations")
    return sides, operators
