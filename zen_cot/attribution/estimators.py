"""Eq. 5: the expected reward with a step, minus the expected reward with that step masked."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zen_cot.attribution import masking, sampling
from zen_cot.attribution.masking import Variant
from zen_cot.attribution.progress import ProgressCallback, ignore_progress
from zen_cot.data.chain_rows import get_chain_answer
from zen_cot.errors import InputError
from zen_cot.inference import rollouts
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement
from zen_cot.text.chains import Problem, split_accepted_answers

DEFAULT_SAMPLES = {"answer": 0, "resample": 16}
MAX_SAMPLES = 1024
_CHAINS_PER_BATCH = 64


@dataclasses.dataclass(frozen=True)
class Estimator:
    mode: str
    samples: int  # Per expectation. 0 computes exact probabilities.
    seed: int = 0
    openings: bool = True  # Whether each resampled step is forced to start with its opening words.

    def __post_init__(self) -> None:
        if self.mode not in DEFAULT_SAMPLES:
            raise InputError(f"mode must be answer or resample, not {self.mode!r}")
        if not 0 <= self.samples <= MAX_SAMPLES or self.seed < 0:
            raise InputError(f"samples must be from 0 to {MAX_SAMPLES}, and seed 0 or more")
        if not self.openings and (self.mode != "resample" or not self.samples):
            raise InputError("openings=False needs mode=resample and samples above 0")

    @classmethod
    def create(
        cls, mode: str, samples: int | None, seed: int = 0, openings: bool = True
    ) -> "Estimator":
        """A `samples` of None selects the default for `mode`."""
        samples = DEFAULT_SAMPLES.get(mode, 0) if samples is None else samples
        return cls(mode, samples, seed, openings)

    def estimate_expected_rewards(
        self,
        policy: Model,
        task: Task,
        problems: Sequence[Problem],
        variants: Sequence[Sequence[Variant]],
        layout: Layout = masking.LAYOUT,
        on_progress: ProgressCallback = ignore_progress,
    ) -> list[np.ndarray]:
        """Returns the expected outcome reward of each variant of each problem's solution."""
        targets = select_target_answers(task, problems)
        if not self.samples:
            scored_problems = [
                dataclasses.replace(problem, answer=target)
                for problem, target in zip(problems, targets, strict=True)
            ]
            outputs = masking.compute_answer_probabilities(
                policy, scored_problems, variants, layout
            )
            on_progress(len(problems))
            # These are lower bounds of the reward. With no known correct answer, the bound is 0.
            return [
                probabilities if target else np.zeros_like(probabilities)
                for probabilities, target in zip(outputs, targets, strict=True)
            ]
        correct_counts = sampling.count_correct_samples(
            policy,
            task,
            list(map(sampling.Query, problems, targets, variants)),
            self.samples,
            self.seed,
            on_progress,
            resamples_steps=self.mode == "resample",
            forces_openings=self.openings,
        )
        return [counts / self.samples for counts in correct_counts]


class Effects(NamedTuple):
    """For each step of a chain, the expected reward with the step and with it masked."""

    with_step: np.ndarray
    without_step: np.ndarray

    @property
    def shares(self) -> np.ndarray:
        """The fraction of the expected reward that is lost by masking each step, in [0, 1]."""
        decrease = np.maximum(self.with_step - self.without_step, 0)
        return decrease / np.where(decrease > 0, self.with_step, 1)

    def compute_standard_errors(self, sample_count: int) -> np.ndarray:
        """Uses Agresti and Caffo's estimate, which is not 0 when all samples agree."""
        rates = (np.array(self) * sample_count + 1) / (sample_count + 2)
        return np.sqrt((rates * (1 - rates)).sum(0) / (sample_count + 2))


def estimate_effects(
    policy: Model,
    task: Task,
    problems: Sequence[Problem],
    estimator: Estimator,
    layout: Layout = masking.LAYOUT,
    on_progress: ProgressCallback = ignore_progress,
) -> list[Effects]:
    """Returns the effects of the steps in each problem's solution."""
    effects: dict[Problem, Effects] = {}
    distinct_problems = list(dict.fromkeys(x for x in problems if x.solution.steps))
    for start in range(0, len(distinct_problems), _CHAINS_PER_BATCH):
        batch = distinct_problems[start : start + _CHAINS_PER_BATCH]
        pair_lists = [_list_variant_pairs(x.solution.steps, estimator.mode) for x in batch]
        variant_lists = [
            list(dict.fromkeys(variant for pair in pairs for variant in pair))
            for pairs in pair_lists
        ]
        rewards = estimator.estimate_expected_rewards(
            policy, task, batch, variant_lists, layout, on_progress
        )
        for index, problem in enumerate(batch):
            by_variant = dict(zip(variant_lists[index], rewards[index], strict=True))
            reward_pairs = [[by_variant[x] for x in pair] for pair in pair_lists[index]]
            effects[problem] = Effects(*np.array(reward_pairs).T)
    return [effects.get(problem, Effects(*np.zeros((2, 0)))) for problem in problems]


def judge_by_effects(effects: Effects, is_correct: bool) -> list[Judgement]:
    """Returns step labels. A wrong chain has no reward to attribute, so it gets none."""
    return [
        Judgement(1 if share >= 0.5 else -1, f"masking it takes {share:.0%} of the answer's chance")
        if is_correct and reward
        else Judgement(None, "the right answer does not follow")
        for share, reward in zip(effects.shares, effects.with_step, strict=True)
    ]


def select_target_answers(task: Task, problems: Sequence[Problem]) -> list[str]:
    """Returns a correct answer for each problem, or "" if none is known."""
    if not task.overrides("grade_answer"):
        return [problem.answer for problem in problems]
    # For a user's grader, the gold may be missing, or a specification and not a valid answer.
    chain_answers = [get_chain_answer(task, problem.solution) for problem in problems]
    golds = [split_accepted_answers(problem.answer)[0] for problem in problems]
    targets = [""] * len(problems)
    for candidates in (golds, chain_answers):  # The chain's own answer takes precedence.
        grades = rollouts.grade_answers(task, list(zip(problems, candidates, strict=True)))
        for index, grade in enumerate(grades):
            if grade.correct:
                targets[index] = candidates[index] or ""
    return targets


def _list_variant_pairs(steps: tuple[str, ...], mode: str) -> list[tuple[Variant, Variant]]:
    """Returns the unmasked and the masked variant for each step."""
    pairs = []
    for index in range(len(steps)):
        fixed_step_count = index + 1 if mode == "resample" else len(steps)
        masked_steps = masking.mask_step(steps, index)
        pairs.append((Variant(steps, fixed_step_count), Variant(masked_steps, fixed_step_count)))
    return pairs
