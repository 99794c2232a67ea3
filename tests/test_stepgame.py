import json

import pytest
from helpers import PUBLISHED_DATA_DIRECTORY, needs_published_data

import zen_cot
from zen_cot import Chain, Problem
from zen_cot.tasks.stepgame import stories
from zen_cot.tasks.stepgame.task import StepGameTask

STORY = ["A is above B.", "C is at A's 3 o'clock.", "D is to the left of B."]
QUESTION = "What is the relation of the agent C to the agent B?"
PROBLEM = Problem(" ".join([*STORY, QUESTION]), "upper-right")
FIRST, SECOND = "A is above B. So A is at (0, 1).", "C is at A's 3 o'clock. So C is at (1, 1)."


@pytest.mark.parametrize(
    ("sentence", "expected_offset"),
    [
        ("I is over there and A is directly below it", (0, 1)),
        ("I and A are next to each other with A at the bottom I on the top", (0, 1)),
        ("If A is the center of a clock face, I is located between 7 and 8", (-1, -1)),
        ("A is there and I is at the 10 position of a clock face", (-1, 1)),
        ("I is below A at 4 o'clock", (1, -1)),
        ("I is at A\u2019s 9 o'clock", (-1, 0)),
        ("A is at a 45 degree angle to I, in the upper lefthand corner", (1, -1)),
        ("I is sitting at the 12:00 position to A", (0, 1)),
    ],
)
def test_parse_relation_reads_the_offset_of_i_from_a(sentence, expected_offset):
    relation = stories.parse_relation(sentence)
    assert ("I", "A", expected_offset) in (relation, relation.invert())


@pytest.mark.parametrize(
    ("steps", "answer", "expected_labels"),
    [
        ([FIRST, SECOND], "upper-right", [1, 1, 1]),
        (["B is below A.", "A is at (0,1).", "C is at (1, 1)"], "Upper right", [0, 1, 1, 1]),
        ([FIRST, FIRST, SECOND], "above", [1, 0, 1, -1]),
        ([FIRST], "upper-right", [1, -1]),
        ([SECOND], "upper-right", [-1, 1]),
        (["C is above B. So C is at (0, 1)."], "above", [-1, 1]),
        (["A is above B. So A is at (0, -1).", SECOND], "upper-right", [-1, -1, 1]),
        (["D is to the left of B. So A is at (0, 1).", SECOND], "upper-right", [-1, 1, 1]),
        (["D is to the left of B. So D is at (-1, 0).", FIRST, SECOND], None, [-1, 1, 1, -1]),
    ],
)
def test_verify_steps_labels_worked_chains(steps, answer, expected_labels):
    verdict = StepGameTask().verify_steps(PROBLEM, Chain(tuple(steps), answer))
    assert verdict.labels == expected_labels


def test_row_whose_label_contradicts_its_story_has_no_gold_answer(tmp_path):
    for label, expected in [
        (
            "upper-right",
            Problem(
                PROBLEM.text, "upper-right", Chain((FIRST, SECOND), "upper-right"), steps_required=2
            ),
        ),
        ("left", Problem(PROBLEM.text)),
    ]:
        path = tmp_path / "qa2_test.json"
        path.write_text(json.dumps({"0": {"story": STORY, "question": QUESTION, "label": label}}))
        assert zen_cot.load_problems(f"stepgame:{path}", 1, "test") == [expected]


def test_grader_tells_the_nine_relations_apart():
    answers = {stories.get_answer((x, y)) for x in (-2, 0, 2) for y in (-1, 0, 1)}
    rows = [{"output": f"<answer>{x}</answer>", "answer": y} for x in answers for y in answers]
    assert [x["correct"] for x in zen_cot.grade(rows, task="stepgame")] == [
        x == y for x in answers for y in answers
    ]


@needs_published_data
@pytest.mark.parametrize(("hop_count", "min_fraction"), [(1, 0.93), (4, 0.8)])
def test_solver_reproduces_published_labels_with_verified_chains(hop_count, min_fraction):
    source = f"stepgame:{PUBLISHED_DATA_DIRECTORY}/stepgame/qa{hop_count}_valid.json"
    problems = zen_cot.load_problems(source, None)
    solved = [problem for problem in problems if problem.answer]
    assert len(solved) / len(problems) > min_fraction
    for problem in solved:
        assert set(StepGameTask().verify_steps(problem, problem.solution).labels) == {1}
