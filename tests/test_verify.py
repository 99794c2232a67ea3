import pytest

from zen_cot.tasks.math.task import MathTask
from zen_cot.tasks.synthetic.task import SyntheticTask
from zen_cot.text.chains import Chain, Problem

PROBLEM = Problem(
    "Cleo has 2 times as many pens as Ben. Dan has 1 more pens than Ava. Ava has 9 pens. "
    "Ben has 4 fewer pens than Ava. Eli has 3 eggs. How many pens does Cleo have?"
)
BEN, CLEO = "Ben has 9 - 4 = 5 pens.", "Cleo has 5 * 2 = 10 pens."


def verify_steps(task, steps, answer="10"):
    return task.verify_steps(PROBLEM, Chain(tuple(steps), answer))


@pytest.mark.parametrize(
    ("steps", "answer", "expected"),
    [
        ([BEN, CLEO], "10", [1, 1, 1]),
        ([BEN, "Cleo has 2 * 5 = 10 pens."], "10", [1, 1, 1]),
        ([BEN, BEN, CLEO], "10", [1, 0, 1, 1]),
        ([BEN, "Dan has 9 + 1 = 10 pens.", CLEO], "10", [1, -1, 1, 1]),
        (["Ben has 9 - 4 = 6 pens.", "Cleo has 6 * 2 = 12 pens."], "12", [-1, 1, 1]),
        (["Ben has 9 + 4 = 13 pens."], "13", [-1, -1]),
        (["Ben has 9 - 4 = 5 eggs.", "Cleo has pens than"], None, [-1, -1, -1]),
        ([CLEO], "10", [-1, 1]),
        ([BEN], "10", [1, -1]),
        ([BEN, CLEO], "11", [1, 1, -1]),
        ([], None, [-1]),
    ],
)
def test_synthetic_task_labels_steps_and_answer(steps, answer, expected):
    assert verify_steps(SyntheticTask(), steps, answer).labels == expected


@pytest.mark.parametrize(
    "step",
    [
        "",
        ".",
        "7",
        "Step 2",
        "Zoe has 9 figs than Kai.",
        f"Step 2{CLEO}",
        f"2: {CLEO}",
        "Cleo has 10</answer>",
        "Eli has  + 3 = ",
        "5 * 2 = 10",
    ],
)
def test_synthetic_task_labels_step_outside_format_negative(step):
    assert verify_steps(SyntheticTask(), [BEN, step, CLEO]).labels == [1, -1, 1, 1]


@pytest.mark.parametrize(
    "steps",
    [
        ["9 - 4 = 5", "5 * 2 = 10"],
        ["Ben has 4 fewer than Ava.", "Ben has 9 pens - 4 pens = 5 pens.", CLEO],
        ["9-4=5", CLEO, "10"],
        ["First find the pens of Ben.", BEN, CLEO, "The answer is 10."],
        ["Ava has 9 pens.", "Ben has 5 pens.", CLEO],
        ["Ben has 4 fewer pens than Ava.", "Ben = 5", "Cleo has 10 pens."],
        ["Ben has 9 - 4 = 5", "So Cleo has $5 \\times 2 = 10$ pens.", "#### 10"],
    ],
)
def test_math_task_accepts_free_form_steps_for_a_problem_in_synthetic_wording(steps):
    assert -1 not in verify_steps(MathTask(), steps).labels


def test_math_task_reports_incorrect_step_as_first_error():
    assert verify_steps(MathTask(), ["9 - 4 = 5", "5 * 2 = 12"], "12").first_error == 1


def test_synthetic_task_abstains_on_cyclic_problem():
    text = (
        "Ava has 2 more pens than Ben. Ben has 2 more pens than Ava. How many pens does Ben have?"
    )
    assert SyntheticTask().verify_steps(Problem(text), Chain(("Hm.",), "1")).labels == [None, None]


@pytest.mark.parametrize(
    ("steps", "first_error"),
    [
        ([BEN, CLEO], -1),
        ([BEN, "Dan has 9 + 1 = 10 pens.", "Step 3", CLEO], -1),
        (["Dan has 9 + 1 = 10 pens.", "Ben has 9 - 4 = 6 pens.", "Cleo has 6 * 2 = 13 pens."], 1),
        ([CLEO], 0),
    ],
)
def test_first_error_skips_irrelevant_steps(steps, first_error):
    assert verify_steps(SyntheticTask(), steps).first_error == first_error
