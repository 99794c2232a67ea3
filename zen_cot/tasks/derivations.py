"""What the verifiers of ProntoQA and StepGame share: steps of the form `PREMISE So CONCLUSION`."""

import re
from collections.abc import Iterable

from zen_cot.tasks.verdict import Judgement, Mistake

_SENTENCE_GAP = re.compile(r"(?<=[.?!])\s+|\s*\n\s*")
_CONNECTIVE = re.compile(r"^(?:so|therefore|thus|hence|then)\b,?\s*", re.IGNORECASE)
_ANSWER_SENTENCE = re.compile(r"the (?:answer|statement) is [\w-]+", re.IGNORECASE)


def format_step(premise: str, conclusion: str) -> str:
    return f"{premise} So {conclusion}"


def split_sentences(text: str) -> list[str]:
    """Returns the sentences without leading connectives, final punctuation or repeated spaces."""
    sentences = (" ".join(part.split()).rstrip(".?!") for part in _SENTENCE_GAP.split(text))
    return [_CONNECTIVE.sub("", sentence) for sentence in sentences if sentence]


def judge_other_sentence(sentence: str) -> Judgement:
    """An undecided label would let any text pass as verified, so it is never given."""
    if _ANSWER_SENTENCE.fullmatch(sentence):
        return Judgement(0, "announces the answer")
    return Mistake(-1, f"the problem does not state {sentence[:60]!r}")


def combine_judgements(judgements: Iterable[Judgement]) -> Judgement:
    """Judges a step by its sentences: a mistake, else an irrelevant one, else a needed one."""
    return min(
        judgements,
        key=lambda x: (not isinstance(x, Mistake), (-1, 1, 0).index(x.label or 0)),
        default=Mistake(-1, "the step is empty"),
    )
