"""Samples chains for problems, then parses, grades and verifies them."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from zen_cot.inference import sampler
from zen_cot.inference.sampler import Completion
from zen_cot.models.networks import Model
from zen_cot.runtime import hosts
from zen_cot.tasks import calls
from zen_cot.tasks.math.grader import Grade
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement, Mistake, Verdict
from zen_cot.text import step_map
from zen_cot.text.chains import Chain, Problem
from zen_cot.text.formats import CHAIN_FORMATS
from zen_cot.text.tokens import PLAIN_PROMPT, Tokenizer

_QUESTION = "Question"


@dataclasses.dataclass(frozen=True)
class Rollout:
    problem: Problem
    completion: Completion
    text: str  # With any prefilled start, and without the end token.
    chain: Chain  # A truncated rollout has no answer, whatever its text contains.
    correct: bool
    timed_out: bool
    well_formed: bool
    tokenizer: Tokenizer

    def compute_step_indices(self) -> np.ndarray:
        """Returns each sampled id's step, from 0. The ids after the last step are the answer's.

        The ids are decoded and never encoded again, since their text may encode to other ids.
        """
        tokens = self.completion.tokens
        offset = len(self.text) - len(_decode_completion(self.tokenizer, self.completion))
        return step_map.map_tokens_to_parts(
            len(tokens),
            lambda index: offset + len(self.tokenizer.decode(tokens[:index])),
            step_map.find_step_ends(self.text, self.chain.steps),
        )


def sample_rollouts(policy: Model, task: Task, *args: Any, **kwargs: Any) -> list[list[Rollout]]:
    """Calls `start_rollouts`, waits for the rollouts, and grades them."""
    return grade_groups(task, start_rollouts(policy, task, *args, **kwargs)())


def start_rollouts(
    policy: Model,
    task: Task,
    problems: Sequence[Problem],
    sampling: sampler.Sampling,
    rng: np.random.Generator,
    padded_prompt_count: int = 0,
    starts: Sequence[str] = (),
) -> Callable[[], list[list[Rollout]]]:
    """Returns a function that waits for a group of ungraded rollouts for each problem.

    They continue the problem's text in `starts`, if any.
    """
    tokenizer = policy.tokenizer
    requests = list(zip(problems, starts or [""] * len(problems), strict=True))
    prompts = [
        tokenizer.encode_prompt(problem.text) + tokenizer.encode(tokenizer.remove_prefill(start))
        for problem, start in requests
    ]
    fetch_completions = sampler.start_sampling(policy, prompts, sampling, rng, padded_prompt_count)

    def fetch_groups() -> list[list[Rollout]]:
        groups = itertools.batched(fetch_completions(), sampling.group_size)
        return [
            [_parse_rollout(policy, task, *request, completion) for completion in group]
            for request, group in zip(requests, groups, strict=True)
        ]

    return fetch_groups


def parse_rollouts(
    policy: Model, task: Task, samples: Sequence[tuple[Problem, str, Completion]]
) -> list[Rollout]:
    """Parses and grades each (problem, prefilled start of the chain, completion)."""
    return grade_groups(task, [[_parse_rollout(policy, task, *x) for x in samples]])[0]


def grade_groups(task: Task, groups: Sequence[Sequence[Rollout]]) -> list[list[Rollout]]:
    grades = iter(
        grade_answers(task, [(x.problem, x.chain.answer) for group in groups for x in group])
    )

    def add_grade(rollout: Rollout, grade: Grade) -> Rollout:
        return dataclasses.replace(rollout, correct=grade.correct, timed_out=grade.timed_out)

    return [[add_grade(rollout, next(grades)) for rollout in group] for group in groups]


def _parse_rollout(
    policy: Model, task: Task, problem: Problem, start: str, completion: Completion
) -> Rollout:
    tokenizer, chain_format = policy.tokenizer, CHAIN_FORMATS[policy.chain_format]
    text = tokenizer.restore_prefill(start + _decode_completion(tokenizer, completion))
    chain = read_chain(policy, task, text, completion.finished)
    well_formed = completion.finished and chain_format.is_well_formed(text, chain.answer)
    return Rollout(problem, completion, text, chain, False, False, well_formed, tokenizer)


def read_chain(policy: Model, task: Task, text: str, finished: bool) -> Chain:
    steps = CHAIN_FORMATS[policy.chain_format].split_steps(text)
    return Chain(steps, calls.extract_answer(task, text) if finished else None)


def decode_chain_text(
    tokenizer: Tokenizer, completion: Completion, start: Sequence[int] = ()
) -> str:
    """Returns the chain's text, with any prefilled `<think>` tag and without the end token."""
    return tokenizer.restore_prefill(_decode_completion(tokenizer, completion, start))


def _decode_completion(
    tokenizer: Tokenizer, completion: Completion, start: Sequence[int] = ()
) -> str:
    has_end_token = completion.tokens[-1] in tokenizer.end_ids
    return tokenizer.decode([*start, *completion.tokens[: -1 if has_end_token else None]])


def grade_answers(task: Task, pairs: Sequence[tuple[Problem, str | None]]) -> list[Grade]:
    """Grades each (problem, answer), with the work divided among the hosts."""
    grades = hosts.map_across_hosts(lambda own: calls.grade_answers(task, own), pairs)
    return [Grade(*grade) for grade in grades]


def verify_chains(task: Task, pairs: Sequence[tuple[Problem, Chain]]) -> list[Verdict]:
    """Verifies each (problem, chain), with the work divided among the hosts."""
    serialized = hosts.map_across_hosts(
        lambda own: [_serialize_verdict(calls.verify_chain(task, *x)) for x in own], pairs
    )
    return [_deserialize_verdict(judgements) for judgements in serialized]


def _serialize_verdict(verdict: Verdict) -> list[tuple[Any, ...]]:
    """JSON, in which hosts exchange verdicts, would lose the `Mistake` subclass."""
    return [(isinstance(x, Mistake), *x) for x in (*verdict.steps, verdict.answer)]


def _deserialize_verdict(serialized: Sequence[Sequence[Any]]) -> Verdict:
    judgements = [(Mistake if is_mistake else Judgement)(*x) for is_mistake, *x in serialized]
    return Verdict(judgements[:-1], judgements[-1])


def format_few_shot_text(examples: Sequence[Problem]) -> str:
    """Returns the prompt up to the next problem's text."""
    shots = "".join(
        f"{_QUESTION}: {example.text}\nAnswer: "
        + "\n".join([*example.solution.steps, f"#### {example.answer}\n\n"])
        for example in examples
    )
    return f"{shots}{_QUESTION}: "


def add_few_shot_examples(policy: Model, examples: Sequence[Problem]) -> Model:
    """Returns the policy with a few-shot prompt. It stops where it would ask the next question."""
    original = policy.tokenizer
    template = "{problem}" if original.prompt_template == PLAIN_PROMPT else original.prompt_template
    tokenizer = Tokenizer(
        original.definition,
        (*original.end_ids, original.encode(_QUESTION)[0]),
        template.replace("{problem}", "{problem}\nAnswer:"),
        format_few_shot_text(examples),
        original.chat_template,
    )
    return dataclasses.replace(policy, tokenizer=tokenizer)
