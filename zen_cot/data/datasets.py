"""Loads a data set: training problems by index, and evaluation problems as a list."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Protocol

import filelock
import numpy as np
from tqdm.auto import tqdm

from zen_cot.data import preparing, store
from zen_cot.data.generated import GeneratedDataset
from zen_cot.data.sources import Source, get_cache_directory
from zen_cot.data.splits import EVALUATION_SPLITS, SPLITS
from zen_cot.errors import InputError, warn_once
from zen_cot.runtime import storage
from zen_cot.tasks import calls, registry
from zen_cot.tasks.synthetic import generator
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

# Part of the cache key. Increment it whenever the same files would give different prepared data.
_READER_VERSION = 3
_FIELD_DESCRIPTIONS = {
    "answer": "a gold answer",
    "steps": "steps",
    "solution": "a sound, finished solution",
}


class Dataset(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def digest(self) -> str:
        """A hash of the training problems, independent of their files' paths."""

    def get_training_problems(self, required_field: str, /) -> Sequence[Problem]:
        """Returns the problems that have an `answer`, `steps`, or a `solution` to imitate."""

    def get_evaluation_problems(self, split: str, limit: int | None = None) -> list[Problem]:
        """Returns a deterministic pseudorandom sample of `split`."""

    def get_evaluation_keys(self) -> set[int]: ...


def load_dataset(
    source: storage.Source,
    exclude: Collection[int] = (),
    all_for_training: bool = False,
    task: Task | None = None,
) -> Dataset:
    """Files are prepared into a cache on first use. Training omits the keys in `exclude`."""
    if _is_generated(source):
        return _load_generated(str(source), task, exclude)
    parsed = Source.parse(source, task=task)
    is_prepared = parsed.is_prepared()
    directory = Path(parsed.path) if is_prepared else _prepare_in_cache(parsed, all_for_training)
    return PreparedDataset(parsed.name, directory, frozenset(exclude), task or Task())


def load_evaluation_problems(
    source: storage.Source, split: str, limit: int | None, task: Task | None = None
) -> tuple[str, list[Problem]]:
    """Returns a source's name and problems, without using the cache."""
    if _is_generated(source):
        return str(source), _load_generated(str(source), task).get_evaluation_problems(split, limit)
    parsed = Source.parse(source, task=task)
    return parsed.name, _sample_problems(preparing.read_evaluation_problems(parsed, split), limit)


def get_reported_split(source: storage.Source, split: str) -> str:
    """Returns `split`, or "train" if all rows of `source` are declared as training rows."""
    if _is_generated(source):
        return split
    parsed = Source.parse(source)
    return "train" if not parsed.is_prepared() and parsed.is_declared_training_data() else split


def load_problems(
    source: storage.Source, count: int, split: str = "validation", task: registry.TaskLike = ""
) -> list[Problem]:
    """Returns a deterministic sample of a source's problems, with their solutions."""
    if not isinstance(count, numbers.Integral | None):
        raise InputError(f"count must be an integer, not {type(count).__name__}")
    if split not in SPLITS:
        raise InputError(f"split={split!r} must be one of {', '.join(SPLITS)}")
    _, problems = load_evaluation_problems(source, split, count, registry.load_task(task))
    return problems


def read_evaluation_keys(source: storage.Source, task: Task | None = None) -> set[int]:
    if _is_generated(source):
        return set()
    return preparing.read_evaluation_keys(Source.parse(source, task=task))


def filter_answered_problems(
    name: str, problems: Sequence[Problem], task: Task | None = None
) -> list[Problem]:
    """Returns the problems that `task` can grade. `name` is their source's, for messages."""
    task = task or Task()
    gradable = [problem for problem in problems if calls.can_grade(task, problem)]
    if not gradable:
        raise InputError(f"{name} has no gold answers to evaluate against")
    if dropped_count := len(problems) - len(gradable):
        warn_once(f"Left out {dropped_count} problems of {name} with no gold answer.")
    return gradable


def _is_generated(source: storage.Source) -> bool:
    if not isinstance(source, str):
        return False
    return source == GeneratedDataset.name or source.partition(":")[0] == generator.Corpus.name


def _load_generated(source: str, task: Task | None, exclude: Collection[int] = ()) -> Dataset:
    if source == GeneratedDataset.name:
        return GeneratedDataset(task or Task(), frozenset(exclude))
    return generator.Corpus.parse(source)


def _prepare_in_cache(source: Source, all_for_training: bool) -> Path:
    key = f"{store.FORMAT_VERSION} {_READER_VERSION} {all_for_training} {source.compute_digest()}"
    directory = get_cache_directory() / hashlib.sha256(key.encode()).hexdigest()[:16]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            preparing.write_dataset([source], directory, all_for_training=all_for_training)
    return directory


def _sample_problems(problems: Sequence[Problem], limit: int | None) -> list[Problem]:
    """A key is a hash, so the order by key is pseudorandom."""
    return sorted(problems, key=lambda problem: problem.key)[:limit]


