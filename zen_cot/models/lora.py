"""Low-rank adapters (Hu et al. 2021): initialization, parameter partitioning and merging."""

import functools

import jax
from jax import Array

from zen_cot.models import networks
from zen_cot.models.config import DecoderConfig
from zen_cot.models.networks import Model, Params
from zen_cot.models.weights import describe_weights


def add_adapters(model: Model, rank: int, alpha: float, seed: int) -> Model:
    """Returns an equivalent model with adapters whose product is zero. `rank=0` adds none."""
    if not rank:
        return model
    model = model.with_config(lora_rank=rank, lora_scale=alpha / rank)
    adapters = _init_adapters(model.config, jax.random.key(seed))
    decoder = model.params["decoder"] | networks.shard_params(model.config, adapters)["decoder"]
    return model.with_params(model.params | {"decoder": decoder})


def split_trainable(config: DecoderConfig, params: Params) -> tuple[Params, Params]:
    """Returns (trainable, frozen) parameters. With adapters, only they and the head train."""
    if not config.lora_rank:
        return params, {}
    frozen = {name: x for name, x in params["decoder"].items() if not _is_adapter(name)}
    adapters = {name: x for name, x in params["decoder"].items() if _is_adapter(name)}
    return params | {"decoder": adapters}, {"decoder": frozen}


def merge_adapters(model: Model) -> Model:
    """Returns an equivalent model without adapters."""
    if not model.config.lora_rank:
        return model
    weights = model.params["decoder"]
    merged = {name: x for name, x in weights.items() if not _is_adapter(name)}
    for name in [name for name in merged if f"{name}_lora_a" in weights]:
        a, b = weights[f"{name}_lora_a"], weights[f"{name}_lora_b"]
        merged[name] = _add_product(weights[name], a, b, model.config.lora_scale)
    model = model.with_config(lora_rank=0, lora_scale=0.0)
    return model.with_params(model.params | {"decoder": merged})


def _is_adapter(name: str) -> bool:
    return "_lora_" in name


@functools.partial(jax.jit, static_argnums=0)
def _init_adapters(config: DecoderConfig, key: Array) -> Params:
    specs = {name: spec for name, spec in describe_weights(config).items() if _is_adapter(name)}
    subkeys = jax.random.split(key, len(specs))
    adapters = {
        name: spec.init(subkey, spec.shape)
        for (name, spec), subkey in zip(specs.items(), subkeys, strict=True)
    }
    return {"decoder": adapters}


@jax.jit
def _add_product(weight: Array, a: Array, b: Array, scale: float) -> Array:
    return weight + scale * jax.numpy.matmul(a, b, precision="highest")
