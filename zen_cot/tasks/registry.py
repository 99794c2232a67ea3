"""The table of built-in tasks, and loading a task by name."""

from zen_cot import user_code
from zen_cot.errors import InputError
from zen_cot.tasks.math.task import MathTask
from zen_cot.tasks.prontoqa.task import ProntoQaTask
from zen_cot.tasks.stepgame.task import StepGameTask
from zen_cot.tasks.synthetic.task import SyntheticTask
from zen_cot.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "math": MathTask,
    "synthetic": SyntheticTask,
    "prontoqa": ProntoQaTask,
    "stepgame": StepGameTask,
}

# A built-in name, `FILE.py:NAME`, `module:NAME`, a subclass or an instance. "" is the default.
TaskLike = str | Task | type[Task]


def load_task(task: TaskLike) -> Task:
    value: object = task
    if isinstance(task, str):
        is_reference = user_code.is_reference(task)
        value = user_code.load_object(task) if is_reference else TASKS.get(task or "math")
    if isinstance(value, type) and issubclass(value, Task):
        value = user_code.call_function(value)
    if not isinstance(value, Task):
        raise InputError(
            f"task={task!r:.200} must be one of {', '.join(TASKS)}, or a subclass of zen_cot.Task "
            "named as FILE.py:NAME or module:NAME"
        )
    return value


def get_task_name(task: Task) -> str:
    """Returns the key of a built-in task, or the class name of a user's."""
    names = {task_type: name for name, task_type in TASKS.items()}
    return names.get(type(task), type(task).__name__)


def get_default_name(data_source: object) -> str:
    """Returns the task for a data source. The content of a problem never selects a task."""
    format_name = data_source.partition(":")[0] if isinstance(data_source, str) else ""
    return format_name if format_name in TASKS else "math"
