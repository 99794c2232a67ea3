"""The shape, sharding and initializer of every decoder weight."""

from typing import NamedTuple

import flax.linen as nn

from zen_cot import sharding
from zen_cot.models.config import DecoderConfig

_LORA_TARGETS = ("qkv", "attention_out", "gate", "up", "down")


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    dims: sharding.Dims
    init: nn.initializers.Initializer


def describe_weights(config: DecoderConfig) -> dict[str, WeightSpec]:
    """Returns each weight's spec by name. Per-layer weights are stacked on a leading dimension."""
    width = config.width
    embedding = WeightSpec(
        (config.vocab_size, width), ("vocab", "embed"), nn.initializers.normal(width**-0.5)
    )
    return {
        "embedding": embedding,
        **({} if config.tied_embeddings else {"unembedding": embedding}),
        "final_norm": _describe_norm(config, width),
        **{
            name: WeightSpec((config.layers, *shape), ("layers", *dims), init)
            for name, (shape, dims, init) in _describe_layer(config).items()
        },
    }


def is_per_layer(spec: WeightSpec) -> bool:
    return spec.dims[0] == "layers"


def check_mesh(config: DecoderConfig) -> None:
    """Raises InputError unless the current mesh shards every weight, and `kv_heads`, evenly."""
    for spec in describe_weights(config).values():
        sharding.check_divisible(spec.shape, spec.dims)
    sharding.check_divisible([config.kv_heads], ["heads"])


def _describe_norm(config: DecoderConfig, size: int) -> WeightSpec:
    return WeightSpec((size,), (None,), nn.initializers.constant(1 - config.traits.norm_offset))


def _describe_layer(config: DecoderConfig) -> dict[str, WeightSpec]:
    """In `qkv`, the columns of each key head's queries, key and value are contiguous."""
    width, mlp_width = config.width, config.mlp_width
    experts, rank = config.experts, config.lora_rank
    norm, zeros = _describe_norm(config, width), nn.initializers.zeros
    dense_init = nn.initializers.variance_scaling(0.5, "fan_in", "normal", batch_axis=0)
    query_width = config.heads * config.head_dim
    qkv_width = query_width + 2 * config.kv_heads * config.head_dim
    specs = {
        "attention_norm": norm,
        "qkv": WeightSpec((width, qkv_width), ("embed", "heads"), dense_init),
        "attention_out": WeightSpec((query_width, width), ("heads", "embed"), dense_init),
        "mlp_norm": norm,
    }
    if experts:
        init = nn.initializers.variance_scaling(0.5, "fan_in", "normal", batch_axis=(0, 1))
        router = WeightSpec((width, experts), ("embed", None), dense_init)
        up = WeightSpec((experts, width, mlp_width), ("experts", "expert_embed", "mlp"), init)
        down = WeightSpec((experts, mlp_width, width), ("experts", "mlp", "expert_embed"), init)
        specs |= {"router": router, "expert_gate": up, "expert_up": up, "expert_down": down}
    else:
        up = WeightSpec((width, mlp_width), ("embed", "mlp"), dense_init)
        down = WeightSpec((mlp_width, width), ("mlp", "embed"), dense_init)
        specs |= {"gate": up, "up": up, "down": down}
    if config.traits.qkv_bias:
        specs["qkv_bias"] = WeightSpec((qkv_width,), ("heads",), zeros)
    if config.traits.qk_norm:
        specs["q_norm"] = specs["k_norm"] = _describe_norm(config, config.head_dim)
    if config.traits.has_output_norms:
        specs["attention_output_norm"] = specs["mlp_output_norm"] = norm
    for name in _LORA_TARGETS:
        if rank and name in specs:
            (input_size, output_size), (input_dim, output_dim), _ = specs[name]
            specs[f"{name}_lora_a"] = WeightSpec((input_size, rank), (input_dim, None), dense_init)
            specs[f"{name}_lora_b"] = WeightSpec((rank, output_size), (None, output_dim), zeros)
    return specs
