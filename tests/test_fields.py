"""The problem, gold answer and solution that a row gives, whatever its columns are."""

import csv
import datetime
import decimal
import json

import numpy as np
import pyarrow.parquet
import pytest
from helpers import make_tiny_model, write_rows

import zen_cot
from zen_cot import InputError, Problem
from zen_cot.commands import solving
from zen_cot.data import datasets, fields, formats, rows, sources
from zen_cot.text.chains import Chain

QUESTION, SOLUTION = "What is 7 + 2?", "7 + 2 = 9\n#### 9"
USER, ASSISTANT = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": SOLUTION}


def make_row(columns):
    return rows.InputRecord(columns, "", "row 1")


def write_every_format(directory, row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), directory / "a.parquet")
    with (directory / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])  # Writes reprs, as pandas does.
    return [write_rows(directory / "a.jsonl", [row]), directory / "a.parquet", directory / "a.csv"]


@pytest.mark.parametrize(
    ("row", "steps"),
    [
        ({"messages": [{"role": "system", "content": "Be brief."}, USER, ASSISTANT]}, 1),
        ({"conversations": [{"from": "human", "value": QUESTION},
                            {"from": "gpt", "value": SOLUTION}]}, 1),
        ({"prompt": [USER], "completion": [ASSISTANT]}, 1),
        ({"prompt": QUESTION, "completion": SOLUTION}, 1),
        ({"instruction": QUESTION, "input": "", "output": SOLUTION}, 1),
        ({"question": QUESTION, "solution": ["7 + 2 = 9"], "final_answer": ["9"]}, 1),
        ({"prompt": QUESTION, "completions": ["7 + 2 = 9"], "labels": [True], "answer": 9}, 1),
        ({"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "9"}}, 0),
        ({"prompt": [USER], "reward_model": {"ground_truth": '["9"]'}}, 0),
        ({"prompt": [USER | {"content": [{"type": "text", "text": QUESTION}]}], "answer": 9}, 0),
        ({"Question": QUESTION.replace(" ", "\u00a0"), "Final Answer": 9}, 0),
    ],
)  # fmt: skip
def test_layouts_give_same_problem_in_every_format(tmp_path, row, steps):
    for path in write_every_format(tmp_path, row):
        ((_, problem),) = sources.Source.parse(path).read()
        assert (problem.text, problem.answer) == (QUESTION, "9")
        assert problem.solution == Chain(("7 + 2 = 9",) * steps, "9")
        (stored,) = rows.read_rows(path)
        assert (fields.read_problem_text(stored), fields.read_gold(stored)) == (QUESTION, "9")


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["A)odd", "B)even"], "correct": "B"},
        {"options": "A) odd\nB) even", "answer": "B"},
        {"choices": ["odd", "even"], "answer": 1},
        {"choices": ["odd", "even"], "label": 1},
        {"choices": {"text": ["odd", "even"], "label": ["A", "B"]}, "answerKey": "B"},
        {"choices": [{"label": "A", "text": "odd"}, {"label": "B", "text": "even"}], "gold": "B"},
        {"options": {"A": "odd", "B": "even"}, "answer_idx": "B"},
        {"A": "odd", "B": "even", "answer": "B"},
        {"option1": "odd", "option2": "even", "answer": "2"},
    ],
)
def test_problem_keeps_context_and_options(tmp_path, columns):
    expected = ("Let n = 6.\nWhat is n?\nA) odd\nB) even", "B")
    row = {"passage": "Let n = 6.", "question": "What is n?", **columns}
    for path in write_every_format(tmp_path, row):
        ((_, problem),) = sources.Source.parse(path).read()
        assert (problem.text, problem.answer) == expected
    # A row that `solve` wrote already has the whole text in `problem`.
    assert fields.read_problem_text(make_row(row | {"problem": expected[0]})) == expected[0]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"Body": "Ivy has 4 hats.", "Question": "How many?"}, "Ivy has 4 hats.\nHow many?"),
        ({"problem": "Ivy has 4 hats.", "question": "How many?"}, "Ivy has 4 hats.\nHow many?"),
        ({"story": ["A.", "B."], "question": "Facts.", "query": "So?"}, "A.\nB.\nFacts.\nSo?"),
        ({"instruction": "Add.", "input": "1, 2"}, "Add.\n1, 2"),
        ({"question": {"stem": "Pick.", "choices": [{"label": "A", "text": "x"}]}}, "Pick.\nA) x"),
        ({"messages": [USER, ASSISTANT, USER | {"content": "Twice?"}]},
         f"{QUESTION}\n\n{SOLUTION}\n\nTwice?"),
        ({"problem": "Add a and b.", "A": 1, "B": 2, "context": None}, "Add a and b."),
    ],
)  # fmt: skip
def test_read_problem_text_joins_parts(row, expected):
    assert fields.read_problem_text(make_row(row)) == expected


