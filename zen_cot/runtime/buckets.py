"""Google Cloud Storage, which has neither locks nor atomic moves of a directory.

The clients retry 429, 5xx and timeouts. A retried request may already have taken effect, so each
operation here also succeeds if it is repeated.
"""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import aiohttp
import filelock
import fsspec
import fsspec.asyn
import gcsfs
import google.auth.exceptions
import requests
from gcsfs.retry import GenerationMismatchError, HttpError

from zen_cot.errors import InputError, get_first_line

RENEWAL_SECONDS = 10.0  # The interval at which a lease's holder rewrites its lock file.
# In renewal intervals. The difference is the time that a write has to finish.
_VALID_INTERVALS, _EXPIRY_INTERVALS = 2, 4
_MOVE_MARKER = ".moving"
_REQUEST_ERRORS = (
    HttpError,
    TimeoutError,
    aiohttp.ClientError,
    requests.RequestException,
    google.auth.exceptions.GoogleAuthError,
)


class FileSystem(gcsfs.GCSFileSystem):
    """gcsfs, for `etils.epath` and so for Orbax. Failed requests raise ConnectionError."""

    def __init__(self, *args: Any, **options: Any) -> None:
        # Other hosts write to the same directories, so a cached listing would be stale.
        super().__init__(*args, **options | {"use_listings_cache": False})

    async def _call(self, method: str, path: str, *args: Any, **options: Any) -> Any:
        try:
            return await super()._call(method, path, *args, **options)
        except _REQUEST_ERRORS as error:
            if getattr(error, "code", None) == 416:  # gcsfs handles a read past the end.
                raise
            cause = get_first_line(error)
            raise ConnectionError(f"a Cloud Storage {method} request failed: {cause}") from error

    call = fsspec.asyn.sync_wrapper(_call)

    async def _isdir(self, path: str) -> bool:
        """gcsfs returns False after any OSError, and Orbax would then overlook a checkpoint."""
        try:
            return (await self._info(path))["type"] == "directory"
        except FileNotFoundError:
            return False


for _protocol in FileSystem.protocol:
    fsspec.register_implementation(_protocol, FileSystem, clobber=True)
for _logger_name in ("gcsfs", "fsspec.prefetcher"):  # They log each error that they also raise.
    logging.getLogger(_logger_name).addFilter(lambda record: record.levelno < logging.ERROR)
# TensorStore, which transfers Orbax's arrays, otherwise waits forever on a stalled connection.
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", "60")
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES", "1")


def download_file(url: str, local_path: str) -> None:
    FileSystem().get_file(url, local_path)


def move_entry(source: str, destination: str) -> None:
    """Moves an object or a directory over `destination`, and completes an interrupted move.

    A directory's files move in the order of their names.
    """
    check_leases(source)
    bucket = FileSystem()
    if not bucket.isdir(source):
        _move_object(source, destination)
        return
    marker = f"{source}/{_MOVE_MARKER}"
    if not bucket.exists(marker):  # Otherwise `destination` holds the files that have moved.
        for name in _list_files(destination):
            _delete_object(f"{destination}/{name}")
        bucket.pipe_file(marker, b"")
    for name in _list_files(source):
        if name != _MOVE_MARKER:
            _move_object(f"{source}/{name}", f"{destination}/{name}")
    _delete_object(marker)


@contextlib.contextmanager
def hold_lease(url: str, wait: bool) -> Iterator[None]:
    """Raises `filelock.Timeout` if another process holds the lock file `url` and not `wait`."""
    lease, released = _Lease(url), threading.Event()
    lease.acquire(wait)

    def renew_periodically() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(OSError):  # `check_leases` retries before the next write.
                lease.renew()

    renewal_thread = threading.Thread(target=renew_periodically, daemon=True)
    renewal_thread.start()
    _held_leases.append(lease)
    try:
        yield
    finally:
        _held_leases.remove(lease)
        released.set()
        renewal_thread.join()
        with contextlib.suppress(OSError):  # It expires in any case.
            lease.release()


def check_leases(url: str) -> None:
    """Raises InputError if this process has lost its lock on a directory that contains `url`."""
    for lease in list(_held_leases):
        directory = lease.url.rpartition("/")[0]
        if url.startswith(f"{directory}/") and not (lease.is_valid() or lease.renew()):
            raise InputError(f"this run's lock on {directory} expired, and another run took it")


class _LockState(NamedTuple):
    generation: int  # Changes with every write. 0 if there is no lock file.
    owner: str


class _Lease:
    """Every write is a compare-and-swap on the lock file's generation, so one process wins."""

    def __init__(self, url: str) -> None:
        self.url, self._owner = url, uuid.uuid4().hex
        self._valid_until = 0.0
        self._renewal_lock = threading.Lock()

    def acquire(self, wait: bool) -> None:
        state, unchanged_since = self._read_state(), time.monotonic()
        while True:
            is_expired = time.monotonic() - unchanged_since > _EXPIRY_INTERVALS * RENEWAL_SECONDS
            if not state.generation or is_expired:
                if self._swap_owner(state.generation):
                    return
            else:
                time.sleep(RENEWAL_SECONDS / 10)
            if (current := self._read_state()) != state:
                if current.generation and not wait:
                    raise filelock.Timeout(self.url)
                state, unchanged_since = current, time.monotonic()

    def is_valid(self) -> bool:
        return time.monotonic() < self._valid_until

    def renew(self) -> bool:
        """Returns False if another process has taken the lease."""
        with self._renewal_lock:
            state = self._read_state()
            return state.owner == self._owner and self._swap_owner(state.generation)

    def release(self) -> None:
        if (state := self._read_state()).owner == self._owner:
            bucket = FileSystem()
            bucket_name, key, _ = bucket.split_path(self.url)
            bucket.call("DELETE", "b/{}/o/{}", bucket_name, key, ifGenerationMatch=state.generation)

    def _swap_owner(self, generation: int) -> bool:
        start_time = time.monotonic()
        # The precondition also fails for a retry of a write that succeeded, so the owner decides.
        with contextlib.suppress(FileExistsError, GenerationMismatchError):
            FileSystem().pipe_file(
                self.url, b"", metadata={"owner": self._owner}, if_generation_match=generation
            )
        if is_owner := self._read_state().owner == self._owner:
            self._valid_until = start_time + _VALID_INTERVALS * RENEWAL_SECONDS
        return is_owner

    def _read_state(self) -> _LockState:
        try:
            info = FileSystem().info(self.url)
        except FileNotFoundError:
            return _LockState(0, "")
        return _LockState(int(info["generation"]), info.get("metadata", {}).get("owner", ""))


_held_leases: list[_Lease] = []


def _list_files(directory: str) -> list[str]:
    """Returns the paths of the objects under `directory`, relative to it."""
    prefix = directory.removeprefix("gs://") + "/"
    paths = FileSystem().find(directory)
    return sorted(path.removeprefix(prefix) for path in paths if path.startswith(prefix))


def _move_object(source: str, destination: str) -> None:
    try:
        FileSystem().mv_file(source, destination)
    except FileNotFoundError:
        if not FileSystem().exists(destination):
            raise


def _delete_object(url: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        FileSystem().rm_file(url)
