"""The verb `evaluate`: any policy or PRM on any data."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zen_cot import sharding
from zen_cot.commands import solving
from zen_cot.config import check_dtype
from zen_cot.data import datasets, held_out, rows
from zen_cot.data.chain_rows import Record
from zen_cot.data.formats import FORMATS
from zen_cot.errors import InputError
from zen_cot.evaluation import prm_quality, results, solver
from zen_cot.evaluation.evaluator import Evaluator
from zen_cot.evaluation.results import ResultRecord
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.models import pretrained, provenance
from zen_cot.models.networks import Model
from zen_cot.pipeline import stage_directory
from zen_cot.runtime import hosts, storage
from zen_cot.runtime.storage import Source
from zen_cot.tasks.registry import TaskLike, load_task


def evaluate(
    data: str,
    model: Source | Model | None = None,
    prm: Source | Model | None = None,
    *,
    workdir: Source | None = None,
    split: str = "test",
    problems: int | None = None,
    shots: int = 0,
    prompt_template: str = "",
    task: TaskLike = "",
    threshold: float = 0.0,
    mesh: Mapping[str, int] | None = None,
    dtype: str = "auto",
    **decoding: Any,
) -> ResultRecord:
    """Evaluates `model` on the data's problems or, without one, `prm` on the data's step labels.

    `decoding` takes the fields of `solver.Decoding`. The returned row is added to `workdir`'s
    results.json, and the records are written beside it.
    """
    if split not in ("validation", "test") or shots < 0 or (problems is not None and problems < 1):
        raise InputError("split must be validation or test, problems 1 or more, shots 0 or more")
    check_dtype(dtype)
    if task == "" and model and str(data).partition(":")[0] not in (*FORMATS, "synthetic"):
        task = solving.find_format_task(model)
    task, settings = preload_task(task), solver.Decoding(**decoding)
    dataset_name, selected = datasets.load_evaluation_problems(
        data, split, problems, load_task(task)
    )
    source = prm if model is None else model
    if source is None:
        raise InputError("give a model, a PRM or both")
    model_name = "model" if isinstance(source, Model) else str(source)
    directory = None if workdir is None else storage.resolve_path(workdir)
    if directory:  # An unwritable directory fails before the evaluation.
        with stage_directory.lock_directory(directory):
            pass
    with sharding.use_mesh(mesh):
        if model is None:
            policy, prm = None, pretrained.load_prm(source)
        else:
            policy, prm = solving.load_policy_and_prm(model, prm, prompt_template)
        task = select_task(task, policy, data)
        keys = held_out.merge_keys(_get_training_keys(x, data) for x in (policy, prm) if x)
        if held_out.compute_trained_mask(selected, keys).any():
            selected, split = held_out.select_problems(data, split, problems, keys, task)
        else:
            split = datasets.get_reported_split(data, split)
        compute = {"dtype": dtype, "attention": "auto", "logit_tokens": 0}
        prm = prm and prm.with_compute(**compute)
        if policy:
            selected = datasets.filter_answered_problems(dataset_name, selected, task)
            excluded_keys = [problem.key for problem in selected]
            examples = datasets.load_dataset(data, excluded_keys, task=task) if shots else None
            evaluator = Evaluator(task, dataset_name, split, selected, settings, shots, examples)
            records = evaluator.compute_records(policy.with_compute(**compute), prm)
            row = evaluator.build_row(model_name, records)
        elif prm:
            records = prm_quality.score_labelled_chains(prm, selected)
            row = {"name": model_name, "dataset": dataset_name, "split": split}
            row |= prm_quality.summarize_records(records, threshold)
    return _save_evaluation(directory, row, records) if directory else row


def _save_evaluation(workdir: Path, row: ResultRecord, records: list[Record]) -> ResultRecord:
    """Writes `records`, adds `row` to results.json, and returns it with the records' path."""
    digest = stage_directory.compute_digest([row, records])
    row = row | {"records": f"{results.EVALUATIONS_PREFIX}{digest}.jsonl"}
    with stage_directory.lock_directory(workdir, wait=True):
        content = rows.format_jsonl(records)
        hosts.run_on_primary_host(storage.write_file, workdir / row["records"], content)
        hosts.run_on_primary_host(results.add_row, workdir, row)
    return row


def _get_training_keys(model: Model, data: Source) -> np.ndarray:
    if model.training_keys.size or not model.directory:
        return model.training_keys
    return held_out.recover_training_keys(provenance.read_stage_settings(model.directory), data)