def test_integer_answer_is_index_or_option_text():
    def read_gold(**columns):
        return fields.read_gold(make_row({"choices": ["2", "1", "0", "8"], **columns}))

    assert read_gold(answer=2, subject="algebra") == read_gold(answer_index=2) == "C"
    assert (read_gold(answer="2"), read_gold(answer=8), read_gold(correct=True)) == ("2", "8", "")
    with pytest.raises(InputError, match="index of option C and the text of option A"):
        read_gold(answer=2)
    with pytest.raises(InputError, match="count from 0"):
        read_gold(answer=4)


def test_graded_text_is_never_its_own_gold():
    assert fields.read_gold(make_row({"response": SOLUTION, "answer": None})) == ""
    assert fields.read_output(make_row({"messages": [USER, ASSISTANT], "answer": 9})) == SOLUTION
    for row in ({"response": SOLUTION}, {"messages": [USER, ASSISTANT]}):
        with pytest.raises(InputError, match='no field "answer"'):
            fields.read_output(make_row(row))


@pytest.mark.parametrize(
    ("lines", "answer", "expected"),
    [
        (["5 * 3 = 16", "#### 16"], 15, "16"),
        (["5 * 3 = 15", r"So \boxed{51}."], 15, "51"),
        (["5 * 3 = 15", "15 + 1 = 16"], 15, "16"),
        (["5 * 3 = 16", "That is all."], 15, "16"),
        (["The answer is Bob."], "Amy", "Bob"),
        (["5 * 3 = 15.0", "#### 15.0"], 15, "15"),
        (["So 15 pens are left after 2 days."], 15, "15"),
        (["It is 15, because 15 / 3 = 5.", "Check: 15 - 10 = 5."], 15, "15"),
        (["Seven has no divisor from 2 to 6."], "Yes", "Yes"),
        (["1 - 0.5 = 0.5"], ["half", "1/2"], "1/2"),
        (["Halve it."], ["half", "1/2"], "half"),
    ],
)
def test_solution_keeps_its_own_answer_unless_correct(lines, answer, expected):
    for columns in ({"steps": lines}, {"solution": "\n".join(lines)}):
        problem = formats.convert_table(make_row({"problem": "q", "answer": answer, **columns}))
        assert problem.solution.answer == expected


def test_only_correct_solutions_become_scratchpad_data(tmp_path):
    examples = [
        {"problem": "wrong", "solution": "2 + 2 = 5\n#### 5", "answer": 4},
        {"problem": "wrong prediction", "steps": ["a"], "Prediction": "5", "answer": 4},
        {"problem": "respelled", "steps": ["a"], "prediction": "$4.00", "answer": 4},
        {"problem": "accepted", "solution": "So 4.", "answer": ["5", "4"]},
        {"problem": "option", "solution": "2 + 2 = 4", "options": ["3", "4"], "answer": "B"},
    ]
    data = datasets.load_dataset(write_rows(tmp_path / "a.jsonl", examples), all_for_training=True)
    assert [p.solution.answer for p in data.get_training_problems("solution")] == [
        "$4.00",
        "4",
        "B",
    ]
    assert len(data.get_training_problems("answer")) == 5


@pytest.mark.parametrize(
    ("template", "signs", "text"),
    [
        ("How many? step 1: a {}\nstep 2: b {}", "+-", "How many?"),
        ("How many? a {}\nStep 2: b {}", "+-", "How many?"),
        ("Count them. A {}\nStep 2: b {}", "+-", "Count them."),
        ("Count.{}\nHow many? Step 1: a {}\nStep 2: b {}", "-+-", "Count.\nHow many?"),
        ("Count them {}\na {}\nb {}", "-+-", "Count them"),
        ("Ручки? Step 1: a {} Step 2: b {}", "+-", "Ручки?"),
    ],
)
def test_math_shepherd_irregular_rows(template, signs, text):
    row = make_row({"input": template.format(*["ки"] * 3), "label": template.format(*signs)})
    problem = formats.convert_math_shepherd(row)
    assert (problem.text, problem.labels) == (text, (1, -1, None))
    assert [step.lower() for step in problem.solution.steps] == ["a", "b"]


def test_published_formats_keep_no_break_spaces():
    row = make_row({"question": "a\u00a0b", "answer": "c\u00a0d\n#### 1", "type": "t"})
    for name in ("gsm8k", "math", "trl"):
        problem = formats.FORMATS[name].convert(row)
        assert (problem.text, problem.solution.steps) == ("a\u00a0b", ("c\u00a0d",))


def test_add_fields_keeps_differing_values():
    row = {"labels": [True], "input_labels": [0], "scores": None, "steps": np.array(["a"])}
    results = {"labels": [1], "scores": [0.5], "steps": ["a"]}
    merged = rows.add_fields(row, results)
    assert merged == {**results, "input_labels": [0], "input_input_labels": [True]}
    assert rows.add_fields(merged, results) == merged


