"""Orbax checkpoints of the training state."""

import contextlib
import dataclasses
import gc
import logging as standard_logging
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from absl import logging
from orbax.checkpoint import v1 as ocp

from zen_cot.errors import InputError, get_first_line, is_out_of_memory
from zen_cot.runtime import hosts, storage

KEPT_COUNT = 2


@dataclasses.dataclass
class Checkpoints:
    checkpointer: ocp.training.Checkpointer
    complete_step: int | None = None  # The newest checkpoint that is known to be whole.
    pending_step: int | None = None  # The one that is being written in the background.
    pending_save: Any = None


@contextlib.contextmanager
def open_checkpoints(directory: Path) -> Iterator[Checkpoints]:
    """The caller decides when to save. An earlier run's unfinished save is deleted."""
    policies = ocp.training.save_decision_policies
    with _filter_orbax_logs():
        with _isolate_orbax():
            checkpointer = ocp.training.Checkpointer(
                directory if storage.is_remote(directory) else directory.absolute(),
                save_decision_policy=policies.PreemptionCheckpointingPolicy(),
                preservation_policy=ocp.training.preservation_policies.LatestN(KEPT_COUNT),
                cleanup_tmp_directories=True,
            )
        checkpoints = Checkpoints(checkpointer, checkpointer.latest and checkpointer.latest.step)
        try:
            yield checkpoints
            wait_for_save(checkpoints)
        except OSError as error:
            with contextlib.suppress(InputError):
                _finish_local_save(checkpoints)
            latest = _describe_latest(checkpoints)
            raise InputError(f"training stopped, and {latest}: {error}") from error
        finally:
            # An error of the last save has been raised, or another error is being raised.
            with _isolate_orbax(), contextlib.suppress(Exception):
                checkpointer.close()


def is_preempted(checkpoints: Checkpoints, step: int) -> bool:
    """Returns whether JAX's runtime has passed a host's preemption notice to Orbax."""
    return checkpoints.checkpointer.should_save(step)


def save_checkpoint(checkpoints: Checkpoints, step: int, state: Any) -> None:
    """Returns once `state` is in host memory. It is then written in the background."""
    is_finite, checksum = _compute_finiteness_and_checksum(state)
    if not hosts.fetch_array(is_finite):
        raise InputError(f"the weights are not finite after step {step}: lower the learning rate")
    content = {"state": state, "checksum": int(hosts.fetch_array(checksum))}
    wait_for_save(checkpoints)
    checkpoints.pending_step = step
    with _wrap_save_errors(checkpoints):
        checkpoints.pending_save = checkpoints.checkpointer.save_async(step, content, force=True)


def wait_for_save(checkpoints: Checkpoints) -> None:
    """Raises InputError on every host if the save in the background failed on any."""
    hosts.gather_from_hosts(lambda: _finish_local_save(checkpoints))


def restore_checkpoint(checkpoints: Checkpoints, initial_state: Any) -> tuple[int, Any]:
    """Returns the newest intact step and its state, or else 0 and `initial_state`."""
    checkpointer = checkpoints.checkpointer
    steps = sorted((checkpoint.step for checkpoint in checkpointer.checkpoints), reverse=True)
    if not steps:
        _compute_finiteness_and_checksum(initial_state)  # Compiles before step 1.
        return 0, initial_state
    abstract_state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), initial_state
    )
    jax.tree.map(lambda x: x.delete(), initial_state)  # The devices need not hold two states.
    for step in steps:
        state, load_error = _load_checkpoint(checkpointer, step, abstract_state)
        if load_error:
            logging.warning("The checkpoint of step %d is damaged: %s", step, load_error)
            continue
        for corrupt_step in steps[: steps.index(step)]:
            logging.warning("Resuming from step %d.", step)
            directory = storage.resolve_path(checkpointer.directory)
            hosts.run_on_primary_host(
                storage.move_entry,
                directory / str(corrupt_step),
                directory.parent / "damaged-checkpoint",
            )
            checkpointer.reload()
        checkpoints.complete_step = step
        return step, state
    raise InputError(f"{checkpointer.directory} has no checkpoint that can be read")


