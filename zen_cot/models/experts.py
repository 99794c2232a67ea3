"""The mixture-of-experts block: dropless top-k routing with grouped matrix products.

Shape suffixes: N tokens, D model width, E experts, K experts per token, F expert width.
"""

import jax
import jax.numpy as jnp
from jax import Array

from zen_cot import losses, sharding
from zen_cot.kernels.matmul import matmul
from zen_cot.models.config import DecoderConfig


def apply_experts(
    config: DecoderConfig, weights: dict[str, Array], x_ND: Array, segments_BT: Array | None
) -> tuple[Array, Array | None]:
    """Returns the block's output and, given `segments_BT`, each token's load-balancing term."""
    probs_NE = jax.nn.softmax(matmul(x_ND, weights["router"], jnp.float32))
    gates_NK, expert_ids_NK = jax.lax.top_k(probs_NE, config.experts_per_token)
    if config.normalize_routing:
        gates_NK /= gates_NK.sum(-1, keepdims=True)
    token_inputs = [
        sharding.pad_to_multiples(x, [sharding.get_shard_count("expert_batch")])
        for x in (x_ND, gates_NK.astype(x_ND.dtype), expert_ids_NK)
    ]
    token_dims, up_dims, down_dims = ("expert_batch",), ("experts", None, "mlp"), ("experts", "mlp")
    matrix_dims = {"expert_gate": up_dims, "expert_up": up_dims, "expert_down": down_dims}
    # Without the constraint, JAX cannot accumulate a gradient in place through `map_shards`.
    matrices = [
        sharding.constrain(_pad_expert_matrix(weights[name], dims).astype(x_ND.dtype), *dims)
        for name, dims in matrix_dims.items()
    ]
    input_dims = [token_dims] * 3 + list(matrix_dims.values())
    apply_sharded = sharding.map_shards(_apply_local_experts, input_dims, token_dims)
    out_ND = apply_sharded(*token_inputs, *matrices)[: len(x_ND)]
    if segments_BT is None:
        return out_ND, None
    is_routed_NE = jax.nn.one_hot(expert_ids_NK, config.experts).sum(1)
    is_routed_BTE = is_routed_NE.reshape(*segments_BT.shape, -1)
    probs_BTE = probs_NE.reshape(*segments_BT.shape, -1)
    return out_ND, losses.balance_loss(is_routed_BTE, probs_BTE, segments_BT)


def _pad_expert_matrix(matrix: Array, dims: sharding.Dims) -> Array:
    """Decoding has more shards of "mlp" than `check_mesh` requires. Zero units change nothing."""
    return sharding.pad_to_multiples(matrix, [sharding.get_shard_count(dim) for dim in dims])


def _apply_local_experts(
    x_ND: Array, gates_NK: Array, ids_NK: Array, gate_EDF: Array, up_EDF: Array, down_EFD: Array
) -> Array:
    """Sorts the tokens by expert. Those routed to other devices sort last, and are masked."""
    local_count, experts_per_token = len(gate_EDF), ids_NK.shape[1]
    local_ids = ids_NK.ravel() - local_count * sharding.get_shard_index("experts")
    local_ids = jnp.where((local_ids >= 0) & (local_ids < local_count), local_ids, local_count)
    order = jnp.argsort(local_ids)
    group_sizes_E = jnp.bincount(local_ids, length=local_count + 1)[:local_count]
    is_local = (local_ids[order] < local_count)[:, None]

    def multiply_groups(x: Array, weights: Array) -> Array:
        # Rows past the last group are undefined, in the forward and the backward pass.
        product = jax.lax.ragged_dot(jnp.where(is_local, x, 0), weights, group_sizes_E)
        return jnp.where(is_local, product, 0)

    x = x_ND[order // experts_per_token]
    hidden = jax.nn.silu(multiply_groups(x, gate_EDF)) * multiply_groups(x, up_EDF)
    y = multiply_groups(hidden, down_EFD)
    y_NKD = y[jnp.argsort(order)].reshape(*ids_NK.shape, -1)
    return sharding.sum_over_shards((gates_NK[..., None] * y_NKD).sum(1), "experts", "mlp")
