"""Checks against a model's context length. Training skips longer inputs; commands reject them."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from absl import logging

from zen_cot.errors import InputError
from zen_cot.text import scratchpad
from zen_cot.text.chains import Problem

if TYPE_CHECKING:  # Commands that load no model must not import JAX.
    from zen_cot.models.networks import Model


_MAX_BYTES_PER_TOKEN = 32  # On average. Text that needs more is rejected without tokenizing it.


def is_within_context(model: "Model", problem: Problem, new_tokens: int = 0) -> bool:
    """Returns whether the prompt, each of its chains and `new_tokens` fit in `max_positions`."""
    tokenizer = model.tokenizer
    token_budget = model.config.max_positions - len(tokenizer.preamble) - new_tokens
    for chain, _ in problem.iter_labelled_chains():
        chain_text = scratchpad.render_chain(chain) if chain.steps else ""
        byte_count = len((problem.text + chain_text).encode())
        if byte_count > _MAX_BYTES_PER_TOKEN * token_budget:
            return False
        # The byte count bounds the token count, so most text needs no tokenization.
        if byte_count + len(tokenizer.encode_prompt("")) >= token_budget:
            prompt_ids = tokenizer.encode_prompt(problem.text)
            chain_ids = tokenizer.encode(tokenizer.remove_prefill(chain_text))
            end_token_count = 1 if chain_text else 0
            if len(prompt_ids) + len(chain_ids) + end_token_count > token_budget:
                return False
    return True


def check_lengths(
    models: Sequence["Model | None"],
    located_problems: Iterable[tuple[str, Problem]],
    new_tokens: int = 0,
) -> None:
    """Raises InputError with the location of the first problem that is too long for a model."""
    too_long = []
    for location, problem in located_problems:
        for model in models:
            if model and not is_within_context(model, problem, new_tokens):
                too_long.append((location, model.config.max_positions))
                break
    if too_long:
        (location, max_positions), *others = too_long
        raise InputError(
            f"{location} is too long for the model's {max_positions} positions"
            + (f", with {new_tokens} new tokens" if new_tokens else "")
            + (f"; so are {len(others)} more" if others else "")
        )


def locate_problems(problems: Iterable[Problem]) -> Iterable[tuple[str, Problem]]:
    """Yields (location, problem) for problems that have no file and line number."""
    return ((f"the problem {problem.text[:40]!r}...", problem) for problem in problems)


def check_prompt_lengths(
    models: Sequence["Model | None"], problems: Iterable[Problem], new_tokens: int
) -> None:
    check_lengths(
        models, locate_problems(Problem(problem.text) for problem in problems), new_tokens
    )


def filter_by_length[T](examples: Sequence[T], is_short_enough: Callable[[T], bool]) -> list[T]:
    kept_examples = list(filter(is_short_enough, examples))
    if skipped_count := len(examples) - len(kept_examples):
        logging.warning(
            "Left out %d of a batch's %d examples, which exceed the model's context length.",
            skipped_count,
            len(examples),
        )
    return kept_examples


def filter_problems_by_length(
    models: Sequence["Model"], problems: Sequence[Problem], new_tokens: int
) -> list[Problem]:
    def is_short_enough(problem: Problem) -> bool:
        return all(is_within_context(model, Problem(problem.text), new_tokens) for model in models)

    return filter_by_length(problems, is_short_enough)
