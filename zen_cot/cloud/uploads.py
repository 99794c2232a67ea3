"""Finds the local files that a job's arguments name: its config, tasks and rewards."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zen_cot import user_code
from zen_cot.config import default_config, flatten_fields, load_config, with_overrides
from zen_cot.errors import InputError, get_first_line
from zen_cot.runtime import storage

_CODE_FIELDS = ("task", "vcot.reward")
_STUDIES_FIELD = "sweep.studies"
# A file outside the current directory keeps its absolute path under this one.
_EXTERNAL_DIRECTORY = "external"


def collect_job_files(arguments: Sequence[str]) -> tuple[list[str], dict[str, Path]]:
    """Returns the arguments for the workers, and the files to upload by their archive names."""
    has_vary = any(x.partition("=")[0] in ("--vary", "-vary") for x in arguments)
    job = _JobFiles(uses_studies=arguments[0] == "sweep" and not has_vary)
    remote_arguments, flag_fields = [], set()
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-"):
            flag, equals, value = argument.partition("=")
            prefix = flag + equals
        else:
            flag, prefix, value = previous, "", argument
        if value and flag.startswith("-") and "=" not in flag:
            field = flag.lstrip("-").removeprefix("config.")
            flag_fields.add(field)
            argument = prefix + job.add_field(field, value)
        remote_arguments.append(argument)
    for field, value in job.read_config_fields().items():
        if field not in flag_fields and (remote_value := job.add_field(field, value)) != value:
            remote_arguments.append(f"--config.{field}={remote_value}")
    return remote_arguments, job.files


class _JobFiles:
    """Each `add_` method records the files that a value names, and returns the workers' value."""

    def __init__(self, uses_studies: bool) -> None:
        self.files: dict[str, Path] = {}
        self._uses_studies = uses_studies

    def add_field(self, field: str, value: Any) -> Any:
        if field == "config":
            return self._add_config(value)
        if field == "vary":
            varied_field, equals, values = value.partition("=")
            remote_values = (self._add_code(varied_field, each) for each in values.split(","))
            return varied_field + equals + ",".join(remote_values)
        if field == _STUDIES_FIELD and self._uses_studies:
            return self._add_studies(value)
        return self._add_code(field, value)

    def read_config_fields(self) -> dict[str, Any]:
        if not (path := self.files.get("config.py")):
            return {}
        # Absolute, so that a path built from `__file__` does not depend on how it was typed.
        fields = dict(flatten_fields(load_config(str(path.absolute())).to_dict()))
        return {name: fields[name] for name in (*_CODE_FIELDS, _STUDIES_FIELD) if name in fields}

    def _add_config(self, name: str) -> str:
        if (path := storage.expand_user(name)).is_file():
            self.files["config.py"] = path
            return "job/config.py"
        if name.endswith(".py"):
            raise InputError(f"config {name!r} is not a file on this machine")
        return name

    def _add_studies(self, value: Any) -> Any:
        # A flag's value is text, which `with_overrides` parses and validates.
        studies = with_overrides(default_config(), {_STUDIES_FIELD: value}).sweep.studies
        remote_studies = [
            [name, [{k: self._add_code(k, x) for k, x in point.items()} for point in points], *rest]
            for name, points, *rest in studies
        ]
        remote_text = json.dumps(remote_studies)
        return value if remote_text == json.dumps(studies) else f"( {remote_text[1:-1]} )"

    def _add_code(self, field: str, reference: Any) -> Any:
        if field not in _CODE_FIELDS or not user_code.is_reference(str(reference)):
            return reference
        location, _, name = reference.rpartition(":")
        is_module = not location.endswith(".py")
        path = storage.expand_user(f"{location}.py" if is_module else location)
        if not path.is_file():
            if is_module:  # It must be installed on the workers.
                return reference
            raise InputError(f"{location} is not a file on this machine")
        remote_path = path
        if path.is_absolute() or ".." in path.parts:
            remote_path = Path(_EXTERNAL_DIRECTORY, *path.resolve().parts[1:])
            reference = f"{remote_path.as_posix()}:{name}"
        try:
            source, *imported_sources = user_code.read_sources([path.resolve()])
        except (SyntaxError, UnicodeDecodeError) as error:
            cause = f"{type(error).__name__}: {get_first_line(error)}"
            raise InputError(f"{location}: {cause}") from error
        self.files[f"code/{remote_path}"] = source
        self.files |= {f"code/{remote_path.with_name(x.name)}": x for x in imported_sources}
        return reference
