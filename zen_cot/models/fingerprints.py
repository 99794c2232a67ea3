"""Content hashes that identify a model, regardless of its path."""

import dataclasses
import functools
import hashlib
import os
from pathlib import Path

import jax
import jax.numpy as jnp

from zen_cot.models.config import DecoderConfig
from zen_cot.models.hugging_face import hub, torch_files
from zen_cot.models.networks import Model
from zen_cot.runtime import hosts, storage

_FILE_PATTERNS = (*hub.MODEL_FILES, "*.safetensors")
# Up to 512 MiB is hashed in full. Of a larger checkpoint, evenly spaced blocks of every file are.
_BLOCK_BYTES, _MAX_BLOCK_COUNT = 1 << 22, 128
# The digests that format 1 stored stay valid: fields added since are omitted while they have their
# default, and renamed fields keep their former name.
_ADDED_FIELDS = """
    sliding_layers sliding_window local_rope_theta query_scalar attention_softcap logit_softcap
""".split()
_FORMER_NAMES = {"rope_scaling": "llama3_rope"}


def fingerprint_model(model: Model) -> str:
    """Hashes a loaded model's weights, config and tokenizer."""
    tokenizer = model.tokenizer
    checksum = int(hosts.fetch_array(_compute_checksum(model.params)))
    texts = f"{tokenizer.definition!a}, {tokenizer.prompt_template!a}"
    content = f"({checksum}, {_format_config(model.config)}, {texts})"
    content += ascii(model.step_encoder.template) if model.step_encoder else ""
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def fingerprint_directory(directory: Path) -> str:
    """Hashes the files of a model directory, without loading the model."""
    files = sorted({file for pattern in _FILE_PATTERNS for file in directory.glob(pattern)})
    if not any(file.suffix == ".safetensors" for file in files):
        files += sorted(directory.glob(torch_files.FILE_PATTERN))
    return _hash_files(tuple((file, *_get_size_and_change_time(file)) for file in files))


def _format_config(config: DecoderConfig) -> str:
    entries = [
        f"{_FORMER_NAMES.get(field.name, field.name)}={getattr(config, field.name)!a}"
        for field in dataclasses.fields(config)
        if field.name not in _ADDED_FIELDS or getattr(config, field.name) != field.default
    ]
    return f"DecoderConfig({', '.join(entries)})"


@jax.jit
def _compute_checksum(tree: object) -> jax.Array:
    return jnp.array([x.view(jnp.uint32).sum() for x in jax.tree.leaves(tree)]).sum()


@functools.cache  # Each point of a sweep hashes the same models.
def _hash_files(files: tuple[tuple[Path, int, float], ...]) -> str:
    total_bytes = sum(size for _, size, _ in files)
    stride = max(_BLOCK_BYTES, total_bytes // _MAX_BLOCK_COUNT)
    digest = hashlib.sha256()
    for path, size, _ in files:
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:12]


def _get_size_and_change_time(file: Path) -> tuple[int, float]:
    if storage.is_remote(file):
        remote = file.stat()
        return remote.length, remote.mtime  # type: ignore[attr-defined]
    status: os.stat_result = file.stat()
    return status.st_size, status.st_ctime_ns
