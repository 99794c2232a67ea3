"""The verb `sweep`: a run for each point and seed, with shared stages trained once."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import logging
from ml_collections import ConfigDict
from tqdm.auto import tqdm

from zen_cot.config import check_config, default_config, grid, with_overrides
from zen_cot.errors import InputError, TrainingError
from zen_cot.evaluation import results
from zen_cot.evaluation.results import ResultRecord
from zen_cot.models import saving
from zen_cot.pipeline import running, stage_directory
from zen_cot.pipeline.experiment import Experiment
from zen_cot.reporting.writing import report
from zen_cot.runtime import hosts, storage
from zen_cot.runtime.storage import Source


class _Run(NamedTuple):
    study: str
    fields: list[str]  # The config fields that its point sets.
    experiment: Experiment


def sweep(
    config: ConfigDict,
    workdir: Source,
    vary: Mapping[str, Sequence[Any]] | None = None,
    shard: tuple[int, int] = (0, 1),
    add: Mapping[str, Sequence[Any]] | None = None,
) -> list[ResultRecord]:
    """Runs or resumes `config.sweep`, and returns the rows of the points that are finished.

    `vary` replaces its studies with every combination of these fields' values. `add` gives
    further values for fields that the studies vary. With `shard` as (i, n), this process runs the
    i-th of n parts, counted from 0.
    """
    check_config(config, like=default_config())
    workdir = storage.resolve_path(workdir)
    studies = (("sweep", grid(vary)),) if vary else config.sweep.studies
    for field, values in (add or {}).items():
        studies = _add_field_values(studies, field, values)
    seeds = list(dict.fromkeys(config.sweep.seeds))
    if not 0 <= shard[0] < shard[1]:
        raise InputError(
            f"shard={shard[0]}/{shard[1]}: the index must be from 0 to the count minus 1"
        )
    if not seeds or not any(points for _, points, *_ in studies):
        raise InputError(
            "nothing to sweep: the config needs sweep.seeds, and sweep.studies or --vary"
        )
    if any("seed" in point for _, points, *_ in studies for point in points):
        raise InputError("seeds are given in sweep.seeds, not in a point")
    # Ordered by seed, so that a shard needs few of the shared stages.
    runs = [
        _Run(
            study,
            list(point),
            Experiment(_make_point_config(config, point, seed), workdir, shared=True),
        )
        for seed in seeds
        for study, points, *seed_limit in studies
        if seed in seeds[: min(seed_limit, default=None)]
        for point in points
    ]
    for _, _, experiment in runs:
        if experiment.config.seed == seeds[0]:
            with experiment.use_mesh():
                running.check_experiment(experiment)

    start, stop = (len(runs) * part // shard[1] for part in (shard[0], shard[0] + 1))
    failures = _train_points(runs[start:stop])
    with stage_directory.lock_directory(workdir, wait=True):
        names = {study: _choose_study_name(study, config, workdir, runs) for study, *_ in studies}
        rows = _collect_rows([run for run in runs if _is_finished(run.experiment)])
        rows = [row | {"study": names[row["study"]]} for row in rows]
        hosts.run_on_primary_host(results.merge_sweep_rows, workdir, rows)
        if rows:
            hosts.run_on_primary_host(report, workdir)
    if failures:
        raise TrainingError(
            f"{len(failures)} point(s) failed, and {workdir / 'results.json'} has the "
            f"{len(rows)} rows of the others. {failures[0]}"
        )
    return rows


def _add_field_values(studies: Sequence[Any], field: str, values: Sequence[Any]) -> Any:
    """In each study that varies `field`, adds `values` at every setting of the other fields."""

    def is_varied(points: Sequence[Mapping[str, Any]]) -> bool:
        return len({point.get(field) for point in points}) > 1

    if not any(is_varied(points) for _, points, *_ in studies):
        raise InputError(f"add: no study of this sweep varies {field}")
    extended_studies = []
    for study, points, *seed_limit in studies:
        added = [{**point, field: value} for point in points for value in values]
        distinct = {repr(point): point for point in [*points, *added]}.values()
        extended_studies.append(
            (study, list(distinct) if is_varied(points) else points, *seed_limit)
        )
    return extended_studies


def _train_points(runs: Sequence[_Run]) -> list[str]:
    """Returns a message for each point that failed. One that diverges does not stop the others."""
    failures: list[str] = []
    failed_directories: set[Path] = set()
    for _, fields, experiment in tqdm(runs, "points"):
        config = experiment.config
        directories = [experiment.get_directory(stage) for stage in experiment.stages]
        if _is_finished(experiment) or failed_directories.intersection(directories):
            continue
        try:
            running.train_and_evaluate(experiment)
        except TrainingError as error:
            point = ", ".join(f"{name}={config[name]}" for name in (*fields, "seed"))
            failures.append(f"At {point}: {error}")
            logging.warning("%s", failures[-1])
            unfinished = [path for path in directories if not saving.is_saved(path / "model")]
            failed_directories.update(unfinished[:1])
    return failures


def _choose_study_name(study: str, config: ConfigDict, workdir: Path, runs: Sequence[_Run]) -> str:
    """Returns `study`, or `study (2)`... if results.json has rows of it from another config.

    Rows of one name share a table, where they may differ only by their points and seeds.
    """
    stored_rows = results.read_rows(workdir)
    known_paths = {path for run in runs for path in _list_records_paths(run.experiment)}

    def is_from_config(row: ResultRecord) -> bool:
        if (path := workdir / row["records"]) in known_paths:
            return True
        try:
            experiment = Experiment(
                _make_point_config(config, row["point"], row["seed"]), workdir, shared=True
            )
            return path in _list_records_paths(experiment)
        except InputError:  # The point's data or code is missing, so the config cannot be compared.
            return False

    names = itertools.chain([study], (f"{study} ({number})" for number in itertools.count(2)))
    return next(
        name
        for name in names
        if all(is_from_config(row) for row in stored_rows if row.get("study") == name)
    )


def _collect_rows(runs: Sequence[_Run]) -> list[ResultRecord]:
    """Returns a row for each policy. Points that differ only in `vcot.*` share the pre-RL row."""
    rows: dict[tuple[Any, ...], ResultRecord] = {}
    for study, fields, experiment in runs:
        for stage in experiment.policies:
            point_fields = [
                name for name in fields if stage == "vcot" or not name.startswith("vcot.")
            ]
            point = {name: experiment.config[name] for name in point_fields}
            seed = experiment.get_stage_config(stage).seed
            if (key := (study, stage, repr(point), seed)) not in rows:
                rows[key] = {
                    "study": study,
                    "point": point,
                    **running.evaluate_stage(experiment, stage),
                }
    return list(rows.values())


def _make_point_config(config: ConfigDict, point: Mapping[str, Any], seed: int) -> ConfigDict:
    return with_overrides(config, {**point, "seed": seed})


def _list_records_paths(experiment: Experiment) -> list[Path]:
    return [running.get_records_path(experiment, stage) for stage in experiment.policies]


def _is_finished(experiment: Experiment) -> bool:
    """Returns the primary host's result, since another shard may finish the point at any time."""
    paths = _list_records_paths(experiment)
    return hosts.gather_from_hosts(lambda: all(path.exists() for path in paths))[0]
