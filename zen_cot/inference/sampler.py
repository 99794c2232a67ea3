"""The sampler: a single jitted program that prefills prompts and decodes their completions.

The KV cache stores a shared prefix once per batch, and each prompt once per group. The decode batch
halves when half of its rows have finished. With two prompts and `group_size=2`, where `$` is an end
token and `.` is a step that a finished row computes and discards:

    shared prefix   prompt    completion   step 0   1   2 | 3   4
    s s s ----+---- a b ---+-- 0                x   $   . |
              |            +-- 1                x   y   z | z   $
              +---- c d ---+-- 2                u   v   $ |
                           +-- 3                v   u   u | $   .
                                                4 rows    | 2 rows

Shape suffixes: G prompts, P prompt tokens, S shared prefix tokens, N completions, R rows in the
decode batch, T new tokens, V vocabulary.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from zen_cot import packing, sharding
from zen_cot.errors import InputError
from zen_cot.inference import kv_cache
from zen_cot.models import decoder
from zen_cot.models.config import DecoderConfig
from zen_cot.models.networks import Model, Network, Params
from zen_cot.runtime import hosts

MAX_HALVINGS = 3  # Each halving compiles another copy of the decoder.
# Wildcards among forced tokens: sample through the next line break; sample until an end token.
SAMPLE_LINE, SAMPLE_TO_END = -1, -2
_END_OF_FORCED_TOKENS = -3
_NO_TOKEN = -1  # Pads a finished completion.
_VOCAB_BLOCK_SIZE = 128
_ROWS = ("rows",)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Sampling settings. `temperature=0` is greedy decoding."""

    max_new_tokens: int
    temperature: float = 1.0
    group_size: int = 1
    prompt_width: int = 0  # Prompts up to this many tokens share one compiled program.
    stop_ids: tuple[int, ...] = ()  # These end a completion, as the model's end tokens do.


class Completion(NamedTuple):
    tokens: list[int]  # Includes the end token, if one was sampled.
    finished: bool
    # One value per token, in nats, at the sampling temperature (at 1 for greedy decoding).
    log_probs: Sequence[float] = ()  # For a forced token, that of the sample that it replaced.
    entropies: Sequence[float] = ()  # Of the distribution that the token was sampled from.


class SharedPrefix(NamedTuple):
    """Prompt `i` continues `tokens[: lengths[i]]`."""

    tokens: Sequence[int]
    lengths: Sequence[int]
    padded_width: int


class Request(NamedTuple):
    """The array inputs of `generate_tokens`."""

    prefix_S: Any
    prefix_lengths_G: Any
    prompts_GP: Any
    prompt_lengths_G: Any
    uniform_samples_NT2: Any
    forced_tokens_GT: Any = None
    is_line_break_V: Any = None


class _ActiveRows(NamedTuple):
    """The rows of the decode batch."""

    completion_index_R: Array
    position_R: Array  # The position of `token_R`.
    token_R: Array  # The next step's input.
    forced_index_R: Array  # The next column of `Request.forced_tokens_GT`.


class _Outputs(NamedTuple):
    tokens_NT: Array
    statistics_NT2: Array  # Each token's log-probability and entropy.
    is_finished_N: Array


class _DecodeState(NamedTuple):
    step: Array
    rows: _ActiveRows
    cache: kv_cache.Cache
    outputs: _Outputs


def sample_completions(*args: Any, **kwargs: Any) -> list[Completion]:
    """Calls `start_sampling`, and waits for the completions."""
    return start_sampling(*args, **kwargs)()


