"""`prepare`: merges sources into one data set, and drops evaluation problems from training."""

import collections
import contextlib
import errno
import math
import numbers
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from zen_cot.data import store
from zen_cot.data.rows import to_list
from zen_cot.data.sources import Source
from zen_cot.data.splits import EVALUATION_SPLITS, SPLITS
from zen_cot.errors import InputError
from zen_cot.runtime import storage
from zen_cot.tasks import registry
from zen_cot.text.chains import Problem

# Each evaluation split that a source lacks gets one hash bucket of its training problems.
_BUCKET_COUNT = 16
_MAX_HELD_OUT_COUNT = 2000


def prepare(
    sources: storage.Source | Sequence[storage.Source],
    output: storage.Source,
    *,
    weights: Sequence[float] = (),
    columns: Mapping[str, str] | None = None,
    exclude: storage.Source | Sequence[storage.Source] = (),
    task: registry.TaskLike = "",
) -> dict[str, Any]:
    """Writes a TFDS data set to the new directory `output`, and returns its manifest.

    `weights` are the sources' proportions in training batches, by default their sizes. The
    evaluation problems of `sources` and `exclude` are dropped from training. A `task` with its own
    grader or extractor gets a table's answers verbatim.
    """
    if not isinstance(columns, Mapping | None):
        raise InputError(f"columns must be a dictionary, not {type(columns).__name__}")
    if storage.is_remote(output):
        raise InputError(f"output={output} must be a local directory")
    task = registry.load_task(task)
    parsed = [Source.parse(source, columns, task) for source in to_list(sources)]
    if not parsed:
        raise InputError("sources is empty")
    weights = to_list(weights)
    is_valid = all(isinstance(w, numbers.Real) and 0 < float(w) < math.inf for w in weights)
    if weights and (len(weights) != len(parsed) or not is_valid):
        raise InputError(f"give a weight above 0 for each of the {len(parsed)} sources")
    excluded_keys: set[int] = set()
    for source in to_list(exclude):
        excluded_keys |= read_evaluation_keys(Source.parse(source, task=task))
    return write_dataset(parsed, storage.resolve_path(output), weights, excluded_keys)


def write_dataset(
    sources: Sequence[Source],
    output: Path,
    weights: Sequence[float] = (),
    excluded_keys: Collection[int] = (),
    all_for_training: bool = False,
) -> dict[str, Any]:
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output} already exists: prepare into a new directory")
    assignments = [
        {} if all_for_training else _assign_held_out_splits(source) for source in sources
    ]
    held_out_keys = set(excluded_keys).union(*assignments)
    split_counts = [collections.Counter[str]() for _ in sources]

    def iter_problems() -> Iterator[tuple[str, Problem]]:
        for source, splits_by_key, counts in zip(sources, assignments, split_counts, strict=True):
            has_splits = all_for_training and _has_several_splits(source)
            for split, problem in tqdm(
                read_problems(source), desc=source.name, mininterval=1, delay=2
            ):
                if split == "train" or (all_for_training and not has_splits):
                    key = problem.key
                    default_split = "dropped" if key in held_out_keys else "train"
                    split = splits_by_key.get(key) or default_split
                counts[split] += 1
                if split != "dropped":
                    yield split, problem
            if not counts:
                raise InputError(f"{source.path} has no rows")

    verbatim_answers = any(source.task is not None for source in sources)
    with _create_directory_atomically(output) as directory:
        manifest = store.write_splits(directory, iter_problems(), verbatim_answers)
        manifest["sources"] = [
            {"name": source.name, "weight": weights[index] if weights else None}
            | {name: counts[name] for name in (*SPLITS, "dropped")}
            for index, (source, counts) in enumerate(zip(sources, split_counts, strict=True))
        ]
        storage.write_json(directory / store.MANIFEST_FILE, manifest)
    return manifest


@contextlib.contextmanager
def _create_directory_atomically(output: Path) -> Iterator[Path]:
    """Yields a temporary directory, which becomes `output` on success and is deleted otherwise."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", output.name, output.parent) as temporary:
            directory = Path(temporary, "data")
            directory.mkdir()
            yield directory
            directory.rename(output)
    except (OSError, RuntimeError) as error:
        # ArrayRecord reports a system error only as text in a RuntimeError.
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            if os.strerror(code) in str(error):
                raise OSError(code, os.strerror(code), str(output)) from error
        raise


def read_problems(
    source: Source, splits: Collection[str] = SPLITS
) -> Iterator[tuple[str, Problem]]:
    """Yields (split, problem) pairs from data files or a prepared directory."""
    if not source.is_prepared():
        return source.read(splits)
    counts = store.read_manifest(Path(source.path))["counts"]
    return (
        (split, problem)
        for split in SPLITS
        if split in splits and split in counts
        for problem in store.StoredSplit(Path(source.path), split)
    )


def read_evaluation_problems(source: Source, split: str = "test") -> list[Problem]:
    """Returns the problems of `split`, or all problems if `source` has only one split."""
    problems = [problem for _, problem in read_problems(source, [split])]
    if not problems:
        if _has_several_splits(source):
            splits_by_key = _assign_held_out_splits(source)
            candidates = (problem for _, problem in read_problems(source, ["train"]))
            problems = [x for x in candidates if splits_by_key.get(x.key) == split]
        else:
            problems = [problem for _, problem in read_problems(source)]
    if not problems:
        raise InputError(f"{source.path or source.name} has no {split} problems")
    return problems


def read_evaluation_keys(source: Source) -> set[int]:
    test_keys = {problem.key for problem in read_evaluation_problems(source)}
    return test_keys.union(_assign_held_out_splits(source))


def _has_several_splits(source: Source) -> bool:
    splits = (split for split, _ in read_problems(source))
    first_split = next(splits, None)
    return any(split != first_split for split in splits)


def _assign_held_out_splits(source: Source) -> dict[int, str | None]:
    """Maps each evaluation problem's key to its new split, or to None if the source gives one."""
    splits_by_key: dict[int, str | None] = {}
    splits_by_bucket = dict(enumerate(EVALUATION_SPLITS))
    capacity = dict.fromkeys(EVALUATION_SPLITS, _MAX_HELD_OUT_COUNT)
    for split, problem in read_problems(source, EVALUATION_SPLITS):
        splits_by_key[problem.key], capacity[split] = None, 0
    for _, problem in read_problems(source, ["train"]):
        if not any(capacity.values()):
            break
        key = problem.key
        split = splits_by_bucket.get(key % _BUCKET_COUNT, "")
        if capacity.get(split) and key not in splits_by_key:
            splits_by_key[key] = split
            capacity[split] -= 1
    return splits_by_key
