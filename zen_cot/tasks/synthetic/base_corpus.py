"""The tokenizer and the pretraining documents of the embedded base models."""

import random

import tokenizers

from zen_cot.tasks.synthetic import generator
from zen_cot.tasks.synthetic.word_problems import RELATIONS
from zen_cot.text import scratchpad
from zen_cot.text.chains import Problem
from zen_cot.text.tokens import Tokenizer

_CONNECTIVES = ("", "So ", "Then ", "Next, ", "After that, ", "From this, ")
_OPERATIONS = [
    (operator, n) for operator, amounts in generator.OPERAND_RANGES.items() for n in amounts
]
# Spaces are part of the phrases, so a number is the same token in every context.
_PHRASES = (
    *(f"{person}{verb}" for person in generator.PEOPLE for verb in ("", " has ")),
    *map(str, range(10, generator.MAX_COUNT + 1)),
    *(
        f" {goods}{preposition}"
        for goods in generator.GOODS
        for preposition in ("", " than ", " as ")
    ),
    *(f"{amount} {RELATIONS[operator]}" for operator, amount in _OPERATIONS),
    *(f" {operator} {amount} = " for operator, amount in _OPERATIONS),
    *(") ", "How many", " does ", " have?", ". ", ".\n", ", ", "The answer is "),
    *("So ", "Then ", "Next", "After ", "that", "From ", "this"),
)
MARKUP = ("<think>", "</think>", "<answer>", "</answer>", "Step ", ": ", scratchpad.MASK)
VOCAB_SIZE = 480  # The token count, rounded up to be divisible by mesh axis sizes.


def make_tokenizer() -> Tokenizer:
    """Returns a tokenizer with one token per phrase and tag, and a byte-level fallback."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    alphabet = {character: i for i, character in enumerate(sorted(byte_level.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(alphabet, []))
    backend.pre_tokenizer = byte_level(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_tokens([*_PHRASES, *MARKUP])
    backend.add_special_tokens(["<|end|>"])
    return Tokenizer(backend.to_str(), backend.encode("<|end|>").ids)


def generate_random_phrases(rng: random.Random) -> str:
    """Returns a random sequence of phrases for the copying objective."""
    return "".join(rng.sample(_PHRASES, rng.randint(4, 20)))


def generate_restated_facts(problem: Problem, rng: random.Random) -> str:
    """Returns the facts of `problem` in a random order."""
    facts = problem.text.split(". ")[:-1]
    return ". ".join(rng.sample(facts, len(facts))) + "."


def generate_prose_solution(problem: Problem, rng: random.Random) -> str:
    """Returns `problem.solution`, including its flaws, as prose without scratchpad markup."""
    is_numbered = rng.random() < 0.3
    sentences = [
        (f"{number}) " if is_numbered else rng.choice(_CONNECTIVES)) + step
        for number, step in enumerate(problem.solution.steps, 1)
    ]
    return rng.choice(" \n").join([*sentences, f"The answer is {problem.solution.answer}."])
