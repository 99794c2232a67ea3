import dataclasses
import json
import random
import re

import pytest
from helpers import PUBLISHED_DATA_DIRECTORY, make_tiny_model, needs_published_data, write_rows

import zen_cot
from zen_cot import Chain, InputError, Problem
from zen_cot.models import saving
from zen_cot.tasks.prontoqa.task import ProntoQaTask

CONTEXT = (
    "Every wumpus is an impus. Impuses are not red. Each impus is a tumpus. Tumpuses are hot. "
    "Wumpuses are shy. Each yumpus is red. Max is a wumpus."
)
PROBLEM = Problem(f"{CONTEXT} True or false: Max is red.", "False")
FIRST, SECOND = (
    "Every wumpus is an impus. So Max is an impus.",
    "Impuses are not red. So Max is not red.",
)
PUBLISHED_PROOF = [
    "Max is a wumpus.",
    "Every wumpus is an impus.",
    "Max is an impus.",
    "Impuses are not red.",
    "Max is not red.",
]
PUBLISHED_ROW = {
    "id": "ProntoQA_1",
    "context": CONTEXT,
    "question": "Is the following statement true or false? Max is red.",
    "options": ["A) True", "B) False"],
    "answer": "B",
    "explanation": PUBLISHED_PROOF,
}


def verify_chain(problem, steps, answer):
    return ProntoQaTask().verify_steps(problem, Chain(tuple(steps), answer))


@pytest.mark.parametrize(
    ("steps", "answer", "expected_labels"),
    [
        ([FIRST, SECOND], "False", [1, 1, 1]),
        (PUBLISHED_PROOF, "false", [1] * 6),
        (["Wumpuses are impuses. Therefore, Max is an impus", "Max is not red."], "False", [1] * 3),
        ([f"{FIRST} {SECOND}", "So the answer is False."], "False", [1, 0, 1]),
        ([FIRST, FIRST, SECOND], "False", [1, 0, 1, 1]),
        ([FIRST, SECOND], "True", [1, 1, -1]),
        ([FIRST, SECOND], None, [1, 1, -1]),
        ([FIRST], "False", [1, -1]),
        ([], "False", [-1]),
        ([SECOND], "False", [-1, 1]),  # A hop is skipped.
        (["Max is not red."], "False", [-1, 1]),
        (["Wumpuses are not red. So Max is not red."], "False", [-1, 1]),  # An invented rule.
        (["Each yumpus is red. So Max is red."], "True", [-1, 1]),  # The distractor.
        (["Wumpuses are shy. So Max is an impus.", SECOND], "False", [-1, 1, 1]),
        ([FIRST, "Impuses are not red. So Max is red."], "True", [1, -1, 1]),
        ([FIRST, "Impuses are not red. So Sam is not red."], "False", [1, -1, -1]),
        (["Wumpuses are shy. So Max is shy.", FIRST, SECOND], "False", [-1, 1, 1, 1]),
        ([FIRST, "Bananas!", "", SECOND], "False", [1, -1, -1, 1, 1]),
    ],
)
def test_verify_steps_labels_worked_chains(steps, answer, expected_labels):
    assert verify_chain(PROBLEM, steps, answer).labels == expected_labels


def test_valid_detour_is_not_the_first_error():
    assert verify_chain(PROBLEM, ["Wumpuses are shy. So Max is shy."], None).first_error == -1


def test_verify_steps_leaves_other_problems_undecided():
    assert verify_chain(Problem("What is 2 + 2?"), [FIRST], "4").labels == [None, None]


def is_valid_by_string_matching(problem, steps):
    """A reference that shares no code with the verifier, for steps of the form RULE So FACT."""

    def normalize(sentence):
        words = re.findall(r"\w+", sentence.lower().replace("puses", "pus"))
        return [x for x in words if x not in ("each", "every", "is", "are", "a", "an")]

    *rules, given = map(normalize, problem.text.partition(" True or false")[0].split(". "))
    known_facts = [given]
    for step in steps:
        rule, fact = map(normalize, step.split(" So "))
        if (
            rule not in rules
            or [given[0], rule[0]] not in known_facts
            or fact != [given[0], *rule[1:]]
        ):
            return False
        known_facts.append(fact)
    return True


def test_verifier_agrees_with_reference_on_mutated_proofs():
    rng, outcomes = random.Random(0), set()
    for _ in range(500):
        problem = ProntoQaTask().generate_problem(rng)
        steps = list(problem.solution.steps)
        assert verify_chain(problem, steps, problem.answer).labels == [1] * (len(steps) + 1)
        index, concepts = rng.randrange(len(steps)), re.findall(r"\w+pus", problem.text)
        if rng.random() < 0.3:
            del steps[index]
        else:
            old = rng.choice(re.findall(r"\w+pus", steps[index]))
            steps[index] = steps[index].replace(old, rng.choice(concepts), rng.choice((1, 2)))
        is_valid = is_valid_by_string_matching(problem, steps)
        assert (verify_chain(problem, steps, problem.answer).first_error == -1) == is_valid
        outcomes.add(is_valid)
    assert outcomes == {True, False}


def test_published_and_generator_rows_give_the_same_problem(tmp_path):
    (tmp_path / "dev.json").write_text(json.dumps([PUBLISHED_ROW], indent=2))
    generator_row = {
        "question": CONTEXT,
        "query": "True or false: Max is red.",
        "chain_of_thought": PUBLISHED_PROOF,
        "answer": "False",
    }
    expected = Problem(PROBLEM.text, "False", Chain((FIRST, SECOND), "False"), steps_required=2)
    for path in (tmp_path / "dev.json", write_rows(tmp_path / "test.jsonl", [generator_row])):
        assert zen_cot.load_problems(f"prontoqa:{path}", 5, "test") == [expected]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"answer": "C"}, "not True, False, A or B"),
        ({"explanation": ["a", "b"]}, "pairs of a rule"),
    ],
)
def test_bad_row_is_refused(tmp_path, fields, message):
    path = write_rows(tmp_path / "test.jsonl", [PUBLISHED_ROW | fields])
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        zen_cot.load_problems(f"prontoqa:{path}", 1, "test")


@needs_published_data
def test_every_published_proof_is_verified():
    problems = zen_cot.load_problems(f"prontoqa:{PUBLISHED_DATA_DIRECTORY}/prontoqa", None, "train")
    assert len(problems) == 5900
    for problem in problems:
        assert set(verify_chain(problem, problem.solution.steps, problem.answer).labels) == {1}


def test_model_trained_on_prontoqa_reads_the_published_file_with_no_flag(tmp_path):
    model = dataclasses.replace(make_tiny_model(), task_name="prontoqa")
    saving.save_model(model, tmp_path / "model")
    path = tmp_path / "dev.json"
    path.write_text(json.dumps([PUBLISHED_ROW]))
    row = zen_cot.evaluate(
        str(path), tmp_path / "model", workdir=tmp_path / "out", max_new_tokens=4
    )
    record = json.loads((tmp_path / "out" / row["records"]).read_text())
    assert (record["problem"], record["answer"]) == (PROBLEM.text, "False")
    assert (row["verified_accuracy"], row["steps_decided"]) == (0, 1)
    for problem in (PUBLISHED_ROW, PROBLEM.text):
        (solved,) = zen_cot.solve(model, problem, max_new_tokens=4)
        assert (solved["problem"], solved["labels"][-1]) == (PROBLEM.text, -1)
    assert zen_cot.verify([PUBLISHED_ROW], task="prontoqa")[0]["labels"] == [1, 1]
