"""Reads and writes `results.json`, to which runs, sweeps and evaluations add rows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zen_cot.errors import InputError
from zen_cot.runtime import storage

ResultRecord = dict[str, Any]

EVALUATIONS_PREFIX = "evaluations/"  # Of the paths of the records that `evaluate` writes.


def replace_run_rows(workdir: Path, rows: Sequence[ResultRecord]) -> None:
    """Keeps the rows that `sweep` and `evaluate` added."""
    kept_rows = [
        row
        for row in read_rows(workdir)
        if "study" in row or row.get("records", "").startswith(EVALUATIONS_PREFIX)
    ]
    _write_rows(workdir, [*rows, *kept_rows])


def merge_sweep_rows(workdir: Path, rows: Sequence[ResultRecord]) -> None:
    """Keeps every stored row but those of the same study, model, point and seed."""

    def get_key(row: ResultRecord) -> object:
        return [row.get(field) for field in ("study", "name", "point", "seed")]

    keys, stored = list(map(get_key, rows)), read_rows(workdir)
    replaced_indices = (index for index, row in enumerate(stored) if get_key(row) in keys)
    insert_index = next(replaced_indices, len(stored))
    later_rows = [row for row in stored[insert_index:] if get_key(row) not in keys]
    _write_rows(workdir, [*stored[:insert_index], *rows, *later_rows])


def add_row(workdir: Path, row: ResultRecord) -> None:
    kept_rows = [other for other in read_rows(workdir) if other.get("records") != row["records"]]
    _write_rows(workdir, [*kept_rows, row])


def read_required_rows(workdir: Path) -> list[ResultRecord]:
    path = workdir / "results.json"
    if not path.exists():
        raise InputError(f"{workdir} has no results.json: run, sweep or evaluate first")
    if not isinstance(rows := storage.read_json(path).get("rows"), list):
        raise InputError(f"{path} is not a results file")
    return rows


def read_rows(workdir: Path) -> list[ResultRecord]:
    return read_required_rows(workdir) if (workdir / "results.json").exists() else []


def _write_rows(workdir: Path, rows: Sequence[ResultRecord]) -> None:
    storage.write_json(workdir / "results.json", {"rows": rows})
