"""Parses clock times and calendar dates in normalized text."""

import re
from typing import NamedTuple

_MONTHS = (
    "january february march april may june july august september october november december"
).split()
_MONTH_NUMBERS = {
    name[:length]: number for number, name in enumerate(_MONTHS, 1) for length in (3, 4, None)
}
_MONTH = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY = r"(?P<day>\d\d?) ?(?:\^\{ ?)?(?:st|nd|rd|th)?(?: ?\})?"
_YEAR = r"(?P<year>\d{4})"
_WEEKDAY = r"(?:(?:mon|tues|wednes|thurs|fri|satur|sun)day,? )?"
_DATE_FORMATS = [
    re.compile(_WEEKDAY + pattern, re.IGNORECASE)
    for pattern in (
        rf"{_YEAR}(?P<separator>[-/.])(?P<month>\d\d?)(?P=separator)(?P<day>\d\d?)",
        rf"(?P<month>0?\d|1[0-2])(?P<separator>[-/])(?P<day>\d\d?)(?P=separator){_YEAR}",
        rf"(?P<day>\d\d?)(?P<separator>[-/.])(?P<month>\d\d?)(?P=separator){_YEAR}",
        rf"{_MONTH} (?:the )?{_DAY}(?:(?: ?, ?| ){_YEAR})?",
        rf"(?:the )?{_DAY}[ -](?:of )?{_MONTH}(?:,?[ -]{_YEAR})?",
        rf"{_MONTH},? {_YEAR}",
    )
]
_TIME = re.compile(
    r"(?P<hour>[01]?\d|2[0-4])(?: ?(?::|\.(?=\d\d ?[ap])) ?(?P<minute>[0-5]\d)"
    r"(?: ?: ?(?P<second>[0-5]\d))?)? ?(?P<o_clock>o'clock ?)?"
    r"(?P<period>[ap]\.? ?m\.?|in the (?:morning|afternoon|evening))?",
    re.IGNORECASE,
)
_NAMED_TIMES = {"noon": "12 pm", "midday": "12 pm", "midnight": "12 am"}


class Date(NamedTuple):
    year: int | None
    month: int
    day: int | None


class Time(NamedTuple):
    seconds: int  # Since midnight.
    is_ambiguous: bool  # Such as `4:30`, which may be before or after noon, or a ratio.


def parse_date(text: str) -> Date | None:
    """Parses `01/05/2024` month first, and `13/05/2024` and `01.05.2024` day first."""
    for date_format in _DATE_FORMATS:
        if match := date_format.fullmatch(text):
            year, day = (match.groupdict().get(name) for name in ("year", "day"))
            month = _MONTH_NUMBERS.get(match["month"].casefold(), match["month"])
            if str(month).isdecimal():
                return Date(int(year) if year else None, int(month), int(day) if day else None)
    return None


def parse_time(text: str) -> Time | None:
    name = re.sub(r"^12(?::00)? ", "", text.lower())
    match = _TIME.fullmatch(_NAMED_TIMES.get(name, text))
    if not match or not (match["minute"] or match["period"] or match["o_clock"]):
        return None
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if period := (match["period"] or "").lower():
        is_morning = period.startswith("a") or period.endswith("morning")
        if is_morning and hour > 12:
            return None
        hour = hour % 12 + (0 if is_morning else 12)
    is_ambiguous = not period and hour <= 12 and not text.startswith("0")
    return Time(hour * 3600 + minute * 60 + second, is_ambiguous)
