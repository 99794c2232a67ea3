"""Converts between the stacked decoder weights and the tensors of a Hugging Face checkpoint.

Loading reads one weight's local shards at a time, and saving fetches one layer at a time.
"""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from zen_cot.errors import InputError
from zen_cot.models.config import DecoderConfig
from zen_cot.models.hugging_face import shard_loading
from zen_cot.models.hugging_face.weight_files import Tensor
from zen_cot.models.weights import WeightSpec, check_mesh, describe_weights, is_per_layer
from zen_cot.runtime import hosts

Tensors = Iterable[tuple[str, np.ndarray]]
LazyTensors = Iterable[tuple[str, Tensor]]

_TENSOR_NAMES = {
    "embedding": ["model.embed_tokens.weight"],
    "unembedding": ["lm_head.weight"],
    "final_norm": ["model.norm.weight"],
    "attention_norm": ["input_layernorm.weight"],
    "qkv": [f"self_attn.{part}_proj.weight" for part in "qkv"],
    "qkv_bias": [f"self_attn.{part}_proj.bias" for part in "qkv"],
    "q_norm": ["self_attn.q_norm.weight"],
    "k_norm": ["self_attn.k_norm.weight"],
    "attention_out": ["self_attn.o_proj.weight"],
    "mlp_norm": ["post_attention_layernorm.weight"],
    "router": ["mlp.gate.weight"],
    **{part: [f"mlp.{part}_proj.weight"] for part in ("gate", "up", "down")},
    **{f"expert_{p}": [f"mlp.experts.{{}}.{p}_proj.weight"] for p in ("gate", "up", "down")},
}
# In a family with output norms, `post_attention_layernorm` names another weight.
_OUTPUT_NORM_TENSOR_NAMES = _TENSOR_NAMES | {
    "attention_output_norm": ["post_attention_layernorm.weight"],
    "mlp_norm": ["pre_feedforward_layernorm.weight"],
    "mlp_output_norm": ["post_feedforward_layernorm.weight"],
}
_EMBEDDING, _UNEMBEDDING = _TENSOR_NAMES["embedding"][0], _TENSOR_NAMES["unembedding"][0]
# Prefixes depend on the class that saved the checkpoint, and on the version of `transformers`.
_NAME_PREFIX = re.compile(r"(?:model\.|language_model\.)*")
# Frequencies are recomputed from config.json, and only a multimodal model's text decoder is used.
_IGNORED_NAME = re.compile(r".*rotary_emb\.inv_freq|(?:vision_tower|multi_modal_projector)\..*")


def decoder_from_tensors(config: DecoderConfig, tensors: LazyTensors) -> dict[str, Array]:
    """Returns the weights on the current mesh. The tensors may come in any order.

    Of those from `weight_files.open_tensors`, each host reads only its part. As in `transformers`,
    a stored output matrix that differs from the embedding overrides `config.tied_embeddings`: the
    result then includes "unembedding".
    """
    check_mesh(config)
    stored: dict[str, Tensor] = {}
    for name, tensor in _normalize_layout(tensors):
        if stored.setdefault(name, tensor) is not tensor:
            raise InputError(f"{name} is stored under two names")
    if config.tied_embeddings and _EMBEDDING not in stored and _UNEMBEDDING in stored:
        stored[_EMBEDDING] = stored.pop(_UNEMBEDDING)
    is_tied = config.tied_embeddings and _UNEMBEDDING not in stored
    specs = describe_weights(dataclasses.replace(config, tied_embeddings=is_tied))
    blocks = {name: _pop_blocks(config, name, spec, stored) for name, spec in specs.items()}
    if stored:
        raise InputError(f"{next(iter(stored))} is not a weight of this {config.family} model")
    decoder = {
        name: shard_loading.load_weight(spec, blocks[name], _is_transposed(spec))
        for name, spec in specs.items()
    }
    may_be_tied = config.tied_embeddings and not is_tied
    if may_be_tied and jnp.array_equal(decoder["embedding"], decoder["unembedding"]):
        del decoder["unembedding"]
    return decoder


def decoder_to_tensors(config: DecoderConfig, decoder: dict[str, Array]) -> Tensors:
    """Yields each (name, tensor). Every host must exhaust it, since it runs collectives."""
    for name, spec in describe_weights(config).items():
        for index, tensor_names in _iter_slices(config, name, spec):
            if not any(index[1:]):  # A layer is fetched once for all of its experts.
                fetched = hosts.gather_array(decoder[name], *index[:1])
            values = fetched[index[1:]].T if index else fetched
            tensors = _split_qkv(config, values) if len(tensor_names) > 1 else [values]
            yield from zip(tensor_names, tensors, strict=True)


