"""Parses and reads a source: `FORMAT:PATH`, a table's `PATH`, or a `FORMAT` to download."""

import dataclasses
import functools
import hashlib
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from zen_cot.data import fields, formats, rows, store, task_formats
from zen_cot.data.columns import ALIASES, normalize_name
from zen_cot.data.readers import workbooks
from zen_cot.data.splits import SPLITS, find_split
from zen_cot.errors import InputError, warn_once
from zen_cot.runtime import storage
from zen_cot.tasks import registry
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

RENAMEABLE_COLUMNS = tuple(role for role in ALIASES if role != "output")


def get_cache_directory() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser() / "zen_cot"


@dataclasses.dataclass(frozen=True)
class Source:
    format: str
    path: str = ""
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Role to column name.
    task: Task | None = None  # Set only for a table whose answers the task grades or extracts.

    @classmethod
    def parse(
        cls,
        source: storage.Source,
        columns: Mapping[str, str] | None = None,
        task: Task | None = None,
    ) -> "Source":
        """A `Path` is always a path, even if it is spelled like a format."""
        text = storage.to_string(source)
        name, _, path = text.partition(":")
        if name not in formats.FORMATS or not isinstance(source, str):
            name, path = "table", text
        if not (path or formats.FORMATS[name].urls):
            raise InputError(f"{name} has no download: give {name}:PATH")
        if path and not storage.expand_user(path).exists():
            hint = f" (formats are {', '.join(formats.FORMATS)})" if path == text else ""
            raise InputError(f"{path} does not exist{hint}")
        if unknown_roles := set(columns or ()) - set(RENAMEABLE_COLUMNS):
            raise InputError(
                f"the column {min(unknown_roles)} is none of {', '.join(RENAMEABLE_COLUMNS)}"
            )
        path = str(storage.expand_user(path)) if path else ""
        if name != "table":  # A named format fixes its columns and how answers are parsed.
            return cls(name, path)
        table = cls(
            name, path, dict(columns or {}), task if fields.has_custom_answers(task) else None
        )
        if task is not None and table.is_prepared():
            _warn_if_prepared_without_task(Path(path), task)
        elif task is not None and registry.get_task_name(task) in task_formats.TASK_FORMATS:
            for row in itertools.islice(rows.read_rows(next(iter(table.files))), 1):
                if task_format := task_formats.find_task_format(row, task):
                    return cls(task_format, path)
        return table

    @property
    def name(self) -> str:
        if self.format != "table":
            return self.format
        return Path(self.path).absolute().name.partition(".")[0]

    def is_prepared(self) -> bool:
        return bool(self.path) and Path(self.path, store.MANIFEST_FILE).exists()

    @functools.cached_property
    def files(self) -> dict[Path, str | None]:
        """Maps each file to the split in its name. If any name has a split, others are omitted."""
        source_format = formats.FORMATS[self.format]
        if not self.path:
            paths = [self._download_file(url) for url in source_format.urls]
            return {file: find_split(file.name) for file in paths}
        root = Path(self.path)
        if root.is_file():
            return {root: find_split(root.name)}
        splits = {
            root / name: find_split(name)
            for name in _list_data_files(root, source_format.duplicate_marker)
        }
        omitted_names = [file.name for file, split in splits.items() if not split]
        if 0 < len(omitted_names) < len(splits):
            warn_once(
                f"Left out files in {root} that name no split: {', '.join(omitted_names[:5])}"
            )
        return {file: split for file, split in splits.items() if split} or splits

    def compute_digest(self) -> str:
        """Hashes everything that determines the problems, but not the paths."""
        digest = hashlib.sha256(repr((self.format, self.columns)).encode())
        for path, split in self.files.items():
            with path.open("rb") as file:
                digest.update(f"{split}".encode() + hashlib.file_digest(file, "sha256").digest())
        if (task := self.task) is not None:
            digest.update(f"{task.overrides('grade_answer')} {task.requires_gold_answer}".encode())
            # The results change with any edit that matters, even in a library that the task calls.
            if task.overrides("extract_answer"):
                for _, problem in self.read():
                    digest.update(ascii([problem.answer, problem.solution.answer]).encode())
        return digest.hexdigest()

    def read(self, splits: Collection[str] = SPLITS) -> Iterator[tuple[str, Problem]]:
        source_format = formats.FORMATS[self.format]
        convert = source_format.convert
        if self.task is not None:
            convert = functools.partial(formats.convert_table, task=self.task)
        for path, file_split in self.files.items():
            for row in rows.read_rows(path, self.columns):
                if self.columns:
                    self._rename_columns(row)
                split = self._read_split(row, path, file_split) or source_format.default_split
                if split in splits:
                    try:
                        yield split, convert(row)
                    except (LookupError, TypeError, AttributeError) as error:
                        raise row.make_error(f"not a row of {self.format} ({error!r})") from error

    def is_declared_training_data(self) -> bool:
        """Returns whether a file name or a `split` column marks every row as `train`."""
        return all(
            self._read_split(row, path, file_split) == "train"
            for path, file_split in self.files.items()
            for row in rows.read_rows(path, self.columns)
        )

    def _rename_columns(self, row: rows.InputRecord) -> None:
        row.require_fields(*self.columns.values())
        values = {role: row.get_value(name) for role, name in self.columns.items()}
        # A column that was given one role has no other.
        renamed = set(map(normalize_name, self.columns.values()))
        for name in [name for name in row if normalize_name(name) in renamed]:
            del row[name]
        row.update(values)

    def _read_split(self, row: rows.InputRecord, path: Path, file_split: str | None) -> str | None:
        """A row's own split takes precedence over its file's name."""
        value = row.get_optional_text("split")
        row_split = find_split(value)
        if field := formats.FORMATS[self.format].split_field:
            identifier = row.get_optional_text(field) or row.file.removeprefix(str(path))
            return find_split(identifier) or row_split or file_split
        # In a file that names its split, the column may hold something else, such as a topic.
        if value and not (row_split or file_split):
            raise row.make_error(f"the split {value!r} is none of {', '.join(SPLITS)}")
        return row_split or file_split

    def _download_file(self, url: str) -> Path:
        import pooch  # Slow to import.
        import requests

        pooch.get_logger().setLevel("WARNING")
        name, directory = "-".join(url.split("/")[-3:]), get_cache_directory() / "downloads"
        try:
            return Path(pooch.retrieve(url, known_hash=None, fname=name, path=directory))
        except requests.RequestException as error:
            raise InputError(
                f"{url} could not be downloaded ({type(error).__name__}): "
                f"give your own copy as {self.format}:PATH"
            ) from error