def start_sampling(
    policy: Model,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    rng: np.random.Generator,
    padded_prompt_count: int = 0,
    trunk: SharedPrefix | None = None,
    scripts: Sequence[Sequence[int]] = (),
) -> Callable[[], list[Completion]]:
    """Returns a function that waits for `sampling.group_size` consecutive completions per prompt.

    The batch is padded to `padded_prompt_count` prompts, so that its shape is constant.
    `scripts[i]`, if given, specifies the whole completion of prompt `i`: forced token ids, and the
    wildcards `SAMPLE_LINE` and `SAMPLE_TO_END`.
    """
    preamble, max_new_tokens = policy.tokenizer.preamble, sampling.max_new_tokens
    prefix = trunk or SharedPrefix((), [0] * len(prompts), 0)
    prompt_lengths = [len(prompt) for prompt in prompts]
    max_input_length = max(map(sum, zip(prefix.lengths, prompt_lengths, strict=True)))
    policy.config.check_length(len(preamble) + max_input_length + max_new_tokens)
    prompt_count = max(len(prompts), padded_prompt_count)
    # Sampled in advance, so that a completion depends on neither the mesh nor other rows' lengths.
    samples_NT2 = rng.random((prompt_count * sampling.group_size, max_new_tokens, 2), np.float32)
    prompt_count += -prompt_count % sharding.get_shard_count("rows")
    prompt_width = packing.fit_width(sampling.prompt_width, prompt_lengths)
    request = Request(
        _pad_vector([*preamble, *prefix.tokens], len(preamble) + prefix.padded_width),
        len(preamble) + _pad_vector(prefix.lengths, prompt_count),
        _pad_matrix(prompts, prompt_count, prompt_width),
        _pad_vector(prompt_lengths, prompt_count),
        np.resize(samples_NT2, (prompt_count * sampling.group_size, max_new_tokens, 2)),
    )
    if scripts:
        forced = [tokens[:max_new_tokens] for tokens in scripts]
        forced_GT = _pad_matrix(forced, prompt_count, max_new_tokens + 1, _END_OF_FORCED_TOKENS)
        is_line_break_V = _pad_vector(policy.tokenizer.line_breaks, policy.config.vocab_size) > 0
        request = request._replace(forced_tokens_GT=forced_GT, is_line_break_V=is_line_break_V)
    end_ids = policy.tokenizer.end_ids + sampling.stop_ids
    outputs = generate_tokens(policy.network, sampling, end_ids, policy.params, request)
    return functools.partial(_fetch_completions, outputs, len(prompts) * sampling.group_size)


@jax.jit(static_argnums=(0, 1, 2))
def generate_tokens(
    network: Network, sampling: Sampling, end_ids: tuple[int, ...], params: Params, request: Request
) -> _Outputs:
    prefilled = kv_cache.prefill_prompts(
        network, params, request.prefix_S, request.prefix_lengths_G, request.prompts_GP
    )
    weights = decoder.unstack_weights(network.config, params["decoder"])
    # Each replica along the `data` axis runs its own loop, and waits for no other.
    input_dims = [(), Request((), _ROWS, _ROWS, _ROWS, _ROWS, _ROWS, ()), [(), ("layers", "rows")]]
    decode = functools.partial(_decode_rows, network.config, sampling, end_ids)
    decode_replicas = sharding.map_shards(decode, input_dims, _ROWS, ["data"])
    return decode_replicas(weights, request, list(prefilled))


