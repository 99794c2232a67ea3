"""Reads a problem's text, gold answer, solution and steps from a user's row, for every command."""

import json
from collections.abc import Mapping
from typing import Any

from zen_cot.data import chat, literals, multiple_choice
from zen_cot.data.columns import ALIASES
from zen_cot.data.rows import InputRecord
from zen_cot.tasks import calls
from zen_cot.tasks.math import answers
from zen_cot.tasks.task import Task
from zen_cot.text import segmentation
from zen_cot.text.chains import join_accepted_answers

_NO_BREAK_SPACES = "\u00a0\u2007\u202f"
# Context and options are extra columns too, since a task cannot recover them from the problem text.
_NON_EXTRA_ROLES = tuple(set(ALIASES) - {"context", "options", "subject", "level"})


def read_problem_text(row: InputRecord) -> str:
    """Returns the question with its context and options. Raises InputError if there is none."""
    return normalize_spaces(read_verbatim_problem_text(row))


def read_verbatim_problem_text(row: InputRecord) -> str:
    text = _read_question(row)
    if not text:
        raise row.make_missing_error('no text in "problem"')
    # Alpaca, ProntoQA and others continue the question in a second column.
    endings = [row.get_value("query"), row.get_value("input")]
    if "?" not in text and str(question := row.get_value("question")).rstrip().endswith("?"):
        endings.append(question)
    for ending in (row.to_text(value, "problem") for value in endings if isinstance(value, str)):
        if not (_contains_text(text, ending) or _contains_text(ending, text)):
            text = f"{text}\n{ending}"
    if row.has_field(*ALIASES["context"]):
        for name in reversed(ALIASES["context"]):
            if not _contains_text(text, context := _read_context(row, name)):
                text = f"{context}\n{text}"
    return multiple_choice.append_options(text, multiple_choice.read_options(row))


def has_custom_answers(task: Task | None) -> bool:
    """Returns whether `task` replaces the mathematics grader or answer extractor."""
    return task is not None and (task.overrides("grade_answer") or task.overrides("extract_answer"))


def read_gold(row: InputRecord, task: Task | None = None) -> str:
    """Returns the gold answer, with several accepted ones joined, or "" if the row has none.

    Only a row without any answer column takes it from the end of its solution. A `task` with
    custom answers gets it verbatim.
    """
    if task is not None and has_custom_answers(task):
        return _read_verbatim_gold(row, task)
    if has_answer_column(row):
        return extract_gold(read_answer_texts(row))
    return find_marked_answer(read_solution(row))


def read_output(row: InputRecord, task: Task | None = None) -> str:
    """Returns the output to grade. Raises InputError if it or a required gold has no column."""
    # Without an answer column, the gold must not come from the graded text itself.
    has_gold = has_answer_column(row) or (row.has_field("output") and row.get_value("solution"))
    if not has_gold and (task is None or task.requires_gold_answer):
        raise row.make_missing_error('no field "answer"')
    if name := next(filter(row.has_field, ALIASES["output"]), None):
        return chat.read_reply(row, name)
    if conversation := chat.read_conversation(row, *ALIASES["messages"]):
        return conversation.reply
    if row.has_field("prediction"):
        return row.get_optional_text("prediction")
    raise row.make_missing_error('no field "output"')


def has_answer_column(row: InputRecord) -> bool:
    return row.has_field(*ALIASES["answer"]) or (
        row.has_field(*multiple_choice.INDEX_COLUMNS, *multiple_choice.ANSWER_COLUMNS)
        and bool(multiple_choice.read_options(row))
    )


def read_answer_texts(row: InputRecord) -> list[str]:
    """Returns each accepted answer as written, which may be a whole solution."""
    value, options = _read_answer_value(row), multiple_choice.read_options(row)
    if isinstance(value, Mapping) and "text" in value:  # SQuAD's layout.
        value = row.wrap_nested(value).get_value("text")
    is_index = False
    if options and value is None:
        value = row.get_value(*multiple_choice.INDEX_COLUMNS)
        is_index = value is not None
        candidates = [value, *map(row.get_value, multiple_choice.ANSWER_COLUMNS)]
        # `grade` and `solve` write a Boolean `correct`, which is no answer.
        value = next((x for x in candidates if str(x).lower() not in ("none", "true", "false")), "")
    texts = (
        multiple_choice.resolve_index(row, item, options, is_index)
        if options
        else row.to_text(item, "answer")
        for item in (value if isinstance(value, list) else [value])
    )
    return list(filter(None, texts))


