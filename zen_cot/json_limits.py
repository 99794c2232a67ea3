"""Parses JSON with a nesting limit that is the same on every interpreter."""

import json
from typing import Any

MAX_JSON_DEPTH = 100

_DECODER = json.JSONDecoder()
_DEPTH_ERROR = f"JSON is nested more than {MAX_JSON_DEPTH} levels deep"


def parse_json(text: str | bytes) -> Any:
    """`json.loads`, but raises ValueError if the value is deeper than MAX_JSON_DEPTH."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError(_DEPTH_ERROR) from None
    _check_depth(value)
    return value


def parse_json_at(text: str, start: int) -> tuple[Any, int]:
    """Like `parse_json`, for the value at `text[start]`. Also returns the value's end index."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_DEPTH_ERROR) from None
    # Counting brackets is faster than traversing the value, and rules out almost every row.
    if text.count("[", start, end) + text.count("{", start, end) > MAX_JSON_DEPTH:
        _check_depth(value)
    return value, end


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = [item for item in level if isinstance(item, list | dict)]
        if not containers:
            return
        level = [
            child
            for parent in containers
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    raise ValueError(_DEPTH_ERROR)
