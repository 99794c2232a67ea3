"""Encodes a chain's steps as a published PRM reads them."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from zen_cot.errors import InputError
from zen_cot.text.chains import Chain
from zen_cot.text.tokens import Tokenizer


class StepTemplate(NamedTuple):
    """Saved in config.json. `first_step` and `next_step` contain `{step}`, and may have `{number}`.

    A step is scored at its last token, or with `predicted_text`, where that text is predicted.
    """

    first_step: str
    next_step: str
    marker: str = ""  # One token that ends a step. In a step's own text, it is spelled with others.
    predicted_text: str = ""
    encodes_apart: bool = False  # A step and the text after it are each encoded as a whole input.


@dataclasses.dataclass(frozen=True)
class StepEncoder:
    """Scores are read at known positions, so a step's text can neither add nor move one."""

    tokenizer: Tokenizer
    template: StepTemplate

    def encode_chain(self, chain: Chain) -> tuple[list[int], np.ndarray]:
        """Like `Tokenizer.encode_chain`. The answer is left out: its part holds an end token."""
        ids, part_ends = list[int](), [0]
        for number, step in enumerate(chain.steps, 1):
            step_ids = self._encode_step(step.strip(), number)
            ids += step_ids
            part_ends.append(len(ids) - self._count_unscored_tokens(step_ids))
        ids += self.tokenizer.end_ids[:1] * 2
        return ids, np.searchsorted([*part_ends, len(ids) - 1], np.arange(len(ids)), side="right")

    def _encode_step(self, step: str, number: int) -> list[int]:
        template = self.template.first_step if number == 1 else self.template.next_step
        before, after = template.replace("{number}", str(number)).split("{step}")
        if self.template.encodes_apart:
            return self._encode_alone("", step, "") + self._encode_alone(after, "", "")
        if not self.template.marker:
            return self._encode_alone(before, step, after)
        ids = []
        for token in self.tokenizer.encode(before + step):
            ids += self._marker_spelling if token == self._marker_id else [token]
        return [*ids, self._marker_id]

    def _count_unscored_tokens(self, step_ids: list[int]) -> int:
        if not (text := self.template.predicted_text):
            return 0
        return step_ids[::-1].index(encode_single_token(self.tokenizer, text)) + 1

    def _encode_alone(self, before: str, text: str, after: str) -> list[int]:
        """Special tokens are recognised in `before` and `after`, but not in `text`."""
        tokenizer = self.tokenizer.with_prompt(f"{before}{{problem}}{after}")
        return tokenizer.encode_prompt(text)[self._bos_count :]

    @functools.cached_property
    def _bos_count(self) -> int:
        return len(self.tokenizer.with_prompt("{problem}").encode_prompt(""))

    @functools.cached_property
    def _marker_id(self) -> int:
        return encode_single_token(self.tokenizer, self.template.marker)

    @functools.cached_property
    def _marker_spelling(self) -> list[int]:
        characters = self.tokenizer.decode([self._marker_id])
        return [token for character in characters for token in self.tokenizer.encode(character)]


def encode_single_token(tokenizer: Tokenizer, text: str) -> int:
    """Returns the id of `text` as the start of an input, so with SentencePiece's prefix space."""
    token = tokenizer.with_prompt(f"{text}{{problem}}").encode_prompt("")[-1]
    if tokenizer.decode([token]).strip() != text:
        raise InputError(f"the PRM's format needs the token {text!r}, which tokenizer.json lacks")
    return token
