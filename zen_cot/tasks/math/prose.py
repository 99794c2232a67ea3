"""Finds an answer in prose that has no tag, box or marker.

Patterns run on a masked copy of the text, in which each LaTeX formula is a run of `_MASK`.
"""

import itertools
import re

from zen_cot.tasks.math import comparators, notation, quantities
from zen_cot.text import formulas

_WINDOW_CHARACTERS = 2000  # Only the end of a text is searched.
_MAX_PHRASE_WORDS = 4
_MASK = "\ue000"

_ANNOUNCEMENT = re.compile(
    r"\b(?:answers?|(?:correct|right|best) (?:option|choice))(?: to (?:the|this) \w+)?"
    r"(?: (?:is|are|(?:would|must|should) be)\b(?! (?:correct|consistent|reasonable)\b)[:*]*"
    r"|\*{0,3}:\**)\s*+(?:(?:therefore|thus|then)\b,? )?|(?:\bfinal |# |^)answer\**\n\s*+",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(
    r"(?:(?<!\b(?:sq|cu|Rs|Mr|Dr|St))(?<!\b(?:Jan|Feb|Mar|Apr|Aug|Sep|Oct|Nov|Dec))\.(?=\s|$)"
    r"|(?<=[a-z]{2})[!?]|\n)(?!\s{0,9}[oO]r\b)"
)
_EXPLANATION = re.compile(
    r",? \(?(?:because|since|which|where)\b|, (?:as|so|not|with|i\.e)\b| as (?:it|shown)\b"
)
_CORRECTION = re.compile(r"\b(?:or|maybe|possibly|perhaps|could be|might be)\b", re.IGNORECASE)

_OPERATOR = r" ?[-+*/^=<>\xd7÷·≤≥≈\u2212] ?"
_SIGN = r"(?:(?<![)%])[-\u2010-\u2013\u2212\uff0d±])?"
_OPERAND = (
    rf"{_SIGN}[(\[]{{0,3}}(?:[{quantities.CURRENCY_SIGNS}]|Rs\.? ?)?{_SIGN}"
    rf"(?:[\d√π∞¼-¾{_MASK}]|\.\d)"
    rf"(?:[\w%°¢^√∞¼-¾{_MASK})\]]|[.,:](?=\d)|[-+\u2212](?<=[\de^].)(?=\d)|[/(](?=\w))*+"
)
_VARIABLE = r"[a-zA-Z](?![\w'])"
_HEDGE = (
    r"[,.;]? \(?(?:[oO]r|(?:but|though) (?=maybe|possibly|perhaps|it )|(?=maybe|possibly|perhaps))"
    r"(?:,? ?(?:maybe|possibly|perhaps|even|it (?:is|(?:could|might|may)(?: also)? be)))? "
)
_WORDS = r"(?: (?!(?:is|are|was|has|have|so|then|in|for|of|at|on|from|with)\b)[a-z]+){0,3}?"
# An operand, continued by operators, alternatives, list items or the parts of a compound.
_VALUE = re.compile(
    rf"(?:\b(?:not|(?:less|more|fewer|greater) than|at (?:least|most)|negative|minus) )?"
    rf"(?<![\w.,])(?:{_VARIABLE}{_OPERATOR}){{0,8}}{_OPERAND}"
    rf"(?:{_WORDS}(?:{_OPERATOR}|{_HEDGE}|,? and | to | x |(?<=%) of |, )"
    rf"(?:{_VARIABLE} ?= ?)?{_OPERAND}"
    rf"|{_OPERATOR}{_VARIABLE}\)?| (?=\d+/|\d{{3}}\b|[¼-¾]){_OPERAND}"
    rf"| (?:hours?|hrs?|h|minutes?|min|feet|foot|ft|pounds?|lbs?|years?) {_OPERAND})*+"
)
_ALTERNATIVE = re.compile(rf"(?:\$|\\\))?{_WORDS}{_HEDGE}(?=[-$\\\d])")
_LATER_ALTERNATIVE = re.compile(
    rf"\b(?:or|otherwise|else|alternatively),? (?:\w+ ){{0,3}}(?:{_OPERAND}"
    rf"|(?:{'|'.join(quantities.SMALL_NUMBERS)})\b)|\balso (?:possible|correct|works)"
)
_FINAL_OPTION = re.compile(
    r"(?:^|[.\n])(?:(?!\b(?:not|or|wrong|[B-H])\b|n't|\(A\)|[oO]ption A)[^.\n]){0,80}?"
    r"(?<!\w)(\([A-J]\)|[oO]ption [A-J])(?: is (?:correct|right|the answer))?\.?$"
)
_COPULA = re.compile(r"(?:\b(?:is|are|was|equals|be)|[=:]) (?:about |approximately |equal to )?$")
_QUALIFIER = re.compile(
    r" or (?:more|less|fewer|so|higher|lower|above|below)\b| ?[ap]\.m\b"
    rf"| (?:squared|cubed|below zero|and a half|(?:{'|'.join(quantities.SCALES)})s?|halves"
    r"|thirds?(?![ -](?:grade|place)))\b"
)
_NEXT_UNIT = re.compile(r" (?:(?:per|square|sq\.?|cubic) )?([a-zA-Z]+|[%°])(?:/[a-z]+|\^\d|[²³])*")


def find_announced_answer(text: str) -> str | None:
    """Returns the answer after the last phrase such as "the answer is", if there is one."""
    *preceding, text = _ANNOUNCEMENT.split(_get_window(text))
    if not preceding:
        return None
    masked = _mask_formulas(text)
    end = _find_start(_SENTENCE_END, masked)
    explanation_start = _find_start(_EXPLANATION, masked[:end])
    if not _CORRECTION.search(masked, explanation_start, end):
        end = explanation_start
    clause = text[:end].strip(" *")
    if _is_complete_answer(clause) or re.match(r"\(?[A-J][):]|(?:[yY]es|[nN]o),", clause):
        return _trim_answer(clause)
    values = list(_VALUE.finditer(masked))
    if clause_values := [value for value in values if value.start() < end]:
        value = _select_value(text, masked, clause_values)
        if _LATER_ALTERNATIVE.search(masked, value.end(), end):
            return _trim_answer(text[value.start() : end])
        return _extract_value(text, *value.span())
    if values and clause.endswith(":"):
        return _extract_value(text, *values[0].span())
    if values and len(clause.split()) > _MAX_PHRASE_WORDS:
        return find_final_value(text)
    return _trim_answer(clause)


def find_final_value(text: str) -> str | None:
    """Returns all of `text` if it is only an answer, or else its last number or formula."""
    text = _get_window(text)
    if "\n" not in text and _is_complete_answer(text):
        return _trim_answer(text)
    masked = _mask_formulas(text)
    if option := _FINAL_OPTION.search(masked):
        return option[1]
    values = list(_VALUE.finditer(masked))
    if not values:
        is_phrase = len(text.split()) <= _MAX_PHRASE_WORDS and not re.search(r"[.!?\n]", text)
        return text if is_phrase else None
    start, end = values[-1].span()
    # In "after 3 days, 15 remain", the comma separates clauses and not list items.
    clauses = re.match(r".*[a-z]{2}(?:,|,? and) ", values[-1][0])
    if clauses and not _CORRECTION.search(values[-1][0]):
        start += clauses.end()
    value = _extract_value(text, start, end) or ""
    # A text that ends in a calculation such as `8 * 8` has stated no result.
    is_calculation = (
        re.fullmatch(r"[^=\\√]*[\w)] ?[+*][^=\\√^]*", value) and _MASK not in masked[start:]
    )
    is_finished_expression = re.search("[a-zπ]", value) and re.search("[.!]", text[end:])
    return None if is_calculation and not is_finished_expression else value


def find_alternative(text: str) -> str | None:
    """Returns the 6 of a `text` that starts with "or 6", which hedges the preceding answer."""
    if hedge := _ALTERNATIVE.match(text):
        text = text[hedge.end() : hedge.end() + _WINDOW_CHARACTERS]
        if value := _VALUE.match(_mask_formulas(text)):
            return _extract_value(text, *value.span())
    return None


def _get_window(text: str) -> str:
    return notation.remove_emphasis(text.strip()[-_WINDOW_CHARACTERS:])


def _mask_formulas(text: str) -> str:
    for start, end, _ in formulas.find_latex_spans(text):
        text = text[:start] + _MASK * (end - start) + text[end:]
    return text


def _find_start(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.search(text)
    return match.start() if match else len(text)


def _select_value(text: str, masked: str, values: list[re.Match[str]]) -> re.Match[str]:
    """Skips the subject of a clause, such as the `$k$` of "the smallest $k$ is 17"."""
    if not values[0].start() and masked[0] != _MASK:
        return values[0]
    predicates = (x for x in values if _COPULA.search(masked, max(x.start() - 30, 0), x.start()))
    numbers = (x for x in values if re.search(r"\d", text[x.start() : x.end()]))
    return next(itertools.chain(predicates, numbers, values))


def _is_complete_answer(text: str) -> bool:
    """Whether `text` is one token, mathematics with no words, or an answer of a plain type."""
    outside_latex = re.sub(r"\\[a-zA-Z]+(?: ?\{[^{}]*\})?", "", _mask_formulas(text))
    words = re.findall("[a-zA-Z]{2,}", outside_latex)
    is_math = all(re.fullmatch(f"{notation.FUNCTION_NAMES}|pi|and|or", word) for word in words)
    return is_math or len(text.split()) == 1 or comparators.has_plain_type(text)


def _extract_value(text: str, start: int, end: int) -> str | None:
    """Returns text[start:end] with the units and qualifiers that follow it."""
    while True:
        unit = _NEXT_UNIT.match(text, end)
        if qualifier := _QUALIFIER.match(text, end):
            end = qualifier.end()
        elif unit and unit[1] not in ("in", "A", "won") and quantities.is_unit_name(unit[1]):
            end = unit.end()
        else:
            break
    value = text[start:end]
    if "(" not in value and "[" not in value:
        value = value.replace(")", "")
    elif ")" not in value and "]" not in value:
        value = value.replace("(", "")
    return _trim_answer(value)


def _trim_answer(text: str) -> str | None:
    """Removes final punctuation, enclosing math delimiters, and arithmetic before the result."""
    text = text.strip().removesuffix(".")
    spans = formulas.find_latex_spans(text)
    if len(spans) == 1 and spans[0][:2] == (0, len(text)):
        return formulas.strip_delimiters(text) or None
    calculation, equals, result = text.rpartition("=")
    has_variable = re.search(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])", calculation.replace(" x ", ""))
    if equals and not (spans or has_variable or re.search(r", |\bor\b|[<>!]$", calculation)):
        text = result
    return text.strip() or None
