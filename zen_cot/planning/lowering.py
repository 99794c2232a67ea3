"""An experiment's programs, traced on shapes alone: no weights, no data and no devices."""

import functools
from typing import Any

import jax
import numpy as np

from zen_cot import packing, sharding
from zen_cot.inference import sampler
from zen_cot.models import networks
from zen_cot.models.networks import Network, Params
from zen_cot.packing import PackedBatch, Segment
from zen_cot.training import update

# The fields that any objective reads.
_FIELDS = dict.fromkeys(("target", "part", "scored", "label"), 0) | dict.fromkeys(
    "weight label_weight return advantage token_weight sampled_log_prob reference_log_prob".split(),
    0.0,
)


def trace_train_step(learner: update.Learner) -> Any:
    """Traces a whole update as one program, though a run executes it as several."""
    network, layout = learner.objective.network, learner.layout
    all_params = make_abstract_params(network)
    params, frozen = (
        {module: {name: all_params[module][name] for name in tree[module]} for module in tree}
        for tree in (learner.params, learner.frozen)
    )
    moments = jax.eval_shape(learner.optimizer.build_transformation().init, params)
    params_by_path = dict(jax.tree.leaves_with_path(params))
    # A moment's path ends in that of its weight, whose sharding it has.
    moments = jax.tree.map_with_path(
        lambda path, x: params_by_path.get(path[-2:]) or _make_abstract_array(x, ()), moments
    )
    state, segments = update.State(params, moments), [Segment([0], _FIELDS)]
    packs = packing.pack_sequences(segments, layout)
    if learner.shares_prompts:
        packs = packing.pack_groups([[0, 0]], segments, layout, network.supports_forks)
    step = jax.jit(update.Update(learner, state).__call__, donate_argnums=0)
    return step.trace(state, frozen, update.stack_microbatches(packs))


def trace_step_scores(network: Network, layout: packing.Layout) -> Any:
    def compute_logits(params: Params, prompts: PackedBatch, batch: PackedBatch) -> jax.Array:
        prefix = network.run(params, prompts, method="prefill")
        return network.run(params, batch, prefix).label_logits_BT3

    ((prompts, batches),) = packing.pack_groups([[0, 0]], [Segment([0], _FIELDS)], layout, True)
    return jax.jit(compute_logits).trace(make_abstract_params(network), prompts, batches[0])


def trace_sampler(network: Network, sampling: sampler.Sampling, prompts: int) -> Any:
    prompts += -prompts % sharding.get_shard_count("batch")
    make_zeros = functools.partial(np.zeros, dtype=np.int32)
    request = sampler.Request(
        make_zeros(0),
        make_zeros(prompts),
        make_zeros((prompts, sampling.prompt_width)),
        make_zeros(prompts),
        np.zeros((prompts * sampling.group_size, sampling.max_new_tokens, 2), np.float32),
    )
    return sampler.generate_tokens.trace(
        network, sampling, (0,), make_abstract_params(network), request
    )


def make_abstract_params(network: Network) -> Params:
    shapes = jax.eval_shape(lambda: networks.init_params(network, jax.random.key(0)))
    return networks.shard_params(network.config, shapes, _make_abstract_array)


def _make_abstract_array(x: Any, dims: sharding.Dims) -> jax.ShapeDtypeStruct:
    mesh = jax.sharding.get_mesh()
    array_sharding = jax.NamedSharding(
        jax.sharding.get_abstract_mesh() if mesh.empty else mesh,
        sharding.make_partition_spec(*dims),
    )
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=array_sharding)
