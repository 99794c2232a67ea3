"""The `Problem` and `Chain` records, and the text form of gold answers."""

import dataclasses
import hashlib
import numbers
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from zen_cot.errors import InputError

Labels = tuple[int | None, ...]  # +1, 0, -1 or None for each step, then for the answer.
_ANSWER_SEPARATOR = " <or> "


def join_accepted_answers(accepted_answers: Iterable[str]) -> str:
    """Encodes several accepted answers as the one string that `Problem.answer` stores."""
    return _ANSWER_SEPARATOR.join(accepted_answers)


def split_accepted_answers(gold: str) -> list[str]:
    """Inverts `join_accepted_answers`. Never apply it to a model's answer."""
    return gold.split(_ANSWER_SEPARATOR)


def format_scalar(value: object) -> str:
    """Returns `value` as text. None and NaN are empty; a float is never `51.0` or `1e-05`."""
    if isinstance(value, float):
        decimal = Decimal(str(value))
        return "" if decimal.is_nan() else format(decimal.normalize(), "f")
    return "" if value is None else str(value)


def format_answer(answer: Any) -> str:
    """Returns a gold answer from Python as text: text, a number, None, or a list of them."""
    answer = answer.tolist() if hasattr(answer, "tolist") else answer  # A NumPy value.
    items = answer if isinstance(answer, list | tuple) else [answer]
    if not all(item is None or isinstance(item, str | numbers.Number) for item in items):
        raise InputError(f"answer must be text, a number or a list of them, not {answer!r:.60}")
    return join_accepted_answers(filter(None, map(format_scalar, items)))


@dataclasses.dataclass(frozen=True)
class Chain:
    """Reasoning steps and their final answer. `answer` is None if it is missing or ambiguous."""

    steps: tuple[str, ...]
    answer: str | None


class Alternative(NamedTuple):
    """A labelled candidate for the step that follows a solution's first `after` steps."""

    after: int
    step: str
    label: int


@dataclasses.dataclass(frozen=True)
class Problem:
    """A question, its gold answer, and the data set's solution, which may be flawed."""

    text: str
    answer: str = ""
    solution: Chain = Chain((), None)
    labels: Labels = ()  # The labels of `solution`, if the data set has them.
    alternatives: tuple[Alternative, ...] = ()
    subject: str = ""
    level: int = 0  # 0 means unknown, as for `steps_required`.
    steps_required: int = 0
    # A row's other columns, for a user's task. Stored digests hash the repr, which omits them.
    extra_columns: Mapping[str, Any] = dataclasses.field(
        default_factory=dict, repr=False, hash=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise InputError(f"a problem's text must be a string, not {type(self.text).__name__}")
        if not isinstance(self.answer, str):
            object.__setattr__(self, "answer", format_answer(self.answer))

    @classmethod
    def from_fields(cls, fields: Any) -> "Problem":
        """Inverts `dataclasses.astuple`. Accepts lists for tuples, as JSON decoding produces."""
        text, answer, (steps, prediction), labels, alternative_fields, *rest = fields
        alternatives = tuple(Alternative(*values) for values in alternative_fields)
        return cls(
            text, answer, Chain(tuple(steps), prediction), tuple(labels), alternatives, *rest
        )

    @property
    def key(self) -> int:
        """A 64-bit hash of `text` that ignores letter case and whitespace."""
        digest = hashlib.sha256("".join(self.text.lower().split()).encode()).digest()
        return int.from_bytes(digest[:8])

    def iter_labelled_chains(self) -> Iterator[tuple[Chain, Labels]]:
        yield self.solution, self.labels
        for after, step, label in self.alternatives:
            chain = Chain((*self.solution.steps[:after], step), None)
            yield chain, (*[None] * after, label, None)
