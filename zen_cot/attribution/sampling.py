"""Sampled expectations of Eq. 5. The variants of different chains share the sampler's batches."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np

from zen_cot import packing, sharding
from zen_cot.attribution import masking
from zen_cot.attribution.encoding import SCRATCHPAD_ANSWER_PREFIX, EncodedChain
from zen_cot.attribution.masking import Variant
from zen_cot.attribution.progress import ProgressCallback
from zen_cot.data import shuffle
from zen_cot.inference import rollouts, sampler
from zen_cot.models.networks import Model
from zen_cot.tasks.math import grader
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

# Limits of one batch on a CPU. Each accelerator takes `_ACCELERATOR_FACTOR` times as much.
_MAX_COMPLETIONS, _MAX_PROMPT_TOKENS = 128, 4096
_ACCELERATOR_FACTOR = 4
_MIN_PROMPT_WIDTH = 256


class Query(NamedTuple):
    """The variants of one problem's solution."""

    problem: Problem
    target_answer: str  # Determines the maximum length of a completion.
    variants: Sequence[Variant]


class _Request(NamedTuple):
    """The sampler's input for one variant."""

    query_index: int
    variant_index: int
    prompt: list[int]
    chain_prefix: list[int]
    forced_tokens: list[int]
    rng: np.random.Generator


class _PerPromptRng(NamedTuple):
    """Gives each prompt its own random stream, so that its samples do not depend on the batch."""

    rngs: Sequence[np.random.Generator]
    group_size: int

    def random(self, shape: tuple[int, ...], dtype: type[np.float32]) -> np.ndarray:
        samples = [rng.random((self.group_size, *shape[1:]), dtype) for rng in self.rngs]
        return np.resize(np.concatenate(samples), shape)  # The remaining rows are padding.


def count_correct_samples(
    policy: Model,
    task: Task,
    queries: Sequence[Query],
    sample_count: int,
    seed: int,
    on_progress: ProgressCallback,
    *,
    resamples_steps: bool,
    forces_openings: bool,
) -> list[np.ndarray]:
    """Samples completions of each variant, and returns how many the task grades as correct."""
    if not task.overrides("grade_answer"):
        grader.warm_up()
    requests_by_shape: dict[sampler.Sampling, list[_Request]] = {}
    for query_index, query in enumerate(queries):
        requests, max_length = _build_requests(policy, query, query_index, seed, forces_openings)
        # Shapes are bucketed, so that chains share batches and compiled programs.
        max_new_tokens = packing.fit_width(
            256 if resamples_steps else 32, [max_length * 3 // 2 + 16]
        )
        prompt_lengths = (len(request.prompt) + len(request.chain_prefix) for request in requests)
        prompt_width = packing.fit_width(_MIN_PROMPT_WIDTH, prompt_lengths)
        sampling = sampler.Sampling(max_new_tokens, 1.0, sample_count, prompt_width)
        requests_by_shape.setdefault(sampling, []).extend(requests)

    counts = [np.zeros(len(query.variants), int) for query in queries]
    for sampling, requests in requests_by_shape.items():
        batch_size = _choose_batch_size(sampling)
        for batch in itertools.batched(requests, batch_size):
            samples = list(
                _sample_answers(policy, task, batch, sampling, batch_size, forces_openings)
            )
            pairs = [(queries[request.query_index].problem, answer) for request, answer in samples]
            for (request, _), grade in zip(
                samples, rollouts.grade_answers(task, pairs), strict=True
            ):
                counts[request.query_index][request.variant_index] += grade.correct
            on_progress(sum(1 / len(counts[request.query_index]) for request in batch))
    return counts


def _build_requests(
    policy: Model, query: Query, query_index: int, seed: int, forces_openings: bool
) -> tuple[list[_Request], int]:
    """Also returns the most tokens of the given chain that a completion replaces."""
    prompt, requests, max_length = masking.encode_prompt(policy, query.problem), [], 0
    for variant_index, variant in enumerate(query.variants):
        chain = masking.encode_variant(policy, variant.steps, query.target_answer)
        is_sampled = chain.part > variant.fixed_step_count
        if forces_openings:
            is_sampled &= chain.is_generated
        start = int(np.argmax(is_sampled))
        forced = _get_forced_tokens(chain, start) if forces_openings else [sampler.SAMPLE_TO_END]
        rng = shuffle.make_rng(seed, ascii(variant), query.problem.key)
        requests.append(
            _Request(query_index, variant_index, prompt, chain.ids[:start], forced, rng)
        )
        max_length = max(max_length, len(chain.ids) - start)
    return requests, max_length


def _choose_batch_size(sampling: sampler.Sampling) -> int:
    """Returns the number of variants in a batch."""
    factor = 1
    if jax.default_backend() != "cpu":
        factor = _ACCELERATOR_FACTOR * sharding.get_shard_count("rows")
    limits = _MAX_COMPLETIONS / sampling.group_size, _MAX_PROMPT_TOKENS / sampling.prompt_width
    return max(1, int(factor * min(limits)))


def _sample_answers(
    policy: Model,
    task: Task,
    requests: Sequence[_Request],
    sampling: sampler.Sampling,
    batch_size: int,
    forces_openings: bool,
) -> Iterator[tuple[_Request, str | None]]:
    prompts = [request.prompt + request.chain_prefix for request in requests]
    rng = _PerPromptRng([request.rng for request in requests], sampling.group_size)
    forced_tokens = [request.forced_tokens for request in requests]
    completions = sampler.sample_completions(
        policy, prompts, sampling, cast(np.random.Generator, rng), batch_size, None, forced_tokens
    )
    for index, completion in enumerate(completions):
        request = requests[index // sampling.group_size]
        text = rollouts.decode_chain_text(policy.tokenizer, completion, request.chain_prefix)
        if forces_openings:
            yield request, _parse_forced_answer(text, completion.finished)
        else:
            yield request, rollouts.read_chain(policy, task, text, completion.finished).answer


def _get_forced_tokens(chain: EncodedChain, start: int) -> list[int]:
    """Returns the openings' tokens from `start`, and a `SAMPLE_LINE` for each part's rest."""
    tokens = []
    for index in range(start, len(chain.ids)):
        if not chain.is_generated[index]:
            tokens.append(chain.ids[index])
        elif not chain.is_generated[index - 1] or chain.part[index] != chain.part[index - 1]:
            tokens.append(sampler.SAMPLE_LINE)
    return tokens


def _parse_forced_answer(text: str, finished: bool) -> str | None:
    """Reads the answer after the forced tag, which a pretrained model may not close."""
    _, opening_tag, rest = text.rpartition("\n" + SCRATCHPAD_ANSWER_PREFIX)
    answer, closing_tag, _ = rest.partition("</")
    is_complete = opening_tag and (closing_tag or finished)
    return answer.partition("\n")[0].strip() if is_complete else None
