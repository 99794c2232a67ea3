"""Parses and compares numbers with optional units, in normalized text."""

import re
import string
from fractions import Fraction
from typing import NamedTuple

from zen_cot.tasks.math import notation

DECIMAL_PLACES = 6
CURRENCY_SIGNS = "$€£¥₹₩₽"
# Digit runs and exponents are bounded, so no answer creates a large integer.
NUMBER_PATTERN = r"(?:[1-9]\d{0,2}(?:,\d{3}){1,9}(?!\d)|\d{1,60})(?:\.\d{1,2000})?|\.\d{1,60}"

_UNIT_SPELLINGS = (
    "dollar $ usd buck, cent ¢ penny pennies, euro € eur, pound £ gbp lb, yen ¥, rupee ₹ rs inr, "
    "won ₩, ruble ₽, percent % pct percentage, degree ° deg, radian rad, celsius centigrade C, "
    "fahrenheit F, kelvin K, millisecond ms, second sec s, minute min, hour hr h, day d, week wk, "
    "month, year yr, nanometer nm, millimeter millimetre mm, centimeter centimetre cm, "
    "meter metre m, kilometer kilometre km, inch inches in, foot feet ft, yard yd, mile mi, acre, "
    "hectare ha, milligram mg, gram gm g, kilogram kilo kg, ounce oz, ton tonne t, "
    "milliliter millilitre ml cc, liter litre l L, cup, pint pt, quart qt, gallon gal, newton N, "
    "joule J, kilojoule kj, watt W, kilowatt kw, volt V, ampere amp A, ohm \\Omega, hertz hz, "
    "pascal pa, kilopascal kpa, electronvolt ev, mole mol, molar M, calorie cal, kilobyte kb, "
    "megabyte mb, gigabyte gb, am, pm, bc bce, ad ce, unit"
)
_UNITS = {
    spelling + plural: spellings[0]
    for spellings in map(str.split, _UNIT_SPELLINGS.split(", "))
    for spelling in spellings
    for plural in (("", "s") if len(spelling) > 1 else ("",))
}
_CURRENCIES = {_UNITS[sign] for sign in CURRENCY_SIGNS + "¢"}
_LENGTHS = {_UNITS[name] for name in "mm cm m km in ft yd mi".split()}
_ABBREVIATIONS = {
    r"\bmph\b": "miles per hour",
    r"\b(?:kph|kmph|kmh)\b": "km per hour",
    r"\b(?:second|third|\w+th)[ -](?=grade|place)": "",
    r"\bper cent\b": "percent",
    r"\b([ap])\. ?m\b": r"\1m",
    r"\b(?:a|an|each|every)\b(?= [a-z])|/": " per ",
    r"\b(?:square|sq)\b\.? ?([a-z]+)": r"\1^2",
    r"\b(?:cubic|cu)\b\.? ?([a-z]+)": r"\1^3",
    r"(?<=[a-z]) squared\b|(?<=m)2": "^2",
    r"(?<=[a-z]) cubed\b|(?<=m)3": "^3",
    r"^ ?(?:\^\{ ?)?(?:st|nd|rd|th)\b(?: ?\})?": " ",
    r"\bin (?=[a-z])|\\cdot|(?<=[a-z])-(?=[a-z]{2})|[().'\u2019]": " ",
}
_UNIT_TOKEN = re.compile(r"\\?[^\W\d_]+|[\^_]\{?-?\d+\}?|\S")
_FILLER_WORDS = set(
    "all altogether at by each exactly for he her his is it left more of on old remaining she "
    "the their to total up".split()
)
SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
).split()
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()
_NUMBER_WORDS = {word: value for value, word in enumerate(SMALL_NUMBERS)} | {
    f"{word}-{SMALL_NUMBERS[ones]}".removesuffix("-zero"): 10 * tens + ones
    for tens, word in enumerate(_TENS, 2)
    for ones in range(10)
}
SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "lakh": 10**5, "million": 10**6}
SCALES |= {"crore": 10**7, "billion": 10**9, "trillion": 10**12}
# After a number, these words change its value or hedge it, so they are not part of a unit.
_NON_UNIT_WORD = re.compile(
    r"or|and|not?|maybe|perhaps|possibly|least|most|than|plus|minus|squared|cubed|factorial|power"
    r"|root|half|halves|thirds?|(?:four|fif|six|seven|eigh|nin|ten)ths?|(?:dozen|hundred|thousand"
    rf"|\w+illion)\w*|sin|cos|tan|{'|'.join(SMALL_NUMBERS + _TENS)}"
)
# One or two letters may be variables, unless they are a unit symbol after a number and a space.
_VARIABLE_PRODUCT = re.compile(
    r"[ /(]*(?!kg|[kcm]m|m[lL]|ft|in|lb|oz|hr|pm|th|nd|st|rd)[a-zA-Z]{1,2}"
    r"(?:[ /)]|[\^{}\d-]|(?<![a-zA-Z])[a-zA-Z])*+"
)
_SPACED_UNIT_SYMBOL = re.compile(r" (?:[mgslLNJWVK]\b|(?!ad|bc|rs)[a-zA-Z]{2})| ?m/s")

