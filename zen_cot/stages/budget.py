"""Estimates FLOPs, and bytes per device of the current mesh, from shapes alone."""

import collections
import math
from collections.abc import Callable

import jax.numpy as jnp

from zen_cot.inference.sampler import Sampling
from zen_cot.kernels.plain_attention import get_query_block_size
from zen_cot.models.config import DecoderConfig
from zen_cot.models.weights import describe_weights, is_per_layer
from zen_cot.packing import Layout
from zen_cot.sharding import get_shard_count, use_decoding_axes

Bytes = collections.Counter[str]  # For each of PARTS.

PARTS = ("weights", "optimizer", "activations", "kv_cache")
_FLOAT32_BYTES = 4


def count_parameters(config: DecoderConfig) -> int:
    return sum(math.prod(weight.shape) for weight in describe_weights(config).values())


def estimate_forward_flops(config: DecoderConfig, context: float) -> float:
    """Returns the FLOPs for one token that attends to `context` tokens, including its logits."""
    active_sizes = {"experts": config.experts_per_token}
    matrix_parameters = sum(
        math.prod(
            active_sizes.get(dim or "", size)
            for size, dim in zip(weight.shape, weight.dims, strict=True)
        )
        for weight in describe_weights(config).values()
        if is_per_layer(weight) and len(weight.shape) > 2
    )
    skipped_count = max(0.0, context - (config.sliding_window or context))
    key_count = config.layers * context - len(config.sliding_layers) * skipped_count
    attention = 2 * config.heads * config.head_dim * key_count
    return 2 * (matrix_parameters + attention + config.vocab_size * config.width)


def estimate_training_flops(config: DecoderConfig, context: float) -> float:
    """Excludes rematerialisation. Frozen weights need no weight gradient."""
    return (2 if config.lora_rank else 3) * estimate_forward_flops(config, context)


def estimate_resident_bytes(config: DecoderConfig, optimizer: str = "") -> Bytes:
    """Returns the bytes of the float32 weights and, if `optimizer` is given, of its moments."""
    is_trainable = _make_trainable_filter(config)
    moment_count = 2 * _count_local_parameters(config, is_trainable) if optimizer else 0
    if optimizer == "muon":  # One moment for each matrix.
        weights = describe_weights(config)
        moment_count -= _count_local_parameters(
            config, lambda n: is_trainable(n) and len(weights[n].shape) > 2
        )
    return Bytes(
        weights=_FLOAT32_BYTES * _count_local_parameters(config),
        optimizer=_FLOAT32_BYTES * moment_count,
    )


def estimate_update_bytes(
    config: DecoderConfig, layout: Layout, shares_prompts: bool, has_logits: bool = True
) -> Bytes:
    """Returns a step's additional peak bytes: gradients, and one microbatch's activations."""
    row_count = layout.rows // get_shard_count("batch")
    prompt_width = layout.prompt_width if shares_prompts else 0
    saved_bytes = max(
        _estimate_saved_bytes(config, layout.width, prompt_width),
        _estimate_saved_bytes(config, prompt_width, 0) if prompt_width else 0,
    )
    # The prompts' keys and values, and their summed gradient.
    prefix_bytes = 2 * prompt_width * _estimate_cache_bytes_per_token(config)
    # The backward pass of one layer holds its activations and their gradients.
    layer_bytes = 3 * _estimate_layer_bytes(config, layout.width, prompt_width) * layout.width
    chunk_size = min(row_count * layout.width, config.compute.logit_tokens)
    local_vocab_size = config.vocab_size // get_shard_count("vocab")
    logit_bytes = 2 * _FLOAT32_BYTES * chunk_size * local_vocab_size
    embedding_size = local_vocab_size * config.width
    embedding_bytes = 2 * _FLOAT32_BYTES * embedding_size  # A chunk's gradient, and their sum.
    if get_shard_count("embed") > 1:  # Both embeddings are gathered.
        embedding_bytes += 2 * _get_itemsize(config) * embedding_size
    peak_bytes = row_count * layer_bytes + 2 * _estimate_gathered_bytes(config)
    if has_logits:
        peak_bytes = max(peak_bytes, logit_bytes + embedding_bytes)
    trainable_count = _count_local_parameters(config, _make_trainable_filter(config))
    return Bytes(
        optimizer=_FLOAT32_BYTES * trainable_count,  # The accumulated gradient.
        # After the last microbatch, the optimizer needs a temporary array per weight.
        activations=max(
            row_count * (saved_bytes + prefix_bytes) + peak_bytes, _FLOAT32_BYTES * trainable_count
        ),
    )


