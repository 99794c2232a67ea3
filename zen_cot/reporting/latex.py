"""Writes tables as LaTeX that fits the line width. A large table is split into several."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from zen_cot.reporting.formats import LEGEND, format_cells, normalize_whitespace
from zen_cot.reporting.tables import Table

_MAX_COLUMNS, _MAX_ROWS = 6, 12
# Fractions of the line width. The gap is twice \tabcolsep.
_MAX_LABEL_WIDTH, _MAX_COLUMN_WIDTH, _MAX_TOTAL_COLUMN_WIDTH, _GAP = 0.45, 0.14, 0.75, 0.01
# A longer word gets line break opportunities, in a column and in a wider paragraph.
_COLUMN_WORD_LENGTH, _PARAGRAPH_WORD_LENGTH = 10, 20
_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "[": "{[}",
        "]": "{]}",
        **{character: "\\" + character for character in "&%$#_{}"},
    }
)


def format_latex(tables: Sequence[Table]) -> str:
    lines = ["% Needs the booktabs package.", f"% {LEGEND}"]
    for table in tables:
        header, *body = format_cells(table)
        parts = itertools.product(
            _split_evenly(len(body), _MAX_ROWS), _split_evenly(len(header) - 1, _MAX_COLUMNS)
        )
        for index, (rows, columns) in enumerate(parts):
            cells = [[label, *values[columns]] for label, *values in [header, *body[rows]]]
            caption = f"{table.title}, continued." if index else f"{table.title}. {table.note}"
            lines += ["", *_format_float(cells, caption, "" if index else table.footnote)]
    return "\n".join(lines) + "\n"


def _split_evenly(count: int, max_size: int) -> list[slice]:
    size = math.ceil(count / math.ceil(count / max_size))
    return [slice(start, start + size) for start in range(0, count, size)]


def _format_float(cells: list[list[str]], caption: str, footnote: str) -> Iterator[str]:
    column_count = len(cells[0]) - 1
    width = min(_MAX_COLUMN_WIDTH, _MAX_TOTAL_COLUMN_WIDTH / column_count - _GAP)
    label_width = min(_MAX_LABEL_WIDTH, 0.995 - column_count * (width + _GAP))
    columns = rf"p{{{label_width:.3f}\linewidth}}*{{{column_count}}}{{p{{{width:.3f}\linewidth}}}}"
    header, *body = cells
    yield rf"\begin{{table}}[htbp]\centering\footnotesize\tabcolsep={_GAP / 2}\linewidth"
    yield rf"\caption{{{_escape_text(caption)}}}\smallskip"
    yield rf"\begin{{tabular}}{{@{{}}{columns}@{{}}}}\toprule"
    yield _format_row(header[0], [_escape_text(x, _COLUMN_WORD_LENGTH) for x in header[1:]])
    yield r"\midrule"
    for label, *values in body:
        yield _format_row(label, list(map(_format_value, values))) + r"\addlinespace[2pt]"
    yield r"\bottomrule\end{tabular}"
    if footnote:
        yield rf"\par\smallskip{{\scriptsize\raggedright {_escape_text(footnote)}\par}}"
    yield r"\end{table}"


def _format_row(label: str, cells: Sequence[str]) -> str:
    aligned = [rf"\raggedright {_escape_text(label)}", *(rf"\raggedleft {x}" for x in cells)]
    return " & ".join(aligned) + r" \tabularnewline"


def _format_value(cell: str) -> str:
    """Puts the interval on a second line."""
    value, _, interval = (_escape_text(x, _COLUMN_WORD_LENGTH) for x in cell.partition(" "))
    text = rf"{value}\par\scriptsize {interval}" if interval else value
    return re.sub(r"-(?=\d)", "$-$", text)


def _escape_text(text: str, max_word_length: int = _PARAGRAPH_WORD_LENGTH) -> str:
    def is_too_long(word: str) -> bool:
        wide_letter_count = sum(letter.isupper() or letter in "mw" for letter in word)
        return len(word) + wide_letter_count > max_word_length

    def escape_word(word: str) -> str:
        pieces = [word]
        for pattern in (r".*?[_/=:]|.+", r".{1,4}"):  # Punctuation is the better break.
            pieces = [
                y for x in pieces for y in (re.findall(pattern, x) if is_too_long(x) else [x])
            ]
        return r"\penalty999{}".join(piece.translate(_ESCAPES) for piece in pieces)

    # pdfLaTeX stops at a character that its fonts lack.
    text = re.sub(r"[^ -~À-ÏÑ-Ýß-ïñ-ý]", lambda x: ascii(x[0])[1:-1], normalize_whitespace(text))
    return " ".join(map(escape_word, text.split()))
