"""Splits a solution into steps, only at gaps, so that no text is lost and no formula is split."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from zen_cot.text import formulas, scratchpad

LONG_STEP_CHARACTERS = 400  # A longer line or paragraph is split further.

_CONTEXT_CHARACTERS = 16
_SPACE = re.compile(r"\s+")
# The candidate gaps of the line rules and of the sentence rules.
_SPACE_BEFORE_LINE = re.compile(r"(?<!\s)(?:[^\S\n]*+\n\s*|\s++(?=#|\*\*|Step \d))")
_SPACE_BEFORE_SENTENCE = re.compile(r"(?<!\s)\s++(?![a-z])")
_DISPLAY_DELIMITERS = ("$$", r"\[", r"\begin", "[asy]", "```")
STEP_NUMBER = re.compile(r"(?:#+ |\*\*)?Step \d+ ?[:.)]")
_ANSWER_LINE = re.compile(r"^(?:####|A:)(?![# ]{0,9}[A-Za-z]).*+\Z", re.MULTILINE)
_LABEL = re.compile(r"^Step \d+ ?[:.)]\s*")
_MID_FORMULA_BEFORE = re.compile(r"(?:[-=+/^\xd7\xf7(<>]|[^*]\*|[\d)] x|Step|Step \d+ ?[:.)])$")
_MID_FORMULA_AFTER = re.compile(r"[=+/^\xd7\xf7),.;]|x [\d($]")
_SENTENCE_END = re.compile(r"[.!?](?:[\"')*}\s]|\$|\\[)\]]|\\end\{\w+\*?\})*$")
_ABBREVIATION = re.compile(r"(?:\b(?:Mrs?|Ms|Dr|St|vs|Eq|Fig|i\.e|e\.g)|(?:^|\n)\d+|\d!)\.?$")
_SENTENCE_START = re.compile(
    r"(?:So|Then|Thus|Therefore|Hence|Next|Now|Finally|Since|If|That|This|The|There|He|She|They|We"
    r"|It|In|To|After|For|Each)\b"
)


class Gap(NamedTuple):
    """A whitespace span outside formulas, or the empty span after a display formula."""

    start: int
    end: int


# Returns, for each text, the gaps at which a step ends.
GapFinder = Callable[[Sequence[str]], list[list[Gap]]]


def find_gaps(text: str, space_pattern: re.Pattern[str] = _SPACE) -> Iterator[Gap]:
    position = 0
    for start, end in [*formulas.find_protected_spans(text), (len(text), len(text))]:
        for space in space_pattern.finditer(text, position, start):
            gap = Gap(*space.span())
            before, after = _get_context(text, gap)
            is_in_formula = _MID_FORMULA_BEFORE.search(before) or _MID_FORMULA_AFTER.match(after)
            is_operator = "\n" not in space[0] and after[:2] in ("- ", "* ")
            if before and after and not is_in_formula and not is_operator:
                yield gap
        if text.startswith(_DISPLAY_DELIMITERS, start) and text[end : end + 1].isalpha():
            yield Gap(end, end)
        position = end


def find_sentence_gaps(texts: Sequence[str]) -> list[list[Gap]]:
    gap_lists = []
    for text in texts:
        gaps = find_gaps(text, _SPACE_BEFORE_SENTENCE)
        gap_lists.append([gap for gap in gaps if _ends_sentence(*_get_context(text, gap))])
    return gap_lists


def split_steps(
    texts: Sequence[str], find_prose_gaps: GapFinder = find_sentence_gaps
) -> list[tuple[str, ...]]:
    """Splits each text at step numbers, else paragraphs, else lines, else `find_prose_gaps`.

    A last line such as `#### 5` is dropped. A well-formed scratchpad keeps its own steps.
    """
    bodies = [
        "" if scratchpad.is_well_formed(text) else _ANSWER_LINE.sub("", text.rstrip())
        for text in texts
    ]
    segment_lists = [_split_at_gaps(body, _find_structural_gaps(body)) for body in bodies]
    prose = [
        segment
        for segments in segment_lists
        for segment in segments
        if len(segments) == 1 or len(segment) > LONG_STEP_CHARACTERS
    ]
    prose_gaps = zip(prose, find_prose_gaps(prose), strict=True)
    prose_steps = {text: _split_at_gaps(text, gaps) for text, gaps in prose_gaps}
    step_lists = []
    for text, segments in zip(texts, segment_lists, strict=True):
        if not segments and scratchpad.is_well_formed(text):
            step_lists.append(scratchpad.parse_chain(text).steps)
        else:
            steps = (step for segment in segments for step in prose_steps.get(segment, [segment]))
            step_lists.append(tuple(map(remove_step_label, steps)))
    return step_lists


def _split_at_gaps(text: str, gaps: Sequence[Gap]) -> list[str]:
    edges = itertools.pairwise([Gap(0, 0), *gaps, Gap(len(text), len(text))])
    return [segment for left, right in edges if (segment := text[left.end : right.start].strip())]


def remove_step_label(step: str) -> str:
    """Removes a leading `Step N:`, because the scratchpad format adds its own."""
    return _LABEL.sub("", step) or step


def _get_context(text: str, gap: Gap) -> tuple[str, str]:
    before = text[max(0, gap.start - _CONTEXT_CHARACTERS) : gap.start]
    return before, text[gap.end : gap.end + _CONTEXT_CHARACTERS]


def _find_structural_gaps(text: str) -> list[Gap]:
    """Returns the gaps before step numbers, else between paragraphs, else between lines."""
    gaps = list(find_gaps(text, _SPACE_BEFORE_LINE))
    line_breaks = [
        gap for gap in gaps if "\n" in text[slice(*gap)] and not _is_continuation(text, gap)
    ]
    return (
        [gap for gap in gaps if STEP_NUMBER.match(text, gap.end) and text[gap.start - 1] != "#"]
        or [gap for gap in line_breaks if text.count("\n", *gap) > 1]
        or line_breaks
    )


def _is_continuation(text: str, gap: Gap) -> bool:
    """Whether the line after `gap` continues a sentence, or is the formula that it introduces."""
    before, after = _get_context(text, gap)
    is_unfinished = not _SENTENCE_END.search(before)
    return (
        before.endswith((":", ","))
        or (is_unfinished and after.startswith(_DISPLAY_DELIMITERS))
        or (is_unfinished and bool(re.match(r"[a-z]{2,}\b", after)))
    )


def _ends_sentence(before: str, after: str) -> bool:
    if _SENTENCE_END.search(before) and not _ABBREVIATION.search(before):
        return not after[0].islower()
    return bool(_SENTENCE_START.match(after)) and not before.endswith((":", ",", "."))
