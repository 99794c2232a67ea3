"""Selects a comparison by the type of the gold answer. Needs no algebra library.

A comparator receives the normalized answer and the parsed gold answer. It returns a verdict, or
None if the pair needs algebra.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from zen_cot.tasks.math import datetimes, notation, quantities

_BOOLEANS = {"yes": True, "true": True, "no": False, "false": False}
_OPTION = re.compile(
    r"(?:(?:[oO]ption|[cC]hoice|[lL]etter):? )?"
    r"(?:[(\[] ?(?P<enclosed>[A-Za-e]) ?[)\]][.:,]?|(?P<letter>[A-Za-e])"
    r"(?: ?[.:)]| [-\u2014](?= )|,(?= )|(?= \(.*\)$)|$))"
    r"(?:(?: |(?=\d))(?![-+*/^=] |\\times|\\cdot)(?P<text>.+))?"
)
# In the text after an option letter: a second option, or a denial of the first.
_OPTION_HEDGE = re.compile(
    r"(?:^|[,;/&] ?|\b(?:[oO]r|and|maybe|possibly|perhaps|option|be|also) )"
    r"\(?[A-J]\b(?! [a-z]{3}|')"
    r"|(?<![\w°])\(?[A-J][):]|(?<!\w)\([a-e]\)|\b(?:or|and) [b-e]\b|^\(?or\b"
    r"|^is (?:not|wrong|incorrect)"
)
_COMMAND = re.compile(r"\\[a-zA-Z]+(?:\{[a-z]+\})?")
_OPERATOR = re.compile(r"[\\=<>^_+*/|{]|\B-|-\B|\d!")
_TWO_LETTER_WORDS = set(
    "am an as at be by do go he if in is it me my of on or so to up us we".split()
)
# Identifiers that would parse as arithmetic: `3-1`, `1.2.3`, `H2O`, `B A C`, a date with a time.
_IDENTIFIER = re.compile(
    r"\d+(?:-\d+)+|\d+(?:[./]\d+){2,}|(?=\w*[A-Z][a-z]?\d)\w+|\d{4}-\d\d-\d\d.*"
    r"|[A-Z](?: [A-Z])+|[A-Z](?:-[A-Z]){2,}|[a-z](?: [a-z]){2,}"
)
_TEXT_TOKEN = re.compile(r"(?:(?<!\w)-)?\d+(?:\.\d+)*|[^\W\d_]+|[^\s\w.,;:!?'\"()\-]")
# `10 + her age` is not a number, whatever a LaTeX parser makes of it.
_UNRESOLVED_OPERAND = re.compile(r"[+*] ?[A-Za-z]{3}")


class Option(NamedTuple):
    letter: str
    text: str  # What follows the letter in `(B) 3/8`.
    is_bare: bool  # A letter alone may also be a variable.


def compare_answers(answer: str, gold: str) -> bool | None:
    """Returns whether `answer` equals `gold`, or None if only algebra can decide."""
    if answer.split() == gold.split():
        return True
    if answer.isdecimal() and gold.isdecimal():  # The most frequent case in training.
        return int(answer) == int(gold)
    return compare_normalized(notation.normalize_answer(answer), notation.normalize_answer(gold))


def compare_normalized(answer: str, gold: str) -> bool | None:
    if not answer or not gold:
        return False
    if _remove_spacing(answer) == _remove_spacing(gold):
        return True
    for parse_gold, compare in _COMPARATORS:
        if (parsed_gold := parse_gold(gold)) is not None:
            if compare is not _compare_option:
                answer = remove_option_label(answer)
            return compare(answer, parsed_gold)
    return None


def has_plain_type(text: str) -> bool:
    """Whether all of `text` is one option, boolean, date, time or number."""
    text = notation.normalize_answer(text)
    return any(parse(text) is not None for parse, _ in _COMPARATORS if parse is not _parse_text)


def remove_option_label(answer: str) -> str:
    """Returns the `3/8` of `(B) 3/8`, for comparison with a gold answer that is not a letter."""
    option = _parse_option(answer)
    return option.text if option and option.text and re.match(r"\(?[A-J]\)", answer) else answer


def _remove_spacing(text: str) -> str:
    """Keeps a space between digits: `2 1/2` is not `21/2`."""
    return re.sub(r"(?<!\d) | (?!\d)", "", notation.remove_text_markers(text))


def _parse_option(text: str) -> Option | None:
    match = _OPTION.fullmatch(notation.remove_text_markers(text))
    if not match or _OPTION_HEDGE.search(match["text"] or ""):
        return None
    letter = match["enclosed"] or match["letter"]
    if match["text"] and not match["enclosed"] and (letter.islower() or letter > "J"):
        return Option(letter.upper(), match["text"], False) if text[1] == ")" else None
    return Option(
        letter.upper() if letter in "abcde" else letter, match["text"] or "", not text[1:]
    )


def _parse_gold_option(text: str) -> Option | None:
    """`A, 5` and `A - 1` are a list and an expression if they are the gold answer."""
    return None if re.match(r"\w(?:,| -| \()", text) else _parse_option(text)


def _compare_option(answer: str, gold: Option) -> bool | None:
    option = _parse_option(answer)
    if option is None:
        if gold.text:
            return compare_normalized(answer, gold.text) is True
        return None if gold.is_bare and _OPERATOR.search(answer) else False
    if option.letter != gold.letter:
        return False
    return not (option.text and gold.text) or compare_normalized(option.text, gold.text) is True


def _parse_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.lower())


def _compare_boolean(answer: str, gold: bool) -> bool:
    """An explanation may follow after punctuation, unless it contains the opposite value."""
    first, *explanation = re.split(r" ?[,.;:!(\u2014] ?| - ", answer.lower(), maxsplit=1)
    words = re.findall(r"[a-z]+(?! [a-z])\b", "".join(explanation))
    return _BOOLEANS.get(first) is gold and all(_BOOLEANS.get(word, gold) is gold for word in words)


def _parse_date(text: str) -> datetimes.Date | None:
    return datetimes.parse_date(notation.remove_text_markers(text))


def _compare_date(answer: str, gold: datetimes.Date) -> bool:
    date = _parse_date(answer)
    return date is not None and gold in (date, date._replace(year=None))


def _parse_time(text: str) -> datetimes.Time | None:
    return datetimes.parse_time(notation.remove_text_markers(text))


def _compare_time(answer: str, gold: datetimes.Time) -> bool | None:
    time = _parse_time(answer)
    if time is None:
        # The ratio 3:10 equals 3/10.
        return None if gold.is_ambiguous and ":" not in answer else False
    if gold.is_ambiguous and answer[-1].isalpha():
        return (time.seconds - gold.seconds) % (12 * 3600) == 0
    return time.seconds == gold.seconds


def _parse_gold_number(text: str) -> list[quantities.Quantity] | None:
    """In a gold answer, the letter of `3 h` or `3 (m)` is a unit and not a variable."""
    marked = re.sub(r"(?<=\d) (?=[hACFM]$|\([a-zA-Z]\b)", f" {notation.TEXT_MARKER}", text)
    return quantities.parse_quantities(marked)


def _compare_number(answer: str, gold: list[quantities.Quantity]) -> bool | None:
    if terms := quantities.parse_quantities(answer):
        return len(terms) == len(gold) and all(map(quantities.compare_quantities, terms, gold))
    time = _parse_time(answer)
    if _parse_date(answer) or (time and not time.is_ambiguous):
        return False
    if _UNRESOLVED_OPERAND.search(answer) and "=" not in answer:
        return False
    return None if re.search(r"[\d\\+]", answer) else False


def _parse_text(text: str) -> list[list[str]] | None:
    """Returns None for an expression or a list of numbers with units."""
    plain_text = notation.remove_text_markers(text)
    words = re.findall(r"[^\W\d_]+", _COMMAND.sub("", plain_text))
    if plain_text.isalpha():
        is_product = re.fullmatch("[a-z]{1,2}|[xyz]{3}", plain_text)
        is_text = not is_product or plain_text in _TWO_LETTER_WORDS
    elif _OPERATOR.search(plain_text) or re.match(r"\(?[\d$]", plain_text):
        is_text = False
    else:
        is_text = any(quantities.is_word(word) and word != "and" for word in words)
    return _split_text(plain_text) if is_text or _IDENTIFIER.fullmatch(plain_text) else None


def _split_text(text: str) -> list[list[str]]:
    """Returns the tokens of each conjunct. Word order matters, but `a and b` equals `b and a`."""
    text = notation.remove_text_markers(text).casefold()
    conjuncts = [text.replace(" and ", " ")] if "," in text else text.split(" and ")
    return sorted(
        _TEXT_TOKEN.findall(re.sub("^(?:the|an?) (?=[a-z]{2})", "", x)) for x in conjuncts
    )


def _compare_text(answer: str, gold: list[list[str]]) -> bool | None:
    if _split_text(answer) == gold:
        return True
    # `m \cdot g \cdot h` equals `mgh`, and `(-\infty, \infty)` equals `all real numbers`.
    return None if re.search(r"[\\*=]", answer) else False


# The first parser that accepts the gold answer selects its comparator.
_COMPARATORS: list[tuple[Callable[[str], Any], Callable[[str, Any], bool | None]]] = [
    (_parse_gold_option, _compare_option),
    (_parse_boolean, _compare_boolean),
    (_parse_date, _compare_date),
    (_parse_time, _compare_time),
    (_parse_gold_number, _compare_number),
    (_parse_text, _compare_text),
]
