"""What a verifier says about a chain."""

from typing import NamedTuple


class Judgement(NamedTuple):
    """+1 correct and needed, 0 adds nothing new, -1 wrong or irrelevant, None undecided."""

    label: int | None
    reason: str


class Mistake(Judgement):
    """The -1 of a step that is shown to be wrong, and not merely irrelevant or unsupported."""


class Verdict(NamedTuple):
    steps: list[Judgement]
    answer: Judgement  # Whether the answer follows from the steps, not whether it is right.

    @property
    def labels(self) -> list[int | None]:
        """One for each step, then the answer's."""
        return [judgement.label for judgement in (*self.steps, self.answer)]

    @property
    def reasons(self) -> list[str]:
        return [judgement.reason for judgement in (*self.steps, self.answer)]

    @property
    def is_sound(self) -> bool:
        """Whether some step is decided, and neither a step nor the answer is labelled -1."""
        return -1 not in self.labels and any(step.label is not None for step in self.steps)

    @property
    def first_error(self) -> int:
        """The first step that is shown to be wrong, from 0, or -1."""
        return next((i for i, step in enumerate(self.steps) if isinstance(step, Mistake)), -1)


def make_undecided_verdict(step_count: int, reason: str) -> Verdict:
    return Verdict([Judgement(None, reason)] * step_count, Judgement(None, reason))
