"""Fetches a model's files from the Hugging Face hub: into its cache, or as byte ranges."""

import contextlib
import functools
import glob
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub
import jax
import tqdm
from absl import logging
from huggingface_hub import constants, utils

from zen_cot.errors import InputError, get_first_line
from zen_cot.models import provenance
from zen_cot.models.hugging_face import peft_adapters, tokenizer_files, torch_files, weight_files
from zen_cot.models.saving import HEAD_FILE
from zen_cot.runtime import storage

_CONFIG_FILES = ("config.json", *peft_adapters.CONFIG_FILES)
MODEL_FILES = (
    *_CONFIG_FILES,
    "generation_config.json",
    *tokenizer_files.FILE_NAMES,
    "*.safetensors.index.json",
    *peft_adapters.WEIGHT_FILES,
    HEAD_FILE,
    provenance.TRAINING_KEYS_FILE,
)
_MAX_DISK_FRACTION = 0.5  # Of the free space. The rest is left for the run's own files.
_LOCATION_TTL_SECONDS = 600  # The hub redirects to signed URLs, which expire.
_streamed_files: dict[Path, list[weight_files.RangeFile]] = {}  # By the model's directory.


def fetch_config(name: str) -> Path:
    return _download_files(name, _CONFIG_FILES)


def fetch_model(name: str) -> Path:
    """Downloads the files that loading reads, so no shard that the index does not list.

    On several hosts, or if they would fill the disk, weights are left for `get_streamed_files`.
    """
    directory = _download_files(name, MODEL_FILES)
    settings = storage.read_json(directory / "config.json")
    file_names = weight_files.list_file_names(directory, settings)
    is_cached = file_names and all((directory / file_name).exists() for file_name in file_names)
    if is_cached or directory in _streamed_files:
        return directory
    commit = directory.name
    with _wrap_hub_errors(f"the hub did not list the weight files of {name}"):
        entries = huggingface_hub.HfApi().list_repo_tree(name, revision=commit, recursive=True)
        sizes = {x.path: x.size for x in entries if isinstance(x, huggingface_hub.hf_api.RepoFile)}
    file_names = weight_files.list_file_names(directory, settings, sizes)
    if missing_names := [x for x in file_names if x not in sizes]:
        raise InputError(f"{missing_names[0]} is missing from {name}")
    if not file_names:  # Loading reports that the model has no safetensors files.
        return directory
    download_size = sum(sizes[x] for x in file_names if not (directory / x).exists())
    fits_disk = download_size <= _MAX_DISK_FRACTION * shutil.disk_usage(directory).free
    if fits_disk and jax.process_count() == 1:
        return _download_files(name, tuple(map(glob.escape, file_names)))
    logging.info("Streaming the weights of %s from the hub, without caching them", name)
    urls = {x: huggingface_hub.hf_hub_url(name, x, revision=commit) for x in file_names}
    _streamed_files[directory] = [
        weight_files.RangeFile(x, sizes[x], functools.partial(_read_range, url))
        for x, url in urls.items()
    ]
    return directory


def fetch_torch_files(name: str) -> Path:
    return _download_files(name, (torch_files.FILE_PATTERN,))


def get_streamed_files(directory: Path) -> list[weight_files.RangeFile]:
    """Returns the weight files that `fetch_model` did not download into `directory`, if any."""
    return _streamed_files.get(directory, [])


@contextlib.contextmanager
def _wrap_hub_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise InputError(f"{message}: {get_first_line(error)}") from error


@functools.cache
def _download_files(name: str, patterns: tuple[str, ...]) -> Path:
    with _wrap_hub_errors(f"{name} is not a folder, and the hub did not give it"):
        return Path(
            huggingface_hub.snapshot_download(
                name, allow_patterns=[*patterns], tqdm_class=_DelayedProgressBar
            )
        )


def _read_range(url: str, start: int, stop: int) -> bytes:
    with _wrap_hub_errors(f"{url} cannot be read"):
        location = _resolve_location(url, int(time.monotonic() // _LOCATION_TTL_SECONDS))
        # The user's token goes to the hub only, and not to the storage that it redirects to.
        is_hub = urlsplit(location).netloc == urlsplit(url).netloc
        headers = utils.build_hf_headers(token=None if is_hub else False)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        return _send_request("GET", location, headers).content


@functools.lru_cache(maxsize=1024)
def _resolve_location(url: str, time_bucket: int) -> str:
    """Cached, since the hub limits the rate of these requests, but not of those to the location."""
    return str(_send_request("HEAD", url, utils.build_hf_headers()).url)


def _send_request(method: Any, url: str, headers: dict[str, str]) -> Any:
    """Follows redirects, and retries after a timeout or a transient status."""
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    response = utils.http_backoff(method, url, headers=headers, timeout=timeout)
    utils.hf_raise_for_status(response)
    return response


class _DelayedProgressBar(tqdm.tqdm):
    """Hidden for the first 2 seconds, even on a forced refresh, so cached files show no bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options, delay=2)

    def display(self, *args: Any, **options: Any) -> Any:
        return self.format_dict["elapsed"] > self.delay and super().display(*args, **options)
