"""Converts a row of each known format to a Problem."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from zen_cot.data import fields, final_answers, multiple_choice, task_formats
from zen_cot.data.columns import ALIASES
from zen_cot.data.rows import InputRecord
from zen_cot.tasks import calls
from zen_cot.tasks.math import answers
from zen_cot.tasks.task import Task
from zen_cot.text import segmentation
from zen_cot.text.chains import (
    Alternative,
    Chain,
    Labels,
    Problem,
    join_accepted_answers,
    split_accepted_answers,
)

_CALCULATOR_ANNOTATION = re.compile(r"<<[^<>]*>>")
_LABELS = {"1": 1, "+1": 1, "+": 1, "true": 1, "0": 0, "-1": -1, "-": -1, "false": -1}
_UNLABELLED = ("", "null", "none", "nan")
_SHEPHERD_MARK = "ки"
_SHEPHERD_FIRST_STEP = re.compile(r"[Ss]tep 1:")
_SHEPHERD_STEP_LABEL = re.compile(r"^step \d+:\s*(?=\S)")


def convert_table(row: InputRecord, task: Task | None = None) -> Problem:
    """Converts a user's own row, or one that a row command wrote."""
    if task is not None and fields.has_custom_answers(task):
        problem = _convert_task_columns(row, task)
    else:
        problem = _convert_columns(row, answers.find_gold, fields.normalize_spaces)
    return dataclasses.replace(problem, extra_columns=fields.read_extra_columns(row))


def convert_trl(row: InputRecord) -> Problem:
    return _convert_columns(row, answers.find_gold)


def convert_math(row: InputRecord) -> Problem:
    problem = _convert_columns(row, _find_math_gold)
    return dataclasses.replace(
        problem,
        subject=row.get_text("subject", "type"),
        steps_required=len(problem.solution.steps),
    )


def _find_math_gold(text: str) -> str:
    """MATH's convention: the answer is the last box, even if a solution ends in several."""
    gold = answers.find_gold(text)
    return gold if gold == text else answers.find_last_box(text)


def _convert_columns(
    row: InputRecord, find_gold: Callable[[str], str], normalize: Callable[[str], str] = str
) -> Problem:
    """`normalize` is applied to every text; by default, text stays verbatim."""
    text = normalize(fields.read_verbatim_problem_text(row))
    solution = normalize(fields.read_solution(row))
    answer_texts = list(map(normalize, fields.read_answer_texts(row)))
    if not solution and answer_texts and find_gold(answer_texts[0]) != answer_texts[0]:
        solution = answer_texts[0]  # As in GSM8K: a whole solution.
    marked_answer = find_gold(solution)
    if not answer_texts and marked_answer != solution:
        answer_texts = [solution]
    gold = join_accepted_answers(dict.fromkeys(filter(None, map(find_gold, answer_texts))))

    has_steps = row.get_value(*ALIASES["steps"]) is not None
    steps = _read_or_split_steps(row, solution, normalize)
    if row.has_field("prediction"):
        prediction = row.get_optional_text("prediction") or None
    elif not gold:
        prediction = answers.find_answer(solution or "\n".join(steps))
    elif not has_steps and marked_answer == gold:
        prediction = gold
    else:
        texts = steps if has_steps else [solution]
        options = multiple_choice.read_options(row)
        prediction = final_answers.resolve_final_answer(texts, gold, options)
    return _build_problem(row, text, gold, Chain(steps, prediction))


def _convert_task_columns(row: InputRecord, task: Task) -> Problem:
    """Keeps the gold answer verbatim, and lets `task` extract the solution's answer."""
    text, gold = fields.read_problem_text(row), fields.read_gold(row, task)
    solution = fields.normalize_spaces(fields.read_solution(row))
    steps = _read_or_split_steps(row, solution, fields.normalize_spaces)
    prediction = None
    if row.has_field("prediction"):
        prediction = row.get_optional_text("prediction") or None
    elif solution or steps:
        prediction = calls.extract_answer(task, solution or "\n".join(steps))
        # The default extractor knows few answer formats, so a miss is no sign of a wrong solution.
        if not (prediction or task.overrides("extract_answer")):
            prediction = split_accepted_answers(gold)[0] or None
    return _build_problem(row, text, gold, Chain(steps, prediction))


def _read_or_split_steps(
    row: InputRecord, solution: str, normalize: Callable[[str], str]
) -> tuple[str, ...]:
    if row.get_value(*ALIASES["steps"]) is not None:
        return tuple(map(normalize, fields.read_steps(row)))
    return segmentation.split_steps([solution])[0]


def _build_problem(row: InputRecord, text: str, gold: str, solution: Chain) -> Problem:
    labels, subject = _read_labels(row, len(solution.steps)), row.get_optional_text("subject")
    return Problem(text, gold, solution, labels, subject=subject, level=_read_level(row))