def extract_gold(answer_texts: list[str]) -> str:
    golds = (answers.find_gold(normalize_spaces(text)) for text in answer_texts)
    return join_accepted_answers(dict.fromkeys(filter(None, golds)))


def find_marked_answer(solution: str) -> str:
    """Returns the answer after `####` or in a box, or "" if `solution` marks none."""
    answer = answers.find_gold(solution)
    return "" if answer == solution else normalize_spaces(answer)


def read_solution(row: InputRecord) -> str:
    """Returns the solution's text, or "" if the row has none."""
    value = row.get_value(*ALIASES["solution"])
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        # OlympiadBench lists alternative solutions; any other list holds parts of one solution.
        parts = value[:1] if isinstance(row.get_value("final_answer"), list) else value
        return row.to_text("\n\n".join(parts), "solution")
    if value is not None:
        return chat.read_reply(row, *ALIASES["solution"])
    if conversation := chat.read_conversation(row, *ALIASES["messages"], *ALIASES["problem"]):
        return conversation.reply
    if row.has_field("instruction"):  # Alpaca.
        return row.get_optional_text("output")
    if row.has_field("rationale") and multiple_choice.read_options(row):  # AQuA.
        return row.get_optional_text("rationale")
    return ""


def read_steps(row: InputRecord) -> tuple[str, ...]:
    return tuple(map(segmentation.remove_step_label, row.get_texts(*ALIASES["steps"])))


def read_extra_columns(row: InputRecord) -> dict[str, Any]:
    """Returns the columns for `Problem.extra_columns`, with JSON-serializable values.

    Only the first alias of a role is omitted, so `target` is an extra column beside `answer`.
    """
    omitted_names = {row.find_key(*ALIASES[role]) for role in _NON_EXTRA_ROLES}
    return {
        str(name): literals.parse_column_value(value)
        for name, value in row.items()
        if name not in omitted_names
    }


def normalize_spaces(text: str) -> str:
    """Replaces no-break spaces, which tokenizers and the verifier do not read as spaces."""
    for space in _NO_BREAK_SPACES:
        text = text.replace(space, " ")
    return text


def _read_question(row: InputRecord) -> str:
    if isinstance(question := row.get_value(*ALIASES["problem"]), Mapping) and "stem" in question:
        return row.wrap_nested(question).get_optional_text("stem")  # ARC's own files.
    return chat.read_prompt(row, *ALIASES["problem"], *ALIASES["messages"])


def _read_context(row: InputRecord, name: str) -> str:
    value = row.parse_value(name)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "\n".join(value)
    elif isinstance(value, list | dict):  # A table, or passages with titles.
        value = json.dumps(value, ensure_ascii=False, default=str)
    return row.to_text(value, name)


def _read_answer_value(row: InputRecord) -> Any:
    # In BIG-Bench Mistake, `answer` is the model's.
    names = ("target", "answer") if row.has_field("mistake_index") else ALIASES["answer"]
    value = row.get_value(*names)
    if value is not None and value is row.get_value("reward_model"):
        return _read_verl_ground_truth(row)
    return value


def _read_verbatim_gold(row: InputRecord, task: Task) -> str:
    if not has_answer_column(row):
        if not task.requires_gold_answer:
            return ""
        solution = read_solution(row)
        if solution and task.overrides("extract_answer"):
            return calls.extract_answer(task, solution) or ""
        return find_marked_answer(solution)
    value = _read_answer_value(row)
    # Only the default grader reads a list as several accepted answers.
    if task.overrides("grade_answer") and isinstance(value, list | Mapping):
        return json.dumps(literals.to_json_value(value), ensure_ascii=False)
    return join_accepted_answers(read_answer_texts(row))


def _read_verl_ground_truth(row: InputRecord) -> Any:
    reward_model = row.parse_value("reward_model")
    if not isinstance(reward_model, Mapping):  # The name of a reward model is no answer.
        return None
    value = row.wrap_nested(reward_model).get_value("ground_truth")
    # A Parquet column has one type, so data sets store a list of answers as JSON text.
    if isinstance(value, str) and value.startswith('["'):
        return literals.parse_literal(value) or value
    return value


def _contains_text(text: str, part: str) -> bool:
    return "".join(part.split()) in "".join(text.split())
