"""The decoder: RMSNorm, RoPE, grouped-query attention and a gated MLP.

Whole sequences scan over the layers, so compile time is independent of depth. A scan copies each
layer's weights, which would dominate a step of one token, so `decode_token` unrolls the layers.

Shape suffixes: B rows, T tokens per row, N = B * T, L layers, D model width, F MLP width,
V vocabulary; K, G and H as in `attention`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from zen_cot import sharding
from zen_cot.kernels.matmul import Transposed, matmul, prepare_for_decoding
from zen_cot.kernels.softcap import apply_softcap
from zen_cot.models import attention, experts
from zen_cot.models.attention import Angles, KeysValues
from zen_cot.models.config import DecoderConfig
from zen_cot.models.weights import describe_weights, is_per_layer

Weights = dict[str, Any]
# (queries, the new tokens' keys and values, one layer's context, the config, whether the layer has
# a sliding window) -> the attention output
Attend = Callable[[Array, KeysValues, Any, DecoderConfig, Array], Array]
# The same arguments -> the attention output, and the layer's context for the next token
AttendAndCache = Callable[[Array, KeysValues, Any, DecoderConfig, bool], tuple[Array, Any]]


class DecoderOutput(NamedTuple):
    hidden_BTD: Array
    kv_cache: KeysValues  # The input tokens' keys and values, in every layer.
    imbalance_BT: Any  # The load-balancing loss terms, averaged over layers; None without experts.


class UnstackedWeights(NamedTuple):
    shared: Weights  # The embeddings and the final norm.
    layers: list[Weights]


class Decoder(nn.Module):
    config: DecoderConfig

    def setup(self) -> None:
        self.weights = {
            name: self.param(name, weight.init, weight.shape)
            for name, weight in describe_weights(self.config).items()
        }

    def get_unembedding(self) -> Array:
        return _get_unembedding(self.config, self.weights)

    def __call__(
        self,
        tokens_BT: Array,
        positions_BT: Array,
        segments_BT: Array | None,
        attend: Attend,
        context: Any,
    ) -> DecoderOutput:
        """`context` is a pytree with a leading layer dimension. `attend` receives one slice."""
        config = self.config
        all_angles = attention.compute_rotary_angles(config, positions_BT)
        stacked_weights = {
            name: self.weights[name]
            for name, weight in describe_weights(config).items()
            if is_per_layer(weight)
        }

        # Attention is outside `_save_matmuls_only`: each kernel chooses what its gradient needs.
        def apply_layer(x_ND: Array, inputs: tuple[Weights, Any, Array]) -> tuple[Array, Any]:
            weights, layer_context, is_sliding = inputs
            angles = attention.select_layer_angles(all_angles, is_sliding)
            q_BKGTH, kv = _save_matmuls_only(_project_qkv)(config, weights, x_ND, angles)
            attention_BKGTH = attend(q_BKGTH, kv, layer_context, config, is_sliding)
            x_ND, imbalance_BT = _save_matmuls_only(_add_attention_and_mlp)(
                config, weights, x_ND, attention_BKGTH, segments_BT
            )
            return x_ND, (kv, imbalance_BT)

        if config.compute.remat == "layers":
            apply_layer = jax.checkpoint(apply_layer, prevent_cse=False)
        x_ND = _embed_tokens(config, self.weights, tokens_BT)
        is_sliding_L = jnp.array([i in config.sliding_layers for i in range(config.layers)])
        layer_inputs = stacked_weights, context, is_sliding_L
        x_ND, (kv_cache, imbalances) = jax.lax.scan(apply_layer, x_ND, layer_inputs)
        x_ND = _apply_rms_norm(config, x_ND, self.weights["final_norm"])
        return DecoderOutput(
            x_ND.reshape(*tokens_BT.shape, -1),
            KeysValues(*(sharding.constrain(x, "layers", "rows", "kv_heads") for x in kv_cache)),
            None if imbalances is None else imbalances.mean(0),
        )


def unstack_weights(config: DecoderConfig, weights: Weights) -> UnstackedWeights:
    """Casts, reshards and splits the weights for `decode_token`, once before the decode loop."""
    unstacked = UnstackedWeights({}, [{} for _ in range(config.layers)])
    for name, spec in describe_weights(config).items():
        weight = weights[name] if "norm" in name else weights[name].astype(config.compute.dtype)
        if not is_per_layer(spec):
            unstacked.shared[name] = _reshard_for_decoding(weight, spec.dims)
            continue
        for index, layer in enumerate(unstacked.layers):
            x = _reshard_for_decoding(weight[index], spec.dims[1:])
            layer[name] = prepare_for_decoding(x) if x.ndim == 2 else x
    return unstacked


@sharding.use_decoding_axes()
def decode_token(
    config: DecoderConfig,
    weights: UnstackedWeights,
    tokens_B: Array,
    positions_B: Array,
    attend: AttendAndCache,
    contexts: Sequence[Any],
) -> tuple[Array, list[Any]]:
    """Returns the next token's `logits_BV`, and each layer's new context."""
    all_angles = attention.compute_rotary_angles(config, positions_B[:, None])

    @jax.jit(static_argnums=3)  # Traced once for all layers of a type.
    def apply_layer(
        x_ND: Array, weights: Weights, context: Any, is_sliding: bool
    ) -> tuple[Array, Any]:
        angles = attention.select_layer_angles(all_angles, is_sliding)
        q_BKGTH, kv = _project_qkv(config, weights, x_ND, angles)
        attention_BKGTH, context = attend(q_BKGTH, kv, context, config, is_sliding)
        return _add_attention_and_mlp(config, weights, x_ND, attention_BKGTH, None)[0], context

    x_ND, new_contexts = _embed_tokens(config, weights.shared, tokens_B), []
    for index, (layer_weights, context) in enumerate(zip(weights.layers, contexts, strict=True)):
        x_ND, context = apply_layer(x_ND, layer_weights, context, index in config.sliding_layers)
        new_contexts.append(context)
    x_ND = _apply_rms_norm(config, x_ND, weights.shared["final_norm"])
    logits_BV = matmul(x_ND, Transposed(_get_unembedding(config, weights.shared)), jnp.float32)
    # The barrier stores the logits in row order once, for all their readers.
    logits_BV = jax.lax.optimization_barrier(apply_softcap(logits_BV, config.logit_softcap))
    logits_BV = sharding.constrain(logits_BV, "batch", "vocab")
    return sharding.constrain(logits_BV, "rows", "kv_heads"), new_contexts


def _reshard_for_decoding(weight: Array, dims: sharding.Dims) -> Array:
    # Without the first constraint, XLA would reshard all layers at once, by replicating them.
    weight = sharding.constrain(weight, *dims)
    with sharding.use_decoding_axes():
        return sharding.constrain(weight, *dims)


def _save_matmuls_only(function: Callable[..., Any]) -> Callable[..., Any]:
    """The backward pass of `function(config, ...)` recomputes its elementwise operations."""
    policy = jax.checkpoint_policies.dots_saveable
    return jax.checkpoint(function, policy=policy, prevent_cse=False, static_argnums=0)


def _embed_tokens(config: DecoderConfig, weights: Weights, tokens: Array) -> Array:
    x_ND = sharding.take_rows(weights["embedding"], tokens.ravel(), "vocab", "embed")
    x_ND = x_ND.astype(config.compute.dtype)
    return x_ND * config.width**0.5 if config.traits.scales_embeddings else x_ND


def _get_unembedding(config: DecoderConfig, weights: Weights) -> Array:
    return weights["embedding" if config.tied_embeddings else "unembedding"]


def _project_qkv(
    config: DecoderConfig, weights: Weights, x_ND: Array, angles: Angles
) -> tuple[Array, KeysValues]:
    h_ND = _apply_rms_norm(config, sharding.constrain(x_ND, "batch"), weights["attention_norm"])
    qkv = sharding.constrain(_apply_linear(config, weights, "qkv", h_ND), "batch", "heads")
    if config.traits.qkv_bias:
        qkv += weights["qkv_bias"].astype(qkv.dtype)
    qkv = sharding.constrain(qkv, "rows", "kv_heads")
    qkv = qkv.reshape(*angles[0].shape[:2], config.kv_heads, -1, config.head_dim)
    qkv = sharding.constrain(qkv.transpose(0, 2, 3, 1, 4), "rows", "kv_heads")
    q, k, v = qkv[:, :, :-2], qkv[:, :, -2:-1], qkv[:, :, -1]
    if config.traits.qk_norm:
        q = _apply_rms_norm(config, q, weights["q_norm"])
        k = _apply_rms_norm(config, k, weights["k_norm"])
    query_scale = (config.query_scalar or config.head_dim) ** -0.5
    q = attention.apply_rotary_embedding(q, angles) * query_scale
    return q, KeysValues(attention.apply_rotary_embedding(k, angles)[:, :, 0], v)


def _add_attention_and_mlp(
    config: DecoderConfig,
    weights: Weights,
    x_ND: Array,
    attention_BKGTH: Array,
    segments_BT: Array | None,
) -> tuple[Array, Array | None]:
    """Returns the layer's output, and the load-balancing terms of its experts."""

    def add_residual(x_ND: Array, output_ND: Array, norm_name: str) -> Array:
        if config.traits.has_output_norms:
            output_ND = sharding.constrain(output_ND, "batch")
            output_ND = _apply_rms_norm(config, output_ND, weights[norm_name])
        return sharding.constrain(x_ND + output_ND, "batch")

    linear = functools.partial(_apply_linear, config, weights)
    attention_output = attention_BKGTH.transpose(0, 3, 1, 2, 4).reshape(len(x_ND), -1)
    attention_output = sharding.constrain(attention_output.astype(x_ND.dtype), "rows", "kv_heads")
    attention_output = sharding.constrain(attention_output, "batch", "heads")
    x_ND = add_residual(x_ND, linear("attention_out", attention_output), "attention_output_norm")
    h_ND = _apply_rms_norm(config, x_ND, weights["mlp_norm"])
    if config.experts:
        out_ND, imbalance_BT = experts.apply_experts(config, weights, h_ND, segments_BT)
    else:
        h_NF = config.traits.activation(linear("gate", h_ND)) * linear("up", h_ND)
        out_ND, imbalance_BT = linear("down", sharding.constrain(h_NF, "batch", "mlp")), None
    return add_residual(x_ND, out_ND, "mlp_output_norm"), imbalance_BT


def _apply_linear(config: DecoderConfig, weights: Weights, name: str, x: Array) -> Array:
    y = matmul(x, weights[name])
    if config.lora_rank:
        a, b = weights[f"{name}_lora_a"], weights[f"{name}_lora_b"]
        y += config.lora_scale * matmul(matmul(x, a), b)
    return y


def _apply_rms_norm(config: DecoderConfig, x: Array, scale: Array) -> Array:
    if offset := config.traits.norm_offset:
        scale = scale + offset
    x_f32 = x.astype(jnp.float32)
    inverse_rms = jax.lax.rsqrt(jnp.mean(x_f32 * x_f32, -1, keepdims=True) + config.norm_eps)
    return (x_f32 * inverse_rms * scale).astype(x.dtype)
