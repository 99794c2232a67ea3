"""Converts the published rows of ProntoQA and StepGame to problems with gold chains."""

from collections.abc import Callable
from typing import NamedTuple

from zen_cot.data.rows import InputRecord
from zen_cot.tasks import derivations, registry
from zen_cot.tasks.prontoqa import statements
from zen_cot.tasks.stepgame import stories
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Chain, Problem

_PRONTOQA_ANSWERS = {"": "", "a": "True", "true": "True", "b": "False", "false": "False"}


def convert_prontoqa(row: InputRecord) -> Problem:
    """Reads a row of the authors' generator, or of Logic-LLM's copy, where A is True."""
    fields = ("question", "query") if row.has_field("query") else ("context", "question")
    context, question = map(row.get_text, fields)
    query = statements.split_query(question)[1] or question
    label = row.get_optional_text("answer")
    if (answer := _PRONTOQA_ANSWERS.get(label.lower())) is None:
        raise row.make_error(f"the answer {label[:40]!r} is not True, False, A or B")
    proof_fields = ("chain_of_thought", "explanation")
    proof = row.get_texts(*proof_fields) if row.get_value(*proof_fields) else ()
    # A proof restates the given fact, and then alternates rules and conclusions.
    if proof and len(proof) % 2 == 0:
        raise row.make_error("the proof is not a fact followed by pairs of a rule and a conclusion")
    steps = tuple(map(derivations.format_step, proof[1::2], proof[2::2]))
    text = f"{context} {statements.QUERY_PREFIX}{query}"
    return Problem(text, answer, Chain(steps, answer or None), steps_required=len(steps))


def convert_stepgame(row: InputRecord) -> Problem:
    """StepGame has no chains, so the solver writes one.

    Some of its sentence templates state the wrong relation. A row whose label does not follow from
    its story gets no gold answer, which keeps it out of training and evaluation.
    """
    text = " ".join([*row.get_texts("story"), row.get_text("question")])
    if not (story := stories.parse_story(text)):
        raise row.make_error("the question does not ask for the relation of two agents")
    solution, label = stories.solve_story(story), row.get_optional_text("label", "answer")
    if solution.answer != label:
        return Problem(text)
    return Problem(text, label, solution, steps_required=len(solution.steps))


class TaskFormat(NamedTuple):
    convert: Callable[[InputRecord], Problem]
    own_fields: tuple[str, ...]  # Any of them marks a row as published, and not as a user's own.


# By the name of both the task and its format.
TASK_FORMATS = {
    "prontoqa": TaskFormat(convert_prontoqa, ("query", "context")),
    "stepgame": TaskFormat(convert_stepgame, ("story",)),
}


def find_task_format(row: InputRecord, task: Task | None) -> str | None:
    """Returns the name of `task`'s published format, if `row` is in it."""
    name = registry.get_task_name(task) if task else ""
    is_published = name in TASK_FORMATS and row.has_field(*TASK_FORMATS[name].own_fields)
    return name if is_published and row.has_field("question") else None