def remove_name_prefix(tensor_name: str) -> str:
    """Returns the name within the decoder, such as `layers.0.mlp.up_proj.weight`."""
    return _NAME_PREFIX.sub("", tensor_name, count=1)


def _normalize_layout(tensors: Iterable[tuple[str, Any]]) -> LazyTensors:
    """Converts the other layouts that `transformers` accepts to the one in `_TENSOR_NAMES`."""
    for stored_name, tensor in tensors:
        if _IGNORED_NAME.fullmatch(name := remove_name_prefix(stored_name)):
            continue
        if name.startswith(("embed_tokens.", "layers.", "norm.")):
            name = f"model.{name}"
        module, _, parameter = name.rpartition(".")
        if not (module.endswith(".experts") and len(tensor.shape) == 3):
            yield name, tensor
            continue
        # Fused experts: `gate_up_proj` or `down_proj`, stacked over the experts.
        projections = parameter.removesuffix("_proj").split("_")
        for expert in range(tensor.shape[0]):
            matrices = _split_rows(tensor[expert], len(projections))
            for projection, matrix in zip(projections, matrices, strict=True):
                yield f"{module}.{expert}.{projection}_proj.weight", matrix


def _is_transposed(spec: WeightSpec) -> bool:
    """PyTorch stores a layer's matrix as [outputs, inputs]."""
    return is_per_layer(spec) and len(spec.shape) > 2


def _iter_slices(
    config: DecoderConfig, name: str, spec: WeightSpec
) -> Iterator[tuple[tuple[int, ...], list[str]]]:
    """Yields each layer's or expert's index in the weight, and the names of its tensors."""
    stacked_dim_count = sum(dim in ("layers", "experts") for dim in spec.dims)
    prefix = "model.layers.{}." if is_per_layer(spec) else ""
    patterns = _OUTPUT_NORM_TENSOR_NAMES if config.traits.has_output_norms else _TENSOR_NAMES
    for index in np.ndindex(spec.shape[:stacked_dim_count]):
        yield index, [(prefix + pattern).format(*index) for pattern in patterns[name]]


def _pop_blocks(
    config: DecoderConfig, name: str, spec: WeightSpec, stored: dict[str, Tensor]
) -> shard_loading.Blocks:
    """Removes one weight's tensors from `stored`, and checks their shapes."""
    blocks = {}
    for index, tensor_names in _iter_slices(config, name, spec):
        shape = spec.shape[len(index) :]
        row_count, *row_shape = shape[::-1] if _is_transposed(spec) else shape
        row_counts, block_count = [row_count], 1
        if len(tensor_names) > 1:  # Queries, keys and values are interleaved by key head.
            head_counts = config.heads, config.kv_heads, config.kv_heads
            row_counts, block_count = [n * config.head_dim for n in head_counts], config.kv_heads
        parts = [
            _split_rows(_pop_tensor(stored, tensor_name, (count, *row_shape)), block_count)
            for tensor_name, count in zip(tensor_names, row_counts, strict=True)
        ]
        blocks[index] = [block for group in zip(*parts, strict=True) for block in group]
    return blocks


def _pop_tensor(stored: dict[str, Tensor], name: str, expected_shape: tuple[int, ...]) -> Tensor:
    if name not in stored:
        raise InputError(f"{name} is missing from the safetensors files")
    if (tensor := stored.pop(name)).shape != expected_shape:
        raise InputError(
            f"{name} has shape {tensor.shape}, but config.json specifies {expected_shape}"
        )
    return tensor


def _split_rows(tensor: Tensor, count: int) -> list[Tensor]:
    row_count = tensor.shape[0]
    return [tensor[i * row_count // count : (i + 1) * row_count // count] for i in range(count)]


def _split_qkv(config: DecoderConfig, fused: np.ndarray) -> list[np.ndarray]:
    input_shape = fused.shape[1:]
    by_head = fused.reshape(config.kv_heads, -1, *input_shape)
    tensors = np.split(by_head, [-2 * config.head_dim, -config.head_dim], 1)
    return [tensor.reshape(-1, *input_shape) for tensor in tensors]
