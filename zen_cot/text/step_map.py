"""Maps tokens to the parts of a chain, for encoded text and for sampled ids alike."""

import bisect
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

_MARKUP = re.compile(r"(?:\s|</?think>)*")
_LABEL = re.compile(r"Step \d+ ?[:.)]")
_SPACE = re.compile(r"\s*")
_LINE_END = re.compile(r"(?:\s*\n)?")


def map_tokens_to_parts(
    token_count: int, get_start: Callable[[int], int], part_ends: Iterable[int]
) -> np.ndarray:
    """Returns the index of the part in which each token starts.

    `get_start` returns a token's character offset. It is called a logarithmic number of times for
    each part, since for sampled ids it has to decode all the tokens before.
    """
    first_tokens = [bisect.bisect_left(range(token_count), end, key=get_start) for end in part_ends]
    return np.searchsorted(first_tokens, np.arange(token_count), side="right")


def find_step_ends(text: str, steps: Sequence[str]) -> list[int]:
    """Returns the offset in `text` after each step that was parsed from it, and its newlines."""
    ends, end = [], 0
    for step in steps:
        end, words = _skip(_MARKUP, text, end), step.split()
        label_end = _skip(_LABEL, text, end)
        # Skips the label, which the step `1` would match, unless the step includes it.
        if not words or text.startswith(words[0], _skip(_SPACE, text, label_end)):
            end = label_end
        # By word, since parsing removes indentation and tags from inside a step.
        for word in words:
            if (start := text.find(word, end)) >= 0:
                end = start + len(word)
        ends.append(end := _skip(_LINE_END, text, end))
    return ends


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