def convert_gsm8k(row: InputRecord) -> Problem:
    text = row.get_text("question")
    reasoning, marker, answer = row.get_text("answer").rpartition("####")
    if not (marker and answer.strip()):
        raise row.make_error('the solution does not end in "#### ANSWER"')
    lines = _CALCULATOR_ANNOTATION.sub("", reasoning).split("\n")
    steps = tuple(line.strip() for line in lines if line.strip())
    return Problem(text, answer.strip(), Chain(steps, answer.strip()), steps_required=len(steps))


def convert_prm800k(row: InputRecord) -> Problem:
    """The chosen path is the solution, and every other rated completion an alternative."""
    question = row.wrap_nested(row.get_value("question"))
    steps: list[str] = []
    labels: list[int | None] = []
    alternatives = []
    for step_index, step in enumerate(row["label"]["steps"]):
        completions, chosen_index = list(step["completions"] or ()), step["chosen_completion"]
        if chosen_index is not None:
            selected = completions.pop(chosen_index)
        elif correction := step["human_completion"]:  # A labeller's own step is correct.
            selected = {"text": correction["text"], "rating": 1}
        else:  # The error at which labelling stopped: the solution's own step comes first.
            selected = completions.pop(0) if completions else None
        alternatives += [
            Alternative(step_index, text, rating)
            for text, rating in (_read_rated_step(row.wrap_nested(other)) for other in completions)
            if rating is not None
        ]
        if selected or chosen_index is not None:
            text, rating = _read_rated_step(row.wrap_nested(selected))
            steps.append(text)
            labels.append(rating)
        if chosen_index is None and not step["human_completion"]:
            break
    gold = question.get_optional_text("ground_truth_answer")
    is_solved = row["label"]["finish_reason"] == "solution"
    solution = Chain(tuple(steps), gold if is_solved and gold else None)
    return Problem(
        question.get_text("problem"), gold, solution, (*labels, None), tuple(alternatives)
    )


def convert_processbench(row: InputRecord) -> Problem:
    steps = tuple(map(segmentation.remove_step_label, row.get_texts("steps")))
    solution = Chain(steps, answers.find_answer("\n\n".join(steps)))
    return Problem(
        row.get_text("problem"), "", solution, _label_up_to_error(row, row.get_text("label"), steps)
    )


def convert_bigbench_mistake(row: InputRecord) -> Problem:
    steps = row.get_texts("steps")
    labels = _label_up_to_error(row, row.get_optional_text("mistake_index") or "-1", steps)
    solution = Chain(steps, row.get_optional_text("answer") or None)
    return Problem(row.get_text("input"), row.get_text("target"), solution, labels)


def convert_math_shepherd(row: InputRecord) -> Problem:
    segments, labels = _split_shepherd_row(row)
    # Some problems contain a mark, so the first step may start in a later segment.
    for index, segment in enumerate(segments):
        if headings := list(_SHEPHERD_FIRST_STEP.finditer(segment)):
            text = "".join([*segments[:index], segment[: headings[-1].start()]])
            segments, labels = (
                [segment[headings[-1].end() :], *segments[index + 1 :]],
                labels[index:],
            )
            break
    else:
        text, first_step = _split_unnumbered_step(segments)
        if first_step:
            segments = [first_step, *segments[1:]]
        else:
            segments, labels = segments[1:], labels[1:]
    if not (text.strip() and segments):
        raise row.make_error('"input" does not consist of a problem followed by steps')
    steps = tuple(
        _SHEPHERD_STEP_LABEL.sub("", segmentation.remove_step_label(segment.strip()))
        for segment in segments
    )
    return Problem(text.strip(), "", Chain(steps, answers.find_answer(steps[-1])), (*labels, None))


def _split_shepherd_row(row: InputRecord) -> tuple[list[str], list[int | None]]:
    """Splits `input` at each mark that `label` replaces with a sign."""
    signed_text = row.get_text("label")
    *input_parts, remainder = row.get_text("input").split(_SHEPHERD_MARK)
    segments: list[str] = []
    labels: list[int | None] = []
    start = index = 0
    for input_part in input_parts:
        if not signed_text.startswith(input_part, index):
            break
        index += len(input_part)
        if (sign := signed_text[index : index + 1]) in ("+", "-"):
            segments.append(signed_text[start:index])
            labels.append(_LABELS[sign])
            start = index = index + 1
        else:  # The same letters in a Russian word.
            index += len(_SHEPHERD_MARK)
    if not segments or signed_text[index:] != remainder:
        raise row.make_error(
            '"input" and "label" are not the same steps, each ending in ки or a sign'
        )
    if signed_text[start:]:
        return [*segments, signed_text[start:]], [*labels, None]
    return segments, labels


