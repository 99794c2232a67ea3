"""The paper's analyses as tables. Each appears if the records have the fields that it needs."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from zen_cot.evaluation import rates
from zen_cot.evaluation.rates import RATES, Record
from zen_cot.evaluation.results import ResultRecord
from zen_cot.reporting.arms import Arm, find_swept_field, list_shared_overrides, shorten_field
from zen_cot.reporting.intervals import Estimate

_LENGTH_BINS = {"0-1": range(2), "2-3": range(2, 4), "4-5": range(4, 6), "6-7": range(6, 8)}
_LENGTH_BINS |= {"8-10": range(8, 11), "11+": range(11, 1 << 30)}
_SELECTION_RATES = {
    "majority vote": "majority_vote",
    "best of N": "best_of_n",
    "beam": "beam_search",
}
# Each with its ideal value. The summary omits the column if every arm has that value.
_DIAGNOSTIC_RATES = {
    "steps decided %": ("steps_decided", 1),
    "well formed %": ("well_formed", 1),
    "truncated %": ("truncated", 0),
    "grading time-outs %": ("grading_time_outs", 0),
}
FIELD_TABLE_COLUMNS = ("accuracy %", "verified accuracy %", "verified shortcuts %")


class TableRow(NamedTuple):
    label: str
    cells: dict[str, Any]  # An Estimate, a float or None, by column.
    fields: dict[str, Any]  # The settings that `label` names.


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    note: str
    rows: list[TableRow]
    footnote: str = ""
    column_field: str = ""  # The config field whose values are the columns, if any.

    @property
    def columns(self) -> list[str]:
        """The columns that have a value in at least one row."""
        names = dict.fromkeys(name for row in self.rows for name in row.cells)
        return [x for x in names if any(row.cells.get(x) is not None for row in self.rows)]

    @property
    def label_header(self) -> str:
        return shorten_field(self.column_field) if self.column_field else "model"

    def is_percentage(self, column: str) -> bool:
        return bool(self.column_field) or column.endswith("%")


def build_study_tables(study: str, arms: list[Arm]) -> list[Table]:
    """Returns the summary and each breakdown of at least two columns, with a row for each arm."""
    rows_by_title: dict[str, list[TableRow]] = {}
    for arm in arms:  # The outer loop, so that few arms' records are in memory at once.
        summary = _summarize_arm(arm, _find_baseline(arm, arms))
        label, fields = arm.format_label(arms), arm.get_varied_settings(arms)
        for title, cells in [("", summary), *_iter_breakdowns(arm)]:
            rows_by_title.setdefault(title, []).append(TableRow(label, cells, fields))
    note, overrides = _format_note(arms), ", ".join(list_shared_overrides(arms))
    footnote = overrides and f"Shared settings that differ from the defaults: {overrides}."
    summary_table = Table(study, note, rows_by_title.pop(""), footnote)
    for column, (_, ideal_value) in _DIAGNOSTIC_RATES.items():
        if all(x.value == ideal_value for row in summary_table.rows if (x := row.cells[column])):
            for row in summary_table.rows:
                del row.cells[column]
    breakdowns = [Table(f"{study}: {title}", note, rows) for title, rows in rows_by_title.items()]
    return [summary_table, *(table for table in breakdowns if len(table.columns) > 1)]


def build_field_table(summary: Table, arms: list[Arm]) -> Table | None:
    """Returns the summary's main rates, with a column for each value of the swept numeric field."""
    if not (field := find_swept_field(arms)):
        return None
    pairs = [pair for pair in zip(arms, summary.rows, strict=True) if pair[0]["name"] == "vcot"]
    columns = list(map(str, sorted({arm.settings[field] for arm, _ in pairs})))
    rows: dict[str, TableRow] = {}
    for (arm, summary_row), rate in itertools.product(pairs, FIELD_TABLE_COLUMNS):
        if estimate := summary_row.cells[rate]:
            label = f"{arm.format_label(arms, omitted_field=field)}: {rate}"
            fields = {name: x for name, x in summary_row.fields.items() if name != field}
            row = rows.setdefault(label, TableRow(label, dict.fromkeys(columns), fields))
            row.cells[str(arm.settings[field])] = estimate
    title = f"{summary.title}: by {shorten_field(field)}"
    return Table(title, summary.note, list(rows.values()), column_field=field)


def build_prm_tables(rows: Sequence[ResultRecord]) -> Iterator[Table]:
    labels = [f"{row['name']} on {row['dataset']} ({row['n']})" for row in rows]
    cells = [
        {
            "F1 %": row["f1"],
            "first error found %": row["first_error_found"],
            "clean passed %": row["clean_passed"],
            **{f"label {label} %": rate for label, rate in row["label_accuracy"].items()},
            "calibration error %": row["calibration_error"],
        }
        for row in rows
    ]
    if rows:
        note = "F1 is ProcessBench's; calibration is that of P(-1), in ten bins."
        yield Table("PRMs", note, [TableRow(*x, {}) for x in zip(labels, cells, strict=True)])


