"""One optimizer step over a batch of packs.

Gradients accumulate over microbatches of one shape, so a batch of any size runs on the same few
programs, in the memory of one microbatch. A pack's rows share one backward pass of its prompts.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from zen_cot.packing import Layout, Pack, PackedBatch
from zen_cot.training.optimizers import Optimizer, compute_norm

Tree = Any
Metrics = dict[str, Any]

# On a CPU, each call maps its temporary buffers again, so one call takes many microbatches.
MICROBATCHES_PER_CALL = 16


class Objective(Protocol):
    """A hashable loss over microbatches, already scaled so that the batch's loss is their sum."""

    @property
    def network(self) -> Any:
        """A Flax module whose `prefill` turns prompt rows into a prefix, a tree of arrays."""

    def __call__(self, params: Tree, batch: PackedBatch, prefix: Any) -> tuple[Array, Metrics]: ...


@dataclasses.dataclass(frozen=True)
class Learner:
    """A network to train: its initial weights, its objective and its optimizer."""

    params: Tree
    objective: Objective
    optimizer: Optimizer
    layout: Layout
    frozen: Tree = dataclasses.field(default_factory=dict)  # Non-trainable weights.
    shares_prompts: bool = False  # Whether its packs store prompts apart from their completions.
    updates_per_batch: int = 1


class State(NamedTuple):
    params: Tree
    optimizer: Tree


class Stack(NamedTuple):
    """Microbatches stacked on a fixed-size leading axis. Entries past `size` are padding."""

    rows: PackedBatch
    size: Any


def merge_params(params: Tree, frozen: Tree) -> Tree:
    return {
        module: {**frozen.get(module, {}), **params.get(module, {})}
        for module in {**params, **frozen}
    }


def stack_microbatches(batch: Sequence[Pack]) -> list[tuple[PackedBatch | None, list[Stack]]]:
    """Also adds the field `share`, 1 / the batch's token count, for means over tokens."""
    token_count = sum(
        np.count_nonzero(rows.segments > 0) for pack in batch for rows in pack.microbatches
    )

    def build_stack(microbatches: tuple[PackedBatch, ...]) -> Stack:
        padded = microbatches + microbatches[:1] * (MICROBATCHES_PER_CALL - len(microbatches))
        rows = jax.tree.map(lambda *parts: np.stack(parts), *padded)
        rows.fields["share"] = np.float32(1 / token_count) * (rows.segments > 0)
        return Stack(rows, len(microbatches))

    def iter_stacks(microbatches: list[PackedBatch]) -> Iterator[Stack]:
        for _, same_shape in itertools.groupby(microbatches, key=lambda rows: rows.tokens.shape):
            for chunk in itertools.batched(same_shape, MICROBATCHES_PER_CALL):
                yield build_stack(chunk)

    return [(prompts, list(iter_stacks(microbatches))) for prompts, microbatches in batch]


def init_state(learner: Learner) -> State:
    # Not jitted: `zeros_like` then gives each moment the sharding of its weight.
    state = State(learner.params, learner.optimizer.build_transformation().init(learner.params))
    return jax.device_put(state, _get_shardings(state))


class Gradients:
    """Computes a stacked batch's gradient, sharded like the weights, and its summed metrics."""

    def __init__(self, objective: Objective, params: Tree) -> None:
        self._objective = objective
        shardings = _get_shardings(params)
        self._zeros = jax.jit(optax.tree.zeros_like, out_shardings=shardings)
        self._add_stack_gradients = jax.jit(
            _add_stack_gradients,
            static_argnums=0,
            donate_argnums=(1, 2),
            out_shardings=(shardings, None, None),
        )
        self._add_prompt_gradients = jax.jit(
            _add_prompt_gradients, static_argnums=0, donate_argnums=1, out_shardings=shardings
        )

    def __call__(self, params: Tree, frozen: Tree, batch: Any) -> tuple[Tree, list[Metrics]]:
        grads, metrics, network = self._zeros(params), [], self._objective.network
        for prompts, stacks in batch:
            prefix = d_prefix = None
            if prompts is not None:
                prefix, d_prefix = _prefill(network, params, frozen, prompts)
            for stack in stacks:
                grads, d_prefix, stack_metrics = self._add_stack_gradients(
                    self._objective, grads, d_prefix, params, frozen, stack, prefix
                )
                metrics.append(stack_metrics)
            if prompts is not None:
                grads = self._add_prompt_gradients(
                    network, grads, d_prefix, params, frozen, prompts
                )
        return grads, metrics


