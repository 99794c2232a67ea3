"""Finds the spans of a text that must not be split: formulas, code and drawings."""

import collections
import re

_MAX_SPAN_CHARACTERS = 10_000  # An opening delimiter not closed within this is plain text.
_OPENING = re.compile(r"\\\\|\\\$|\$\$?|\\[(\[]|\\begin\{[a-zA-Z*]+\}|\[asy\]|```|<<(?=[-\d(.])")
_CLOSING = {"$$": "$$", r"\(": r"\)", r"\[": r"\]", "[asy]": "[/asy]", "```": "```", "<<": ">>"}
_ENVIRONMENT = re.compile(r"\\(begin|end)\{([a-zA-Z*]+)\}")
_INLINE = re.compile(r"(?:[^$\\\n]|\\.|\n(?!\s*\n)){1,2000}\$", re.DOTALL)
_PROSE = re.compile(r"[a-zA-Z]{2,} [a-zA-Z]{2,} |[a-z]{3,}[.,]\s|^[.,;]\s")
_PRICE = re.compile(r"\.?\d|<<")
_EQUATIONS = r"\{(?:align|eqnarray|equation|gather)\*?\}"
_DELIMITED_FORMULA = re.compile(
    rf"(?:\$\$?|\\[(\[]|\\begin{_EQUATIONS})(.*?)(?:\$\$?|\\[)\]]|\\end{_EQUATIONS})", re.DOTALL
)


def find_protected_spans(text: str) -> list[tuple[int, int]]:
    """Returns the (start, end) of each span in order, including its delimiters."""
    spans, position, environments = [], 0, _match_environments(text)
    closing_ends: dict[str, int] = {}  # Caches each search for a closing delimiter.
    while opening := _OPENING.search(text, position):
        position = opening.end()
        if closing := _CLOSING.get(opening[0]):
            if closing_ends.get(closing, 0) < position + len(closing):
                index = text.find(closing, position)
                closing_ends[closing] = (len(text) if index < 0 else index) + len(closing)
            end = closing_ends[closing]
        elif opening[0] == "$":
            end = _find_inline_end(text, position)
        else:
            end = environments.get(position, 0)
        if 0 < end <= min(len(text), position + _MAX_SPAN_CHARACTERS):
            spans.append((opening.start(), end))
            position = end
    return spans


def find_latex_spans(text: str) -> list[tuple[int, int, str]]:
    """Returns (start, end, content) for each protected span that is a LaTeX formula."""
    matches = (_DELIMITED_FORMULA.fullmatch(text, *span) for span in find_protected_spans(text))
    return [(*match.span(), match[1]) for match in matches if match]


def strip_delimiters(formula: str) -> str:
    """Returns `formula` without its delimiters or trailing punctuation."""
    match = _DELIMITED_FORMULA.fullmatch(formula)
    return (match[1] if match else formula).strip().rstrip(".,")


def _match_environments(text: str) -> dict[int, int]:
    """Maps the end offset of each `\\begin` to that of its `\\end`. Environments may nest."""
    open_commands, ends = collections.defaultdict(list), {}
    for command in _ENVIRONMENT.finditer(text):
        if command[1] == "begin":
            open_commands[command[2]].append(command.end())
        elif open_commands[command[2]]:
            ends[open_commands[command[2]].pop()] = command.end()
    return ends


def _find_inline_end(text: str, position: int) -> int:
    inline = _INLINE.match(text, position)
    return inline.end() if inline and not _is_currency(text, inline) else 0


def _is_currency(text: str, inline: re.Match[str]) -> bool:
    """Whether the paired `$` are currency signs: `$5 and then $6` or `5$ for each of 3$`."""
    if re.search(r"[\\^_{]", inline[0]):
        return False
    return bool(_PRICE.match(text, inline.end()) or _PROSE.search(inline[0]))
