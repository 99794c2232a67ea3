"""Finds the answer in a model's output, and the gold answer in a reference solution."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from zen_cot.tasks.math import prose
from zen_cot.text import chains, scratchpad

_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# Terminal escape codes and HTML markup. An unpaired `<b>` may be mathematics.
_CONTROL_CODES = re.compile(r"\x1b\[[\d;]{0,20}m|\0|&nbsp;(?!\w)")
_HTML_MARKUP = re.compile(r"<(b|i|u|p|em|strong|span)>([^<]{0,2000})</\1>")
_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_MAX_BOX_GAP = 80
_BOX_SEPARATOR = re.compile(r"(?:[\s$,;]|\\[()\[\] ]|\\q?quad|\\text\{|\}|and|or)*+")
_CONJUNCTION = re.compile(r"\b(?:and|or)\b|[,;](?:[\s$(]|\\q?quad|\\)*+[\w{}]+ ?=|\([b-e]\)")
_NEW_STATEMENT = re.compile(
    r"[.!?][$\s]++(?![oO]r\b)|\n\n|\b(?:but|so|thus|hence|therefore|then|which|gives?|actually|wait"
    r"|answer|finally)\b"
)
_MARKER = re.compile(r"(?:(?<!#)####(?![# ]{0,9}[A-Za-z])|^A:|^# Answer$)\s*(.*)", re.MULTILINE)
_WORD_MARKER = re.compile(r"(?:^|\n)#### ([A-Za-z][^\n]{0,200})\Z")
_HEADING_TITLE = re.compile(r"[#*]|\d{1,2}(?:[.):]|\.\d\.?)? [* ]{0,3}[A-Z][a-z]|\d{1,2}[.):] \S")


class _Box(NamedTuple):
    start: int
    end: int
    content: str | None  # None if the box is not closed.


def find_answer(output: str) -> str | None:
    """Returns the final answer of `output`, or None if it has none or its tags disagree."""
    answer = _find_answer(_CONTROL_CODES.sub("", _HTML_MARKUP.sub(r"\2", output)))
    # Majority voting passes an answer as the gold, where the separator would list alternatives.
    return answer if answer and len(chains.split_accepted_answers(answer)) == 1 else None


def find_gold(answer: str) -> str:
    """Returns the marked, boxed or announced answer of a solution; other text is the answer.

    The result is stored in data sets and is part of their digest, so it is not normalized.
    """
    if len(chains.split_accepted_answers(answer)) > 1:
        return answer.strip()
    if (marked := _find_marked_answer(answer)) is not None:
        return marked
    if boxes := list(_find_boxes(answer)):
        return _join_final_boxes(answer, boxes)
    return prose.find_announced_answer(answer) or answer.strip()


def find_last_box(text: str) -> str:
    """Returns the content of the last box, which is the answer by MATH's convention, or ""."""
    boxes = list(_find_boxes(text))
    return (boxes[-1].content or "").strip() if boxes else ""


def find_marked_word(text: str) -> str | None:
    """Returns the `B` of a final `#### B` line. On any other line, that is a Markdown heading."""
    match = _WORD_MARKER.search(text.rstrip())
    return prose.find_announced_answer(match[1]) or match[1] if match else None


def _find_answer(output: str) -> str | None:
    if scratchpad.is_well_formed(output):
        return find_gold(scratchpad.parse_chain(output).answer or "")
    if "<answer>" in output:
        tagged = [answer.strip() for answer in _TAG.findall(output)]
        is_consistent = len(set(tagged)) == 1 and len(tagged) == output.count("<answer>")
        return find_gold(tagged[0]) if is_consistent else None
    output = output.rpartition("</think>")[2]
    if "<think>" in output:
        return None
    if boxes := list(_find_boxes(output)):
        answer = _join_final_boxes(output, boxes)
        alternative = prose.find_alternative(output[boxes[-1].end :])
        return f"{answer} or {alternative}" if answer and alternative else answer
    if (marked := _find_marked_answer(output)) is not None:
        return marked
    return (
        find_marked_word(output)
        or prose.find_announced_answer(output)
        or prose.find_final_value(output)
    )


def _find_marked_answer(text: str) -> str | None:
    """Returns what follows the last `####`, `A:` or `# Answer` marker."""
    text_end = len(text.rstrip())
    markers = [
        marker
        for marker in _MARKER.finditer(text)
        if not (marker[0][0] == "#" and marker.end() < text_end and _HEADING_TITLE.match(marker[1]))
    ]
    if not markers:
        return None
    marker = markers[-1]
    # `A:` may also start a whole solution, or the first of several options.
    is_solution = marker[0].startswith("A:") and not _BOX.search(text)
    announced = prose.find_announced_answer(text[marker.start() :]) if is_solution else None
    return announced or marker[1].strip()


def _find_boxes(text: str) -> Iterator[_Box]:
    end = 0
    while box := _BOX.search(text, end):
        if not text.startswith("{", box.end()):
            content = re.split(r"[\s$]", text[box.end() : box.end() + 100])[0]
            end = box.end() + len(content)
            yield _Box(box.start(), end, content)
            continue
        depth = 0
        for brace in _BRACE.finditer(text, box.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                break
        end = len(text) if depth else brace.end()
        yield _Box(box.start(), end, None if depth else text[box.end() + 1 : end - 1])


def _join_final_boxes(text: str, boxes: list[_Box]) -> str:
    """Joins the boxes of the last statement into a list, which only a gold list can match."""
    if not boxes[-1].content:
        return ""
    first = len(boxes) - 1
    while first and _is_list_separator(text[boxes[first - 1].end : boxes[first].start]):
        first -= 1
    return ", ".join(dict.fromkeys((box.content or "").strip() for box in boxes[first:]))


def _is_list_separator(gap: str) -> bool:
    if len(gap) > _MAX_BOX_GAP:
        return False
    is_conjunction = _CONJUNCTION.search(gap) and not _NEW_STATEMENT.search(gap)
    return bool(_BOX_SEPARATOR.fullmatch(gap) or is_conjunction)
