"""Samples, grades, scores and verifies chains, and returns one record per problem."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from tqdm.auto import tqdm

from zen_cot.data import shuffle
from zen_cot.data.chain_rows import Record
from zen_cot.data.datasets import Dataset
from zen_cot.errors import InputError
from zen_cot.inference import lengths, rollouts, scoring, search
from zen_cot.inference.rollouts import Rollout
from zen_cot.inference.sampler import Sampling
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.runtime import hosts
from zen_cot.tasks import calls
from zen_cot.tasks.math import grader
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem

# The indices of a batch's problems, its random generator, and a function that waits for its groups.
_PendingBatch = tuple[list[int], np.random.Generator, Callable[[], list[list[Rollout]]]]


@dataclasses.dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 512
    temperature: float = 1.0
    samples: int = 1  # Chains per problem.
    beam_width: int = 0  # If positive, a beam search produces one more chain per problem.
    batch_size: int = 64  # Chains per sampler call.
    seed: int = 0

    def __post_init__(self) -> None:
        if min(self.max_new_tokens, self.samples, self.batch_size) < 1:
            raise InputError("max_new_tokens, samples and batch_size must be 1 or more")
        if min(self.beam_width, self.seed) < 0 or not 0 <= self.temperature < math.inf:
            raise InputError("temperature, beam_width and seed must be 0 or more")
        if not self.temperature and (self.samples > 1 or self.beam_width):
            raise InputError(
                f"samples={self.samples} and beam_width={self.beam_width} "
                "need a temperature above 0"
            )


def add_few_shot_prompt(policy: Model, dataset: Dataset, shot_count: int, seed: int) -> Model:
    solved_problems = dataset.get_training_problems("solution")
    examples = shuffle.sample_batch(solved_problems, shot_count, seed, "shots", 0)
    return rollouts.add_few_shot_examples(policy, examples)


def solve_problems(
    policy: Model,
    prm: Model | None,
    task: Task,
    problems: Sequence[Problem],
    decoding: Decoding,
    layout: Layout | None = None,
) -> list[Record]:
    """Returns records in input order. `scores`, `labels` and `reasons` end with the answer's."""
    if decoding.beam_width and prm is None:
        raise InputError(f"beam_width={decoding.beam_width}: beam search needs a PRM")
    lengths.check_prompt_lengths([policy, prm], problems, decoding.max_new_tokens)
    prompt_lengths = [len(policy.tokenizer.encode_prompt(problem.text)) for problem in problems]
    sampling = Sampling(decoding.max_new_tokens, decoding.temperature, decoding.samples)
    batch_size = max(1, min(decoding.batch_size // decoding.samples, len(problems)))
    # Batching prompts of similar length minimizes padding.
    sorted_indices = sorted(range(len(problems)), key=lambda index: -prompt_lengths[index])
    records = [
        _describe_problem(policy, problem, length)
        for problem, length in zip(problems, prompt_lengths, strict=True)
    ]

    def start_batch(start: int) -> _PendingBatch:
        indices = sorted_indices[start : start + batch_size]
        batch = [problems[index] for index in indices]
        rng = shuffle.make_rng(decoding.seed, f"solve {batch[0].key}", start)
        return indices, rng, rollouts.start_rollouts(policy, task, batch, sampling, rng, batch_size)

    batches = map(start_batch, range(0, len(problems), batch_size))
    pending = next(batches, None)
    with tqdm(desc="solving", total=len(problems), mininterval=1, delay=1, leave=None) as bar:
        while pending:
            indices, rng, fetch_groups = pending
            batch, groups = [problems[index] for index in indices], fetch_groups()
            texts = [problem.text for problem in batch]
            chains = [[rollout.chain for rollout in group] for group in groups]
            fetch_scores = scoring.start_step_scores(prm, texts, chains, layout) if prm else list
            # The device scores this batch and samples the next while the host grades and verifies.
            pending = next(batches, None)
            batch_rollouts = [x for group in rollouts.grade_groups(task, groups) for x in group]
            chain_records = iter(_describe_rollouts(task, batch_rollouts, fetch_scores))
            for index, group in zip(indices, groups, strict=True):
                records[index]["chains"] = [next(chain_records) for _ in group]
            if prm and decoding.beam_width:
                best_rollouts = search.run_beam_search(
                    policy, prm, task, batch, sampling, decoding.beam_width, rng, layout
                )
                beam_records = _describe_rollouts(task, best_rollouts)
                for index, beam_record in zip(indices, beam_records, strict=True):
                    records[index]["beam"] = beam_record
            bar.update(len(batch))
    predictions = [[chain["prediction"] for chain in record["chains"]] for record in records]
    majority_indices = hosts.map_across_hosts(
        lambda shard: [find_majority_index(group, task) for group in shard], predictions
    )
    for record, index in zip(records, majority_indices, strict=True):
        record["majority"] = index
    return records


def find_majority_index(predictions: Sequence[str | None], task: Task | None = None) -> int:
    """Returns the index of the first prediction with the most votes."""
    vote_counts: dict[int, int] = {}  # By the index of each distinct answer's first occurrence.
    for index, prediction in enumerate(predictions):
        if prediction:
            candidates = [predictions[first] or "" for first in vote_counts]
            matches = _compare_predictions(prediction, candidates, task)
            first_index = list(vote_counts)[matches.index(True)] if any(matches) else index
            vote_counts[first_index] = vote_counts.get(first_index, 0) + 1
    return max(vote_counts, key=vote_counts.__getitem__, default=0)


def _compare_predictions(prediction: str, others: Sequence[str], task: Task | None) -> list[bool]:
    # A user's grader defines correctness, not equivalence. It may ignore the gold answer, so that
    # all correct answers would vote together, and the vote would know which ones are correct.
    if task is not None and task.overrides("grade_answer"):
        return [prediction.split() == other.split() for other in others]
    return [grade.correct for grade in grader.grade_answers((prediction, x) for x in others)]


def _describe_rollouts(
    task: Task, batch: Sequence[Rollout], fetch_scores: scoring.Pending = list
) -> list[Record]:
    """`fetch_scores` returns an array per rollout, or none if there is no PRM."""
    verdicts = rollouts.verify_chains(task, [(rollout.problem, rollout.chain) for rollout in batch])
    has_verifier = task.overrides("verify_steps")
    score_lists = [array.tolist() for array in fetch_scores()] or [None] * len(batch)
    return [
        {
            "output": rollout.text,
            "steps": list(rollout.chain.steps),
            "prediction": rollout.chain.answer,
            "correct": rollout.correct if calls.can_grade(task, rollout.problem) else None,
            "verified": rollout.correct and verdict.is_sound if has_verifier else None,
            "timed_out": rollout.timed_out,
            "finished": rollout.completion.finished,
            "well_formed": rollout.well_formed,
            "tokens": len(rollout.completion.tokens),
            "scores": step_scores,
            "labels": verdict.labels,
            "reasons": verdict.reasons,
        }
        for rollout, verdict, step_scores in zip(batch, verdicts, score_lists, strict=True)
    ]


def _describe_problem(policy: Model, problem: Problem, prompt_length: int) -> Record:
    weights = policy.params["decoder"]
    weight_count = sum(array.size for array in jax.tree.leaves(weights))
    if not policy.config.tied_embeddings:  # An embedding lookup takes no multiplications.
        weight_count -= weights["embedding"].size
    return {
        "problem": problem.text,
        "answer": problem.answer,
        "subject": problem.subject or None,
        "level": problem.level or None,
        "steps_required": problem.steps_required or None,
        "prompt_tokens": prompt_length,
        "flops_a_token": 2 * weight_count,
    }
