"""Writes and reads a prepared directory: a TFDS data set in ArrayRecord files, and an index."""

import collections
import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zen_cot.errors import InputError
from zen_cot.runtime import storage
from zen_cot.tasks import calls, registry
from zen_cot.tasks.math import grader
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Alternative, Chain, Problem, split_accepted_answers

FORMAT_VERSION = 1
MANIFEST_FILE = "zen_cot.json"
# One entry per training problem, so that a run can filter problems without decoding them.
INDEX_DTYPE = np.dtype([("key", "<u8"), ("answer", "?"), ("steps", "?"), ("solution", "?")])
INDEX_BLOCK_SIZE = 1 << 20

_INDEX_FILE = "train.index"
_SHARD_SIZE = 100_000
_WRITE_BATCH_SIZE = 512
_TEXT_FEATURES = ("problem", "answer", "prediction", "subject")


def write_splits(
    directory: Path, problems: Iterable[tuple[str, Problem]], verbatim_answers: bool
) -> dict[str, Any]:
    """Writes (split, problem) pairs. Returns the counts, and digests of the training split.

    With `verbatim_answers`, the index marks no solution as sound: the task grades them on loading.
    """
    writer, counts = _create_writer(directory), collections.Counter[str]()
    digest, extra_columns_digest = hashlib.sha256(), hashlib.sha256()
    with (directory / _INDEX_FILE).open("wb") as index_file:
        # The writer saves its metadata on every call, so write in batches.
        for batch in itertools.batched(problems, _WRITE_BATCH_SIZE):
            examples = collections.defaultdict(list)
            for split, problem in batch:
                examples[split].append(_encode_problem(problem))
            writer.initialize_splits(list(examples), fail_if_exists=False)
            writer.add_examples(examples)
            counts.update(split for split, _ in batch)
            training_problems = [problem for split, problem in batch if split == "train"]
            for problem in training_problems:
                digest.update(ascii(problem).encode())
                sorted_json = json.dumps(problem.extra_columns, sort_keys=True)
                extra_columns_digest.update(sorted_json.encode())
            index_file.write(_build_index(training_problems, verbatim_answers).tobytes())
    writer.close_all()
    return {
        "format_version": FORMAT_VERSION,
        "counts": dict(counts),
        "digest": digest.hexdigest(),
        "extra_columns_digest": extra_columns_digest.hexdigest(),
        "verbatim_answers": verbatim_answers,
    }


def read_manifest(directory: Path) -> dict[str, Any]:
    manifest = storage.read_json(directory / MANIFEST_FILE)
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(f"{directory} was prepared by a later version of zen_cot")
    return manifest


def read_index(directory: Path) -> Iterator[np.ndarray]:
    with (directory / _INDEX_FILE).open("rb") as file:
        while (block := np.fromfile(file, INDEX_DTYPE, INDEX_BLOCK_SIZE)).size:
            yield block


def is_user_task(task: Task) -> bool:
    return type(task) not in (Task, *registry.TASKS.values())


def is_sound(problem: Problem, task: Task) -> bool:
    """Returns whether the solution is finished, has no -1 label, and ends in a correct answer."""
    prediction = problem.solution.answer
    if not (problem.solution.steps and prediction) or -1 in problem.labels:
        return False
    if not calls.can_grade(task, problem):
        return True
    if task.overrides("grade_answer"):
        return calls.grade_answers(task, [(problem, prediction)])[0].correct
    accepted_answers = split_accepted_answers(problem.answer)
    if prediction in accepted_answers:
        return True
    grades = grader.grade_answers((prediction, gold) for gold in accepted_answers)
    return any(grade.correct for grade in grades)


@dataclasses.dataclass
class StoredSplit(Sequence[Problem]):
    directory: Path
    name: str

    def __post_init__(self) -> None:
        import tensorflow_datasets as tfds

        self._examples = tfds.builder_from_directory(self.directory).as_data_source(split=self.name)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Problem:  # type: ignore[override]
        index = range(len(self))[index]  # Checks the bounds, and resolves a negative index.
        return _decode_problem(self._examples[index])


def _create_writer(directory: Path) -> Any:
    import tensorflow_datasets as tfds  # Slow to import.

    text, sequence = tfds.features.Text(), tfds.features.Sequence
    features = {
        **dict.fromkeys(_TEXT_FEATURES, text),
        **dict.fromkeys(("level", "steps_required"), np.int64),
        **dict.fromkeys(("steps", "alternative_steps"), sequence(text)),
        "labels": sequence(np.float32),  # NaN is unlabelled.
        **dict.fromkeys(("alternative_after", "alternative_labels"), sequence(np.int64)),
        "extra_columns": text,  # A JSON object.
    }
    identity = tfds.core.DatasetIdentity("zen_cot", tfds.core.Version("1.0.0"), str(directory), "")
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    return tfds.core.SequentialWriter(info, _SHARD_SIZE, file_format="array_record")


def _build_index(problems: Sequence[Problem], verbatim_answers: bool) -> np.ndarray:
    entries = []
    for problem in problems:
        has_solution = not verbatim_answers and is_sound(problem, Task())
        has_steps = bool(problem.solution.steps)
        entries.append((problem.key, bool(problem.answer), has_steps, has_solution))
    return np.array(entries, INDEX_DTYPE)


def _encode_problem(problem: Problem) -> dict[str, Any]:
    texts = (problem.text, problem.answer, problem.solution.answer or "", problem.subject)
    return {
        **dict(zip(_TEXT_FEATURES, texts, strict=True)),
        "level": problem.level,
        "steps_required": problem.steps_required,
        "steps": list(problem.solution.steps),
        "labels": np.array(problem.labels, np.float32),
        "alternative_after": [alternative.after for alternative in problem.alternatives],
        "alternative_steps": [alternative.step for alternative in problem.alternatives],
        "alternative_labels": [alternative.label for alternative in problem.alternatives],
        "extra_columns": json.dumps(problem.extra_columns),
    }


def _decode_problem(example: dict[str, Any]) -> Problem:
    def decode_list(name: str) -> list[Any]:
        values = [] if example[name] is None else list(example[name])
        return [value.decode() if isinstance(value, bytes) else value.item() for value in values]

    text, answer, prediction, subject = (example[name].decode() for name in _TEXT_FEATURES)
    alternative_fields = (decode_list(f"alternative_{x}") for x in ("after", "steps", "labels"))
    return Problem(
        text,
        answer,
        Chain(tuple(decode_list("steps")), prediction or None),
        tuple(None if math.isnan(label) else int(label) for label in decode_list("labels")),
        tuple(map(Alternative, *alternative_fields)),
        subject,
        int(example["level"]),
        int(example["steps_required"]),
        json.loads(example.get("extra_columns", "{}")),  # Older directories lack this feature.
    )
