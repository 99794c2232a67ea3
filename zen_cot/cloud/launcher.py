"""The verb `tpu`: creates a TPU slice, sets it up, runs a job on it, and deletes it."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from zen_cot.cloud import scripts, uploads
from zen_cot.cloud.compute_engine import ComputeEngine
from zen_cot.cloud.gcloud import Gcloud, validate_argument
from zen_cot.cloud.tpu_api import TpuApi
from zen_cot.errors import InputError

APIS: dict[str, type[Gcloud]] = {"tpu": TpuApi, "compute": ComputeEngine}
DISTRIBUTED_VERBS = ("run", "train", "sweep", "evaluate", "export")
# Everything that a build reads. The rest of a checkout may be large, or private.
_BUILD_INPUTS = ("setup.py", "pyproject.toml", "README.md", "zen_cot", "launch", "experiments")


def tpu(
    action: str,
    name: str,
    zone: str,
    *,
    api: str = "tpu",
    project: str = "",
    dry_run: bool = False,
    **options: Any,
) -> list[list[str]]:
    """Runs an action with its options. Returns the commands that it ran, or would run."""
    if api not in APIS:
        raise InputError(f"api={api!r} must be one of {', '.join(APIS)}")
    gcloud = APIS[api](name, zone, project, dry_run)
    actions: dict[str, Callable[..., None]] = {
        "create": gcloud.create_slice,
        "setup": functools.partial(_install_package, gcloud),
        "run": functools.partial(_start_job, gcloud),
        "logs": functools.partial(_follow_logs, gcloud),
        "stop": functools.partial(_stop_job, gcloud),
        "delete": gcloud.delete_slice,
    }
    if action not in actions:
        raise InputError(f"action={action!r} must be one of {', '.join(actions)}")
    if unknown_options := sorted(set(options) - set(inspect.signature(actions[action]).parameters)):
        raise InputError(f"tpu {action} takes no {', '.join(unknown_options)} with api={api}")
    if action == "create" and not options.get("tpu"):
        raise InputError("tpu create needs a slice, such as --tpu=v5p-256")
    actions[action](**options)
    return gcloud.commands


def _install_package(gcloud: Gcloud, source: str | Path = ".") -> None:
    path = Path(source)
    if path.suffix == ".whl" and path.is_file():
        gcloud.upload_files({path.name: path})
        gcloud.run_script(scripts.build_install_script(path.name, use_constraints=False))
    elif all((path / name).exists() for name in _BUILD_INPUTS):
        constraints = ["constraints.txt"] if (path / "constraints.txt").exists() else []
        gcloud.upload_files({name: path / name for name in [*_BUILD_INPUTS, *constraints]})
        gcloud.run_script(scripts.build_install_script("", use_constraints=bool(constraints)))
    else:
        raise InputError(f"source {str(source)!r} is neither a checkout of zen_cot nor a wheel")


def _start_job(gcloud: Gcloud, arguments: Sequence[str] = (), env: Sequence[str] = ()) -> None:
    if not arguments or arguments[0] not in DISTRIBUTED_VERBS:
        raise InputError(f"tpu run needs, after --, one of {', '.join(DISTRIBUTED_VERBS)}")
    exports = os.fsencode("".join(map(_format_export, env)))
    remote_arguments, files = uploads.collect_job_files(arguments)
    gcloud.upload_files({"env": exports, **files})
    gcloud.run_script(scripts.build_start_script([*remote_arguments, "--distributed"]))


def _format_export(name: str) -> str:
    """Returns a line for the env file. A secret on a command line would appear in process lists."""
    # The message omits `name`, in case it is the secret itself.
    if not (name.isascii() and name.isidentifier() and name in os.environ):
        raise InputError("env takes only the names of variables that are set on this machine")
    return f"export {name}={shlex.quote(os.environ[name])}\n"


def _follow_logs(gcloud: Gcloud, worker: int | str = "") -> None:
    if worker == "":
        gcloud.run_script(scripts.FOLLOW_PRIMARY_LOG_SCRIPT)
    else:
        worker = validate_argument("worker", str(worker), r"all|[0-9]+")
        gcloud.run_script(scripts.FOLLOW_LOG_SCRIPT, worker)


def _stop_job(gcloud: Gcloud) -> None:
    gcloud.run_script(scripts.STOP_JOB_SCRIPT)
