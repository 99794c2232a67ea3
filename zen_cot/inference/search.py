"""Step-level beam search: the policy proposes each next line, and the PRM ranks the proposals."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zen_cot import packing
from zen_cot.inference import rollouts, sampler, scoring
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Chain, Problem

PROPOSALS_PER_HYPOTHESIS = 4
_NO_ANSWER_SCORE = -2.0  # Below every PRM score.


class _Hypothesis(NamedTuple):
    score: float  # The minimum over its steps, and over its answer once it has ended.
    tokens: tuple[int, ...]
    has_ended: bool


def run_beam_search(
    policy: Model,
    prm: Model,
    task: Task,
    problems: Sequence[Problem],
    sampling: sampler.Sampling,
    width: int,
    rng: np.random.Generator,
    layout: Layout | None = None,
) -> list[rollouts.Rollout]:
    """Returns the best chain for each problem. `width` hypotheses are kept after each step."""
    tokenizer, max_length = policy.tokenizer, sampling.max_new_tokens
    prompts = [tokenizer.encode_prompt(problem.text) for problem in problems]
    line_break_ids = tuple(np.flatnonzero(tokenizer.line_breaks).tolist())
    sampling = dataclasses.replace(
        sampling, group_size=PROPOSALS_PER_HYPOTHESIS, stop_ids=line_break_ids
    )
    beams = [[_Hypothesis(1.0, (), False)] for _ in problems]
    while active := _list_active_hypotheses(beams):
        prefixes = [[*prompts[index], *hypothesis.tokens] for index, hypothesis in active]
        # Bucketed widths limit the number of compiled programs.
        prompt_width = packing.fit_width(0, map(len, prefixes))
        sampling = dataclasses.replace(sampling, prompt_width=prompt_width)
        lines = sampler.sample_completions(
            policy, prefixes, sampling, rng, padded_prompt_count=len(problems) * width
        )
        # Each problem's distinct proposals, in sampling order.
        proposals: dict[int, dict[tuple[int, ...], Chain]] = {index: {} for index, _ in active}
        for line_index, line in enumerate(lines):
            index, hypothesis = active[line_index // PROPOSALS_PER_HYPOTHESIS]
            tokens = (*hypothesis.tokens, *line.tokens)[:max_length]
            if tokens not in proposals[index]:
                proposals[index][tokens] = _parse_chain(policy, task, tokens)
        texts = [problems[index].text for index in proposals]
        groups = [list(chains.values()) for chains in proposals.values()]
        scores = iter(scoring.score_steps(prm, texts, groups, layout))
        for index, chains in proposals.items():
            candidates = [hypothesis for hypothesis in beams[index] if hypothesis.has_ended]
            for tokens, chain in chains.items():
                has_ended = tokens[-1] in tokenizer.end_ids or len(tokens) == max_length
                score = _score_hypothesis(chain, next(scores), has_ended)
                candidates.append(_Hypothesis(score, tokens, has_ended))
            beams[index] = sorted(candidates, key=lambda hypothesis: -hypothesis.score)[:width]
    best_completions = [
        (problem, "", _make_completion(policy, beam[0].tokens))
        for problem, beam in zip(problems, beams, strict=True)
    ]
    return rollouts.parse_rollouts(policy, task, best_completions)


def _list_active_hypotheses(beams: Sequence[list[_Hypothesis]]) -> list[tuple[int, _Hypothesis]]:
    """Returns each hypothesis that has not ended, with the index of its problem."""
    return [(index, x) for index, beam in enumerate(beams) for x in beam if not x.has_ended]


def _score_hypothesis(chain: Chain, scores: np.ndarray, has_ended: bool) -> float:
    """`scores` ends with the answer's, which is masked if the PRM was not trained on answers."""
    if has_ended and not chain.answer:
        return _NO_ANSWER_SCORE
    scores = np.ma.filled(scores, 1.0)
    return (scores if has_ended else scores[:-1]).min(initial=1.0)


def _parse_chain(policy: Model, task: Task, tokens: tuple[int, ...]) -> Chain:
    completion = _make_completion(policy, tokens)
    text = rollouts.decode_chain_text(policy.tokenizer, completion)
    return rollouts.read_chain(policy, task, text, completion.finished)


def _make_completion(policy: Model, tokens: tuple[int, ...]) -> sampler.Completion:
    return sampler.Completion(list(tokens), tokens[-1] in policy.tokenizer.end_ids)