def _warn_if_prepared_without_task(directory: Path, task: Task) -> None:
    manifest = store.read_manifest(directory)
    has_table = any(source["name"] not in formats.FORMATS for source in manifest["sources"])
    if not (has_table and store.is_user_task(task)):
        return
    if "extra_columns_digest" not in manifest:
        warn_once(f"{directory} stores no extra columns: prepare its files again, with --task.")
    elif fields.has_custom_answers(task) and not manifest["verbatim_answers"]:
        warn_once(
            f"The answers in {directory} were parsed as mathematics: "
            "prepare its files again, with --task."
        )


def _list_data_files(root: Path, duplicate_marker: str) -> list[str]:
    """Returns relative paths, except those containing `duplicate_marker` and other duplicates."""
    # Hidden directories, such as Jupyter's, hold copies; `~$` starts Excel's lock files.
    names = [
        name
        for name in (file.relative_to(root).as_posix() for file in sorted(root.rglob("*")))
        if "/." not in f"/{name}"
        and not Path(name).name.startswith("~$")
        and not (duplicate_marker and duplicate_marker in name)
        and not _is_socratic_copy(root, name)
    ]
    data_files = [name for name in names if rows.get_suffix(Path(name)) in rows.SUFFIXES]
    workbook_files = [name for name in names if rows.get_suffix(Path(name)) in workbooks.SUFFIXES]
    if data_files and workbook_files:  # The other files are usually exported from these.
        warn_once(
            f"Left out workbooks beside data files in {root}: {', '.join(workbook_files[:5])}"
        )
    if not (data_files or workbook_files):
        raise InputError(f"{root} holds no {', '.join(rows.SUFFIXES + workbooks.SUFFIXES)} file")
    return data_files or workbook_files


def _is_socratic_copy(root: Path, name: str) -> bool:
    """GSM8K repeats `main/X` as `socratic/X` on the hub, and `X` as `X_socratic` on GitHub."""
    original = name.replace("socratic/", "main/").replace("_socratic", "")
    return original != name and (root / original).exists()
