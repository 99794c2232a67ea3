"""The policy, the PRM, the value network and the step extractor: four heads on one decoder."""

import dataclasses
import functools
import math
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zen_cot import sharding
from zen_cot.errors import InputError
from zen_cot.kernels.log_probs import compute_log_probs
from zen_cot.models import attention
from zen_cot.models.attention import Prefix
from zen_cot.models.compute import resolve_compute
from zen_cot.models.config import DecoderConfig
from zen_cot.models.decoder import Decoder, DecoderOutput
from zen_cot.models.weights import describe_weights, is_per_layer
from zen_cot.packing import PackedBatch
from zen_cot.runtime.devices import describe_local_device
from zen_cot.text.step_templates import StepEncoder
from zen_cot.text.tokens import Tokenizer

Params = dict[str, Any]

PRM_SIZE_RATIO = 8
EXTRACTOR_LOOKAHEAD = 6  # Tokens.
_POOLED_LAYER_COUNT, _POOLED_WIDTH, _POOLED_INPUT_SCALE = 8, 64, 0.25
_POOLED_PRIOR_LOGIT = -5.0  # An untrained head gives a step of 20 tokens a 10% chance of -1.
_MAX_LOGIT, _ABSENT_LABEL_LOGIT = 30.0, -1e4


class PolicyOutput(NamedTuple):
    log_probs_BT: Array  # Of the `target` field.
    imbalance_BT: Array | None  # Of the experts, if there are any.


class PrmOutput(NamedTuple):
    label_logits_BT3: Array  # For -1, 0 and +1, to be read where the `scored` field is not 0.
    language: PolicyOutput


class Network(nn.Module):
    config: DecoderConfig
    supports_forks: ClassVar[bool] = False  # Whether packed chains may branch from one another.

    def setup(self) -> None:
        self.decoder = Decoder(self.config)

    @nn.nowrap
    def run(self, params: Params, *args: Any, method: Any = None) -> Any:
        """Calls the network, or one of its methods, as a pure function of `params`."""
        return self.apply({"params": params}, *args, method=method)

    def compute_hidden_states(self, batch: PackedBatch, prefix: Prefix | None) -> DecoderOutput:
        attend = functools.partial(attention.attend_packed, self.config.compute.attention, batch)
        return self.decoder(batch.tokens, batch.positions, batch.segments, attend, prefix)

    def prefill(self, prompts: PackedBatch, prefix: Prefix | None = None) -> Prefix:
        return self.compute_hidden_states(prompts, prefix).kv_cache

    def predict_targets(
        self,
        output: DecoderOutput,
        batch: PackedBatch,
        temperature: float = 1.0,
        expected_cotangent_BT: Array | None = None,
    ) -> PolicyOutput:
        """`expected_cotangent_BT` only saves time: see `log_probs.compute_log_probs`."""
        # A device's rows are joined, so that only its last chunk of logits has padding.
        shard_count = math.gcd(len(batch.tokens), sharding.get_shard_count("batch"))
        hidden, targets, cotangent = jax.tree.map(
            lambda x: x.reshape(shard_count, -1, *x.shape[2:]),
            (output.hidden_BTD, batch.fields["target"], expected_cotangent_BT),
        )
        unembed_VD, chunk_size = self.decoder.get_unembedding(), self.config.compute.logit_tokens
        result = compute_log_probs(
            hidden,
            unembed_VD,
            targets,
            cotangent,
            temperature,
            chunk_size,
            self.config.logit_softcap,
        )
        return PolicyOutput(result.reshape(batch.tokens.shape), output.imbalance_BT)


class Policy(Network):
    def __call__(
        self,
        batch: PackedBatch,
        prefix: Prefix | None = None,
        temperature: float = 1.0,
        expected_cotangent_BT: Array | None = None,
    ) -> PolicyOutput:
        output = self.compute_hidden_states(batch, prefix)
        return self.predict_targets(output, batch, temperature, expected_cotangent_BT)