def _split_unnumbered_step(segments: Sequence[str]) -> tuple[str, str]:
    """Returns the problem and the first step, which is "" if the first segment is all problem."""
    question, question_mark, step = segments[0].rpartition("?")
    if question_mark:
        return question + question_mark, step.strip()
    (gaps,) = segmentation.find_sentence_gaps(segments[:1])
    if gaps and (len(segments) == 1 or segments[1].lstrip().lower().startswith("step 2")):
        return segments[0][: gaps[-1].start], segments[0][gaps[-1].end :]
    return segments[0], ""


def convert_svamp(row: InputRecord) -> Problem:
    operation_count = len(re.findall(r" [-+*/] ", row.get_optional_text("Equation")))
    text = f"{row.get_text('Body')} {row.get_text('Question')}"
    return Problem(
        text, row.get_text("Answer"), subject=row.get_text("Type"), steps_required=operation_count
    )


def _read_labels(row: InputRecord, step_count: int) -> Labels:
    if (value := row.parse_value("labels")) is None:
        return ()
    if not isinstance(value, list):  # A cell may separate labels by lines, spaces or commas.
        value = re.split(r"[\s,;]+", row.to_text(value, "labels").strip("[] "))
    if len(value) not in (step_count, step_count + 1):
        raise row.make_error(f"{len(value)} labels for {step_count} steps")
    labels = (_parse_label(row, row.to_text(item, "labels")) for item in value)
    return (*labels, None)[: step_count + 1]


def _parse_label(row: InputRecord, text: str) -> int | None:
    key = text.lower().removesuffix(".0")
    if key not in (*_LABELS, *_UNLABELLED):
        raise row.make_error(f"the label {text[:40]!r} is not -1, 0, 1, true, false or null")
    return _LABELS.get(key)


def _read_rated_step(completion: InputRecord) -> tuple[str, int | None]:
    completion.require_fields("text", "rating")
    rating = _parse_label(completion, completion.get_optional_text("rating"))
    return completion.get_optional_text("text"), rating


def _label_up_to_error(row: InputRecord, first_error: str, steps: Sequence[Any]) -> Labels:
    """Steps after the index `first_error` are unlabelled. An index of -1 means no error."""
    if first_error not in map(str, range(-1, len(steps))):
        raise row.make_error(
            f"the first wrong step is given as {first_error}, of {len(steps)} steps"
        )
    error_index = int(first_error)
    labels = [1] * len(steps) if error_index < 0 else [1] * error_index + [-1]
    return (*labels, *[None] * (len(steps) + 1 - len(labels)))


def _read_level(row: InputRecord) -> int:
    digits = re.search(r"\d{1,9}", row.get_optional_text("level"))
    return int(digits[0]) if digits else 0


class Format(NamedTuple):
    convert: Callable[[InputRecord], Problem]
    default_split: str = "train"  # If neither the row nor its file name gives a split.
    urls: tuple[str, ...] = ()
    split_field: str = ""  # The column whose split takes precedence over the file name's.
    duplicate_marker: str = ""  # A substring of the paths of files that repeat other files.


_GSM8K_URL = (
    "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
)
_PRM800K_URL = "https://github.com/openai/prm800k/raw/main/prm800k"
_PRONTOQA_URL = "https://github.com/teacherpeterpan/Logic-LLM/raw/main/data/ProntoQA/dev.json"
_STEPGAME_URL = "https://github.com/ZhengxiangShi/StepGame/raw/main/Dataset/CompleteVersion/clean"
_PUBLISHED_SPLITS = ("train", "test")

FORMATS = {
    "table": Format(convert_table),
    "gsm8k": Format(
        convert_gsm8k,
        urls=tuple(f"{_GSM8K_URL}/{split}.jsonl" for split in _PUBLISHED_SPLITS),
        duplicate_marker="socratic",
    ),
    # MATH's own archive is withdrawn. This copy has other splits, but its ids name the original.
    "math": Format(
        convert_math,
        urls=tuple(f"{_PRM800K_URL}/math_splits/{split}.jsonl" for split in _PUBLISHED_SPLITS),
        split_field="unique_id",
    ),
    "math500": Format(convert_math, "test", (f"{_PRM800K_URL}/math_splits/test.jsonl",)),
    "prm800k": Format(
        convert_prm800k,
        urls=tuple(
            f"{_PRM800K_URL}/data/phase{n}_{split}.jsonl"
            for n in (1, 2)
            for split in _PUBLISHED_SPLITS
        ),
    ),
    "processbench": Format(convert_processbench, "test"),
    "math_shepherd": Format(convert_math_shepherd),
    "trl": Format(convert_trl),
    "bigbench_mistake": Format(convert_bigbench_mistake, "test"),
    "svamp": Format(convert_svamp, "test"),
    "prontoqa": Format(task_formats.convert_prontoqa, urls=(_PRONTOQA_URL,)),
    "stepgame": Format(
        task_formats.convert_stepgame,
        urls=tuple(
            f"{_STEPGAME_URL}/qa{hop_count}_{split}.json"
            for hop_count in (1, 2, 3, 4)
            for split in ("train", "valid", "test")
        ),
    ),
}