def estimate_sampling_bytes(config: DecoderConfig, prompt_count: int, sampling: Sampling) -> Bytes:
    width, itemsize = sampling.prompt_width, _get_itemsize(config)
    prompt_count = math.ceil(prompt_count / get_shard_count("batch"))
    row_count = prompt_count * sampling.group_size
    # While the batch is halved, the old cache and the new one both exist.
    cached_tokens = prompt_count * width + 1.5 * row_count * sampling.max_new_tokens
    prefill_bytes = prompt_count * width * _estimate_layer_bytes(config, width, 0)
    decode_bytes = 3 * _FLOAT32_BYTES * row_count * config.vocab_size
    # Decoding copies the weights, except embeddings that need neither a cast nor resharding.
    keeps_embeddings = itemsize == _FLOAT32_BYTES and get_shard_count("embed") == 1
    with use_decoding_axes():
        copied_count = _count_local_parameters(
            config, lambda name: not (keeps_embeddings and "embedding" in name)
        )
    return Bytes(
        weights=itemsize * copied_count,
        activations=max(prefill_bytes + _estimate_gathered_bytes(config), decode_bytes),
        kv_cache=int(cached_tokens * _estimate_cache_bytes_per_token(config)),
    )


def _make_trainable_filter(config: DecoderConfig) -> Callable[[str], bool]:
    return lambda name: not config.lora_rank or "_lora_" in name


def _count_local_parameters(config: DecoderConfig, predicate: Callable[[str], bool] = bool) -> int:
    """Counts one device's parameters, in the weights whose names satisfy `predicate`."""
    return sum(
        math.prod(weight.shape) // math.prod(map(get_shard_count, weight.dims))
        for name, weight in describe_weights(config).items()
        if predicate(name)
    )


def _estimate_gathered_bytes(config: DecoderConfig) -> int:
    """Returns the bytes of one layer's weights on a device, after the all-gather."""
    sharded_dims = ("heads", "mlp", "experts")
    return _get_itemsize(config) * sum(
        math.prod(weight.shape[1:])
        // math.prod(get_shard_count(dim) for dim in weight.dims if dim in sharded_dims)
        for weight in describe_weights(config).values()
        if is_per_layer(weight)
    )


def _get_itemsize(config: DecoderConfig) -> int:
    return jnp.dtype(config.compute.dtype).itemsize


def _estimate_cache_bytes_per_token(config: DecoderConfig) -> int:
    value_count = 2 * config.layers * config.kv_heads * config.head_dim
    return value_count * _get_itemsize(config) // get_shard_count("heads")


def _estimate_layer_bytes(config: DecoderConfig, width: int, prompt_width: int) -> int:
    """Returns the bytes of one layer's matrix products, per token."""
    heads = (2 * config.heads + 2 * config.kv_heads) * config.head_dim // get_shard_count("heads")
    mlp = 2 * config.mlp_width // get_shard_count("mlp")
    if config.experts:  # Buffers fit all tokens of the devices on the expert axis.
        mlp = (mlp + 2 * config.width) * config.experts_per_token * get_shard_count("experts")
    key_count = 0
    if config.compute.attention == "plain" and width:
        key_count = (width + get_query_block_size(width)) // 2 + prompt_width
    score_count = config.heads // get_shard_count("heads") * key_count
    # The MLP's output is saved only for a norm that follows it.
    outputs = config.width * (2 if config.traits.has_output_norms else 1)
    return (heads + outputs + mlp) * _get_itemsize(config) + score_count * _FLOAT32_BYTES


def _estimate_saved_bytes(config: DecoderConfig, width: int, prompt_width: int) -> int:
    """Returns the bytes that one row saves for the backward pass."""
    token_bytes = config.width * _get_itemsize(config)
    if config.compute.remat == "elementwise":
        token_bytes += _estimate_layer_bytes(config, 0, 0)  # Attention saves no logits.
        return config.layers * width * token_bytes + prompt_width * _estimate_cache_bytes_per_token(
            config
        )
    return config.layers * width * token_bytes