_TERM = re.compile(
    rf"(?P<sign>[-+]?) ?(?P<currency>[{CURRENCY_SIGNS}]|(?:US\$|USD|Rs\.?|INR|EUR|GBP))? ?"
    r"(?P<inner_sign>-?)(?:"
    r"(?:(?P<whole>\d{1,60})(?: (?:and )?| ?(?=\\frac)))?(?P<fraction>"
    rf"\\frac\{{-?(?:{NUMBER_PATTERN})\}}\{{-?(?:{NUMBER_PATTERN})\}}"
    rf"|(?:{NUMBER_PATTERN}) ?/ ?(?:{NUMBER_PATTERN}))"
    rf"|(?P<decimal>\d{{1,3}}(?: \d{{3}}){{1,9}}(?![\d/])|{NUMBER_PATTERN})"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})"
    r"| ?(?:\\times|\\cdot|[*x]) ?10\^(?P<power>\{[-+]?\d{1,3}\}|\d{1,3}))?"
    rf")(?: ~?(?P<scale>{'|'.join(SCALES)})s?\b)?"
    r"(?!(?<!1)st\b|(?<!3)rd\b)"  # These are not ordinal suffixes here, but variables.
    r"(?P<unit>(?:[\^_]\{?-?\d{1,2}\}?|(?<=m)[23]\b|\D)*)"
)
_APPROXIMATION = re.compile(r"\A(?:=|\\approx|about|approximately|exactly) ?", re.IGNORECASE)
_UNIT_START = re.compile(r" ?~|[°%]|(?:(?<=[\d})])|(?<=\\pi)) (?=[a-zA-Z]{2})")


class Unit(NamedTuple):
    measures: tuple[str, ...] = ()  # Canonical unit names, exponents, "per" and a radix.
    nouns: frozenset[str] = frozenset()  # Any other words, such as the objects counted.
    is_ambiguous: bool = False  # It may be a variable, as the `m` in `5m`.


class Quantity(NamedTuple):
    value: Fraction
    is_decimal: bool  # It has a decimal point, so it may be rounded.
    unit: Unit


def parse_quantities(text: str) -> list[Quantity] | None:
    """Returns one quantity, or one per unit of a compound such as `3 hours 20 minutes`."""
    text = re.sub("^(?:negative|minus) ", "-", _APPROXIMATION.sub("", text))
    text = re.sub(r"(?<=\d) and a half\b", " 1/2", text)
    first_word, space, rest = text.partition(" ")
    if first_word.lower() in _NUMBER_WORDS:
        text = f"{_NUMBER_WORDS[first_word.lower()]}{space}{rest}"
    terms: list[Quantity] = []
    position = 0
    while position < len(text):
        match = _TERM.match(text, position)
        if not match or not (term := _parse_term(match, match.end() == len(text))):
            return None
        terms.append(term)
        position = match.end()
    distinct_units = {term.unit.measures for term in terms} - {()}
    return terms if len(terms) == 1 or len(distinct_units) == len(terms) > 0 else None


def split_unit(text: str) -> tuple[str, Unit]:
    """Splits an expression such as `2\\sqrt{3} cm` from its unit, which may be empty."""
    start = _UNIT_START.search(text)
    if start and start.start() and not re.search(r"\\(?:sin|cos|tan|cot|sec|csc)", text):
        unit = _parse_unit(text[start.start() :], follows_decimal=False)
        if unit and not unit.is_ambiguous:
            return text[: start.start()], unit
    return text, Unit()


def is_unit_name(word: str) -> bool:
    return word in _UNITS or (len(word) > 1 and word.lower() in _UNITS)


def is_word(letters: str) -> bool:
    """Distinguishes a word from a product of variables, such as `ab`, `abc` or `xyz`."""
    letters = letters.lower()
    has_vowel = not letters.isascii() or bool(re.search("[aeiou]|[^x]y[^xz]", f"{letters} "))
    return len(letters) > 2 and has_vowel and letters not in string.ascii_lowercase


def compare_quantities(answer: Quantity, gold: Quantity) -> bool:
    is_decimal = answer.is_decimal or gold.is_decimal
    return compare_units(answer.unit, gold.unit) and any(
        compare_values(answer.value * scale, gold.value, is_decimal)
        for scale in get_percent_scales(answer.unit, gold.unit)
    )


def get_percent_scales(answer: Unit, gold: Unit) -> list[Fraction]:
    """Returns the factors allowed for the answer's value: 40% equals both 40 and 0.4."""
    exponent = ("percent" in gold.measures) - ("percent" in answer.measures)
    return [Fraction(1), Fraction(100) ** exponent] if exponent else [Fraction(1)]