def _finish_local_save(checkpoints: Checkpoints) -> None:
    pending_save, checkpoints.pending_save = checkpoints.pending_save, None
    if pending_save:
        with _wrap_save_errors(checkpoints):
            pending_save.result()
        checkpoints.complete_step = checkpoints.pending_step


@contextlib.contextmanager
def _wrap_save_errors(checkpoints: Checkpoints) -> Iterator[None]:
    try:
        with _isolate_orbax():
            yield
    except Exception as error:  # TensorStore and Orbax raise many exception types.
        latest, cause = _describe_latest(checkpoints), _find_root_cause(error)
        step = checkpoints.pending_step
        raise InputError(f"step {step} was not saved, and {latest}: {cause}") from error


def _load_checkpoint(
    checkpointer: ocp.training.Checkpointer, step: int, abstract_state: Any
) -> tuple[Any, str]:
    """Returns the state and "", or None and the reason why the checkpoint is damaged."""
    with _isolate_orbax():
        try:
            content = checkpointer.load(step, {"state": abstract_state, "checksum": 0})
            load_error = ""
        except Exception as error:
            if is_out_of_memory(error):
                raise
            load_error = _find_root_cause(error)
            is_outage = any(map(_is_outage, _iter_causes(error)))
        if load_error:
            gc.collect()  # The reads that Orbax abandoned log errors when they are collected.
            if is_outage:
                raise InputError(f"the checkpoint of step {step} is unreachable: {load_error}")
            return None, load_error
    checksum = hosts.fetch_array(_compute_finiteness_and_checksum(content["state"])[1])
    if checksum != content["checksum"]:
        return None, "its checksum is wrong"
    return content["state"], ""


def _describe_latest(checkpoints: Checkpoints) -> str:
    step = checkpoints.complete_step
    return f"the checkpoint of step {step} is whole" if step else "there is no checkpoint"


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _is_outage(error: BaseException) -> bool:
    """TensorStore raises ValueError for everything, so its message decides."""
    return isinstance(error, ConnectionError) or "retry attempts failed" in str(error)


def _find_root_cause(error: BaseException) -> str:
    """Returns the innermost error message, without Orbax's and TensorStore's wrappers."""
    *_, root = _iter_causes(error)
    os_error = re.search(r"OS error \d+: [^]]*", str(root))
    return os_error[0] if os_error else get_first_line(root)


@jax.jit
def _compute_finiteness_and_checksum(state: Any) -> tuple[jax.Array, jax.Array]:
    """Returns whether `state` is finite, and a checksum, since Orbax does not detect bit flips."""
    arrays = jax.tree.leaves(state)
    bits = jnp.array([x.view(jnp.uint32).sum() for x in arrays])
    return jnp.array([jnp.isfinite(x).all() for x in arrays]).all(), bits.sum()


@contextlib.contextmanager
def _filter_orbax_logs() -> Iterator[None]:
    """Orbax's threads, and the tasks that they abandon, log each error that is also raised."""

    def is_relevant(record: standard_logging.LogRecord) -> bool:
        return record.name == "absl" and "orbax" not in Path(record.pathname).parts

    with contextlib.ExitStack() as stack:
        for logger in (logging.get_absl_logger(), standard_logging.getLogger("asyncio")):
            logger.addFilter(is_relevant)
            stack.callback(logger.removeFilter, is_relevant)
        yield


@contextlib.contextmanager
def _isolate_orbax() -> Iterator[None]:
    """Orbax makes meshes of its own, and after an error its abandoned coroutines raise others."""
    hook = sys.unraisablehook
    sys.unraisablehook = lambda x: hook(x) if x.exc_type is KeyboardInterrupt else None
    try:
        with jax.set_mesh(None), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            yield
    finally:
        sys.unraisablehook = hook