def _decode_rows(
    config: DecoderConfig,
    sampling: Sampling,
    end_ids: tuple[int, ...],
    weights: decoder.UnstackedWeights,
    request: Request,
    prefilled: Any,
) -> _Outputs:
    completion_count, max_new_tokens, _ = request.uniform_samples_NT2.shape
    shard_count = sharding.get_shard_count("rows")
    request = jax.tree.map(sharding.replicate_array, request)
    # Each prompt's last token is the input of the first step, which caches it again.
    last_index_G = request.prompt_lengths_G - 1
    cache = kv_cache.allocate_cache(
        prefilled, request.prefix_lengths_G, last_index_G, sampling.group_size, max_new_tokens
    )
    index_N = jnp.arange(completion_count)
    prompt_index_N = index_N // sampling.group_size
    last_index_N = last_index_G[prompt_index_N]
    state = _DecodeState(
        step=jnp.int32(0),
        rows=_ActiveRows(
            completion_index_R=index_N,
            position_R=request.prefix_lengths_G[prompt_index_N] + last_index_N,
            token_R=request.prompts_GP[prompt_index_N, last_index_N],
            forced_index_R=0 * index_N,
        ),
        cache=cache,
        outputs=_Outputs(
            tokens_NT=jnp.full((completion_count, max_new_tokens), _NO_TOKEN),
            statistics_NT2=jnp.zeros((completion_count, max_new_tokens, 2)),
            is_finished_N=last_index_N < 0,  # Padding prompts are empty.
        ),
    )

    sample_shards = sharding.map_shards(
        lambda logits, samples: _sample_tokens(logits, samples, sampling.temperature),
        [_ROWS, _ROWS],
        _ROWS,
    )

    def decode_step(state: _DecodeState) -> _DecodeState:
        step, (index_R, position_R, token_R, forced_index_R), cache, outputs = state
        attend = functools.partial(kv_cache.attend_cached, cache.row_index, step)
        logits_RV, layers = decoder.decode_token(
            config, weights, token_R, position_R, attend, cache.layers
        )
        sampled = sample_shards(logits_RV, request.uniform_samples_NT2[index_R, step])
        token_R, statistics_R2 = map(sharding.replicate_array, sampled)
        is_end_R = jnp.array(False)
        if request.forced_tokens_GT is not None:
            token_R, forced_index_R, is_end_R = _apply_forced_tokens(
                request, prompt_index_N[index_R], forced_index_R, token_R
            )
        is_end_R |= jnp.isin(token_R, jnp.array(end_ids))
        was_finished_R = outputs.is_finished_N[index_R]
        outputs = _Outputs(
            outputs.tokens_NT.at[index_R, step].set(jnp.where(was_finished_R, _NO_TOKEN, token_R)),
            outputs.statistics_NT2.at[index_R, step].set(
                jnp.where(was_finished_R[:, None], 0.0, statistics_R2)
            ),
            outputs.is_finished_N.at[index_R].max(is_end_R),
        )
        rows = _ActiveRows(index_R, position_R + 1, token_R, forced_index_R)
        rows, outputs = jax.tree.map(sharding.replicate_array, (rows, outputs))
        return _DecodeState(step + 1, rows, cache._replace(layers=layers), outputs)

    def get_finished_by_shard(state: _DecodeState) -> Array:
        return state.outputs.is_finished_N[state.rows.completion_index_R].reshape(shard_count, -1)

    def should_continue(next_size: int, state: _DecodeState) -> Array:
        """Continues until each shard's unfinished rows fit its part of the next batch."""
        has_steps_left = state.step < max_new_tokens
        max_unfinished_count = (~get_finished_by_shard(state)).sum(-1).max()
        return has_steps_left & (max_unfinished_count > next_size // shard_count)

    for next_size in [*_list_halved_batch_sizes(completion_count), 0]:
        state = jax.lax.while_loop(
            functools.partial(should_continue, next_size), decode_step, state
        )
        if next_size:
            unfinished_first = jnp.argsort(get_finished_by_shard(state), stable=True)
            shard_offsets = unfinished_first.shape[1] * jnp.arange(shard_count)[:, None]
            kept_indices = (shard_offsets + unfinished_first[:, : next_size // shard_count]).ravel()
            state = state._replace(
                rows=_ActiveRows(*(x[kept_indices] for x in state.rows)),
                cache=kv_cache.select_cache_rows(state.cache, kept_indices),
            )
    return state.outputs


def _pad_matrix(rows: Sequence[Any], row_count: int, width: int, fill_value: int = 0) -> np.ndarray:
    matrix = np.full((row_count, width), fill_value, np.int32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row[:width]
    return matrix


def _pad_vector(values: Any, length: int) -> np.ndarray:
    return _pad_matrix([values], 1, length)[0]


def _fetch_completions(outputs: _Outputs, completion_count: int) -> list[Completion]:
    tokens_NT, statistics_NT2, is_finished_N = (
        hosts.fetch_array(x)[:completion_count] for x in outputs
    )
    if np.isnan(statistics_NT2).any():
        raise InputError("the policy's logits are not finite: its weights have diverged")
    return list(map(_build_completion, tokens_NT, statistics_NT2, is_finished_N))


def _build_completion(
    tokens_T: np.ndarray, statistics_T2: np.ndarray, is_finished: np.bool_
) -> Completion:
    is_token_T = tokens_T != _NO_TOKEN
    log_probs, entropies = statistics_T2[is_token_T].T.tolist()
    return Completion(tokens_T[is_token_T].tolist(), bool(is_finished), log_probs, entropies)


def _list_halved_batch_sizes(batch_size: int) -> list[int]:
    sizes = (batch_size >> halvings for halvings in range(1, MAX_HALVINGS + 1))
    return [size for size in sizes if size > 1 and size % sharding.get_shard_count("rows") == 0]


def _apply_forced_tokens(
    request: Request, prompt_index_R: Array, forced_index_R: Array, sampled_R: Array
) -> tuple[Array, Array, Array]:
    """Returns each row's token, its next `forced_index_R`, and whether its forced tokens ended."""
    forced_token_R = request.forced_tokens_GT[prompt_index_R, forced_index_R]
    # A token id is consumed at once, `SAMPLE_LINE` by a line break, and `SAMPLE_TO_END` never.
    forced_index_R += (forced_token_R >= 0) | (
        (forced_token_R == SAMPLE_LINE) & request.is_line_break_V[sampled_R]
    )
    is_end_R = request.forced_tokens_GT[prompt_index_R, forced_index_R] == _END_OF_FORCED_TOKENS
    return jnp.where(forced_token_R >= 0, forced_token_R, sampled_R), forced_index_R, is_end_R


def _sample_tokens(logits_RV: Array, samples_R2: Array, temperature: float) -> tuple[Array, Array]:
    """Returns each row's token, and its log-probability and entropy as [R, 2].

    Samples a block of the vocabulary and then a token in it, which takes two uniform samples per
    row. The Gumbel-max method takes one per vocabulary entry.
    """
    row_R = jnp.arange(len(logits_RV))
    logits_RV = (logits_RV - logits_RV.max(-1, keepdims=True)) / (temperature or 1.0)
    mass_RV = jnp.exp(logits_RV)
    blocked_mass = jnp.pad(mass_RV, ((0, 0), (0, -logits_RV.shape[1] % _VOCAB_BLOCK_SIZE)))
    blocked_mass = blocked_mass.reshape(len(row_R), -1, _VOCAB_BLOCK_SIZE)
    block_totals = blocked_mass.sum(-1)
    if temperature:
        block_R = _invert_cdf(block_totals, samples_R2[:, 0])
        block_start_R = block_R * _VOCAB_BLOCK_SIZE
        token_R = block_start_R + _invert_cdf(blocked_mass[row_R, block_R], samples_R2[:, 1])
    else:
        token_R = logits_RV.argmax(-1)
    normalizer_R = block_totals.sum(-1)
    mean_logit_R = jnp.sum(mass_RV * logits_RV, -1, where=mass_RV > 0) / normalizer_R
    log_prob_R = logits_RV[row_R, token_R] - jnp.log(normalizer_R)
    entropy_R = jnp.log(normalizer_R) - mean_logit_R
    return token_R, jnp.stack([log_prob_R, entropy_R], -1)


def _invert_cdf(mass_RV: Array, uniform_sample_R: Array) -> Array:
    # Entries of zero mass get -1, so that rounding cannot select them.
    cdf_RV = jnp.where(mass_RV > 0, mass_RV.cumsum(-1), -1.0)
    threshold_R = uniform_sample_R * cdf_RV.max(-1)
    return (cdf_RV >= threshold_R[:, None]).argmax(-1)
