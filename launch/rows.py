"""Runs a row command: transforms the rows in input order, one chunk at a time."""

import contextlib
import hashlib
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags
from tqdm.auto import tqdm

import zen_cot
from zen_cot import user_code
from zen_cot.data import rows
from zen_cot.errors import InputError
from zen_cot.inference import lengths
from zen_cot.launch import options, outputs
from zen_cot.runtime import storage


class Job(NamedTuple):
    transform_chunk: Callable[[Sequence[rows.InputRecord]], Sequence[dict[str, Any]]]
    models: Sequence[Any] = ()  # Every loaded model that affects the output.
    new_token_count: int = 0  # Each model's context must fit a row and this many more tokens.
    has_length_limit: bool = True  # False for a model that reads long text in windows.


def define_flags(fields: str) -> None:
    help_text = (
        f"Rows with {fields}: JSON Lines, JSON, CSV, TSV, .xlsx or Parquet. - is standard input."
    )
    options.define_string("input", help_text, required=False)
    help_text = (
        "A .jsonl or .json file, optionally .gz, if not standard output. Run again to resume."
    )
    options.define_string("output", help_text, required=False)


def run_job(
    parse_row: Callable[[rows.InputRecord], Any], create_job: Callable[[], Job], chunk_size: int
) -> None:
    """Validates every row with `parse_row` before `create_job` loads any model.

    If the job has a length limit, `parse_row` must return a Problem.
    """
    settings = _describe_flags()  # Now, because the task's file may be edited while a model loads.
    source, output = flags.FLAGS.input, flags.FLAGS.output
    if source is None:
        raise InputError("give --input")
    outputs.check_output(source, output)
    path = storage.expand_user(source)
    is_file = source != "-" and path.is_file()
    row_count = sum(1 for _ in map(parse_row, rows.read_rows(source))) if is_file else None
    job = create_job()
    if row_count and job.has_length_limit and any(job.models):
        located_problems = ((row.location, parse_row(row)) for row in rows.read_rows(source))
        lengths.check_lengths(job.models, located_problems, job.new_token_count)
    job_id = _compute_job_id(job, settings, path) if output and is_file else None
    with (
        outputs.open_output(output, job_id, chunk_size) as (stream, written_count),
        tqdm(total=row_count, initial=written_count, unit=" rows", mininterval=1, delay=2) as bar,
    ):
        remaining_rows = itertools.islice(rows.read_rows(source), written_count, None)
        for batch in itertools.batched(remaining_rows, chunk_size):
            stream.write(rows.format_jsonl(job.transform_chunk(list(batch))))
            stream.flush()
            bar.update(len(batch))


def _describe_flags() -> list[str]:
    return [
        f"{flag.name}={_normalize_flag_value(flag.name, flag.value)!r}"
        for flag in flags.FLAGS.get_flags_for_module(sys.argv[0])
        if flag.name not in ("input", "output")
    ]


def _compute_job_id(job: Job, flag_settings: Sequence[str], input_path: Path) -> str:
    """Hashes what determines the output: the command, its flags, input, models and source code."""
    settings = [Path(sys.argv[0]).name, rows.get_suffix(input_path), *flag_settings]
    if any(job.models):
        from zen_cot.models.fingerprints import fingerprint_model  # Imports JAX.

        settings += [
            f"{fingerprint_model(model)} {model.task_name}" for model in job.models if model
        ]
    digest = hashlib.sha256(repr(settings).encode())
    directories = (Path(zen_cot.__file__).parent, Path(__file__).parent)
    code_files = [file for directory in directories for file in sorted(directory.rglob("*.py"))]
    for file in (input_path, *code_files):
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:12]


def _normalize_flag_value(name: str, value: Any) -> Any:
    """Identifies a user's task by its source code, and an existing path by its resolved form."""
    if name == "task" and value:
        return user_code.compute_fingerprint(value) if user_code.is_reference(value) else value
    if isinstance(value, str) and value:
        with contextlib.suppress(OSError):
            return str(storage.expand_user(value).resolve(strict=True))
    return value
