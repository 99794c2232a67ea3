"""The verb `extract`: converts derivations to scratchpad documents."""

import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from zen_cot.data import chat, fields
from zen_cot.data.columns import ALIASES
from zen_cot.data.rows import InputRecord, add_fields, to_input_records
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.tasks import calls
from zen_cot.tasks.registry import TaskLike
from zen_cot.tasks.task import Task
from zen_cot.text import scratchpad, segmentation
from zen_cot.text.chains import Chain

if TYPE_CHECKING:
    from zen_cot.models.networks import Model
    from zen_cot.runtime.storage import Source


def extract(
    rows: Iterable[Mapping[str, Any]], model: "Source | Model | None" = None, task: TaskLike = ""
) -> list[dict[str, Any]]:
    """Rows {solution} gain `steps`, the `prediction` that they end in, and their `scratchpad`.

    Unstructured text is split by `model`, a trained extractor, or without one into sentences.
    """
    task, input_rows = preload_task(task), to_input_records(rows)
    texts = [read_derivation(row) for row in input_rows]
    extractor, find_boundaries = None, segmentation.find_sentence_gaps
    if model is not None:  # The rule-based splitter starts without JAX.
        from zen_cot.labelling import boundaries
        from zen_cot.models import pretrained

        extractor = pretrained.load_extractor(model)
        find_boundaries = functools.partial(boundaries.predict_step_boundaries, extractor)
    task = select_task(task, extractor)
    step_lists = segmentation.split_steps(texts, find_boundaries)
    return [
        add_fields(row, _describe_chain(Chain(steps, _extract_answer(task, text))))
        for row, text, steps in zip(input_rows, texts, step_lists, strict=True)
    ]


def read_derivation(row: InputRecord) -> str:
    text = fields.read_solution(row) or chat.read_reply(row, *ALIASES["output"], "answer")
    if not text:
        raise row.make_missing_error('no text in "solution"')
    return text


def _describe_chain(chain: Chain) -> dict[str, Any]:
    document = scratchpad.render_chain(chain)
    return {"steps": list(chain.steps), "prediction": chain.answer, "scratchpad": document}


def _extract_answer(task: Task, text: str) -> str | None:
    """Joins the answer's lines, because the scratchpad format has one line for it."""
    return " ".join((calls.extract_answer(task, text) or "").split()) or None
