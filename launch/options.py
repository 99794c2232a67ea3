"""Flags shared by several scripts. Each is registered under the script, so that --help lists it."""

import os
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from absl import flags

import zen_cot
from zen_cot.errors import InputError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from zen_cot.tasks.registry import TaskLike

_TASK_FORMS = "A built-in task's name, FILE.py:NAME or module:NAME"


def define_string(name: str, help_text: str, required: bool = True) -> flags.FlagHolder[str]:
    return flags.DEFINE_string(name, None, help_text, required=required, module_name=sys.argv[0])  # type: ignore[return-value]


def define_config() -> flags.FlagHolder[str]:
    help_text = "A config file, or the name of one in experiments/. --config.a.b=c sets a field."
    return define_string("config", help_text)


def define_experiment() -> tuple[flags.FlagHolder[str], flags.FlagHolder[str]]:
    help_text = "The work directory to write or resume: a local path or a gs:// path."
    return define_config(), define_string("workdir", help_text)


def define_config_task() -> None:
    define_string("task", f"{_TASK_FORMS}. Sets config.task.", required=False)


def load_config(name: str, overrides: dict[str, str]) -> "ConfigDict":
    """Loads a config, with the flag of `define_config_task` as `config.task`."""
    if flags.FLAGS.task:
        _load_task_flag()  # An invalid value fails before any work.
        overrides = overrides | {"task": flags.FLAGS.task}
    return zen_cot.load_config(name, overrides)


def define_task(default_description: str = "math") -> Callable[[], "TaskLike"]:
    """Returns a function that loads `--task`, or that returns "" if the flag is not set."""
    define_string("task", f"{_TASK_FORMS}. By default, {default_description}.", required=False)
    return _load_task_flag


def _load_task_flag() -> "TaskLike":
    if not flags.FLAGS.task:
        return ""
    from zen_cot.tasks import registry  # Imports the verifiers, which `grade` does not need.

    return registry.load_task(flags.FLAGS.task)


def define_model() -> flags.FlagHolder[str]:
    return define_string("model", "A work directory, model directory or hub name.")


def define_prompt_template() -> flags.FlagHolder[str]:
    help_text = "Text around {problem}, or chat. By default, the model's trained or chat prompt."
    return flags.DEFINE_string("prompt_template", "", help_text, module_name=sys.argv[0])


def define_mesh() -> Callable[[], dict[str, int]]:
    help_text = "AXIS=SIZE,... for any of data, fsdp, expert and tensor. By default, one device."
    flag = flags.DEFINE_list("mesh", [], help_text, module_name=sys.argv[0])

    def read_mesh() -> dict[str, int]:
        if not all(re.fullmatch(r"(data|fsdp|expert|tensor)=-?\d+", x) for x in flag.value):
            raise InputError(f"--mesh takes {help_text}")
        sizes = {axis: int(size) for axis, size in (x.split("=") for x in flag.value)}
        return ({"data": 1} if -1 in sizes.values() else {}) | sizes

    return read_mesh


def define_hosts() -> None:
    script = sys.argv[0]
    help_text = "Join the other hosts of a TPU slice or a cluster, which JAX finds by itself."
    flags.DEFINE_bool("distributed", False, help_text, module_name=script)
    define_string("coordinator", "Or: the HOST:PORT of process 0.", required=False)
    help_text = "With --coordinator: the number of processes."
    flags.DEFINE_integer("processes", None, help_text, lower_bound=1, module_name=script)
    help_text = "With --coordinator: the index of this process, from 0."
    flags.DEFINE_integer("process_id", None, help_text, lower_bound=0, module_name=script)
    flags.register_multi_flags_validator(
        ["coordinator", "processes", "process_id"],
        lambda hosts: (
            list(hosts.values()).count(None) in (0, 3)
            and (hosts["process_id"] or 0) < (hosts["processes"] or 1)
        ),
        "give all of --coordinator, --processes and --process_id (below --processes), or none",
    )


def join_hosts() -> None:
    """Initializes `jax.distributed` if the flags of `define_hosts` request it."""
    values = flags.FLAGS
    if "distributed" not in values or not (values.distributed or values.coordinator):
        return
    import jax

    if values.coordinator:
        jax.distributed.initialize(
            values.coordinator,
            values.processes,
            values.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=values.coordinator,
        )
    else:
        jax.distributed.initialize()
    # `tpu logs` finds process 0 by this line.
    print(f"JAX process {jax.process_index()} of {jax.process_count()}", file=sys.stderr)
    # Only process 0 prints results. Output from JAX's native libraries goes to standard error.
    sys.stdout = open(os.devnull if jax.process_index() else os.dup(1), "w")  # noqa: SIM115, PTH123
    os.dup2(2, 1)
