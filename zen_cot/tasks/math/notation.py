"""Normalizes the Markdown, Unicode, ASCII and LaTeX spellings of an answer to plain LaTeX."""

import re
import unicodedata

from zen_cot.text import formulas

# Replaces `\text{`, so that the unit in `5\text{ m}` stays distinct from the variable in `5m`.
TEXT_MARKER = "~"
FUNCTION_NAMES = "sqrt|(?:arc)?(?:sin|cos|tan)h?|cot|sec|csc|ln|log|exp|abs"

_UNICODE_SYMBOLS = str.maketrans({
    "\u2212": "-", "\u2013": "-", "\u2010": "-", "\u2011": "-", "\u2019": "'", "\u2044": "/",
    "\xba": "°", "\xd7": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": r"\div ", "∞": r"\infty ",
    "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "±": r"\pm ", "∓": r"\mp ",
    "\u222a": r"\cup ", "∈": r"\in ", "∅": r"\emptyset ", "\u211d": r"\mathbb{R}", "√": r"\sqrt ",
    "∛": r"\sqrt[3]", "⟨": r"\langle ", "⟩": r"\rangle ", "\u201c": '"', "\u201d": '"',
})  # fmt: skip
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_TOKEN = r"\\[a-zA-Z]+|[^\W_]"
_EMPHASIS = re.compile(r"(?<![\w)}*])(\*{1,3}|__|`)(?=[^\s*])([^\n]{1,200}?)(?<=\S)\1(?![\w(])")
_TEXT = re.compile(r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|mathrm|mbox) ?\{([^{}]*)\}")
_UNMARKED_TEXT = re.compile(r"[ie]|and|or|[^a-zA-Z].*|", re.DOTALL)


def _compile_rules(rules: dict[str, str]) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules.items()]


# Applied in order, before and after `\text` is removed.
_LAYOUT_RULES = _compile_rules({
    r"\\\\": r" \\\\ ",  # Keeps the row separator apart from a command that follows it.
    r"(?<=\d)\{,\}(?=\d\d?(?!\d))": ".",  # A decimal comma.
    r"\{ ?, ?\}|,\\! ?|(?<=\d)\\,(?=\d{3}(?!\d))": ",",
    r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!|\\phantom ?(?:\{[^{}]*\}|-)": "",
    r"(?<!\\)\\[,;: ()\[\]]|\\q?quad(?![a-zA-Z])|~": " ",
    r"\\([$%#])": r"\1",
    r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\(?:text)?degree": "°",
    r"\{\\rm ": r"\\text{",
    rf"\\(?:boxed|fbox|mathbf|mathit|boldsymbol|bf|underline) ?(?=\{{)({_GROUP})": r"\\unwrap\1",
    r"\\unwrap\{((?:[^{}]|" + _GROUP + r")*+)\}": r" \1 ",
})  # fmt: skip
_MATH_RULES = _compile_rules({
    r"\\[dtc](?=frac|binom)": r"\\",
    rf"\\operatorname ?\{{({FUNCTION_NAMES})\}}": r"\\\1 ",
    rf"(?<![\\a-zA-Z~])({FUNCTION_NAMES})(?= ?\(|[\^_{{]| [a-z]\b|(?<=sqrt) ?\d)": r"\\\1",
    r"(?<![\\a-zA-Z])pi(?![a-zA-Z])": r"\\pi ",
    r"(?<![\\a-zA-Z])~?(?:[iI]nfinity|inf)(?![a-zA-Z])": r"\\infty ",
    r"\\leq(?:slant)?(?![a-z])|<=": r"\\le ",
    r"\\geq(?:slant)?(?![a-z])|>=": r"\\ge ",
    r"\\neq(?![a-z])|(?<= )!=": r"\\ne ",
    r"\\lt(?![a-z])": "<",
    r"\\gt(?![a-z])": ">",
    r"\\varnothing": r"\\emptyset",
    r"\+/-": r"\\pm ",
    r"\*\*": "^",
    r"\^ ?(-\d+)": r"^{\1}",
    rf"(\\sqrt(?:\[\d\])?) ?(\d+(?:\.\d+)?|{_TOKEN})(?<!\\frac)": r"\1{\2}",
    rf"(\\(?:frac|binom)) ?({_TOKEN})": r"\1{\2}",
    rf"(\\(?:frac|binom)) ?({_GROUP}) ?({_TOKEN})": r"\1\2{\3}",
    r"\\frac ?\{ ?(-?[\d.,]+) ?\} ?\{ ?(-?[\d.,]+) ?\}": r"\\frac{\1}{\2}",
})  # fmt: skip


def normalize_answer(text: str) -> str:
    """Returns `text` without formatting, math delimiters or final punctuation."""
    if text.isascii() and text.isdecimal():
        return text
    if r"\begin" not in text:  # LaTeX that was escaped twice.
        text = re.sub(r"\\\\(?=[a-zA-Z]{2})", r"\\", text)
    text = _remove_math_delimiters(remove_emphasis(text))
    text = " ".join((text if text.isascii() else _convert_unicode(text)).split())
    for pattern, replacement in _LAYOUT_RULES:
        text = pattern.sub(replacement, text)
    for _ in range(2):  # `\textbf{\text{...}}`
        text = _TEXT.sub(_replace_text_command, text)
    text = " ".join(text.split())
    for pattern, replacement in _MATH_RULES:
        text = pattern.sub(replacement, text)
    text = " ".join(_convert_parentheses(text).split())
    return text.lstrip(f'{TEXT_MARKER}" ').rstrip('.,;" ')


def remove_emphasis(text: str) -> str:
    """Removes paired Markdown emphasis and code markers, but not the operators `*` and `**`."""
    return _EMPHASIS.sub(r"\2", text)


def remove_text_markers(text: str) -> str:
    return text.replace(TEXT_MARKER, "")


def _remove_math_delimiters(text: str) -> str:
    """Keeps a `$` that is a currency sign."""
    for start, end, content in reversed(formulas.find_latex_spans(text)):
        text = text[:start] + content + text[end:]
    return text


def _replace_text_command(match: re.Match[str]) -> str:
    content = match[1].strip()
    return f" {'' if _UNMARKED_TEXT.fullmatch(content) else TEXT_MARKER}{content} "


def _convert_unicode(text: str) -> str:
    # NFKC alone would turn `2²` into 22 and `2½` into 21/2.
    text = re.sub("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}", text)
    text = re.sub("[₀-₉]+", r"_{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text.translate(_UNICODE_SYMBOLS))
    return re.sub(
        "[\u0391-\u03a1\u03a3-\u03a9\u03b1-\u03c9]", _convert_greek_letter, text
    ).translate(_UNICODE_SYMBOLS)


def _convert_greek_letter(match: re.Match[str]) -> str:
    name = unicodedata.name(match[0]).split()[-1].lower().replace("lamda", "lambda")
    return f"\\{name.capitalize() if match[0].isupper() else name} "


def _convert_parentheses(text: str) -> str:
    """Rewrites `\\sqrt(...)` and `^(...)` with braces, and `\\abs(...)` with bars."""
    closers: list[str] = []

    def replace(match: re.Match[str]) -> str:
        if match[0] == ")":
            return closers.pop() if closers else ")"
        if match[1] == r"\abs":
            closers.append("|")
            return "|"
        closers.append("}" if match[1] else ")")
        return match[1] + "{" if match[1] else "("

    return re.sub(r"(?:(\\sqrt(?:\[\d\])?|\\abs|\^) ?)?\(|\)", replace, text)
