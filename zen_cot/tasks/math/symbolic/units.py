"""The sizes of common units and the values of number words."""

import math
from collections.abc import Set
from fractions import Fraction

_SIZES = {
    "time": "second sec 1, minute min 60, hour hr 3600, day 86400, week 604800",
    "calendar": "month 1, year 12, decade 120, century centuries 1200",
    "length": "millimeter mm 1, centimeter cm 10, meter m 1000, kilometer km 1000000, "
    "inch inches 25.4, foot feet ft 304.8, yard yd 914.4, mile 1609344",
    "mass": "milligram mg 0.001, gram g 1, kilogram kg 1000, ounce oz 28.349523125, "
    "pound lb 453.59237",
    "metric volume": "milliliter ml 1, liter l 1000",
    "volume": "fluid fl 0.125, cup 1, pint 2, quart 4, gallon 16",
    "money": "cent penny pennies 0.01, nickel 0.05, dime 0.1, quarter 0.25, dollar $ 1",
    "count": "pair 2, dozen 12, hundred 100, thousand k 1000, million 1e6, billion 1e9",
    "ratio": "% 0.01",
    "angle": f"° degree {math.pi / 180}",
}
UNITS = {
    name + plural: (dimension, Fraction(entry.split()[-1]))
    for dimension, entries in _SIZES.items()
    for entry in entries.split(", ")
    for name in entry.split()[:-1]
    for plural in ("", "s")
}

_CARDINALS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
_ORDINALS = "third fourth fifth sixth seventh eighth ninth tenth"
NUMBER_WORDS = {
    **{word: n for n, word in enumerate(_CARDINALS.split())},
    **{word + s: n for n, word in enumerate(_ORDINALS.split(), 3) for s in ("", "s")},
    **{
        word: 10 * n
        for n, word in enumerate("thirty forty fifty sixty seventy eighty ninety".split(), 3)
    },
    **dict.fromkeys("half twice double doubled doubles both pair couple".split(), 2),
    **dict.fromkeys("thrice triple tripled triples".split(), 3),
    **dict.fromkeys("quarter quarters quadruple".split(), 4),
}


def get_dimension(words: tuple[str, ...]) -> str:
    return UNITS[words[0]][0] if words and words[0] in UNITS else ""


def get_denominator(words: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the denominator of a rate: `hour` in `miles per hour`."""
    separator_indices = (index for index, word in enumerate(words) if word in ("/", "per"))
    return words[next(separator_indices, len(words)) + 1 :]


def get_size(words: tuple[str, ...]) -> Fraction:
    """Returns the size of the unit or rate that `words` name. An unknown unit has size 1."""
    numerator, denominator = (
        UNITS[part[0]][1] if get_dimension(part) else Fraction(1)
        for part in (words, get_denominator(words))
    )
    return numerator / denominator


def is_rate_of(rate: tuple[str, ...], amount: tuple[str, ...]) -> bool:
    """Whether the denominator of `rate` is the unit of `amount`: `words per page` and `pages`."""
    numerator, denominator, unit = (
        "".join(words[:1]).removesuffix("s") for words in (rate, get_denominator(rate), amount)
    )
    return bool(unit) and not get_denominator(amount) and unit == denominator != numerator


def get_conversion_factors(words: Set[str]) -> set[Fraction]:
    """Returns the factors between each unit in `words` and the other units of its dimension."""
    factors: set[Fraction] = set()
    for dimension, size in (UNITS[word] for word in words if word in UNITS):
        sizes = {entry[1] for entry in UNITS.values() if entry[0] == dimension}
        if dimension in ("count", "ratio", "angle", "money"):
            sizes = {Fraction(1), Fraction(1, 100) if dimension == "money" else size}
        factors |= {ratio for other in sizes - {size} for ratio in (size / other, other / size)}
    return factors
