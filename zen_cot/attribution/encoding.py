"""Encodes a chain for importance, with the part and the role of each token."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zen_cot.models.networks import Model
from zen_cot.text import scratchpad, step_map
from zen_cot.text.chains import Chain

SCRATCHPAD_ANSWER_PREFIX = "</think>\n<answer>"


class EncodedChain(NamedTuple):
    """A chain's tokens, up to and including the first token after the answer."""

    ids: list[int]
    part: np.ndarray  # 0 is the opening tag, 1 to L the steps, and L + 1 the answer.
    is_generated: np.ndarray  # True after each part's opening, which is forced.


def uses_scratchpad(policy: Model) -> bool:
    return not policy.is_foreign and policy.chain_format == "scratchpad"


def encode_scratchpad(
    policy: Model, steps: Sequence[str], answer: str, opening_lengths: Sequence[int]
) -> EncodedChain:
    """A step's opening is its label and a space, then `opening_lengths[i]` more characters."""
    parts = scratchpad.render_parts(Chain(tuple(steps), answer))
    parts[0] = policy.tokenizer.remove_prefill(parts[0])
    pairs = zip(parts[1:], opening_lengths, strict=False)
    step_openings = [text.index(":") + 2 + length for text, length in pairs]
    lengths = [len(parts[0]), *step_openings, len(SCRATCHPAD_ANSWER_PREFIX)]
    return _encode_parts(policy, parts, lengths, answer)


def encode_plain_text(policy: Model, steps: Sequence[str], answer: str) -> EncodedChain:
    """Encodes one step per line, then a boxed answer."""
    answer_prefix = r"The answer is $\boxed{"
    parts = ["", *(f"{step}\n" for step in steps), f"{answer_prefix}{answer}}}$"]
    return _encode_parts(policy, parts, [0] * (len(steps) + 1) + [len(answer_prefix)], answer)


def _encode_parts(
    policy: Model, parts: Sequence[str], opening_lengths: Sequence[int], answer: str
) -> EncodedChain:
    ids, spans = policy.tokenizer.encode_with_spans("".join(parts))
    bounds = np.cumsum([0, *map(len, parts)])
    opening_ends = bounds[:-1] + opening_lengths
    starts, ends = spans[spans[:, 0] <= opening_ends[-1] + len(answer)].T
    part = step_map.map_tokens_to_parts(len(starts), starts.item, bounds[1:].tolist())
    return EncodedChain(ids[: len(starts)], part, ends > opening_ends[part])
