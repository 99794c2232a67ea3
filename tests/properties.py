"""Invariants of the parsers for any text. test_properties.py tests seeded inputs. To fuzz:

pip install atheris && python tests/properties.py NAME CORPUS_DIRECTORY -max_total_time=600
"""

import contextlib
import json
import random
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(["zen_cot"]) if __name__ == "__main__" else contextlib.nullcontext()
):
    from zen_cot.data import formats, rows, sources
    from zen_cot.data.chain_rows import read_answered_chain
    from zen_cot.errors import InputError
    from zen_cot.tasks.math import answers, comparators
    from zen_cot.tasks.math.symbolic.labels import verify_chain
    from zen_cot.text import scratchpad, segmentation
    from zen_cot.text.chains import Chain

FRAGMENTS = [
    *"<think> </think> <answer> </answer> <mask> #### A: \\boxed{ \\frac{ \\sqrt \\text{".split(),
    *"\\[ \\] \\( \\) $ $$ { } ( ) [ ] + - * / ^ = ! % , ; . : < > _ | \\cdot \\times \\pi".split(),
    *"0 1 2 12 3.5 1,000 1e9 ½ ² x y dollars hours is of so the answer true null".split(),
    *["\n", "\n\n", "\r\n", " ", " ", "  ", "\t", '"', "\ufeff", "\x00", "\x0b"],
    *["Step 1: ", "Step 2:"],
    *["Ava has 5 pens. ", "Ben has 3 more pens than Ava. ", "How many pens does Ben have?"],
    *["Ben has 5 + 3 = 8 pens.", '{"problem": ', '"steps": [', '"answer": ', '"labels": ['],
    *["problem,steps,answer\n", '"solution": '],
]
RATED_COMPLETIONS = [{"text": "a", "rating": 1}, {"text": "b", "rating": -1}]
RATED_STEP = {"completions": RATED_COMPLETIONS, "chosen_completion": 0, "human_completion": None}
VALID_ROWS = [
    ("table", {"problem": "q", "steps": ["a", "b"], "labels": [1, 0], "answer": 5, "level": 1}),
    ("table", {"body": "b", "question": "q", "choices": ["x", "y"], "answer": 1}),
    ("table", {"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": 1}}),
    ("gsm8k", {"question": "q", "answer": "1 + 1 = <<1+1=2>>2\n#### 2"}),
    ("math", {"problem": "q", "solution": r"So \boxed{1}.", "type": "t", "unique_id": "test/1"}),
    ("processbench", {"problem": "q", "steps": ["a", "b"], "label": 1}),
    ("bigbench_mistake", {"input": "q", "steps": ["a"], "target": 1, "mistake_index": 0}),
    ("math_shepherd", {"input": "q Step 1: a ки\nb ки", "label": "q Step 1: a +\nb -"}),
    ("svamp", {"Body": "b", "Question": "q", "Equation": "1 + 1", "Answer": 2, "Type": "t"}),
    ("prm800k", {"question": {"problem": "q", "ground_truth_answer": "1"},
                 "label": {"steps": [RATED_STEP] * 2, "finish_reason": "solution"}}),
]  # fmt: skip


def check_scratchpad(text):
    chain = scratchpad.parse_chain(text)
    rendered = scratchpad.render_chain(Chain(chain.steps, None))
    assert scratchpad.parse_chain(rendered).steps == chain.steps
    one_step_chain = Chain((text,), "5")
    assert scratchpad.parse_chain(scratchpad.render_chain(one_step_chain)) == one_step_chain
    if scratchpad.is_well_formed(text):
        assert chain.steps and chain.answer
    (steps,) = segmentation.split_steps([text])
    remaining = iter("".join(text.split()))
    assert all(character in remaining for character in "".join("".join(steps).split()))


def check_grader(text):
    output, _, solution = text.partition("\t")
    answer, gold = answers.find_answer(output), answers.find_gold(solution)
    if answer and gold:
        assert comparators.compare_answers(answer, answer) is True
        assert comparators.compare_answers(answer, gold) in (True, False, None)


def check_verifier(text):
    problem, *lines = text.split("\n")
    verdict = verify_chain(problem, Chain(tuple(lines[1:]), "".join(lines[:1]) or None))
    assert len(verdict.steps) == len(lines[1:])
    assert set(verdict.labels) <= {-1, 0, 1, None}
    assert verdict.first_error == -1 or verdict.labels[verdict.first_error] == -1


def check_row_readers(text):
    with tempfile.TemporaryDirectory() as directory:
        for suffix in (".jsonl", ".json", ".csv", ".tsv"):
            (path := Path(directory, f"rows{suffix}")).write_bytes(text.encode())
            with contextlib.suppress(InputError):
                for row in rows.read_rows(path):
                    rows.format_jsonl([row])
                    for convert in (read_answered_chain, formats.convert_table):
                        with contextlib.suppress(InputError):
                            convert(row)


def check_formats(text):
    """Mutates a valid row, seeded by `text`. It must raise InputError or have valid types."""
    rng = random.Random(text)
    name, row = rng.choice(VALID_ROWS)
    values = [*text.split("\t"), None, True, -1, 7, 0.5, 1e300, [], {}, ["a"], [None], [[1]]]

    def mutate_value(value):
        if rng.random() < 0.1:
            return rng.choice(values)
        if isinstance(value, dict):
            return {key: mutate_value(x) for key, x in value.items() if rng.random() < 0.97}
        return list(map(mutate_value, value)) if isinstance(value, list) else value

    with tempfile.NamedTemporaryFile("w") as file, contextlib.suppress(InputError):
        print(json.dumps(mutate_value(row)), file=file, flush=True)
        for _, problem in sources.Source(name, file.name).read():
            for chain, labels in problem.iter_labelled_chains():
                assert len(labels) in (0, len(chain.steps) + 1)
                assert set(labels) <= {-1, 0, 1, None}
                "".join([problem.text, problem.answer, chain.answer or "", *chain.steps]).encode()


PROPERTIES = {
    "scratchpad": check_scratchpad,
    "grader": check_grader,
    "verifier": check_verifier,
    "rows": check_row_readers,
    "formats": check_formats,
}

if __name__ == "__main__":
    check = PROPERTIES[sys.argv.pop(1)]
    # Bytes below 128 map to ASCII, and the others to FRAGMENTS.
    TEXTS = [*map(chr, range(128)), *(FRAGMENTS * 2)[:128]]
    atheris.Setup(sys.argv, lambda data: check("".join(TEXTS[byte] for byte in data)))
    atheris.Fuzz()
