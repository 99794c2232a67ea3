"""Excludes a model's training problems from its evaluation."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from zen_cot.data import datasets, store
from zen_cot.errors import InputError, warn_once
from zen_cot.runtime import storage
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem


def read_training_keys(dataset: datasets.Dataset) -> np.ndarray:
    """Returns the keys of the training split. Generated splits never overlap, and need none."""
    if not isinstance(dataset, datasets.PreparedDataset):
        return merge_keys([])
    keys = merge_keys(block["key"] for block in store.read_index(dataset.directory))
    return np.setdiff1d(keys, np.array([*dataset.excluded_keys], np.uint64))


def merge_keys(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.zeros(0, np.uint64), *arrays]))


def recover_training_keys(stage_settings: Mapping[str, Any], source: storage.Source) -> np.ndarray:
    """For a stage of format 1, which saved no keys: reads them from the data that it names.

    `source`, the data to evaluate on, counts too if it has the content that the stage trained on.
    """
    if stage_settings.get("format_version") != 1 or "training_data" not in stage_settings:
        return merge_keys([])
    config, training_datasets = stage_settings["config"], []
    with contextlib.suppress(InputError):  # The files may have moved.
        training_datasets.append(datasets.load_dataset(config["data"]["source"]))
    if config["prm"]["data"] and "prm_data" in stage_settings:
        with contextlib.suppress(InputError):
            training_datasets.append(
                datasets.load_dataset(config["prm"]["data"], all_for_training=True)
            )
    with contextlib.suppress(InputError):  # Format 1 predates the sources that need a task.
        candidate = datasets.load_dataset(source)
        if candidate.digest == stage_settings["training_data"]:
            training_datasets.append(candidate)
    return merge_keys(map(read_training_keys, training_datasets))


def select_problems(
    source: storage.Source,
    split: str,
    limit: int | None,
    training_keys: np.ndarray,
    task: Task | None = None,
) -> tuple[list[Problem], str]:
    """Returns the problems that lack `training_keys`, and the split to report for them."""
    name, problems = datasets.load_evaluation_problems(source, split, None, task)
    # A majority means that this is the training source, so use only its held-out `split`.
    if compute_trained_mask(problems, training_keys).mean() > 0.5:
        problems = datasets.load_dataset(source, task=task).get_evaluation_problems(split)
    else:
        split = datasets.get_reported_split(source, split)
    return drop_trained_problems(name, problems, training_keys)[:limit], split


def drop_trained_problems(
    name: str, problems: Sequence[Problem], training_keys: np.ndarray
) -> list[Problem]:
    is_trained = compute_trained_mask(problems, training_keys)
    if is_trained.all():
        raise InputError(f"the model was trained on all {len(problems)} problems of {name}")
    if is_trained.any():
        warn_once(f"Left out {is_trained.sum()} problems of {name} that the model was trained on.")
    return [problem for problem, trained in zip(problems, is_trained, strict=True) if not trained]


def compute_trained_mask(problems: Sequence[Problem], training_keys: np.ndarray) -> np.ndarray:
    return np.isin(np.array([problem.key for problem in problems], np.uint64), training_keys)
