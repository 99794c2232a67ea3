"""The rates that training and decoding reach on one device."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from zen_cot.inference import sampler
from zen_cot.models import networks
from zen_cot.packing import Layout
from zen_cot.stages import budget, objectives
from zen_cot.stages.documents import Document, build_document_batch
from zen_cot.training import update
from zen_cot.training.optimizers import Optimizer

DECODE_BATCH_SIZE = 32
_MICROBATCH_COUNT = 4


class DecodingRate(NamedTuple):
    seconds_per_step: float
    bytes_per_second: float  # Given one read per weight and KV cache entry per step.


def measure_seconds(function: Callable[[], object]) -> float:
    jax.block_until_ready(function())
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def measure_decoding(model: networks.Model, token_count: int) -> DecodingRate:
    config, rng = model.config, np.random.default_rng(0)
    sampling = sampler.Sampling(token_count, 1.0, DECODE_BATCH_SIZE)
    seconds = measure_seconds(lambda: sampler.sample_completions(model, [[1] * 8], sampling, rng))
    mean_cached_tokens = DECODE_BATCH_SIZE * token_count / 2
    cache_size = mean_cached_tokens * 2 * config.layers * config.kv_heads * config.head_dim
    itemsize = jnp.dtype(config.compute.dtype).itemsize
    step_bytes = itemsize * (budget.count_parameters(config) + cache_size)
    return DecodingRate(seconds / token_count, step_bytes * token_count / seconds)


def measure_training(model: networks.Model, layout: Layout) -> float:
    """Returns the model FLOPs per second of a full optimizer step. It donates `model`'s weights."""
    shape = (_MICROBATCH_COUNT * layout.rows, layout.width)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=shape)
    documents = [Document([0], row) for row in ids.tolist()]
    batch = update.stack_microbatches(build_document_batch(documents, layout).packs["policy"])
    objective = objectives.NextTokenObjective(model.network)
    learner = update.Learner(model.params, objective, Optimizer("adamw", 1e-6, 2), layout)
    states = [update.init_state(learner)]
    take_step = update.Update(learner, states[0])

    def run_step() -> object:
        states.append(take_step(states.pop(), {}, batch)[0])
        return states

    step_flops = ids.size * budget.estimate_training_flops(model.config, layout.width / 2)
    return step_flops / measure_seconds(run_step)
