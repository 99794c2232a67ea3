"""Forward passes over packed batches: step scores, log-probabilities and values."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from zen_cot import losses, packing, sharding
from zen_cot.errors import InputError
from zen_cot.models.attention import Prefix
from zen_cot.models.networks import Model, Network, Params
from zen_cot.packing import Layout, Pack, PackedBatch, Segment
from zen_cot.runtime import hosts
from zen_cot.text.chains import Chain

# A `start_` function returns while the device works. Calling its result waits for the arrays.
Pending = Callable[[], list[np.ndarray]]


def get_default_layout() -> Layout:
    """Returns the microbatch shape for verbs that have no config."""
    local_rows = 1 if jax.default_backend() == "cpu" else 8
    return Layout(local_rows * sharding.get_shard_count("batch"), width=512, prompt_width=256)


def make_prm_segment(prm: Model, chain: Chain, prompt_index: int) -> Segment:
    """Encodes a chain for the PRM, in the same way for training, RL and evaluation."""
    tokens, parts = (prm.step_encoder or prm.tokenizer).encode_chain(chain)
    # Inputs lag targets by one, so a part's last token is the input where the next part begins.
    previous_parts = np.concatenate([[0], parts[:-1]])
    scored_parts = np.where(parts != previous_parts, previous_parts, 0)
    return Segment(tokens, {"part": parts, "scored": scored_parts}, prompt_index)


def share_common_steps(segments: Sequence[Segment]) -> list[Segment]:
    """Removes from each PRM segment the steps that it shares with its problem's main chain.

    The main chain has the most labels, or else the most tokens. No labelled step is removed.
    """

    def get_rank(index: int) -> tuple[int, int]:
        label_count = np.count_nonzero(segments[index].fields.get("label_weight", 0))
        return int(label_count), len(segments[index].tokens)

    main_indices = {segments[i].prompt: i for i in sorted(range(len(segments)), key=get_rank)}
    forked = list(segments)
    for index, segment in enumerate(segments):
        main_index = main_indices[segment.prompt]
        if index != main_index and (start := _find_fork_position(segment, segments[main_index])):
            fields = {name: x[start:] if np.ndim(x) else x for name, x in segment.fields.items()}
            # The last shared step is scored in the main chain, where its tokens are.
            fields["scored"] = np.append(0, fields["scored"][1:])
            forked[index] = Segment(
                segment.tokens[start:], fields, segment.prompt, fork=(main_index, start)
            )
    return forked


def _find_fork_position(segment: Segment, main: Segment) -> int:
    """Returns the last position at which both begin a part, with the same tokens before it."""
    shared_count = packing.count_shared_tokens(segment.tokens, main.tokens)
    end = min(shared_count + 1, len(segment.tokens))
    scored, main_scored = segment.fields["scored"][:end], main.fields["scored"][:end]
    label_counts = np.cumsum(segment.fields.get("label_weight", 0 * scored)[:end])
    is_candidate = (scored > 0) & (scored == main_scored) & (label_counts == 0)
    return int(np.flatnonzero(is_candidate).max(initial=0))


def pack_completions(
    model: Model, problems: Sequence[str], segments: Sequence[Segment], layout: Layout
) -> list[Pack]:
    prompts = [model.tokenizer.encode_prompt(problem) for problem in problems]
    if not model.network.supports_forks:
        return packing.pack_groups(prompts, segments, layout)
    # A PRM often has one short chain per problem. A policy's groups would rarely fit in a row.
    options = (
        packing.pack_groups(prompts, segments, layout, True, inline) for inline in (True, False)
    )
    return min(options, key=packing.count_padded_tokens)


def start_label_probabilities(
    prm: Model,
    problems: Sequence[str],
    groups: Sequence[Sequence[Chain]],
    layout: Layout | None = None,
    share_steps: bool = False,
) -> Pending:
    """Computes P(-1), P(0) and P(+1) for each step of each chain, then for its answer."""
    keys = [(chain, index) for index, group in enumerate(groups) for chain in group]
    distinct_keys = list(dict.fromkeys(keys))  # A trained policy often repeats a chain.
    segments = [make_prm_segment(prm, *key) for key in distinct_keys]
    forked = share_common_steps(segments) if share_steps else segments
    packs = pack_completions(prm, problems, forked, layout or get_default_layout())
    fetch_outputs = start_forward(prm, packs, _compute_label_probabilities)

    def fetch_probabilities() -> list[np.ndarray]:
        outputs = fetch_outputs()
        if not all(np.isfinite(probabilities).all() for probabilities in outputs):
            raise InputError("the PRM's scores are not finite: its weights have diverged")
        complete_outputs = (
            np.concatenate([outputs[x.fork[0]][: x.fork[1] + 1], output[1:]]) if x.fork else output
            for x, output in zip(forked, outputs, strict=True)
        )
        by_key = {
            key: output[segment.fields["scored"] > 0]
            for key, segment, output in zip(distinct_keys, segments, complete_outputs, strict=True)
        }
        return [by_key[key] for key in keys]

    return fetch_probabilities


def start_step_scores(
    prm: Model,
    problems: Sequence[str],
    groups: Sequence[Sequence[Chain]],
    layout: Layout | None = None,
) -> Pending:
    """Computes the PRM score q in [-1, 1] (Eq. 1) for each step of each chain, then its answer.

    The answer's score is masked if the PRM was not trained on labelled answers.
    """
    fetch_probabilities = start_label_probabilities(prm, problems, groups, layout)

    def fetch_scores() -> list[np.ndarray]:
        scores = list(map(losses.step_quality, fetch_probabilities()))
        if prm.scores_answer:
            return scores
        return [np.ma.masked_array(q, np.arange(len(q)) == len(q) - 1) for q in scores]

    return fetch_scores


def score_steps(*args: Any, **kwargs: Any) -> list[np.ndarray]:
    """Calls `start_step_scores`, and waits for the scores."""
    return start_step_scores(*args, **kwargs)()


def compute_token_log_probs(
    policy: Model, packs: Sequence[Pack], temperature: float
) -> list[np.ndarray]:
    return start_forward(policy, packs, _compute_log_probs, temperature)()


def compute_values(value_network: Model, packs: Sequence[Pack]) -> np.ndarray:
    """Returns b(x) for each packed prompt."""
    return np.array(
        [values[-1] for values in start_forward(value_network, packs, compute_outputs)()]
    )


def start_forward(
    model: Model, packs: Sequence[Pack], head: Callable[..., Array], *args: Any
) -> Pending:
    """Computes `head(network, params, batch, prefix, *args)` for each token, by sequence."""
    outputs = []
    for prompts, microbatches in packs:
        prefix = prompts and _prefill(model.network, model.params, prompts)
        outputs += [head(model.network, model.params, x, prefix, *args) for x in microbatches]
    microbatches = [batch for pack in packs for batch in pack.microbatches]
    return lambda: packing.unpack_outputs(microbatches, [hosts.fetch_array(x) for x in outputs])


@jax.jit(static_argnums=0)
def compute_outputs(network: Network, params: Params, batch: PackedBatch, prefix: None) -> Array:
    return network.run(params, batch, prefix)


@jax.jit(static_argnums=0)
def _prefill(network: Network, params: Params, prompts: PackedBatch) -> Prefix:
    return network.run(params, prompts, method="prefill")


@jax.jit(static_argnums=0)
def _compute_label_probabilities(
    network: Network, params: Params, batch: PackedBatch, prefix: Prefix
) -> Array:
    return jax.nn.softmax(network.run(params, batch, prefix).label_logits_BT3)


@jax.jit(static_argnums=(0, 4))
def _compute_log_probs(
    network: Network, params: Params, batch: PackedBatch, prefix: Prefix, temperature: float
) -> Array:
    return network.run(params, batch, prefix, temperature).log_probs_BT
