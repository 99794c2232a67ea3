"""The objectives that apply a network to a microbatch and reduce a loss from `losses`.

The fields of a microbatch are scaled so that the batch's loss is the sum over its microbatches.
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax import Array

from zen_cot import losses
from zen_cot.models.attention import Prefix
from zen_cot.models.networks import Network, Params, PolicyOutput
from zen_cot.packing import PackedBatch
from zen_cot.training.update import Metrics

_Result = tuple[Array, Metrics]


@dataclasses.dataclass(frozen=True)
class NextTokenObjective:
    """Cross-entropy or REINFORCE (Eq. 4), depending on the `weight` field."""

    network: Network
    temperature: float = 1.0

    def __call__(self, params: Params, batch: PackedBatch, prefix: Prefix | None) -> _Result:
        weights_BT = batch.fields["weight"]
        output = self.network.run(params, batch, prefix, self.temperature, -weights_BT)
        loss = losses.next_token_loss(output.log_probs_BT, weights_BT).sum()
        return loss + _compute_balance_loss(self.network, batch, output), {}


@dataclasses.dataclass(frozen=True)
class ClippedObjective:
    """The clipped-ratio loss, plus `kl_weight` times the per-token KL estimate."""

    network: Network
    temperature: float
    clip_range: float
    kl_weight: float

    def __call__(self, params: Params, batch: PackedBatch, prefix: Prefix | None) -> _Result:
        fields, output = batch.fields, self.network.run(params, batch, prefix, self.temperature)
        ratios_BT = jnp.exp(output.log_probs_BT - fields["sampled_log_prob"])
        losses_BT = losses.clipped_ratio_loss(ratios_BT, fields["advantage"], self.clip_range)
        is_clipped_BT = jnp.sign(fields["advantage"]) * (ratios_BT - 1) > self.clip_range
        if self.kl_weight:
            kl_BT = losses.token_kl_loss(
                output.log_probs_BT, fields["reference_log_prob"], ratios_BT
            )
            losses_BT += self.kl_weight * kl_BT
        loss = (fields["token_weight"] * losses_BT).sum()
        metrics = {"clipped": (fields["share"] * is_clipped_BT).sum()}
        return loss + _compute_balance_loss(self.network, batch, output), metrics


@dataclasses.dataclass(frozen=True)
class PrmObjective:
    """Eq. 2 on labelled steps, and optionally the trunk's next-token loss on +1 steps."""

    network: Network
    loss_name: str
    has_language_loss: bool = True
    trains_decoder: bool = True

    def __call__(self, params: Params, batch: PackedBatch, prefix: Prefix | None) -> _Result:
        fields = batch.fields
        if not self.trains_decoder:  # Then no backward pass through the decoder is needed.
            prefix = jax.lax.stop_gradient(prefix)
        cotangent_BT = -fields["weight"] if self.has_language_loss else None
        logits_BT3, language = self.network.run(params, batch, prefix, cotangent_BT)
        labels_BT, weights_BT = fields["label"], fields["label_weight"]
        step_loss = (weights_BT * losses.PRM_LOSSES[self.loss_name](logits_BT3, labels_BT)).sum()
        accuracy = (weights_BT * (logits_BT3.argmax(-1) - 1 == labels_BT)).sum()
        loss = step_loss + _compute_balance_loss(self.network, batch, language)
        if self.has_language_loss:
            loss += losses.next_token_loss(language.log_probs_BT, fields["weight"]).sum()
        return loss, {"step_loss": step_loss, "accuracy": accuracy}


@dataclasses.dataclass(frozen=True)
class ValueObjective:
    network: Network

    def __call__(self, params: Params, batch: PackedBatch, prefix: Prefix | None) -> _Result:
        losses_BT = losses.value_loss(self.network.run(params, batch), batch.fields["return"])
        return (batch.fields["weight"] * losses_BT).sum(), {}


@dataclasses.dataclass(frozen=True)
class BoundaryObjective:
    network: Network

    def __call__(self, params: Params, batch: PackedBatch, prefix: Prefix | None) -> _Result:
        logits_BT = self.network.run(params, batch)
        losses_BT = optax.sigmoid_binary_cross_entropy(logits_BT, batch.fields["label"])
        return (batch.fields["weight"] * losses_BT).sum(), {}


def _compute_balance_loss(network: Network, batch: PackedBatch, output: PolicyOutput) -> Array:
    if output.imbalance_BT is None:
        return jnp.zeros(())
    return network.config.balance_weight * (batch.fields["share"] * output.imbalance_BT).sum()
