"""The one training loop."""

import collections
import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
from tqdm.auto import tqdm

from zen_cot.errors import Stopped, UserCodeError
from zen_cot.packing import Pack
from zen_cot.runtime import hosts, memory
from zen_cot.training import checkpoints, health, update
from zen_cot.training.metrics import MetricsLog
from zen_cot.training.update import Learner, Metrics, State, Tree
from zen_cot.training.validation import Validation, Validator


class Batch(NamedTuple):
    packs: dict[str, list[Pack]]  # For each learner.
    metrics: Metrics
    # Returns further metrics. It runs on the host while the device computes gradients.
    compute_metrics: Callable[[], Metrics] = dict


class Stage(Protocol):
    learners: dict[str, Learner]
    headline: str  # The metric that the progress bar shows.

    def make_batch(self, step: int, params: Mapping[str, Tree]) -> Batch:
        """Must depend on its arguments and the seed only, so that a resumed run is exact."""

    def check_history(self, history: health.History) -> None:
        """Raises TrainingError if the metrics so far show that the stage has failed."""


def take_steps(
    stage: Stage, states: dict[str, State], steps: range
) -> Iterator[tuple[int, list[Metrics]]]:
    """Advances `states` in place. Yields the step count, and metrics that may not be ready yet."""
    updates = {name: update.Update(stage.learners[name], states[name]) for name in states}
    for step in steps:
        with memory.trim_heap_after_compilations():
            metric_parts = _take_step(stage, states, updates, step)
        yield step + 1, metric_parts


def _take_step(
    stage: Stage, states: dict[str, State], updates: Mapping[str, update.Update], step: int
) -> list[Metrics]:
    batch = stage.make_batch(step, _get_params(stage, states))
    compute_metrics, metric_parts = functools.cache(batch.compute_metrics), []
    for name, packs in batch.packs.items():
        learner, stacks = stage.learners[name], update.stack_microbatches(packs)
        for _ in range(count := learner.updates_per_batch):
            states[name], parts = updates[name](
                states[name], learner.frozen, stacks, compute_metrics
            )
            metric_parts += [
                {f"{name}/{key}": x / count if count > 1 else x for key, x in part.items()}
                for part in parts
            ]
    return [compute_metrics() | batch.metrics, *metric_parts]


def run_training(
    stage: Stage,
    total_steps: int,
    directory: Path,
    checkpoint_seconds: float,
    validation: Validation | None = None,
    wandb_settings: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Tree], health.History]:
    """Trains from the newest checkpoint in `directory`. Returns the weights and the metrics.

    Training continues while a checkpoint is written. Ctrl-C, or SIGTERM on any host, saves at the
    end of the step and raises `Stopped`. An exception in a user's task or reward saves the steps
    before it.
    """
    with contextlib.ExitStack() as stack:
        checkpointer = stack.enter_context(checkpoints.open_checkpoints(directory / "checkpoints"))
        states = {name: update.init_state(learner) for name, learner in stage.learners.items()}
        first_step, states = checkpoints.restore_checkpoint(checkpointer, states)
        log = stack.enter_context(MetricsLog(directory, first_step, wandb_settings))
        bar = tqdm(desc=directory.name, initial=first_step, total=total_steps, mininterval=1)
        monitor = _Monitor(stage, log, stack.enter_context(bar))
        validator = Validator(validation, directory, first_step, total_steps, log)
        signals = stack.enter_context(_catch_signals())
        step = saved_step = first_step
        deadline = time.monotonic() + checkpoint_seconds

        def poll_hosts() -> tuple[int, bool]:
            """Returns the signal that any host has received, and whether a checkpoint is due."""
            if checkpoints.is_preempted(checkpointer, step):
                signals.append(signal.SIGTERM)
            own = max(signals, default=0), time.monotonic() >= deadline
            numbers, is_due = zip(*hosts.gather_from_hosts(lambda: own), strict=True)
            return max(numbers), any(is_due)

        def save_checkpoint() -> None:
            monitor.process_pending()  # So that no checkpoint holds a step that failed a check.
            hosts.run_on_primary_host(log.upload)  # Fails if the run has lost a bucket's lock.
            checkpoints.save_checkpoint(checkpointer, step, states)

        try:
            if validator.is_due(step):
                validator.validate(step, _get_params(stage, states))
            for step, metric_parts in take_steps(stage, states, range(first_step, total_steps)):
                # Metrics are read a step late, so the host prepares a batch while the device works.
                monitor.process_pending()
                monitor.pending = metric_parts
                if validator.is_due(step):
                    monitor.process_pending()
                    validator.validate(step, _get_params(stage, states))
                signal_number, is_due = poll_hosts()
                if signal_number or is_due or step == total_steps:
                    save_checkpoint()
                    saved_step, deadline = step, time.monotonic() + checkpoint_seconds
                    if signal_number or step == total_steps:
                        checkpoints.wait_for_save(checkpointer)
                        if signal_number := poll_hosts()[0]:
                            raise Stopped(step, signal_number)
        except UserCodeError:
            if step > saved_step:
                save_checkpoint()
            checkpoints.wait_for_save(checkpointer)
            raise
    return _get_params(stage, states), monitor.history


class _Monitor:
    """Logs each step's metrics, and runs the health checks on them."""

    def __init__(self, stage: Stage, log: MetricsLog, bar: tqdm) -> None:
        self._stage, self._log, self._bar = stage, log, bar
        self.history = hosts.gather_from_hosts(log.read_history)[0]
        self.pending: list[Metrics] | None = None

    def process_pending(self) -> None:
        if self.pending is None:
            return
        metrics = health.drop_non_finite(_sum_parts(self.pending), self.history, self._bar.total)
        self.pending = None
        self.history.append(metrics)
        seconds = self._bar.format_dict["elapsed"]
        self._log.write_metrics(len(self.history), {**metrics, "seconds": seconds})
        health.check_update_size(self.history)
        self._stage.check_history(self.history)
        name = self._stage.headline
        self._bar.set_postfix({name: f"{metrics.get(name, math.nan):.3f}"}, refresh=False)
        self._bar.update()


def _get_params(stage: Stage, states: Mapping[str, State]) -> dict[str, Tree]:
    return {
        name: update.merge_params(state.params, stage.learners[name].frozen)
        for name, state in states.items()
    }


@contextlib.contextmanager
def _catch_signals() -> Iterator[list[int]]:
    """Yields a list of the signals received. A second Ctrl-C raises KeyboardInterrupt at once."""
    received: list[int] = []

    def handle_signal(number: int, _: object) -> None:
        if number == signal.SIGINT and received:
            raise KeyboardInterrupt
        received.append(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(number, handle_signal) or signal.SIG_DFL
                stack.callback(signal.signal, number, previous_handler)
        yield received


def _sum_parts(parts: list[Metrics]) -> dict[str, float]:
    totals: dict[str, float] = collections.defaultdict(float)
    for part in jax.device_get(parts):
        for name, value in part.items():
            totals[name] += float(value)
    return totals
