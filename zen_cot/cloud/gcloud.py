"""Runs `gcloud compute` for one TPU slice. No local shell interprets the arguments."""

import abc
import itertools
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

from zen_cot.errors import InputError

# Every upload has this name, since scp would parse a colon in a user's file name as HOST:PATH.
ARCHIVE = "zen-cot.tar"


def validate_argument(description: str, text: str, pattern: str = r"[a-z0-9][a-z0-9.:_-]*") -> str:
    if not re.fullmatch(pattern, text):
        raise InputError(f"{text!r} is not a valid {description}")
    return text


class Gcloud(abc.ABC):
    """A subclass manages the slice through one of Google's APIs."""

    # Their keyword parameters are the options of the actions `create` and `delete`.
    create_slice: Callable[..., None]
    delete_slice: Callable[..., None]

    def __init__(self, name: str, zone: str, project: str, dry_run: bool) -> None:
        # gcloud would parse a leading dash as a flag, and USER@ or :PATH as part of an address.
        self.name = validate_argument("TPU name", name, r"[a-z]([a-z0-9-]*[a-z0-9])?")
        self.zone = validate_argument("zone", zone)
        self.zone_flag = f"--zone={zone}"
        self.project = project and validate_argument("project", project)
        self.dry_run = dry_run
        self.commands: list[list[str]] = []

    @abc.abstractmethod
    def run_script(self, script: str, worker: str = "all") -> None:
        """Runs `script` on the worker with this index, or on all workers at once."""

    @abc.abstractmethod
    def copy_archive(self, directory: str) -> None:
        """Copies `ARCHIVE` from `directory` to every worker's home directory."""

    def run_command(
        self, *arguments: str, capture_output: bool = False, cwd: str | None = None
    ) -> str:
        project_flags = [f"--project={self.project}"] if self.project else []
        command = ["gcloud", "compute", *arguments, *project_flags]
        self.commands.append(command)
        if self.dry_run:
            return ""
        output = subprocess.PIPE if capture_output else None
        try:
            process = subprocess.run(command, stdout=output, text=True, cwd=cwd)
        except FileNotFoundError as error:
            raise InputError("gcloud is not on PATH: install the Google Cloud CLI") from error
        if process.returncode:
            description = " ".join(itertools.takewhile(lambda x: x[:1] != "-", command))
            raise InputError(f"{description} exited with status {process.returncode}")
        return process.stdout or ""

    def list_names(self, *arguments: str) -> list[str]:
        """Runs a command that lists resources."""
        output = self.run_command(*arguments, "--format=value(name)", capture_output=True)
        return [path.rpartition("/")[2] for path in output.split()]

    def upload_files(self, files: Mapping[str, Path | bytes]) -> None:
        """Copies `files` to every worker's home directory, as `ARCHIVE` with mode 0600."""
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, ARCHIVE).touch(0o600)
            with tarfile.open(Path(directory, ARCHIVE), "w", dereference=True) as archive:
                for name, file in files.items():
                    if isinstance(file, bytes):
                        Path(directory, name).touch(0o600)
                        Path(directory, name).write_bytes(file)
                        file = Path(directory, name)
                    archive.add(file, name, filter=_exclude_pycache)
            self.copy_archive(directory)


def _exclude_pycache(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if member.name.endswith("__pycache__") else member
