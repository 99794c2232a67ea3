"""Writes metrics as JSON Lines, for TensorBoard and to Weights & Biases, on the primary host."""

import contextlib
import json
import sys
import tempfile
import textwrap
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zen_cot.runtime import hosts, storage
from zen_cot.training import wandb_log

# For one type annotation, tensorboardX imports PyTorch if it is installed: 3 s and 0.5 GiB.
_torch = sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
try:
    from tensorboardX import summary
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event
finally:
    if _torch is None:
        del sys.modules["torch"]

_FILE_NAME = "metrics.jsonl"


class MetricsLog(contextlib.ExitStack):
    def __init__(
        self, directory: Path, first_step: int, wandb_settings: Mapping[str, Any] | None = None
    ) -> None:
        """Discards what an interrupted run logged after its last checkpoint."""
        super().__init__()
        self._directory = self._local_directory = directory
        self._wandb_run: Any = None
        if hosts.is_primary_host():
            self._open_files(first_step)
        if wandb_settings:
            hosts.run_on_primary_host(self._start_wandb, wandb_settings)

    def read_history(self) -> list[dict[str, float]]:
        """Returns the metrics of the completed steps; on the other hosts, none."""
        if not hosts.is_primary_host():
            return []
        self._file.seek(0)
        return [json.loads(line) for line in self._file]

    def write_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if hosts.is_primary_host():
            self._file.write(json.dumps({"step": step, **metrics}).encode() + b"\n")
            self._file.flush()
            self._write_scalars(step, metrics)

    def write_validation(self, record: Mapping[str, Any]) -> None:
        if not hosts.is_primary_host():
            return
        step, chains = record["step"], record["chains"]
        rates = {name: x for name, x in record.items() if isinstance(x, float)}
        self._write_scalars(step, {f"validation/{name}": x for name, x in rates.items()})
        for index, chain in enumerate(chains):
            # TensorBoard renders Markdown, in which an indented block stays plain text.
            text = textwrap.indent(f"{chain['problem']}\n\n{chain['output']}", "    ")
            self._write_event(step, summary=summary.text(f"validation/chain_{index}", text))
        if self._wandb_run and chains:
            wandb_log.write_chains(self._wandb_run, step, chains)

    def upload(self) -> None:
        if self._local_directory != self._directory:
            local = self._local_directory
            for file in [local / _FILE_NAME, *local.glob("tensorboard/*")]:
                storage.write_file(self._directory / file.relative_to(local), file.read_bytes())

    def _open_files(self, first_step: int) -> None:
        if storage.is_remote(self._directory):  # A bucket has no appends, so it gets copies.
            self._local_directory = Path(self.enter_context(tempfile.TemporaryDirectory()))
            for file in self._directory.glob(_FILE_NAME):
                (self._local_directory / _FILE_NAME).write_bytes(file.read_bytes())
        self._file = (self._local_directory / _FILE_NAME).open("a+b")
        self.callback(_close_file, self._file)
        self._file.seek(0)
        self._file.truncate(sum(map(len, self._file.read().splitlines(True)[:first_step])))
        # Not SummaryWriter, whose thread dies on a full disk and blocks its callers.
        (self._local_directory / "tensorboard").mkdir(exist_ok=True)
        self._event_writer = EventsWriter(str(self._local_directory / "tensorboard/events"))
        self.callback(_close_file, self._event_writer)
        self._write_event(first_step + 1, session_log={"status": "START"})

    def _start_wandb(self, settings: Mapping[str, Any]) -> None:
        self._wandb_run = self.enter_context(wandb_log.start_run(self._directory, settings))

    def _write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        self._write_event(step, summary={"value": values})
        if self._wandb_run:
            self._wandb_run.log({"step": step, **scalars})

    def _write_event(self, step: int, **content: Any) -> None:
        self._event_writer.write_event(Event(wall_time=time.time(), step=step, **content))
        self._event_writer.flush()


def _close_file(file: Any) -> None:
    with contextlib.suppress(OSError):  # Every write is flushed, so the error has been raised.
        file.close()
