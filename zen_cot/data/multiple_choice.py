"""Reads a multiple-choice row's options, and converts an answer index to its option's label."""

import re
import string
from collections.abc import Mapping
from typing import Any

from zen_cot.data.columns import ALIASES
from zen_cot.data.rows import InputRecord

# These name the gold answer only in a row that has options.
INDEX_COLUMNS = ("answer_index", "answer_idx", "gold_index", "correct_index", "cop")
ANSWER_COLUMNS = ("correct", "correct_option", "label")

_LETTERS = string.ascii_uppercase
_LABELLED_OPTION = re.compile(r"\(?([A-Za-z]) ?[.):]\s*(.*)", re.DOTALL)
# One column per option: A, B, ...; option_a, ...; option1, ...; MedMCQA's opa, ...
_OPTION_COLUMNS = [
    tuple(prefix + suffix for suffix in suffixes)
    for prefix in ("", "op", "option", "option_", "choice", "choice_")
    for suffixes in ("abcdefghij", "0123456789")
    if prefix or suffixes.isalpha()
]
_SECOND_OPTION_COLUMNS = tuple(names[1] for names in _OPTION_COLUMNS)


def read_options(row: InputRecord) -> dict[str, str]:
    """Maps each option's label to its text. Options given as one text have the label ""."""
    if (value := _find_options_value(row)) is None:
        return {}
    if isinstance(value, Mapping):
        nested = row.wrap_nested(value)
        if nested.has_field("text"):  # ARC on the hub: {"text": [...], "label": [...]}.
            texts = nested.get_texts("text")
            labels = nested.get_texts("label") if nested.has_field("label") else _LETTERS
            return dict(zip(labels, texts, strict=False))
        return {str(key): text for key in value if (text := row.to_text(value[key], "options"))}
    if not isinstance(value, list):
        return {"": row.to_text(value, "options")}
    if value and all(isinstance(option, Mapping) for option in value):
        return {
            option.get_optional_text("label", "key") or letter: text
            for letter, option in zip(_LETTERS, map(row.wrap_nested, value), strict=False)
            if (text := option.get_optional_text("text", "value", "content"))
        }
    if len(value) > len(_LETTERS):
        raise row.make_error(f"{len(value)} options cannot be labelled A to Z")
    options = dict(
        zip(_LETTERS, (row.to_text(option, "options") for option in value), strict=False)
    )
    unlabelled = {
        label: match[2]
        for label, text in options.items()
        if (match := _LABELLED_OPTION.fullmatch(text)) and match[1].upper() == label
    }
    return unlabelled if len(unlabelled) == len(options) else options


def append_options(text: str, options: Mapping[str, str]) -> str:
    """Returns `text` followed by one line per option, unless it already lists them."""
    if all(_is_listed(label, option, text) for label, option in options.items()):
        return text
    lines = (f"{label}) {option}" if label else option for label, option in options.items())
    return "\n".join([text, *lines])


def resolve_index(row: InputRecord, answer: Any, options: Mapping[str, str], is_index: bool) -> str:
    """Returns the label for a zero-based index, and any other answer as text."""
    text, labels = row.to_text(answer, "answer"), list(options)
    if not re.fullmatch(r"\d{1,9}(?:\.0)?", text) or not all(labels):
        return text
    index = int(float(text))
    matching_labels = [label for label, option in options.items() if option == str(index)]
    if not is_index and (text in options or (matching_labels and index >= len(labels))):
        return text
    # WinoGrande's answer 1 refers to its column option1.
    if row.has_field("option1") and not row.has_field("option0", *ALIASES["options"]):
        index, is_index = index - 1, True
    if not 0 <= index < len(labels):
        if is_index or index == len(labels):
            raise row.make_error(
                f"the answer {text} is no index into {len(labels)} options: "
                "count from 0, or write the option's letter"
            )
        return text
    is_mmlu = row.has_field("choices") and row.has_field("subject")
    if is_index or is_mmlu or matching_labels in ([], [labels[index]]):
        return labels[index]
    raw_options = row.get_value(*ALIASES["options"])
    if isinstance(raw_options, list) and type(raw_options[0]) is type(answer):
        return text  # The answer has the options' type, so it is one of them.
    raise row.make_error(
        f"the answer {text} is the index of option {labels[index]} and the text of option "
        f'{matching_labels[0]}: write the letter, or name the column "answer_index"'
    )


def _find_options_value(row: InputRecord) -> Any:
    if (value := row.parse_value(*ALIASES["options"])) is not None:
        return value
    if isinstance(question := row.get_value("question"), Mapping):  # ARC's own files.
        return question.get("choices")
    if not row.has_field(*_SECOND_OPTION_COLUMNS):
        return None
    for names in _OPTION_COLUMNS:
        values = [value for name in names if (value := row.get_value(name)) is not None]
        if len(values) >= 2 and (names[0] != "a" or _has_letter_options(row)):
            return values
    return None


def _has_letter_options(row: InputRecord) -> bool:
    """Columns named A, B and C may also hold a problem's operands."""
    answer = str(row.get_value(*ALIASES["answer"], *ANSWER_COLUMNS)).strip("() ")
    return set("ABCD") <= row.keys() or (len(answer) == 1 and answer.isalpha())


def _is_listed(label: str, option: str, text: str) -> bool:
    if not label:
        return option in text
    return option in text and bool(re.search(rf"\b{re.escape(label)}\W+{re.escape(option)}", text))
