"""Selects the task that a verb grades and verifies with. A problem's text never selects it."""

from typing import TYPE_CHECKING

from zen_cot.errors import InputError
from zen_cot.tasks import registry
from zen_cot.tasks.registry import TaskLike
from zen_cot.tasks.task import Task

if TYPE_CHECKING:  # Imports JAX.
    from zen_cot.models.networks import Model


def select_task(task: TaskLike, model: "Model | None" = None, data_source: object = None) -> Task:
    """Returns `task`, or if it is "", the built-in task of `data_source`, or else of `model`."""
    if task != "":
        return registry.load_task(task)
    trained_name = model.task_name if model else ""
    # The name is never resolved: a model directory must not cause a file to be executed.
    if trained_name and trained_name not in registry.TASKS:
        raise InputError(
            f"the model was trained on the task {trained_name!r:.80}, which is not built in: "
            "give --task=FILE.py:NAME (task= in Python)"
        )
    name = registry.get_default_name(data_source) if data_source else trained_name
    return registry.load_task(name)


def preload_task(task: TaskLike) -> TaskLike:
    """Loads an explicit `task` now, so that it fails before a model loads. "" stays ""."""
    return task if task == "" else registry.load_task(task)
