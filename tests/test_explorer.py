"""The explorer's editing, on a model with random weights."""

import math

import pytest
from helpers import make_tiny_model

import zen_cot
from zen_cot.commands import explaining, solving

MODEL = make_tiny_model()
STEPS = ["Ben has 8 pens.", "Dan has 2 pens.", "Cleo has 6 pens."]
MASK, TEXT, MOVE_UP, INSERT = range(4)


@pytest.fixture
def explorer():
    return zen_cot.Explorer(MODEL, "How many?", STEPS, 6)


def get_control(explorer, row_index, control_index):
    return explorer.steps.children[row_index].children[control_index]


def test_explorer_and_explain_have_the_same_default(explorer):
    assert explorer.chain == zen_cot.explain(MODEL, "How many?", STEPS, 6)
    assert explorer.chain["mode"] == "likelihood"


@pytest.mark.parametrize(
    "text",
    [
        "A is 1.\nB is 2.\n#### 2",
        "Step 1: A is 1. Step 2: B is 2.",
        "A is 1. B is 2.",
        "<think>\nStep 1: A is 1.\nStep 2: B is 2.\n</think>\n<answer>2</answer>",
    ],
)
def test_pasted_chain_is_split_into_steps(explorer, text):
    get_control(explorer, -1, TEXT).value = text
    assert explorer.chain["steps"] == [*STEPS, "A is 1.", "B is 2."]
    assert get_control(explorer, -1, TEXT).value == ""


def test_steps_are_edited_inserted_moved_and_removed(explorer):
    last_row = explorer.steps.children[-1]
    get_control(explorer, 1, INSERT).click()
    get_control(explorer, 1, TEXT).value = "<b>new</b>"
    get_control(explorer, 3, MOVE_UP).click()
    get_control(explorer, 0, TEXT).value = ""
    get_control(explorer, 2, TEXT).value = "One step. Two sentences."
    assert explorer.chain["steps"] == ["<b>new</b>", STEPS[2], "One step. Two sentences."]
    assert "&lt;b&gt;new" in explorer.table.value
    assert explorer.steps.children[-1] is last_row  # The user may be typing in it.


def test_typed_text_survives_problem_edits_errors_and_sampling(explorer, monkeypatch):
    explorer.problem.value = " "
    explorer.sample.click()
    assert explorer.chain is None and "no text" in explorer.table.value
    explorer.problem.value = "How many? "
    assert (explorer.chain["steps"], explorer.answer.value) == (STEPS, "6")
    monkeypatch.setattr(solving, "solve", lambda *_, **__: [{"steps": ["x"], "prediction": "7"}])
    explorer.sample.click()
    assert (explorer.chain["steps"], explorer.chain["prediction"]) == (["x"], "7")
    explorer.undo.click()
    assert explorer.chain["steps"] == STEPS


def test_mask_updates_the_meter_without_recomputing_the_table(explorer, monkeypatch):
    chain = explorer.chain
    monkeypatch.delattr(explaining, "explain")
    get_control(explorer, 1, MASK).value = True
    expected = math.log(chain["answer_probability"]) - chain["answer_effects"][1]
    assert math.log(explorer.meter.value) == pytest.approx(expected, abs=1e-3)
    assert f"without step 2; the rest of the chain loses {chain['importance'][1]:z.1f}" in (
        explorer.status.value
    )


def test_stale_numbers_are_cleared_during_a_computation(explorer, monkeypatch):
    states, explain = [], explaining.explain

    def record_state(*args, **kwargs):
        states.append((explorer.table.value, explorer.meter.value, explorer.status.value))
        return explain(*args, **kwargs)

    monkeypatch.setattr(explaining, "explain", record_state)
    explorer.answer.value = "7"
    assert states == [("", 0, "Computing importance in mode likelihood...")]
