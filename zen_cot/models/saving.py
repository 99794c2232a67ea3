"""Writes a model as a Hugging Face directory."""

import functools
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from zen_cot.models import config as decoder_config
from zen_cot.models import lora
from zen_cot.models.hugging_face import hf_weights
from zen_cot.models.hugging_face.weight_files import INDEX_FILE, SINGLE_FILE
from zen_cot.models.networks import Model
from zen_cot.models.provenance import TRAINING_KEYS_FILE, write_training_keys
from zen_cot.runtime import hosts, storage

HEAD_FILE = "head.safetensors"
CLASSIFIER_NAME = "score"  # The head of a `*ForTokenClassification` in `transformers`.
FILE_BYTES = 1 << 31
_METADATA_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "config.json",
)

_ShardTensors = Iterator[tuple[int, str, Any]]  # Each tensor with its file's index and its name.


def is_saved(directory: Path) -> bool:
    return (directory / "config.json").exists()


def is_output_file(name: str) -> bool:
    """Returns whether `save` can write a file with this name."""
    is_shard = bool(re.fullmatch(r"model-\d{5}\.safetensors", name))
    return is_shard or name in (
        SINGLE_FILE,
        INDEX_FILE,
        HEAD_FILE,
        TRAINING_KEYS_FILE,
        *_METADATA_FILES,
    )


def save_model(
    model: Model, directory: Path, dtype: Any = "float32", stochastic_rounding: bool = False
) -> None:
    """Merges any adapters. config.json is written last, so a directory that has one is complete.

    `stochastic_rounding` applies when `dtype` is bfloat16.
    """
    model, dtype = lora.merge_adapters(model), jnp.dtype(dtype)
    hosts.run_on_primary_host(_delete_model_files, directory)
    decoder, classifier = model.params["decoder"], _get_classifier_tensors(model)
    size = sum(x.size for x in (decoder | classifier).values()) * dtype.itemsize
    named_tensors = itertools.chain(
        hf_weights.decoder_to_tensors(model.config, decoder), classifier.items()
    )
    is_stochastic = stochastic_rounding and dtype == jnp.bfloat16

    def convert_tensor(name: str, tensor: Any) -> np.ndarray:
        rounded = _round_stochastically(name, tensor) if is_stochastic else tensor
        return np.ascontiguousarray(rounded, dtype)

    file_pattern = SINGLE_FILE if size <= FILE_BYTES else "model-{:05}.safetensors"
    shard_tensors = _assign_shards(named_tensors, dtype)
    weight_map = _write_shards(shard_tensors, convert_tensor, directory, file_pattern)
    if head := {
        f"{module}.{name}": np.ascontiguousarray(hosts.fetch_array(x))
        for module, arrays in model.params.items()
        if module != "decoder"
        for name, x in arrays.items()
    }:
        hosts.run_on_primary_host(_write_tensors, directory / HEAD_FILE, head)
    hosts.run_on_primary_host(write_training_keys, directory, model.training_keys)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    texts = {INDEX_FILE: _format_json(index)} if size > FILE_BYTES else {}
    for name, text in (texts | _render_metadata_files(model, dtype.name)).items():
        hosts.run_on_primary_host(storage.write_file, directory / name, text)


def _has_linear_head(model: Model) -> bool:
    return model.params.keys() == {"decoder", "step_label"}


def _get_classifier_tensors(model: Model) -> dict[str, np.ndarray]:
    if not _has_linear_head(model):
        return {}
    kernel, bias = (hosts.fetch_array(model.params["step_label"][x]) for x in ("kernel", "bias"))
    return {f"{CLASSIFIER_NAME}.weight": kernel.T, f"{CLASSIFIER_NAME}.bias": bias}


def _delete_model_files(directory: Path) -> None:
    for pattern in ("config.json", "model*.safetensors*", TRAINING_KEYS_FILE):
        for file in list(directory.glob(pattern)):
            file.unlink(missing_ok=True)