class ProcessRewardModel(Network):
    """Eq. 1, for every step in one causal pass.

    The trunk stays a language model of good steps, and the head also receives each step's
    surprisal: a small trunk detects a wrong token far sooner than a head learns to look for it.
    """

    supports_forks: ClassVar[bool] = True
    head_modules: ClassVar[set[str]] = {"step_state", "step_surprise", "step_label"}

    @nn.compact
    def __call__(
        self,
        batch: PackedBatch,
        prefix: Prefix | None = None,
        expected_cotangent_BT: Array | None = None,
    ) -> PrmOutput:
        """Reads the fields target, part (of each target) and scored (the part that ends, or 0)."""
        output = self.compute_hidden_states(batch, prefix)
        language = self.predict_targets(output, batch, 1.0, expected_cotangent_BT)
        surprisal_BT = -jax.lax.stop_gradient(language.log_probs_BT)
        return PrmOutput(self.compute_logits(batch, output, surprisal_BT), language)

    def compute_logits(
        self, batch: PackedBatch, output: DecoderOutput, surprisal_BT: Array
    ) -> Array:
        in_step_BTT = (batch.segments[:, :, None] == batch.segments[:, None]) & (
            batch.fields["scored"][:, :, None] == batch.fields["part"][:, None]
        )
        surprisal_BTT = jnp.where(in_step_BTT, surprisal_BT[:, None], 0.0)
        surprisal_BT2 = jnp.log1p(jnp.stack([surprisal_BTT.sum(-1), surprisal_BTT.max(-1)], -1))
        features = nn.Dense(self.config.width, name="step_state")(output.hidden_BTD)
        features += nn.Dense(self.config.width, use_bias=False, name="step_surprise")(surprisal_BT2)
        return _make_label_layer()(jax.nn.silu(features))


class PlainProcessRewardModel(ProcessRewardModel):
    """The paper's PRM: a linear head on a step's last hidden state."""

    head_modules: ClassVar[set[str]] = {"step_label"}

    def compute_logits(
        self, batch: PackedBatch, output: DecoderOutput, surprisal_BT: Array
    ) -> Array:
        return _make_label_layer()(output.hidden_BTD)


class PooledProcessRewardModel(ProcessRewardModel):
    """Each token gives evidence for the labels -1 and 0, and a step's logit is their log-sum-exp.

    An error is then detected at its own token, and need not be carried to the end of the step.
    """

    head_modules: ClassVar[set[str]] = {"token_state", "token_surprisal", "step_label"}

    def compute_logits(
        self, batch: PackedBatch, output: DecoderOutput, surprisal_BT: Array
    ) -> Array:
        # The attention values of several layers expose intermediate states at no extra cost.
        layers = np.unique(np.linspace(0, self.config.layers - 1, _POOLED_LAYER_COUNT).astype(int))
        values = [output.kv_cache.values[index].swapaxes(1, 2) for index in layers]
        states = [x.reshape(*surprisal_BT.shape, -1) for x in (output.hidden_BTD, *values)]
        states_BTD = jnp.concatenate(
            [jax.nn.standardize(x.astype(jnp.float32)) for x in states], -1
        )
        # A token is a target one position before the decoder reads it.
        surprisal_BT, parts_BT, segments_BT = (
            jnp.roll(x, 1, -1) for x in (surprisal_BT, batch.fields["part"], batch.segments)
        )
        parts_BT = jnp.where((segments_BT == batch.segments).at[:, 0].set(False), parts_BT, -1)
        surprisal_BT2 = jnp.stack([jnp.log1p(surprisal_BT), -jnp.expm1(-surprisal_BT)], -1)
        # The scale keeps Adam's first steps from saturating the hidden units.
        features = nn.Dense(_POOLED_WIDTH, name="token_state")(states_BTD * _POOLED_INPUT_SCALE)
        features += nn.Dense(_POOLED_WIDTH, use_bias=False, name="token_surprisal")(surprisal_BT2)
        evidence_BT2 = _make_label_layer(2)(jax.nn.silu(features)) + _POOLED_PRIOR_LOGIT
        in_step_BTT = (batch.segments[:, :, None] == batch.segments[:, None]) & (
            batch.fields["scored"][:, :, None] == parts_BT[:, None]
        )
        odds_BT2 = jnp.exp(_MAX_LOGIT * jnp.tanh(evidence_BT2 / _MAX_LOGIT))
        odds_BT2 = jnp.matmul(in_step_BTT.astype(jnp.float32), odds_BT2, precision="highest")
        logits_BT2 = jnp.log(odds_BT2 + math.exp(-_MAX_LOGIT))
        return jnp.pad(logits_BT2, [(0, 0), (0, 0), (0, 1)])  # The logit of +1 is 0.


