"""The masked variants of Eq. 5, and the exact probability of a correct answer after each.

All variants of a chain branch from the unchanged chain, whose KV cache is computed once.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zen_cot import packing
from zen_cot.attribution import encoding
from zen_cot.attribution.encoding import EncodedChain
from zen_cot.inference import scoring
from zen_cot.models.networks import Model
from zen_cot.packing import Layout, Segment
from zen_cot.text import scratchpad
from zen_cot.text.chains import Chain, Problem, split_accepted_answers
from zen_cot.text.scratchpad import MASK

# Wide enough for any chain of the embedded task, so that editing one compiles nothing.
LAYOUT = Layout(rows=1, width=384, prompt_width=384)
_FORMAT_EXAMPLE = "Tom has 3 bags of 4 nuts and eats 2. How many are left?\n{}\n\n".format(
    scratchpad.render_chain(Chain(("He has 3 * 4 = 12 nuts.", "So 12 - 2 = 10 are left."), "10"))
)


class Variant(NamedTuple):
    """A chain whose steps after the first `fixed_step_count` are resampled from their openings."""

    steps: tuple[str, ...]
    fixed_step_count: int


def mask_step(steps: Sequence[str], index: int) -> tuple[str, ...]:
    return (*steps[:index], MASK, *steps[index + 1 :])


def get_step_opening(step: str) -> str:
    """Returns the text before the first digit or line break, and at most half of `step`."""
    return re.split(r"[\d\n]", step[: len(step) // 2])[0]


def compute_answer_probabilities(
    policy: Model,
    problems: Sequence[Problem],
    variants: Sequence[Sequence[Variant]],
    layout: Layout = LAYOUT,
) -> list[np.ndarray]:
    """Returns, per variant, the probability of generating its later steps and `problem.answer`."""
    queries = []
    for problem, problem_variants in zip(problems, variants, strict=True):
        problem_queries = []
        for variant in problem_variants:
            chain = encode_variant(policy, variant.steps, problem.answer)
            is_target = chain.is_generated & (chain.part > variant.fixed_step_count)
            problem_queries.append((chain.ids, is_target))
        queries.append(problem_queries)
    log_probs = _compute_log_probs(policy, problems, queries, layout)
    return [np.exp([array.sum(dtype=float) for array in arrays]) for arrays in log_probs]


def encode_prompt(policy: Model, problem: Problem) -> list[int]:
    """A model that was not trained on the scratchpad format gets an example of it first."""
    example = "" if encoding.uses_scratchpad(policy) else _FORMAT_EXAMPLE
    return policy.tokenizer.encode_prompt(example + problem.text)


def encode_variant(policy: Model, steps: Sequence[str], gold: str) -> EncodedChain:
    """Encodes the steps, followed by the first of the answers that `gold` accepts."""
    lengths = [len(f"{MASK}\n" if x == MASK else get_step_opening(x)) for x in steps]
    return encoding.encode_scratchpad(policy, steps, split_accepted_answers(gold)[0], lengths)


def _compute_log_probs(
    policy: Model,
    problems: Sequence[Problem],
    queries: Sequence[Sequence[tuple[list[int], np.ndarray]]],
    layout: Layout,
) -> list[list[np.ndarray]]:
    """Returns token log-probabilities for each problem's (ids, is_target), with 0 off target."""
    shared_prefixes = []
    branches: list[Segment] = []
    branch_locations = {}  # (problem index, ids) -> (branch index, padding to the length of ids)
    for index, (problem, problem_queries) in enumerate(zip(problems, queries, strict=True)):
        prompt = encode_prompt(policy, problem)
        unmasked_ids = encode_variant(policy, problem.solution.steps, problem.answer).ids
        shared_prefixes.append(prompt + unmasked_ids)
        # Queries with the same ids share one branch.
        merged_masks: dict[tuple[int, ...], np.ndarray] = {}
        for query_ids, is_target in problem_queries:
            merged_masks[tuple(query_ids)] = is_target | merged_masks.get(tuple(query_ids), False)
        for ids, is_target in merged_masks.items():
            policy.config.check_length(len(prompt) + len(ids))
            first, last = np.flatnonzero(is_target)[[0, -1]]
            span = slice(min(first, packing.count_shared_tokens(ids, unmasked_ids)), last + 1)
            fields = {"target": np.where(is_target, ids, packing.NO_TARGET)[span], "weight": 0.0}
            branch_locations[index, ids] = (len(branches), (span.start, len(ids) - span.stop))
            branches.append(Segment(ids[span], fields, index, len(prompt) + span.start))
    packs = packing.pack_groups(shared_prefixes, branches, layout)
    branch_log_probs = scoring.compute_token_log_probs(policy, packs, 1.0)

    def get_log_probs(problem_index: int, ids: list[int], is_target: np.ndarray) -> np.ndarray:
        branch_index, padding = branch_locations[problem_index, tuple(ids)]
        return np.pad(branch_log_probs[branch_index], padding) * is_target

    return [
        [get_log_probs(index, *query) for query in problem_queries]
        for index, problem_queries in enumerate(queries)
    ]
