import dataclasses
import random

import numpy as np
import pytest
from helpers import TOKENIZER, make_tiny_model

import zen_cot
from zen_cot.inference import rollouts
from zen_cot.text import scratchpad
from zen_cot.text.chains import Chain, Problem
from zen_cot.text.tokens import Tokenizer

EDGE_CASE_FRAGMENTS = [
    "Step 3:", "</think>", "<think>", "<answer>7</answer>", "<answer>", "\n", "\n\n", "  ", "\r",
    "\u2028", "5.", ">\\", "🙂", "<|end|>", "<|endoftext|>", "<mask>",
]  # fmt: skip


def generate_edge_case_chains(chain_count):
    rng = random.Random(0)
    for _ in range(chain_count):
        steps = (
            "".join(rng.choices(EDGE_CASE_FRAGMENTS, k=rng.randint(0, 5)))
            for _ in range(rng.randint(1, 4))
        )
        yield Chain(tuple(steps), "12")


@pytest.fixture(scope="module", params=["embedded", "smollm2"])
def tokenizer(request):
    if request.param == "embedded":
        return TOKENIZER
    return Tokenizer((request.getfixturevalue("smollm2") / "tokenizer.json").read_text(), [0])


def test_render_chain_uses_paper_format():
    text = "<think>\nStep 1: a\nStep 2: b\n</think>\n<answer>3</answer>"
    assert scratchpad.render_chain(Chain(("a", "b"), "3")) == text
    assert scratchpad.is_well_formed(text)
    for malformed in (text.replace("2:", "3:"), text + " or 4", text[8:], text[:-1], ""):
        assert not scratchpad.is_well_formed(malformed)


def test_parse_chain_inverts_render_chain():
    for chain in generate_edge_case_chains(500):
        assert scratchpad.parse_chain(scratchpad.render_chain(chain)) == chain


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<answer> 5 </answer>", "5"),
        ("<answer>5</answer>\n<answer>5</answer>", "5"),
        ("<answer>5</answer><answer>6</answer>", None),
        ("<answer>5</answer> no, <answer>", None),
        ("Step 1: <answer>5</answer>", None),
        ("", None),
    ],
)
def test_parse_chain_accepts_only_an_unambiguous_answer(text, answer):
    assert scratchpad.parse_chain(text).answer == answer


def test_parse_chain_treats_untagged_text_as_steps():
    text = "aside\n<think>\nStep 1: a\n\n</think>\n<answer>1</answer> more"
    assert scratchpad.parse_chain(text) == Chain(("aside", "a", "more"), "1")


def test_encode_chain_maps_each_token_to_its_step(tokenizer):
    for chain in generate_edge_case_chains(200):
        tokens, part_indices = tokenizer.encode_chain(chain)
        expected = scratchpad.render_parts(chain)
        part_ids = [np.array(tokens)[part_indices == i].tolist() for i in range(len(expected))]
        assert [tokenizer.decode(ids) for ids in part_ids] == expected
        assert tokens.index(tokenizer.end_ids[0]) == len(tokens) - 1


def test_encode_prompt_parses_special_tokens_only_in_template(tokenizer):
    (end,) = tokenizer.end_ids
    end_text = tokenizer.decode([end])
    templated = Tokenizer(tokenizer.definition, [end], end_text + "{problem}?")
    problem = f"Is {end_text} or <answer> in {{problem}}"
    tokens = templated.encode_prompt(problem)
    assert tokens[0] == end
    assert tokens.count(end) == 1
    assert templated.decode(tokens[1:]) == problem + "?"


def test_tokenizer_rejects_template_without_problem_placeholder():
    with pytest.raises(zen_cot.InputError, match="needs one"):
        Tokenizer(TOKENIZER.definition, [0], "Question:")


def test_few_shot_prompt_ids_equal_full_text_ids(smollm2):
    definition = (smollm2 / "tokenizer.json").read_text()
    policy = dataclasses.replace(
        make_tiny_model(), tokenizer=Tokenizer(definition, [0], "A: {problem}!")
    )
    example = Problem("One and one?", "2", Chain(("1 + 1 = 2",), "2"))
    tokenizer = rollouts.add_few_shot_examples(policy, [example]).tokenizer
    text = "A: Question: One and one?\nAnswer: 1 + 1 = 2\n#### 2\n\nQuestion: Two\nAnswer:!"
    assert [*tokenizer.preamble, *tokenizer.encode_prompt("Two")] == tokenizer.encode(text)
    assert policy.tokenizer.encode_prompt("Two") == tokenizer.encode("A: Two!")
