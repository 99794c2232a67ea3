"""The values of `config.chain_format`: how a model's text is split into steps, and checked."""

import re
from collections.abc import Callable
from typing import NamedTuple

from zen_cot.text import scratchpad, segmentation

_THINK_TAG = re.compile(r"</?think>")
_ANSWER_TAG = re.compile(r"<answer>[^<]*</answer>\s*\Z")


class ChainFormat(NamedTuple):
    split_steps: Callable[[str], tuple[str, ...]]
    is_well_formed: Callable[[str, str | None], bool]  # From finished text, and its answer.


def _split_scratchpad(text: str) -> tuple[str, ...]:
    """A model that was never trained on the scratchpad writes prose."""
    if "<think>" in text:
        return scratchpad.parse_chain(text).steps
    return segmentation.split_steps([text])[0]


def _split_free_form(text: str) -> tuple[str, ...]:
    """A reasoning model's thinking and its reply are both split into steps."""
    sections = [x.strip() for x in _THINK_TAG.split(_ANSWER_TAG.sub("", text))]
    return tuple(step for steps in segmentation.split_steps(sections) for step in steps)


CHAIN_FORMATS = {
    "scratchpad": ChainFormat(_split_scratchpad, lambda text, _: scratchpad.is_well_formed(text)),
    "free_form": ChainFormat(_split_free_form, lambda _, answer: answer is not None),
}