def _round_stochastically(name: str, tensor: np.ndarray) -> np.ndarray:
    """Rounds to bfloat16 without bias, seeded by `name`. Representable values do not change.

    Rounding to nearest would restore the bfloat16 weights that a small update started from.
    """
    bits = np.array(tensor, np.float32, order="C").view(np.uint32)
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    bits += rng.integers(1 << 16, size=bits.shape, dtype=np.uint16)
    bits >>= 16  # bfloat16 is the upper half of a float32.
    return bits.astype(np.uint16).view(jnp.bfloat16)


def _assign_shards(named_tensors: hf_weights.Tensors, dtype: np.dtype) -> _ShardTensors:
    shard_index = shard_bytes = 0
    for name, tensor in named_tensors:
        tensor_bytes = tensor.size * dtype.itemsize
        if shard_bytes and shard_bytes + tensor_bytes > FILE_BYTES:
            shard_index, shard_bytes = shard_index + 1, 0
        shard_bytes += tensor_bytes
        yield shard_index, name, tensor


def _write_shards(
    shard_tensors: _ShardTensors,
    convert_tensor: Callable[[str, Any], np.ndarray],
    directory: Path,
    file_pattern: str,
) -> dict[str, str]:
    """Returns each tensor's file. In each round, every host collects one file, and all write."""
    weight_map: dict[str, str] = {}
    host_count = jax.process_count()

    def write_local_shard(tensors: dict[str, np.ndarray]) -> None:
        if tensors:
            _write_tensors(directory / weight_map[next(iter(tensors))], tensors)

    for _, round_tensors in itertools.groupby(shard_tensors, lambda x: x[0] // host_count):
        local_tensors = {}
        for shard_index, name, tensor in round_tensors:
            weight_map[name] = file_pattern.format(shard_index + 1)
            if shard_index % host_count == jax.process_index():
                local_tensors[name] = convert_tensor(name, tensor)
        hosts.gather_from_hosts(functools.partial(write_local_shard, local_tensors))
    return weight_map


def _write_tensors(file: Path, arrays: dict[str, np.ndarray]) -> None:
    storage.write_file(file, safetensors.numpy.save(arrays, {"format": "pt"}))


def _render_metadata_files(model: Model, dtype: str) -> dict[str, str]:
    tokenizer = model.tokenizer
    end_token, template = tokenizer.decode(tokenizer.end_ids[:1]), tokenizer.export_chat_template()
    tokenizer_settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end_token,
        "pad_token": end_token,
        **template.special_tokens,
        "chat_template": template.source,
    }
    generation_settings = {
        "eos_token_id": tokenizer.end_ids,
        "pad_token_id": tokenizer.end_ids[0],
        "do_sample": True,
        "top_k": 0,  # The default of `transformers` is 50.
    }
    settings = decoder_config.to_hugging_face(model.config) | {
        "eos_token_id": tokenizer.end_ids,
        "dtype": dtype,
        "prompt_template": tokenizer.prompt_template,
        **({"uses_chat_template": True} if tokenizer.chat_template else {}),
        **({"task": model.task_name} if model.task_name else {}),
        **({"chain_format": model.chain_format} if model.chain_format != "scratchpad" else {}),
        **({"scores_answer": model.scores_answer} if "step_label" in model.params else {}),
    }
    if model.step_encoder:
        settings["step_template"] = model.step_encoder.template._asdict()
    if _has_linear_head(model):
        labels = ("-1", "+1") if model.step_encoder else ("-1", "0", "+1")
        settings |= {
            "architectures": [
                model.config.traits.architecture.replace("CausalLM", "TokenClassification")
            ],
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
    texts = map(_format_json, (tokenizer_settings, generation_settings, settings))
    return dict(zip(_METADATA_FILES, (tokenizer.definition, *texts), strict=True))


def _format_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"
