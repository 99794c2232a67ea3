import random

import pytest
from helpers import make_tiny_config, write_rows

import zen_cot
from zen_cot.tasks.synthetic import generator
from zen_cot.text import formulas, scratchpad, segmentation

ALIGNED = "Then\n\\begin{align*}\nx &= 1. \\\\\n\nY &= 2.\n\\end{align*}"


def extract_steps(text, model=None):
    return zen_cot.extract([{"solution": text}], model)[0]["steps"]


@pytest.mark.parametrize(
    ("steps", "separator"),
    [
        (["Mr. Lee pays $2.50 for one.", "Two cost $5."], " "),
        (["We have $x = 1. Y$, i.e. One.", "So $y=2.$", "Done!"], "  "),
        (["He has 2 + 3 = 5 pens", "So he has 5"], " "),
        (["A first. A second.", "A third."], "\n"),
        (["A line.\nAnother.", "A paragraph."], "\n\n"),
        (["It is:\n\n\\[ a. B \\]\n\nwhich is small.", "Next."], "\n\n"),
        (["A wrapped\nsentence goes on.", "Another."], " "),
        (["Start.", ALIGNED, "So it ends."], "\n"),
        (["Thus \\[x = 1.\\]", "Now stop."], ""),
        (["1. Add them.", "2. Halve that."], "\n"),
    ],
)
def test_rules_split_text_into_steps(steps, separator):
    assert extract_steps(separator.join(steps)) == steps


def test_extract_renumbers_steps_and_finds_answer():
    (row,) = zen_cot.extract([{"id": 1, "text": "Step 1: Add. Twice. Step 2: Get 5.\n#### 5"}])
    assert row["scratchpad"] == scratchpad.render_chain(scratchpad.parse_chain(row["scratchpad"]))
    assert (row["id"], row["steps"], row["prediction"]) == (1, ["Add. Twice.", "Get 5."], "5")
    assert extract_steps(row["scratchpad"]) == row["steps"]


def test_split_steps_preserves_text_and_formulas():
    rng = random.Random(0)
    formula_texts = [r"$x^2 = 1. So\ y$", r"\(a. B\)", "\\[\nc.\n\nD \\]", ALIGNED[5:], "3 + 4 = 7"]
    words = ["So", "it is.", "Then", "we add", "\n", "\n\n", "é!", "(see", "this)"]
    for _ in range(300):
        parts = rng.choices(formula_texts + words, k=rng.randint(1, 20))
        text = " ".join(parts)
        (steps,) = segmentation.split_steps(
            [text], lambda texts: [[*segmentation.find_gaps(t)] for t in texts]
        )
        assert " ".join(steps).split() == text.split()
        for formula in formula_texts:
            assert sum(step.count(formula) for step in steps) == parts.count(formula)


def test_prices_are_not_formulas():
    text = "It is $5 now and $6 later, or 7$ for each of 8$. But $n$ and $2 + x$ are."
    assert [text[start:end] for start, end in formulas.find_protected_spans(text)] == [
        "$n$",
        "$2 + x$",
    ]


def test_trained_extractor_finds_boundaries_that_rules_miss(tmp_path):
    corpus = generator.Corpus(4, 6, 0, 0, 0, 0)

    def group_sentences(problem):
        """A step ends only where `after` follows, so the model needs its lookahead."""
        rng, steps = random.Random(problem.text), ["first"]
        for sentence in problem.solution.steps:
            steps += ["after"] if rng.random() < 0.5 else []
            steps[-1] += " " + sentence
        return steps

    rows = [
        {"problem": p.text, "answer": p.answer, "steps": group_sentences(p)}
        for p in corpus.get_evaluation_problems("train", 300)
    ]
    fields = {
        "stage": "extractor",
        "data.source": write_rows(tmp_path / "rows.jsonl", rows),
        "extractor.steps": 40,
        "extractor.problems": 4,
        "extractor.optimizer.learning_rate": 3e-3,
    }
    zen_cot.train(make_tiny_config("embedded:prm_trunk", **fields), tmp_path / "run")
    model = zen_cot.load_extractor(tmp_path / "run")
    # Together they are longer than one window.
    expected = [
        step
        for p in corpus.get_evaluation_problems("test", 14)
        for step in ["after", *group_sentences(p)[1:]]
    ]
    expected = [step for step in expected if step != "after"]
    assert extract_steps(" ".join(expected), model) == expected != extract_steps(" ".join(expected))
    with pytest.raises(zen_cot.InputError, match="not a trained prm"):
        zen_cot.load_prm(tmp_path / "run/extractor")
