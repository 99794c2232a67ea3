"""Optimizers and their learning-rate schedule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """Linear warm-up, then linear decay to zero at `steps`. Hashable, so jit can share programs."""

    name: str
    learning_rate: float
    steps: int
    warmup_steps: int = 0
    weight_decay: float = 0.0
    max_gradient_norm: float = 1.0
    head_learning_rate: float = 0.0  # For weights outside the decoder; 0 for `learning_rate`.

    def get_learning_rate(self, step: Any) -> Any:
        warmup_factor = jnp.minimum(1.0, (step + 1) / (self.warmup_steps + 1))
        return self.learning_rate * warmup_factor * (1 - step / self.steps)

    def build_transformation(self) -> optax.GradientTransformation:
        if self.name == "muon":
            transformation = optax.contrib.muon(
                self.get_learning_rate,
                weight_decay=self.weight_decay,
                adam_b2=0.95,
                muon_weight_dimension_numbers=_select_layer_matrices,
                consistent_rms=0.2,  # Matches Adam's update RMS, so both share a learning rate.
            )
        else:
            # `optax.adamw(mask=...)` would not match the state in stored checkpoints.
            transformation = optax.chain(
                optax.scale_by_adam(b2=0.95),
                optax.stateless(self._add_weight_decay),
                optax.scale_by_learning_rate(self.get_learning_rate),
            )
        if self.head_learning_rate:
            transformation = optax.chain(transformation, optax.stateless(self._scale_head_updates))
        return optax.chain(optax.stateless(self._clip_gradients), transformation)

    def _clip_gradients(self, grads: Any, _: Any) -> Any:
        return optax.tree.scale(
            1 / jnp.maximum(1, compute_norm(grads) / self.max_gradient_norm), grads
        )

    def _scale_head_updates(self, updates: Any, _: Any) -> Any:
        scale = self.head_learning_rate / self.learning_rate
        return {
            module: arrays if module == "decoder" else optax.tree.scale(scale, arrays)
            for module, arrays in updates.items()
        }

    def _add_weight_decay(self, updates: Any, params: Any) -> Any:
        def add_decay(path: Any, update: Any, weight: Any) -> Any:
            is_exempt = path[-1].key.endswith(("norm", "bias"))
            return update if is_exempt else update + self.weight_decay * weight

        return jax.tree.map_with_path(add_decay, updates, params)


def compute_norm(tree: Any) -> jax.Array:
    """Unlike `optax.tree.norm`, does not make XLA on a CPU store the square of every array."""
    return jnp.sqrt(sum(jnp.vecdot(x, x, precision="highest").sum() for x in jax.tree.leaves(tree)))


def _select_layer_matrices(params: Any) -> Any:
    """Muon takes the [layers, ..., in, out] matrices; Adam takes embeddings, norms and heads."""
    matrix = optax.contrib.MuonDimensionNumbers(reduction_axis=-2, output_axis=-1)
    return jax.tree.map(lambda x: matrix if x.ndim >= 3 else None, params)