class BinaryProcessRewardModel(ProcessRewardModel):
    """A published PRM: a linear head with the labels -1 and +1, and no language-model head."""

    head_modules: ClassVar[set[str]] = {"step_label"}

    @nn.compact
    def __call__(
        self,
        batch: PackedBatch,
        prefix: Prefix | None = None,
        expected_cotangent_BT: Array | None = None,
    ) -> PrmOutput:
        output = self.compute_hidden_states(batch, prefix)
        hidden_BTD = output.hidden_BTD
        if "step_hidden" in self.head_modules:
            hidden_BTD = jax.nn.relu(nn.Dense(self.config.width, name="step_hidden")(hidden_BTD))
        logits_BT3 = jnp.insert(_make_label_layer(2)(hidden_BTD), 1, _ABSENT_LABEL_LOGIT, -1)
        return PrmOutput(
            logits_BT3, PolicyOutput(jnp.zeros(batch.tokens.shape), output.imbalance_BT)
        )


class BinaryMlpProcessRewardModel(BinaryProcessRewardModel):
    head_modules: ClassVar[set[str]] = {"step_hidden", "step_label"}


def _make_label_layer(label_count: int = 3) -> nn.Dense:
    return nn.Dense(label_count, kernel_init=nn.initializers.zeros, name="step_label")


class Backbone(NamedTuple):
    size_ratio: float  # The policy's layer count divided by the PRM's.
    is_trained: bool


PRM_HEADS = {
    "pooled": PooledProcessRewardModel,
    "surprisal": ProcessRewardModel,
    "plain": PlainProcessRewardModel,
}
PRM_BACKBONES = {
    "fine_tuned": Backbone(1, is_trained=True),
    "frozen": Backbone(1, is_trained=False),
    "separate": Backbone(PRM_SIZE_RATIO, is_trained=True),
}


def find_prm_type(head: Params, is_binary: bool) -> type[ProcessRewardModel]:
    """Returns the network that has the modules of a stored `head`."""
    binary_types = (BinaryProcessRewardModel, BinaryMlpProcessRewardModel)
    for network_type in binary_types if is_binary else PRM_HEADS.values():
        if network_type.head_modules == head.keys():
            return network_type
    raise InputError(f"no PRM head consists of the modules {', '.join(head)}")


class ValueNetwork(Network):
    @nn.compact
    def __call__(self, batch: PackedBatch, prefix: Prefix | None = None) -> Array:
        """Returns b(x) of Eq. 4, to be read at each prompt's last token."""
        head = nn.Dense(1, kernel_init=nn.initializers.zeros, name="value")
        return head(self.compute_hidden_states(batch, prefix).hidden_BTD)[..., 0]


class StepExtractor(Network):
    @nn.compact
    def __call__(self, batch: PackedBatch, prefix: Prefix | None = None) -> Array:
        """Returns, for each token, the logit that a step begins with it.

        The preceding words do not determine that, so the head also reads some that follow.
        """
        head = nn.Conv(
            1,
            (EXTRACTOR_LOOKAHEAD + 2,),
            padding=[(1, EXTRACTOR_LOOKAHEAD)],
            kernel_init=nn.initializers.zeros,
            name="boundary",
        )
        return head(self.compute_hidden_states(batch, prefix).hidden_BTD)[..., 0]


