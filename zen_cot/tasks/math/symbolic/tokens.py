"""Tokenizes prose, LaTeX and calculator annotations into one sequence."""

import functools
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from zen_cot.text import formulas


class Token(NamedTuple):
    # number, variable, word, function, operator, relation, open, close, comma, stop or unknown
    kind: str
    text: str
    follows_space: bool = False  # Always False in LaTeX, where spaces are insignificant.
    units: tuple[str, ...] = ()

    @property
    def value(self) -> Fraction:
        return _to_fraction(self.text)

    @property
    def precision(self) -> Fraction:
        """The place value of the last digit, which bounds the rounding error."""
        return Fraction(1, 10 ** len(self.text.partition(".")[2]))


STOP = Token("stop", ".")

_to_fraction = functools.lru_cache(maxsize=4096)(Fraction)
_FUNCTIONS = "sqrt|frac|binom|sin|cos|tan|cot|sec|csc|ln|log|gcd|lcm|floor|ceil|abs"
_GREEK = "alpha|beta|gamma|delta|theta|lambda|mu|rho|sigma|tau|phi|varphi|psi|omega|ell|pi"
_ANNOTATION = re.compile(r"<<([^<>]{1,300})>>")
_REMAINDER = re.compile(
    r"(?<![\d.,])(\d{1,20}) ?(?:÷|/|\\div|divided by) ?(\d{1,20}) ?(?:=|is|gives) ?(\d{1,20})"
    r"(?:\\text\{|\\\)|[ ,$]){1,4}(?:with (?:a )?)?(?:remainder(?: of)?|R)(?:\\\(|[ $}]){1,4}"
    r"(\d{1,20})(?![.,/]?\d)"
)
_TEXT_COMMAND = re.compile(r"\\(?:text(?:rm|bf|it)?|mbox|mathrm) ?\{([^{}]{0,300})\}")
_UNICODE_SYMBOLS = str.maketrans({
    "\xd7": "*", "·": "*", "⋅": "*", "\u2212": "-", "\u2013": "-", "\u2019": "'", "π": "\\pi ",
    "√": "\\sqrt ", "²": "^2", "³": "^3", "½": " 1/2", "¼": " 1/4", "¾": " 3/4", "€": "$", "£": "$",
    "¢": " cents",
})  # fmt: skip
_REWRITE_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\{,\}|,\\! ?|(?<=\d)\\,(?=\d{3})": ",",
        r"\\\\\s{0,9}& ?(?:\\q?quad ?){0,3}(?=[-+]|\\times|\\cdot)": " ",
        r"_\{?\\text\{([^{}]{1,30})\}\}": r"_{\1}",
        r"\\(?:Rightarrow|implies|Longrightarrow|iff|Leftrightarrow)\b|⇒|=>": r" ; \\text{so} ",
        r"\\\\|\\q?quad\b": " ; ",
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed|fbox)(?![a-zA-Z])|\\!|&": "",
        r"\\(?:begin|end)\{(?:aligned|align\*?|split)\}|\\[,;: ]|~": " ",
        r"\\(?:cdot|times)(?![a-zA-Z])": "*",
        r"\\[dtc](?=frac|binom)|\\operatorname(?=\{)": r"\\",
        r"\\(?:text)?\{(gcd|lcm)\}": r"\\\1",
        r"\\([%$])": r"\1",
        r"\^ ?(?:\\circ|\{\\circ\})": "°",
        r"\\div(?![a-z])": "÷",
        r"\\approx": "≈",
        r"\\leq?(?![a-z])|<=": "≤",
        r"\\geq?(?![a-z])|>=": "≥",
        r"\\equiv": "≡",
        r"\\l(floor|ceil)": r"\\\1(",
        r"\\r(?:floor|ceil)": ")",
        r"\\(frac|binom) ?(\d)": r"\\\1{\2}",
        r"\\(frac|binom)(\{\d{1,9}\}) ?(\d)": r"\\\1\2{\3}",
        r"\{(\w{1,9}) ?\\choose ?(\w{1,9})\}": r"\\binom{\1}{\2}",
        r"\bC\((\d{1,9}), ?(\d{1,9})\)": r"\\binom{\1}{\2}",
    }.items()
]
_PROSE_REWRITE_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<=\n)[ \t]{0,9}(?:[-*•]|\d\d?[.)]) |\bStep \d+[:.]?": " ; ",
        r"(?<![\w)])\*\*|\*\*(?![\w(])": " ; ",
        r"(?:[:.]|\A) - (?=[A-Z][a-z])": " ; ",
        r"\*\*": "^",
        r"(?<=\w)-(?=[a-zA-Z]{2})": " ",
        r"(?<=[\w%)] )[xX](?= \$?[\d(.])|(?<=[\d%])[xX](?= ?\$?\.?\d)|(?<=\d )[xX](?=\$?\d)": "*",
        r"(?<= )(?:times|multiplied by)(?= \$?\d)": "*",
        r"(?<= )plus(?= \$?\d)": "+",
        r"(?<= )minus(?= \$?\d)": "-",
        r"(?<= )divided by(?= \$?\d)": "÷",
        r"(?<=\d) and (?=\d/\d)": " ",
        r"(?<=\d) and a half\b": " 1/2",
        r" ?\bper ?cent\b": "%",
        r"(%|\d/\d{1,3}\)?) of(?= \$?\d)": r"\1 *",
        r"\b(?:is equal to|equals)\b": "=",
    }.items()
]
_SUBSCRIPT = r"(?:_(?:\w|\{[^{}]{1,30}\}))?'*"
_SHARED_PATTERN = (
    r"(?P<unknown>[\d.]{0,40}\d(?:[:_]\d+|_\{\w+\}|\.?\\overline\{\w+\}|\.\d+\.\d+|,\d{4,})|\d{41,}|\.\d{41,}|0\d+)"
    r"|(?P<number>(?:[1-9]\d{0,2}(?:,\d{3}){1,12}(?!\d)|\d+)(?:\.\d{1,40})?|\.\d+)"
    r"|(?P<operator>[-+*/÷^!%°|_$])|(?P<relation>[=≈<>≤≥≡])|(?P<open>[(\[{])|(?P<close>[)\]}])"
    rf"|(?P<comma>,)|\\?(?P<function>{_FUNCTIONS})(?![a-zA-Z])|(?P<dots>\.\.+)"
)
_LATEX_TOKEN = re.compile(
    rf"{_SHARED_PATTERN}|(?P<stop>[.;])|(?P<word>[A-Za-z][a-z]{{3,}})"
    rf"|(?P<variable>(?:\\angle ?[A-Z]+|\\(?:{_GREEK})(?![a-z])|[A-Z]+|[a-z]){_SUBSCRIPT})"
    r"|(?P<other>\\[a-zA-Z]+|\S)",
    re.ASCII,
)
_PROSE_TOKEN = re.compile(
    rf"{_SHARED_PATTERN}|(?P<stop>[.;:?\n\"#])"
    r"|(?P<word>[A-Za-z]{2,}(?:'[a-z]*)?|[A-Za-z]'[a-z]+|[aAI](?= [a-z0-9])(?! is))"
    rf"|(?P<variable>(?:\\pi|[A-Za-z]){_SUBSCRIPT})|(?P<other>\\[a-zA-Z]+|\S)",
    re.ASCII,
)


