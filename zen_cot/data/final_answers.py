"""Determines which answer a corpus solution ends in, so that a wrong one is never imitated."""

import re
from collections.abc import Mapping, Sequence

from zen_cot.tasks.math import answers, grader
from zen_cot.text import formulas
from zen_cot.text.chains import split_accepted_answers

_ANSWER_MARKER = re.compile(
    r"\\(?:boxed|fbox)|<answer>|####(?![# ]*[A-Za-z]{2})|^A:|(?i:\banswer(?: is\b|\**:))",
    re.MULTILINE,
)
_NUMBER = re.compile(r"(?<![\w.,)^{/])-?[$€£]?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?%?")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z])|\n")
_REMARK = re.compile(r"\W*(?:(?:To|As a) )?(?:note|check|verify|verification)\b", re.IGNORECASE)
_REASON = re.compile(r",? (?:because|since) .*")
_DRAWING = re.compile(r"\[asy\].{0,10000}?\[/asy\]", re.DOTALL)
_MAX_CANDIDATES = 8


def resolve_final_answer(steps: Sequence[str], gold: str, options: Mapping[str, str]) -> str:
    """Returns the accepted answer that `steps` end in, or else their own, wrong answer.

    Steps that state no result are trusted: they get the first accepted answer.
    """
    accepted_answers = split_accepted_answers(gold)
    # A multiple-choice solution may state the option's text in place of its label.
    spellings = [(answer, answer) for answer in accepted_answers]
    spellings += [(answer, options[answer]) for answer in accepted_answers if options.get(answer)]
    candidates = _find_marked_answers(steps)
    if not candidates and any(re.search(r"\d", spelling) for _, spelling in spellings):
        candidates = _find_unmarked_results(steps)
    for candidate in candidates:
        for answer, spelling in spellings:
            if candidate == spelling or grader.grade_answers([(candidate, spelling)])[0].correct:
                return answer
    return candidates[0] if candidates else accepted_answers[0]


def _find_marked_answers(steps: Sequence[str]) -> list[str]:
    """Returns the answer after `####`, in a box or tags, or after "the answer is"."""
    text = "\n".join(steps)
    markers = list(_ANSWER_MARKER.finditer(text))
    if not markers:
        return []
    ending = text[markers[-1].end() :]
    # In "the answer is found by adding" and "the answer is 2 + 3 = 5", the result comes later.
    if markers[-1][0].lower().startswith("answer") and re.search(r"=|^ [a-z]+ [a-z]+ ", ending):
        return []
    candidates = (
        answers.find_gold(text),
        answers.find_answer(text),
        _REASON.sub("", ending).strip(" :*.\n"),
    )
    return [answer for answer in candidates if answer and answer != text][:2]


def _find_unmarked_results(steps: Sequence[str]) -> list[str]:
    """Returns the values in the concluding sentence, except an equation's operands."""
    text = _DRAWING.sub("", "\n".join(steps))
    sentences = [s for s in _SENTENCE_END.split(text) if s.strip() and not _REMARK.match(s)]
    for index, sentence in enumerate(reversed(sentences)):
        # A sentence before the last one counts only if it computes something.
        if re.search(r"\d", sentence) and (index == 0 or "=" in sentence):
            results = _list_results(sentence) + _list_results(_REASON.sub("", sentence))
            return list(dict.fromkeys(filter(None, results)))[:_MAX_CANDIDATES]
    return []


def _list_results(sentence: str) -> list[str]:
    start = sentence.rfind("=") + 1
    latex = [span for span in formulas.find_latex_spans(sentence) if span[1] > start]
    results = [content.rpartition("=")[2].strip(" .") for _, _, content in latex]
    results += [
        number[0]
        for number in _NUMBER.finditer(sentence, start)
        if not any(first <= number.start() < last for first, last, _ in latex)
    ]
    # An expression in plain text, such as x^2 + 2x or 4:30 pm.
    return [*results, re.split(r"=|\b[A-Za-z]{2,}\s(?![-+*/^])", sentence)[-1].strip(" .")]