@dataclasses.dataclass(frozen=True)
class PreparedDataset:
    name: str
    directory: Path
    excluded_keys: frozenset[int]
    task: Task

    @property
    def digest(self) -> str:
        manifest = store.read_manifest(self.directory)
        weights = [source["weight"] for source in manifest["sources"]]
        parts = [manifest["digest"], weights, self._excluded_indices.tolist()]
        # Built-in tasks ignore extra columns, and stored runs have digests without them.
        if store.is_user_task(self.task) and "extra_columns_digest" in manifest:
            parts.append(manifest["extra_columns_digest"])
        return hashlib.sha256(repr(tuple(parts)).encode()).hexdigest()[:12]

    def get_evaluation_problems(self, split: str, limit: int | None = None) -> list[Problem]:
        if split not in store.read_manifest(self.directory)["counts"]:
            raise InputError(f"{self.name} has no {split} problems, and too few to hold any out")
        return _sample_problems(store.StoredSplit(self.directory, split), limit)

    def get_evaluation_keys(self) -> set[int]:
        source = Source("table", str(self.directory))
        return {problem.key for _, problem in preparing.read_problems(source, EVALUATION_SPLITS)}

    def get_training_problems(self, required_field: str) -> Sequence[Problem]:
        manifest = store.read_manifest(self.directory)
        if "train" not in manifest["counts"]:
            raise InputError(
                f"{self.name} has no training problems: all are for evaluation, or overlap it"
            )
        problems = store.StoredSplit(self.directory, "train")
        unusable_indices = self._find_unusable_indices(required_field)
        omitted_indices = np.union1d(self._excluded_indices, unusable_indices)
        weighted_subsets, start = [], 0
        for source in manifest["sources"]:
            index_range = range(start, start + source["train"])
            start = index_range.stop
            if subset := _Subset(problems, index_range, omitted_indices):
                weighted_subsets.append((subset, source["weight"] or len(subset)))

        description = _FIELD_DESCRIPTIONS[required_field]
        dropped_count = sum(source["dropped"] for source in manifest["sources"])
        for count, reason in (
            (len(self._excluded_indices) + dropped_count, "are evaluated on"),
            (len(unusable_indices), f"lack {description}"),
        ):
            if count:
                warn_once(f"Left out {count} training rows of {self.name} that {reason}.")
        if not weighted_subsets:
            raise InputError(f"{self.name} has no training problem left with {description}")
        return _Mixture(weighted_subsets)

    @functools.cached_property
    def _excluded_indices(self) -> np.ndarray:
        keys = np.array([*self.excluded_keys], np.uint64)
        return self._find_indices(lambda block: np.isin(block["key"], keys))

    @functools.cached_property
    def unsound_indices(self) -> np.ndarray:
        """Grades the solutions in each process, so that an edit to the task takes effect."""
        problems = store.StoredSplit(self.directory, "train")
        progress = tqdm(problems, desc=f"Grading {self.name}", mininterval=1, delay=2)
        is_sound = np.fromiter((store.is_sound(problem, self.task) for problem in progress), bool)
        return np.flatnonzero(~is_sound)

    def _find_unusable_indices(self, required_field: str) -> np.ndarray:
        if required_field == "answer" and not self.task.requires_gold_answer:
            return np.zeros(0, int)
        is_ungraded = store.read_manifest(self.directory).get("verbatim_answers")
        if required_field == "solution" and (is_ungraded or self.task.overrides("grade_answer")):
            return self.unsound_indices
        return self._find_indices(lambda block: ~block[required_field])

    def _find_indices(self, predicate: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """`predicate` maps a block of `store.INDEX_DTYPE` entries to a Boolean mask."""
        indices = [
            block_index * store.INDEX_BLOCK_SIZE + np.flatnonzero(predicate(block))
            for block_index, block in enumerate(store.read_index(self.directory))
        ]
        return np.concatenate([np.zeros(0, int), *indices])


class _Subset(Sequence[Problem]):
    """The problems in `index_range`, except those at the sorted `omitted_indices`."""

    def __init__(
        self, problems: Sequence[Problem], index_range: range, omitted_indices: np.ndarray
    ) -> None:
        self._problems, self._index_range = problems, index_range
        is_in_range = (index_range.start <= omitted_indices) & (omitted_indices < index_range.stop)
        offsets = omitted_indices[is_in_range] - index_range.start
        # For each omitted problem, the number of included problems before it.
        self._included_counts = offsets - np.arange(len(offsets))

    def __len__(self) -> int:
        return len(self._index_range) - len(self._included_counts)

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        skipped_count = int(np.searchsorted(self._included_counts, index, side="right"))
        return self._problems[self._index_range[index + skipped_count]]


class _Mixture(Sequence[Problem]):
    """Contains every problem, and repeats each subset until its size matches its weight."""

    def __init__(self, weighted_subsets: Sequence[tuple[_Subset, float]]) -> None:
        scale = max(len(subset) / weight for subset, weight in weighted_subsets)
        sizes = [math.floor(weight * scale + 0.5) for _, weight in weighted_subsets]
        self._subsets = [subset for subset, _ in weighted_subsets]
        self._offsets = [0, *itertools.accumulate(sizes)]

    def __len__(self) -> int:
        return self._offsets[-1]

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        index = range(len(self))[index]  # Checks the bounds, and resolves a negative index.
        subset_index = bisect.bisect_right(self._offsets, index) - 1
        subset = self._subsets[subset_index]
        return subset[(index - self._offsets[subset_index]) % len(subset)]