@dataclasses.dataclass(frozen=True)
class Model:
    """A network with its weights and its tokenizer."""

    network: Network
    params: Params
    tokenizer: Tokenizer
    is_foreign: bool = False  # It was not saved by us, so it has never seen the scratchpad format.
    # Of the problems that zen_cot trained it on, at any stage. Evaluation leaves them out.
    training_keys: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    scores_answer: bool = True  # For a PRM: its score for the answer was trained.
    # What zen_cot trained it on: a built-in task, the class name of a user's task, or "".
    task_name: str = ""
    chain_format: str = "scratchpad"  # A key of `text.formats.CHAIN_FORMATS`.
    step_encoder: StepEncoder | None = None  # For a PRM that does not read the scratchpad format.
    directory: Path | None = None  # From which it was loaded.

    @property
    def config(self) -> DecoderConfig:
        return self.network.config

    def with_params(self, params: Params) -> "Model":
        return dataclasses.replace(self, params=params)

    def with_config(self, **changes: Any) -> "Model":
        network = type(self.network)(dataclasses.replace(self.config, **changes))
        return dataclasses.replace(self, network=network)

    def with_compute(self, **changes: Any) -> "Model":
        compute = resolve_compute(changes, self.config, describe_local_device())
        return self.with_config(compute=compute)


def shard_params(config: DecoderConfig, params: Params, put: Any = sharding.shard_array) -> Params:
    """Shards the decoder over the current mesh. Heads are small, and are replicated."""
    weights = describe_weights(config)
    return {
        module: {
            name: put(x, weights[name].dims if module == "decoder" else (None,) * x.ndim)
            for name, x in arrays.items()
        }
        for module, arrays in params.items()
    }


def init_params(network: Network, key: Array) -> Params:
    # The weights do not depend on the attention kernel, and the plain one is the fastest to trace.
    plain = network.config.compute._replace(attention="plain")
    network = type(network)(dataclasses.replace(network.config, compute=plain))
    zeros = jnp.zeros((1, 1), jnp.int32)
    fields = {"target": zeros, "part": zeros, "scored": zeros}
    return network.init(key, PackedBatch(zeros, zeros, zeros, None, None, fields))["params"]


def init_random_model(network: Network, tokenizer: Tokenizer, seed: int) -> Model:
    params = jax.jit(init_params, static_argnums=0)(network, jax.random.key(seed))
    return Model(network, shard_params(network.config, params), tokenizer)


def add_new_head(trunk: Model, network_type: type[Network], seed: int) -> Model:
    """Returns a copy of the trunk's decoder with an untrained head."""
    network = network_type(trunk.config)
    params = _init_head(network, trunk.params["decoder"], jax.random.key(seed))
    return dataclasses.replace(trunk, network=network, params=shard_params(network.config, params))


@functools.partial(jax.jit, static_argnums=0)
def _init_head(network: Network, decoder: Params, key: Array) -> Params:
    return {**init_params(network, key), "decoder": jax.tree.map(jnp.copy, decoder)}


def truncate_config(config: DecoderConfig, ratio: float = PRM_SIZE_RATIO) -> DecoderConfig:
    return dataclasses.replace(config, layers=max(1, round(config.layers / ratio)))


def truncate_layers(policy: Model, ratio: float = PRM_SIZE_RATIO) -> Model:
    """Returns the policy's first layers, with `ratio` times fewer non-embedding parameters."""
    config = truncate_config(policy.config, ratio)
    weights = describe_weights(config)
    decoder = {
        name: x[: config.layers] if is_per_layer(weights[name]) else x
        for name, x in policy.params["decoder"].items()
    }
    return dataclasses.replace(policy, network=Policy(config), params={"decoder": decoder})
