"""Rewrites numbers that a spreadsheet saved with a decimal comma, such as `1.234,50 €`."""

import re
from collections.abc import Iterable
from typing import Any

_NUMBER_CELL = re.compile(
    r"(?P<sign>[-+\u2212]?)(?P<prefix>[$€£]?)\s?(?P<digits>\d(?:[\d.,]|[\s'\u2019](?=\d{3}))*+)"
    r"(?P<exponent>[eE][-+]?\d+)?(?:\s?(?P<currency>[$€£])|(?P<unit>\s?[%°]\w?|\s[^\W\d][\w/]*))?"
)
_COMMA_NOTATION = re.compile(r"(?:[1-9]\d{0,2}(?:[.\s'\u2019]\d{3})+|\d+)(?:,\d+)?")
_POINT_NOTATION = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?")
_FULL_WIDTH_TO_ASCII = {code + 0xFEE0: code for code in b"0123456789.-+%"}
_ACCOUNTING_NEGATIVE = re.compile(r"\(([1-9]\d+(?:\.\d+)?|\d\.\d+)\)|(\d[\d.,]*)-")


class NumberColumn:
    """Resolves ambiguous cells (`1.234`, `1,234`, `2,5`) from the column's unambiguous ones."""

    def __init__(self, sample: Iterable[Any], delimiter: str) -> None:
        self._delimiter = delimiter
        texts = (cell.strip() for cell in sample if isinstance(cell, str))
        numbers = [_match_number(text) for text in texts if text]
        self._is_numeric = all(numbers)
        # The decimal separators that cells have shown so far.
        self._separators = {self._find_separator(number) for number in numbers if number} - {""}

    def convert_cell(self, cell: str, is_gold: bool) -> str:
        """Returns `cell` with a decimal point. Raises ValueError if it has two readings."""
        text = cell.strip()
        if is_gold and (negative := _ACCOUNTING_NEGATIVE.fullmatch(text)):
            magnitude = negative[1] or negative[2]
            raise ValueError(f"{text} may be negative: write -{magnitude} or {magnitude}")
        if not (number := _match_number(text)):
            return cell
        if separator := self._find_separator(number):
            self._separators.add(separator)
        if separator != "." and self._has_decimal_comma(number, is_gold):
            currency = number["prefix"] or number["currency"] or ""
            suffix = (number["exponent"] or "") + (number["unit"] or "")
            return number["sign"] + currency + _to_point_notation(number["digits"]) + suffix
        return cell if number[0] == text else number[0]

    def _find_separator(self, number: re.Match[str]) -> str:
        """Returns the decimal separator that this cell alone shows, or ""."""
        digits = number["digits"]
        if _POINT_NOTATION.fullmatch(digits):
            return "" if _COMMA_NOTATION.fullmatch(digits) else "."
        if "," not in digits or not _COMMA_NOTATION.fullmatch(digits):
            return ""
        return "," if self._delimiter == ";" or not _may_be_pair(number) else ""

    def _has_decimal_comma(self, number: re.Match[str], is_gold: bool) -> bool:
        """Whether the cell is written in the notation of a locale with a decimal comma."""
        digits = number["digits"]
        if digits.isdecimal() or not _COMMA_NOTATION.fullmatch(digits):
            return False
        if self._separators == {","}:
            return True
        is_point_notation = bool(_POINT_NOTATION.fullmatch(digits))
        if not is_point_notation and "," not in digits:  # 1 234 or 1.234.567.
            return self._delimiter == ";"
        if not is_point_notation and not _may_be_pair(number):
            return True
        # Excel uses semicolons or tabs in the locales that have a decimal comma.
        if self._delimiter == ";":
            is_suspect = "," in digits and not (is_point_notation and self._separators)
        else:
            is_number_column = is_gold and self._is_numeric and not self._separators
            is_suspect = self._delimiter == "\t" and is_number_column and not is_point_notation
        if is_suspect or "," in self._separators:
            cause = "a decimal comma" if "," in digits else "a thousands point"
            raise ValueError(
                f"{number[0]} may have {cause}: write {_to_point_notation(digits)} for that value, "
                'and decimal points in the whole column; a list needs a space, as in "1, 2"'
            )
        if "." in digits:  # A later decimal comma must not contradict this reading unnoticed.
            self._separators.add(".")
        return False


def _match_number(text: str) -> re.Match[str] | None:
    if text.startswith("$") and text.endswith("$"):  # LaTeX, as in $1,2$.
        return None
    return _NUMBER_CELL.fullmatch(text if text.isascii() else text.translate(_FULL_WIDTH_TO_ASCII))


def _may_be_pair(number: re.Match[str]) -> bool:
    """`2,5` may list two integers; `2,5%`, `2,50 €` and `1.002,5` may not."""
    has_symbol = number["prefix"] or number["currency"] or "%" in number[0] or number["exponent"]
    return not has_symbol and number["digits"].replace(",", "").isdecimal()


def _to_point_notation(digits: str) -> str:
    return re.sub(r"[^\d,]", "", digits).replace(",", ".")