class Update:
    """Applies one optimizer step. It donates the buffers of the old state."""

    def __init__(self, learner: Learner, state: State) -> None:
        self._optimizer = learner.optimizer
        self._gradients = Gradients(learner.objective, state.params)
        self._apply_gradients = jax.jit(
            _apply_gradients,
            static_argnums=0,
            donate_argnums=(1, 2),
            out_shardings=(_get_shardings(state), None, _get_shardings(state.params)),
        )

    def __call__(
        self, state: State, frozen: Tree, batch: Any, while_waiting: Callable[[], object] = dict
    ) -> tuple[State, list[Metrics]]:
        """Takes a batch from `stack_microbatches`. Returns metrics on the device, to be summed.

        `while_waiting` is called while the device computes gradients. If it raises, `state` is
        still valid.
        """
        grads, metrics = self._gradients(state.params, frozen, batch)
        while_waiting()
        state, norms, _ = self._apply_gradients(self._optimizer, state, grads)
        return state, [{"loss": 0.0}, *metrics, norms]


def _get_shardings(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.sharding, tree)


@jax.jit(static_argnums=0)
def _prefill(network: Any, params: Tree, frozen: Tree, prompts: PackedBatch) -> tuple[Any, Tree]:
    prefix = network.run(merge_params(params, frozen), prompts, method="prefill")
    return prefix, jax.tree.map(jnp.zeros_like, prefix)


def _add_stack_gradients(
    objective: Objective,
    grads: Tree,
    d_prefix: Tree,
    params: Tree,
    frozen: Tree,
    stack: Stack,
    prefix: Any,
) -> tuple[Tree, Tree, Metrics]:
    def compute_loss(params: Tree, prefix: Tree, index: Array) -> tuple[Array, Metrics]:
        rows = jax.tree.map(lambda x: x[index], stack.rows)
        value, metrics = objective(merge_params(params, frozen), rows, prefix)
        return value, {"loss": value, **metrics}

    def add_microbatch(index: Array, carry: Tree) -> Tree:
        *sums, total_metrics = carry
        _, vjp_fn, metrics = jax.vjp(
            functools.partial(compute_loss, index=index), params, prefix, has_aux=True
        )
        return *_add_gradients(sums, vjp_fn, jnp.ones(())), optax.tree.add(total_metrics, metrics)

    metrics = optax.tree.zeros_like(jax.eval_shape(compute_loss, params, prefix, stack.size)[1])
    return jax.lax.fori_loop(0, stack.size, add_microbatch, (grads, d_prefix, metrics))


def _add_prompt_gradients(
    network: Any, grads: Tree, d_prefix: Tree, params: Tree, frozen: Tree, prompts: PackedBatch
) -> Tree:
    """Runs the prefill again, so that its activations are not stored beside the completions'."""
    _, vjp_fn = jax.vjp(lambda trained: _prefill(network, trained, frozen, prompts)[0], params)
    return _add_gradients([grads], vjp_fn, d_prefix)[0]


def _add_gradients(sums: list[Tree], vjp_fn: Any, cotangent: Tree) -> list[Tree]:
    """Returns `sums + vjp_fn(cotangent)`. Each layer adds in place, so no second copy exists."""
    references = jax.tree.map(jax.new_ref, sums)
    vjp_fn.with_refs(*references)(cotangent)
    return jax.tree.map(jax.freeze, references)


def _apply_gradients(
    optimizer: Optimizer, state: State, grads: Tree
) -> tuple[State, Metrics, Tree]:
    """Leaves `state` unchanged if the gradient is not finite.

    Also returns the updates, so that XLA stores them in the donated buffers of `grads`.
    """
    updates, moments = optimizer.build_transformation().update(grads, state.optimizer, state.params)
    updated = State(optax.apply_updates(state.params, updates), moments)
    norms = {
        "gradient_norm": compute_norm(grads),
        "relative_update": compute_norm(updates) / compute_norm(state.params),
    }
    return optax.tree.where(jnp.isfinite(norms["gradient_norm"]), updated, state), norms, updates
