"""Groups the rows of results.json into arms: one model at one setting, over its seeds."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zen_cot import user_code
from zen_cot.config import default_config, flatten_fields
from zen_cot.data.rows import read_rows
from zen_cot.errors import warn_once
from zen_cot.evaluation.rates import Rate, Record
from zen_cot.evaluation.results import ResultRecord, read_required_rows
from zen_cot.reporting import intervals
from zen_cot.runtime import storage

_SETTINGS = ("dataset", "split", "n", "temperature", "samples", "beam_width", "shots")
_VCOT_FIELDS = frozenset(default_config().vcot)
_DEFAULT_VALUES = dict(flatten_fields(default_config().to_dict()))


@dataclasses.dataclass(frozen=True)
class Arm:
    workdir: Path
    rows: list[ResultRecord]  # One for each seed.

    def __getitem__(self, field: str) -> Any:
        return self.rows[0].get(field)

    @property
    def study(self) -> str:
        return self["study"] or self["dataset"]

    @property
    def point(self) -> dict[str, Any]:
        return self["point"] or {}

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """The fields of its point, then the other config fields that its weights depend on."""
        path = self.records_paths[0].with_name("settings.json")
        stored = storage.read_json(path) if path.exists() else {}
        if self["reward"]:  # At gamma 0, settings.json omits it.
            stored["vcot.reward"] = self["reward"]
        fields = [x for x in stored if x in _DEFAULT_VALUES and x not in (*self.point, "seed")]
        return self.point | {field: stored[field] for field in fields}

    @property
    def is_outcome_only(self) -> bool:
        """At gamma 0, a built-in reward is the outcome. A user's reward need not be."""
        return self["gamma"] == 0 and not user_code.is_reference(self["reward"] or "")

    @property
    def records_paths(self) -> tuple[Path, ...]:
        return tuple(self.workdir / row["records"] for row in self.rows)

    @property
    def records_by_seed(self) -> list[list[Record]]:
        return [_read_records(path) for path in self.records_paths]

    def estimate_rate(self, rate: Rate, is_proportion: bool = True) -> intervals.Estimate | None:
        return intervals.estimate_rate(rate, self.records_by_seed, is_proportion)

    def get_varied_settings(self, arms: Sequence["Arm"]) -> dict[str, Any]:
        """Returns its values of the settings that differ between `arms`."""
        varied = {
            name: self[name]
            for name in _SETTINGS
            if not self["study"] and len({arm[name] for arm in arms}) > 1
        }
        return varied | {
            x: self.settings[x] for x in list_varied_fields(arms) if x in self.settings
        }

    def format_label(self, arms: Sequence["Arm"], omitted_field: str | None = None) -> str:
        """Returns the model's name, followed by the settings that differ between `arms`."""
        settings = self.get_varied_settings(arms).items()
        pairs = (f"{shorten_field(field)}={x}" for field, x in settings if field != omitted_field)
        return " ".join([self["name"], *pairs])


def list_varied_fields(arms: Sequence[Arm]) -> list[str]:
    """Returns the config fields that differ between `arms`, with those of their points first."""
    values_by_field: dict[str, set[str]] = {field: set() for arm in arms for field in arm.point}
    for arm in arms:
        for field, value in arm.settings.items():
            values_by_field.setdefault(field, set()).add(str(value))
    for arm, other in itertools.permutations(arms, 2):
        if arm["name"] == other["name"]:  # Without settings.json, the other's value is unknown.
            for field in arm.point.keys() - other.settings.keys():
                values_by_field[field].add("")
    return [field for field, values in values_by_field.items() if len(values) > 1]


def list_shared_overrides(arms: Sequence[Arm]) -> list[str]:
    """Returns `field=value` for each field that is the same in `arms`, and not at its default."""
    settings = {field: value for arm in arms for field, value in arm.settings.items()}
    varied_fields = list_varied_fields(arms)
    return [
        f"{field}={value}"
        for field, value in sorted(settings.items())
        if field not in varied_fields and value != _DEFAULT_VALUES.get(field)
    ]


def find_swept_field(arms: Sequence[Arm]) -> str | None:
    """Returns the first field that takes at least three numbers, and no other, in the VCoT arms."""
    for field in list_varied_fields(arms):
        values = [arm.settings.get(field) for arm in arms if arm["name"] == "vcot"]
        if all(type(value) in (int, float) for value in values) and len(set(values)) > 2:
            return field
    return None


def read_arms(workdir: Path) -> tuple[list[Arm], list[ResultRecord]]:
    """Returns the policies' arms, and the rows of PRMs that were evaluated without a policy."""
    rows = read_required_rows(workdir)
    groups: dict[str, list[ResultRecord]] = {}
    for row in rows:
        if "accuracy" in row and not (workdir / row["records"]).exists():
            warn_once(f"The report omits a row whose records are missing: {row['records']}")
        elif "accuracy" in row:
            key = [row.get(name) for name in ("study", "name", "point", *_SETTINGS)]
            # Only a sweep's rows are known to be one model under several seeds.
            groups.setdefault(repr([key, row.get("study") or row["records"]]), []).append(row)
    _read_records.cache_clear()
    # In seed order, since two arms are paired by seed.
    arms = [
        Arm(workdir, sorted(group, key=lambda row: row.get("seed", 0))) for group in groups.values()
    ]
    return arms, [row for row in rows if "f1" in row]


def shorten_field(field: str) -> str:
    """Removes the stage prefix, except where `scratchpad.steps` would read as `vcot.steps`."""
    stage, _, name = field.partition(".")
    is_unambiguous = stage == "scratchpad" and name.partition(".")[0] not in _VCOT_FIELDS
    if stage == "vcot":
        return name.removeprefix("optimizer.")
    return name if is_unambiguous else field


@functools.lru_cache(maxsize=16)
def _read_records(path: Path) -> list[Record]:
    return [dict(row) for row in read_rows(path)]
