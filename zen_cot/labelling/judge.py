"""Builds a judge model's question about each step, and converts its reply to a label."""

from collections.abc import Callable, Sequence

from zen_cot.tasks.verdict import Judgement

# Maps each chain's questions to P(Yes) / (P(Yes) + P(No)), or to None if there is no verdict.
Judge = Callable[[Sequence[Sequence[str]]], list[list[float | None]]]

YES, NO = "Yes", "No"
MIN_VERDICT_MASS = 0.1  # Below this P(Yes) + P(No), the judge is not answering the question.


def build_questions(problem: str, steps: Sequence[str]) -> list[str]:
    """Returns one question per step. They share prefixes, which are computed only once."""
    context = f"Here is a problem and the start of a solution.\n\nProblem: {problem}\n\n"
    questions = []
    for number, step in enumerate(steps, 1):
        context += f"Step {number}: {step}\n"
        questions.append(
            f"{context}\nDoes step {number} follow logically from the problem and the steps "
            f"before it? Answer {YES} or {NO}."
        )
    return questions


def normalize_verdict(yes: float, no: float) -> float | None:
    """Returns `yes / (yes + no)` for two token probabilities, or None if their sum is too small."""
    return yes / (yes + no) if yes + no >= MIN_VERDICT_MASS else None


def judge_by_probability(probability: float | None, confidence: float) -> Judgement:
    if probability is None:
        return Judgement(None, "the judge said neither yes nor no")
    label = None
    if probability >= confidence:
        label = 1
    elif 1 - probability >= confidence:
        label = -1
    return Judgement(label, f"the judge gives {probability:.0%} that it follows")