def _find_baseline(arm: Arm, arms: list[Arm]) -> Arm | None:
    """Returns the arm that `arm` is compared with, by the rule in `formats.LEGEND`."""

    def get_setting(other: Arm) -> dict[str, Any]:
        prefixes = ("vcot.", "prm.", "importance.")
        return {field: x for field, x in other.point.items() if not field.startswith(prefixes)}

    def count_shared_settings(other: Arm) -> int:
        return sum(other.settings.get(field) == value for field, value in arm.settings.items())

    peers = [other for other in arms if get_setting(other) == get_setting(arm)]
    controls = [other for other in peers if other.is_outcome_only]
    treatments = [x for x in peers if x["gamma"] is not None and not x.is_outcome_only]
    if controls and treatments:
        return max(controls, key=count_shared_settings) if arm in treatments else None
    return next((other for other in (peers[0], arms[0]) if other is not arm), None)


def _summarize_arm(arm: Arm, baseline: Arm | None) -> dict[str, Estimate | None]:
    def estimate_main_rates(source: Arm) -> list[Estimate | None]:
        return [
            source.estimate_rate(RATES["accuracy"]),
            _estimate_verified_accuracy(source),
            source.estimate_rate(RATES["shortcut_rate_verified"]),
        ]

    accuracy, verified, shortcuts = estimate_main_rates(arm)
    base_accuracy, base_verified, base_shortcuts = (
        estimate_main_rates(baseline) if baseline else [None] * 3
    )
    return {
        "accuracy %": accuracy,
        "gain %": accuracy and base_accuracy and accuracy.compute_difference(base_accuracy),
        "verified accuracy %": verified,
        "verified gain %": verified
        and base_verified
        and verified.compute_difference(base_verified),
        "verified shortcuts %": shortcuts,
        "fewer by %": shortcuts
        and base_shortcuts
        and shortcuts.compute_relative_reduction(base_shortcuts),
        "PRM shortcuts %": arm.estimate_rate(RATES["shortcut_rate_prm"]),
        "steps": arm.estimate_rate(RATES["mean_steps"], is_proportion=False),
        **{name: arm.estimate_rate(RATES[rate]) for name, (rate, _) in _DIAGNOSTIC_RATES.items()},
    }


def _estimate_verified_accuracy(arm: Arm) -> Estimate | None:
    """Returns None unless every seed has it: it is null without a verifier, and in older rows."""
    if any(row.get("verified_accuracy") is None for row in arm.rows):
        return None
    return arm.estimate_rate(RATES["verified_accuracy"])


def _iter_breakdowns(arm: Arm) -> Iterator[tuple[str, dict[str, Estimate | None]]]:
    def estimate_accuracy(field: str, predicate: Callable[[Any], bool]) -> Estimate | None:
        rate = RATES["accuracy"]
        return arm.estimate_rate(lambda r: rate(r) if r[field] and predicate(r[field]) else (0, 0))

    def estimate_efficiency(lengths: range) -> Estimate | None:
        def has_length(chain: Record) -> bool:
            return len(chain["steps"]) in lengths

        return arm.estimate_rate(rates.make_correct_per_gflop_rate(has_length), is_proportion=False)

    yield (
        "accuracy by steps required",
        {
            f"{name} %": estimate_accuracy("steps_required", lengths.__contains__)
            for name, lengths in _LENGTH_BINS.items()
        },
    )
    for field in ("subject", "level"):
        values = sorted({record[field] for record in arm.records_by_seed[0]} - {None})
        yield (
            f"accuracy by {field}",
            {f"{x} %": estimate_accuracy(field, functools.partial(operator.eq, x)) for x in values},
        )
    yield (
        "right answers per GFLOP by chain length",
        {name: estimate_efficiency(lengths) for name, lengths in _LENGTH_BINS.items()},
    )
    sample_counts = [1, *rates.list_k_values(arm["samples"])]
    yield (
        "accuracy by sampling method",
        {f"pass@{k} %": arm.estimate_rate(rates.make_pass_at_k_rate(k)) for k in sample_counts}
        | {f"{name} %": arm.estimate_rate(RATES[rate]) for name, rate in _SELECTION_RATES.items()},
    )


def _format_note(arms: list[Arm]) -> str:
    def join_distinct(values: list[Any]) -> str:
        return " or ".join(dict.fromkeys(map(str, values)))

    dataset, problem_count, split, temperature = (
        join_distinct([arm[field] for arm in arms])
        for field in ("dataset", "n", "split", "temperature")
    )
    seed_counts = [len(arm.rows) for arm in arms]
    seeds = f"{join_distinct(seed_counts)} seeds. Intervals are over problems and seeds"
    if max(seed_counts) == 1:
        seeds = "one seed. Intervals are over problems only"
    elif min(seed_counts) == 1:
        seeds += ", or over problems only in a row with one seed"
    return f"{dataset}: {problem_count} {split} problems, temperature {temperature}, {seeds}."