def compare_values(first: Fraction, second: Fraction, is_decimal: bool) -> bool:
    """Decimals are rounded to DECIMAL_PLACES, and compared relatively if they are below 0.01."""
    if first == second or not is_decimal:
        return first == second
    magnitude = max(abs(first), abs(second))
    if magnitude < Fraction(1, 100):
        return abs(first - second) * 10**DECIMAL_PLACES <= 5 * magnitude
    return round(first, DECIMAL_PLACES) == round(second, DECIMAL_PLACES)


def compare_units(first: Unit, second: Unit) -> bool:
    """A unit may be omitted, but two stated units must agree."""
    if not (first.measures or first.nouns) or not (second.measures or second.nouns):
        return not (first.is_ambiguous or second.is_ambiguous)
    if not (first.nouns <= second.nouns or second.nouns <= first.nouns):
        return False
    short, long = sorted((first.measures, second.measures), key=len)
    if not short:
        return bool(first.nouns & second.nouns)
    if "unit" in short + long:  # `square units` stands for any area.
        short = tuple("unit" if name in _LENGTHS else name for name in short)
        long = tuple("unit" if name in _LENGTHS else name for name in long)
    # `$5` abbreviates `$5 per hour`, and `25°` abbreviates `25°C`.
    return short == long or (short == long[:1] and short[0] in {*_CURRENCIES, "degree"})


def _parse_term(match: re.Match[str], is_last: bool) -> Quantity | None:
    unit_text = match["unit"] if is_last else re.sub(r"(?:,| and) $", "", match["unit"])
    if not is_last and len(unit_text.split()) > 1:  # `18 dollars for 3 days` is not a compound.
        return None
    if currency := match["currency"]:
        if re.fullmatch(" ?~?(?:[a-zA-Z]|bn|mn|mm)", unit_text):  # `$5M` is not five dollars.
            return None
        unit_text = f" {currency.replace('US$', '$')} {unit_text}"
    unit = _parse_unit(unit_text, bool(match["decimal"])) if unit_text else Unit()
    if unit is None:
        return None
    if match["decimal"]:
        exponent = int((match["exponent"] or match["power"] or "0").strip("{}"))
        value = Fraction(re.sub("[ ,]", "", match["decimal"])) * Fraction(10) ** exponent
    else:
        numbers = re.findall(r"-?[\d.]+", match["fraction"].replace(",", ""))
        numerator, denominator = map(Fraction, numbers)
        if not denominator or (match["whole"] and not 0 < numerator < denominator):
            return None
        value = int(match["whole"] or 0) + numerator / denominator
    sign = (-1) ** (match["sign"] + match["inner_sign"]).count("-")
    is_decimal = "." in (match["decimal"] or match["fraction"])
    return Quantity(sign * value * SCALES.get(match["scale"], 1), is_decimal, unit)


def _parse_unit(text: str, follows_decimal: bool) -> Unit | None:
    """Returns None if `text` is anything but a unit: a variable, an operator or a hedge."""
    is_marked = notation.TEXT_MARKER in text or bool(re.match(r" \(\w{3}", text))
    is_spaced = is_marked or text.startswith((" ", "/"))
    expanded = notation.remove_text_markers(text)
    for pattern, replacement in _ABBREVIATIONS.items():
        expanded = re.sub(pattern, replacement, expanded)
    measures: list[str] = []
    nouns: set[str] = set()
    tokens = _UNIT_TOKEN.findall(expanded)
    for index, token in enumerate(tokens):
        word = token.lower()
        if is_unit_name(token):
            measures.append(_UNITS.get(token) or _UNITS[word])
        elif word == "per" or (token[1:] and token[0] == ("^" if measures else "_")):
            measures.append(re.sub("[{}]", "", word))
        elif not word.isalpha() or _NON_UNIT_WORD.fullmatch(word):
            return None
        elif word in _FILLER_WORDS and (index or len(word) > 2):
            continue
        elif (is_spaced or measures) and (is_word(word) or (is_marked and len(word) > 1)):
            # Singular and plural have one stem. A symbol keeps its case: `mW` is not `MW`.
            nouns.add(re.sub(r"(?:ie|y|e)?s?$", "", word) if len(word) > 2 else token)
        else:
            return None
    if measures[:1] in (["celsius"], ["fahrenheit"]):
        measures.insert(0, "degree")
    if measures[1:2] == measures[:1]:  # `$5 dollars`
        del measures[:1]
    is_ambiguous = bool(_VARIABLE_PRODUCT.fullmatch(text)) and not (
        follows_decimal and _SPACED_UNIT_SYMBOL.match(text)
    )
    return Unit(tuple(measures), frozenset(nouns), is_ambiguous)