def tokenize(text: str) -> list[Token]:
    """Each annotation `<<2*3=6>>` and division with remainder becomes a separate sentence."""
    divisions = [f"{a} = {b} * {c} + {rest}" for a, b, c, rest in _REMAINDER.findall(text)]
    sentences = [*divisions, "\n" + _ANNOTATION.sub("", text), *_ANNOTATION.findall(text)]
    text = " ; ".join(sentences).translate(_UNICODE_SYMBOLS)
    tokens, position = [STOP], 0
    for start, end, latex in formulas.find_latex_spans(text):
        _append_tokens(tokens, _tokenize_prose(text[position:start]))
        _append_tokens(tokens, _tokenize_latex(latex))
        position = end
    _append_tokens(tokens, _tokenize_prose(text[position:]))
    return [*tokens, STOP]


def _append_tokens(tokens: list[Token], new_tokens: Iterator[Token]) -> None:
    """Inserts STOP so that adjacent formulas are not a product, nor `to $-3$` a subtraction."""
    if (first := next(new_tokens, None)) is None:
        return
    follows_operand = tokens[-1].kind in ("number", "variable", "close")
    starts_operand = first.kind in ("number", "variable", "function", "open")
    is_sign = first.text == "-" and not first.follows_space
    if (follows_operand and (starts_operand or is_sign)) or (is_sign and tokens[-1].kind == "word"):
        tokens.append(STOP)
    tokens += [first, *new_tokens]


def _tokenize_prose(text: str) -> Iterator[Token]:
    for pattern, replacement in _PROSE_REWRITE_RULES:
        text = pattern.sub(replacement, text)
    return _scan_tokens(_normalize_notation(text), _PROSE_TOKEN)


def _tokenize_latex(text: str) -> Iterator[Token]:
    for index, piece in enumerate(_TEXT_COMMAND.split(_normalize_notation(text))):
        yield from _tokenize_prose(f" {piece}") if index % 2 else _scan_tokens(piece, _LATEX_TOKEN)


def _normalize_notation(text: str) -> str:
    for pattern, replacement in _REWRITE_RULES:
        text = pattern.sub(replacement, text)
    return text


def _scan_tokens(text: str, pattern: re.Pattern[str]) -> Iterator[Token]:
    for match in pattern.finditer(text):
        kind = match.lastgroup or ""
        follows_space = pattern is _PROSE_TOKEN and text[match.start() - 1 : match.start()] == " "
        if kind == "number":
            yield Token(kind, match[0].replace(",", ""), follows_space)
        else:
            yield Token(
                "unknown" if kind in ("dots", "other") else kind, match[kind], follows_space
            )