@pytest.mark.parametrize("verb", ["verify", "label", "extract"])
def test_verbs_keep_own_columns(verb):
    row = {"messages": [USER, ASSISTANT], "labels": ["own"], "prediction": "own"}
    (record,) = getattr(zen_cot, verb)([row])
    name = "prediction" if verb == "extract" else "labels"
    assert (record["steps"], record[f"input_{name}"]) == (["7 + 2 = 9"], row[name])


def test_problem_accepts_numeric_answers():
    answers = [5, 5.0, np.float32(0.5), None, [1, "one"]]
    assert [Problem("q", x).answer for x in answers] == ["5", "5", "0.5", "", "1 <or> one"]


def test_solve_accepts_rows_and_passes_prompt_template(monkeypatch):
    templates, model = [], make_tiny_model()
    monkeypatch.setattr(
        solving.pretrained, "load_policy", lambda _, template: templates.append(template) or model
    )
    row = {"question": QUESTION, "final_answer": 9, "steps": ["own"]}
    (record,) = zen_cot.solve(model, [row], max_new_tokens=1, prompt_template="Q: {problem}")
    assert (record["problem"], record["correct"]) == (QUESTION, False)
    assert (record["input_steps"], templates) == (["own"], ["Q: {problem}"])


@pytest.mark.parametrize(
    "call",
    [
        lambda: Problem(5),
        lambda: Problem("q", {"a": 1}),
        lambda: zen_cot.verify(5),
        lambda: zen_cot.verify([{1: "q"}]),
        lambda: zen_cot.solve("unused", [5]),
        lambda: zen_cot.solve(None, "q"),
        lambda: zen_cot.explain("unused", 5),
        lambda: zen_cot.prepare(5, "unused"),
        lambda: zen_cot.prepare("gsm8k", None),
        lambda: zen_cot.load_problems(None, 1),
    ],
)
def test_wrong_types_raise_input_error(call):
    with pytest.raises(InputError):
        call()


@pytest.mark.parametrize(
    "value",
    [[3, 5, 7], [[1], []], ["a", "1"], {"a": [1.5]}, 35, -1e-07, True, None, "007", "(1, 2)", "[a"],
)
def test_extra_column_has_same_value_in_every_format(tmp_path, value):
    for path in write_every_format(tmp_path, {"question": "q", "target": 1, "My Column": value}):
        ((_, problem),) = sources.Source.parse(path).read()
        assert repr(problem.extra_columns) == repr({"My Column": value})


def test_read_extra_columns_omits_one_alias_per_role():
    known = dict.fromkeys(["Question", "answer", "steps", "labels", "output", "split"], "x")
    extra_columns = dict.fromkeys(["target", "context", "level", "id"], "x")
    assert fields.read_extra_columns(make_row(known | extra_columns)) == extra_columns


def test_read_extra_columns_returns_json_values():
    values = [np.array([1.5, np.nan]), np.int64(2), decimal.Decimal("0.5"), datetime.date.min]
    extra_columns = fields.read_extra_columns(make_row({"values": tuple(values), 1: "35"}))
    assert json.dumps(extra_columns) == '{"values": [[1.5, null], 2, 0.5, "0001-01-01"], "1": 35}'


class ExactMatch(zen_cot.Task):
    def grade_answer(self, problem, answer):
        return answer == problem.answer


class LastWord(zen_cot.Task):
    def extract_answer(self, text):
        return text.split()[-1]


@pytest.mark.parametrize(
    ("task", "columns", "expected"),
    [
        (ExactMatch(), {"answer": "The answer is #### 5"}, "The answer is #### 5"),
        (ExactMatch(), {"answer": ["b", "a"]}, '["b", "a"]'),
        (ExactMatch(), {"answer": [3, 5]}, "[3, 5]"),
        (ExactMatch(), {"reward_model": {"ground_truth": {"n": [3]}}}, '{"n": [3]}'),
        (ExactMatch(), {"choices": ["x", "y"], "answer": 1}, "B"),
        (ExactMatch(), {"solution": SOLUTION}, "9"),
        (LastWord(), {"answer": ["b", r"\boxed{a}"]}, r"b <or> \boxed{a}"),
        (LastWord(), {"solution": "Go left"}, "left"),
    ],
)
def test_custom_task_gets_verbatim_gold(tmp_path, task, columns, expected):
    for path in write_every_format(tmp_path, {"problem": "q", **columns}):
        (problem,) = zen_cot.load_problems(path, None, task=task)
        assert problem.answer == expected


def test_custom_task_solution_without_marked_answer_ends_in_gold():
    row = make_row({"problem": "q", "solution": "Go left.", "answer": "west"})
    assert formats.convert_table(row, ExactMatch()).solution == Chain(("Go left.",), "west")


def test_read_output_needs_no_answer_column_without_gold():
    task = ExactMatch()
    task.requires_gold_answer = False
    assert fields.read_output(make_row({"response": SOLUTION}), task) == SOLUTION
