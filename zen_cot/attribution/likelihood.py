"""The default importance: the log-likelihood that the rest of a chain loses without a step.

Each step is deleted in turn, and the later steps and the answer are scored again. Nothing is
sampled, and the model needs no training on masks. A variant forks from the complete chain at the
deleted step, so for the steps `a b c` and the answer `=`, these tokens are computed:

    prompt   a   b   c   =
             b   c   =           without a
                 c   =           without b
                     =           without c
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from zen_cot import packing, sharding
from zen_cot.attribution import encoding
from zen_cot.attribution.encoding import EncodedChain
from zen_cot.attribution.progress import ProgressCallback, ignore_progress
from zen_cot.errors import InputError
from zen_cot.inference import scoring
from zen_cot.models.attention import Prefix
from zen_cot.models.networks import Model, Network, Params
from zen_cot.packing import Layout, PackedBatch, Segment
from zen_cot.text.chains import Problem, split_accepted_answers

# The weight of a step's tokens that have no digit. A step also makes later steps likelier by
# sharing their wording, which at weight 1 hides whether they use its result.
WORD_WEIGHT = 0.2
_CHAINS_PER_BATCH = 16
_WIDTH_INCREMENT, _MAX_ROW_WIDTH = 128, 1024


class Dependencies(NamedTuple):
    """Weighted log-likelihoods in nats. With L steps, the columns are the steps and the answer."""

    log_likelihoods: np.ndarray  # [L + 1]: in the complete chain.
    matrix: np.ndarray  # [L, L + 1]: the decrease in column j's when step i is deleted.

    @property
    def with_step(self) -> np.ndarray:
        """For each step, the log-likelihood of everything after it."""
        return np.cumsum(self.log_likelihoods[:0:-1])[::-1]

    @property
    def without_step(self) -> np.ndarray:
        return self.with_step - self.matrix.sum(1)


def compute_dependencies(
    policy: Model, problems: Sequence[Problem], on_progress: ProgressCallback = ignore_progress
) -> Iterator[Dependencies]:
    """Yields the dependencies between the steps of each problem's solution and its `answer`."""
    for batch in itertools.batched(problems, _CHAINS_PER_BATCH):
        deletions = [[{index} for index in range(len(x.solution.steps))] for x in batch]
        for complete, *variants in compute_log_likelihoods(policy, batch, deletions, on_progress):
            matrix = complete - np.reshape(variants, (len(variants), len(complete)))
            yield Dependencies(complete, np.triu(matrix, 1))


def compute_log_likelihoods(
    policy: Model,
    problems: Sequence[Problem],
    deletions: Sequence[Sequence[Collection[int]]],
    on_progress: ProgressCallback = ignore_progress,
) -> list[np.ndarray]:
    """Returns the weighted log-likelihood of each step and of the answer, for each problem.

    Row 0 is the complete chain, and row 1 + k lacks the step indices `deletions[problem][k]`. A
    deleted step has the value 0, and so has an empty answer.
    """
    prompts = [policy.tokenizer.encode_prompt(problem.text) for problem in problems]
    chain_lists, segments = [], list[Segment]()
    for index, (problem, index_sets) in enumerate(zip(problems, deletions, strict=True)):
        chains = [_encode_variant(policy, problem, deleted) for deleted in [(), *index_sets]]
        policy.config.check_length(len(prompts[index]) + len(chains[0].ids))
        chain_lists.append(chains)
        segments += _build_segments(chains, index, len(segments))

    log_probs = iter(
        _compute_segment_log_probs(
            policy, prompts, segments, lambda fraction: on_progress(fraction * len(problems))
        )
    )
    outputs = []
    for problem, chains in zip(problems, chain_lists, strict=True):
        suffixes, rows = list(itertools.islice(log_probs, len(chains))), []
        weight_by_id = {x: _get_token_weight(policy, x) for x in set(chains[0].ids)}
        answer_part = len(problem.solution.steps) + 1
        for chain, suffix in zip(chains, suffixes, strict=True):
            token_log_probs = np.concatenate([suffixes[0][: len(chain.ids) - len(suffix)], suffix])
            weights = np.array([weight_by_id.get(x, WORD_WEIGHT) for x in chain.ids])
            weights[chain.part == answer_part] = bool(problem.answer)
            terms = token_log_probs * weights * chain.is_generated
            rows.append(np.bincount(chain.part, terms, answer_part + 1)[1:])
        outputs.append(np.array(rows))
    return outputs


def _get_token_weight(policy: Model, token: int) -> float:
    return 1.0 if any(map(str.isdigit, policy.tokenizer.decode([token]))) else WORD_WEIGHT


def _encode_variant(policy: Model, problem: Problem, deleted: Collection[int]) -> EncodedChain:
    """Encodes the chain in the policy's own format. `part` numbers the complete chain's steps."""
    step_count, answer = len(problem.solution.steps), split_accepted_answers(problem.answer)[0]
    kept_indices = [index for index in range(step_count) if index not in deleted]
    steps = [problem.solution.steps[index] for index in kept_indices]
    if encoding.uses_scratchpad(policy):
        chain = encoding.encode_scratchpad(policy, steps, answer, [0] * len(steps))
    else:
        chain = encoding.encode_plain_text(policy, steps, answer)
    return chain._replace(part=1 + np.array([-1, *kept_indices, step_count])[chain.part])


def _build_segments(
    chains: Sequence[EncodedChain], prompt_index: int, segment_index: int
) -> list[Segment]:
    """Returns the complete chain, which gets `segment_index`, and each variant's own suffix."""
    complete, *variants = chains
    segments = [Segment(complete.ids, prompt=prompt_index)]
    for variant in variants:
        start = packing.count_shared_tokens(variant.ids[:-1], complete.ids)
        fork = (segment_index, start) if start else None
        segments.append(Segment(variant.ids[start:], prompt=prompt_index, fork=fork))
    return segments


def _compute_segment_log_probs(
    policy: Model,
    prompts: Sequence[Sequence[int]],
    segments: Sequence[Segment],
    on_fraction_done: Callable[[float], object],
) -> list[np.ndarray]:
    # A short chain and all its variants fill one row, which has little padding.
    token_count = sum(map(len, prompts)) + sum(len(segment.tokens) for segment in segments)
    width = min(_MAX_ROW_WIDTH, _WIDTH_INCREMENT * math.ceil(token_count / _WIDTH_INCREMENT))
    layout = Layout(sharding.get_shard_count("batch"), width, _MAX_ROW_WIDTH // 2)
    packs = packing.pack_groups(prompts, segments, layout, forks=True, inline=True)
    total_size = sum(batch.tokens.size for pack in packs for batch in pack.microbatches)

    def run_microbatch(
        network: Network, params: Params, batch: PackedBatch, prefix: Prefix | None
    ) -> Array:
        # Waiting keeps the progress accurate, and one chain's KV cache in memory at a time.
        log_probs_BT = _compute_log_probs(network, params, batch, prefix).block_until_ready()
        on_fraction_done(batch.tokens.size / total_size)
        return log_probs_BT

    log_probs = scoring.start_forward(policy, packs, run_microbatch)()
    if not all(np.isfinite(array).all() for array in log_probs):
        raise InputError("the policy's logits are not finite: its weights have diverged")
    return log_probs


@jax.jit(static_argnums=0)
def _compute_log_probs(
    network: Network, params: Params, batch: PackedBatch, prefix: Prefix | None
) -> Array:
    return network.run(params, batch, prefix).log_probs_BT
