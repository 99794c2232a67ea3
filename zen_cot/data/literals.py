"""Parses the lists and dictionaries that JSON, Python's repr and numpy's repr leave in a cell."""

import ast
import contextlib
import math
import re
import warnings
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from zen_cot.json_limits import MAX_JSON_DEPTH, parse_json

_TOKEN = re.compile(
    r"""[\s,:]*+(?:
    (?P<string>'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+")
    |(?P<number>[-+]?\d++(?:\.\d*+)?(?:[eE][-+]?\d++)?)
    |(?:np\.)?(?P<constant>True|False|None|nan|<NA>)_?
    |(?P<opening>[\[({]|array\(|np\.\w++\()
    |(?:dtype=[^()]++)?(?P<closing>[\])}])
    )""",
    re.VERBOSE,
)
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
# JSON's syntax, so `007` is text. The length limits keep a float finite and an int parsable.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,199})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]{1,2})?")
_BOOLEANS = {"true": True, "false": False}


def parse_literal(text: str) -> Any:
    """Returns the list or dict that `text` spells, or None. Nothing is evaluated.

    `ast.literal_eval` cannot parse the whole text: numpy omits commas, so ['a' 'b'] gives ['ab'].
    """
    text = text.strip()
    if not text.startswith(("[", "(", "{", "array(")):
        return None
    with contextlib.suppress(ValueError):
        return parse_json(text)
    with contextlib.suppress(ValueError, SyntaxError, TypeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns about unknown escapes, such as LaTeX's \sum.
        return _parse_repr(text)
    return None


def parse_column_value(value: Any) -> Any:
    """Returns a JSON-serializable value that does not depend on the file format.

    CSV has only text, and row commands copy that text into JSON, so text is parsed in any format.
    """
    if not isinstance(value, str):
        return to_json_value(value)
    if not (text := value.strip()):
        return None
    if _NUMBER.fullmatch(text):
        return parse_json(text)
    if text.startswith(("[", "{")) and (parsed := parse_literal(text)) is not None:
        return to_json_value(parsed)
    return _BOOLEANS.get(text.lower(), value)


def to_json_value(value: Any) -> Any:
    """Converts numpy values and tuples recursively, NaN to None, and other objects to text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float | Decimal):
        return None if math.isnan(value) else float(value)
    if type(value).__name__ == "NAType":  # pandas.NA.
        return None
    return value if isinstance(value, str | int | None) else str(value)


def _parse_repr(text: str) -> Any:
    stack: list[tuple[str, list[Any]]] = []  # Each open bracket, with the items after it.
    index = 0
    while (token := _TOKEN.match(text, index)) and len(stack) <= MAX_JSON_DEPTH:
        index = token.end()
        if token["opening"]:
            stack.append((token["opening"], []))
            continue
        if token["closing"]:
            value = _build_container(*stack.pop(), token["closing"])
        elif token["constant"]:
            value = {"True": True, "False": False}.get(token["constant"])
        else:
            value = ast.literal_eval(token["string"] or token["number"])
        if not stack:
            return value if index == len(text) and isinstance(value, list | dict) else None
        stack[-1][1].append(value)
    return None


def _build_container(opening: str, items: list[Any], closing: str) -> Any:
    if closing != _CLOSING_BRACKETS[opening[-1]]:
        raise ValueError(f"{opening} is closed by {closing}")
    if opening == "{":
        return dict(zip(items[::2], items[1::2], strict=True))
    if opening in ("[", "("):
        return items
    (value,) = items  # array(...) and np.int64(...) wrap one value.
    return value
