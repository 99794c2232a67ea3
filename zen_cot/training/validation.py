"""Validation during training: its schedule, validation.jsonl, and the best model so far."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from zen_cot.runtime import hosts, storage
from zen_cot.training.metrics import MetricsLog
from zen_cot.training.update import Tree

_FILE_NAME = "validation.jsonl"
_BEST_RECORD_NAME = "validation.json"


class Validation(NamedTuple):
    interval: int
    # Returns rates, with `accuracy` among them, and `chains`. It takes each learner's weights.
    evaluate: Callable[[Mapping[str, Tree]], dict[str, Any]]
    save_model: Callable[[Mapping[str, Tree], Path], None]
    digest: str  # Of the problems and the decoding. Accuracies under two digests do not compare.


class Validator:
    def __init__(
        self,
        validation: Validation | None,
        directory: Path,
        first_step: int,
        total_steps: int,
        log: MetricsLog,
    ) -> None:
        """Discards what an interrupted run recorded after its last checkpoint."""
        self._validation, self._total_steps, self._log = validation, total_steps, log
        self._path, self._best_directory = directory / _FILE_NAME, directory / "best"
        self._new_directory = directory / "best.partial"
        hosts.run_on_primary_host(self._promote_new_model)
        if not first_step:
            hosts.run_on_primary_host(self._discard_earlier_run)
        self._records, self._best = hosts.gather_from_hosts(self._read_state)[0]
        self._records = [record for record in self._records if record["step"] <= first_step]

    def is_due(self, step: int) -> bool:
        if not self._validation or any(record["step"] == step for record in self._records):
            return False
        return step % self._validation.interval == 0 or step == self._total_steps

    def validate(self, step: int, params: Mapping[str, Tree]) -> None:
        assert self._validation
        record = {"step": step, **self._validation.evaluate(params)}
        is_comparable = self._best.get("digest") == self._validation.digest
        # Step 0 is the starting model, which is stored already.
        if step and (not is_comparable or record["accuracy"] >= self._best["accuracy"]):
            self._best = record | {"digest": self._validation.digest}
            self._validation.save_model(params, self._new_directory)
            path = self._new_directory / _BEST_RECORD_NAME
            hosts.run_on_primary_host(storage.write_json, path, self._best)
            hosts.run_on_primary_host(self._promote_new_model)
        self._records.append(record)
        content = "".join(json.dumps(record) + "\n" for record in self._records)
        hosts.run_on_primary_host(storage.write_file, self._path, content)
        self._log.write_validation(record)

    def _discard_earlier_run(self) -> None:
        """A run that saved no checkpoint may have had other settings."""
        self._path.unlink(missing_ok=True)
        if self._best_directory.exists():
            storage.move_entry(self._best_directory, self._path.with_name("best.outdated"))

    def _promote_new_model(self) -> None:
        """The record is written last, so the old best model goes only when the new one is whole."""
        if (self._new_directory / _BEST_RECORD_NAME).exists():
            storage.move_entry(self._new_directory, self._best_directory)

    def _read_state(self) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        best_path = self._best_directory / _BEST_RECORD_NAME
        best = storage.read_json(best_path) if best_path.exists() else {}
        return list(map(json.loads, lines)), best
