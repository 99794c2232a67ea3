"""Every verb that grades, verifies or extracts an answer uses a user's task."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import TOKENIZER, make_tiny_config, make_tiny_model, run_cli, write_rows

import zen_cot
from zen_cot import Chain, InputError, Problem
from zen_cot.attribution import credit, estimators, masking
from zen_cot.errors import UserCodeError
from zen_cot.evaluation import solver
from zen_cot.inference import sampler
from zen_cot.labelling import methods
from zen_cot.models import saving
from zen_cot.pipeline import running
from zen_cot.pipeline.experiment import Experiment
from zen_cot.tasks import registry
from zen_cot.tasks.synthetic import generator

SOURCE = """
import zen_cot

class Multiples(zen_cot.Task):
    requires_gold_answer = False

    def grade_answer(self, problem, answer):
        return answer.isdigit() and int(answer) % problem.extra_columns["divisor"] == 0

    def verify_steps(self, problem, chain):
        reason = f"{problem.text}|{problem.answer}|{problem.extra_columns['divisor']}"
        return [(-1 if "guess" in step else 1, reason) for step in chain.steps] + [1]

    def extract_answer(self, text):
        return text.split("=> ")[-1].split()[0] if "=> " in text else None

    def generate_problem(self, rng):
        divisor = rng.randrange(2, 1000)
        return zen_cot.Problem(f"A multiple of {divisor}?", extra_columns={"divisor": divisor})

class Sum(zen_cot.Task):
    def grade_answer(self, problem, answer):
        terms = answer.split("+")
        is_sum = len(terms) == 2 and all(map(str.isdigit, terms))
        return is_sum and sum(map(int, terms)) == int(problem.answer)
"""
TASK = "own_task.py:Multiples"
ROW = {"problem": "A multiple of 3?", "divisor": 3, "steps": ["I guess.", "So => 12"]}
MODEL = make_tiny_model()
WORD_PROBLEM = generator.Corpus(2, 4, 0, 0, 0, 0).get_evaluation_problems("validation", 1)[0]


@pytest.fixture(autouse=True)
def task_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "own_task.py").write_text(SOURCE)
    return path


@pytest.fixture
def mock_sampler(monkeypatch):
    """Makes the sampler return the given texts in turn, for each prompt."""

    def set_texts(*texts):
        def sample_completions(policy, prompts, sampling, *_, **__):
            return [
                sampler.Completion([*TOKENIZER.encode(text), *TOKENIZER.end_ids], True)
                for _ in prompts
                for text in (texts * sampling.group_size)[: sampling.group_size]
            ]

        monkeypatch.setattr(sampler, "start_sampling", lambda *x: lambda: sample_completions(*x))

    return set_texts


def run_row_command(verb, rows, *arguments):
    return run_cli(verb, f"--input={write_rows(Path('in.jsonl'), rows)}", *arguments)


def test_grade_uses_task_without_gold_or_problem_text():
    rows = [{"output": text, "divisor": 3} for text in ("=> 12", "=> 13", r"\boxed{12}")]
    results = [(row["prediction"], row["correct"]) for row in zen_cot.grade(rows, TASK)]
    assert results == [("12", True), ("13", False), (None, False)]


def test_grade_skips_rows_without_required_gold():
    rows = [{"output": r"\boxed{2+3}", "answer": gold} for gold in (5, 6, None)]
    graded = zen_cot.grade(rows, "own_task.py:Sum")
    assert [row["correct"] for row in graded] == [True, False, None]
    with pytest.raises(InputError, match='no field "answer"'):
        zen_cot.grade([{"output": "5"}], "own_task.py:Sum")


def test_verify_passes_text_gold_and_extra_columns():
    (record,) = zen_cot.verify([ROW | {"answer": 6}], TASK)
    assert (record["labels"], record["first_error"]) == ([-1, 1], 0)
    assert record["reasons"][0] == "A multiple of 3?|6|3"


def test_extract_and_label_use_task():
    assert zen_cot.extract([{"solution": "So => 12"}], task=TASK)[0]["prediction"] == "12"
    labelled = zen_cot.label([ROW, ROW | {"divisor": 5}], ["symbolic", "outcome"], task=TASK)
    assert [row["labels"] for row in labelled] == [[-1, 1], [-1, -1]]


def test_monte_carlo_uses_task(mock_sampler):
    mock_sampler("=> 12", "=> 13")
    (record,) = zen_cot.label([ROW], ["monte_carlo"], model=MODEL, completions=2, task=TASK)
    assert record["values"] == [0.5] * 3


def test_solve_uses_task(mock_sampler):
    mock_sampler("<think>\nStep 1: I guess => 12\n</think>")
    rows = [{"problem": "p", "divisor": divisor} for divisor in (3, 5)]
    solved = zen_cot.solve(MODEL, rows, task=TASK)
    assert [(row["correct"], row["labels"]) for row in solved] == [
        (True, [-1, 1]),
        (False, [-1, 1]),
    ]


def test_evaluate_uses_task_and_its_generated_problems(mock_sampler):
    mock_sampler("=> 0", "=> x", "=> x")
    row = zen_cot.evaluate("generated", MODEL, problems=2, samples=3, max_new_tokens=8, task=TASK)
    assert (row["n"], row["accuracy"], row["majority_vote"]) == (2, pytest.approx(1 / 3), 0)


def test_majority_vote_compares_text_for_custom_grader():
    predictions = ["1+4", "2+3", "9", "9"]
    assert solver.find_majority_index(predictions, registry.load_task("math")) == 0
    assert solver.find_majority_index(predictions, registry.load_task("own_task.py:Sum")) == 2


def test_exact_importance_scores_an_answer_that_the_task_accepts():
    row = {"problem": "p", "steps": ["a", "b"], "answer": "5"}
    rows = [row | {"prediction": "2+3"}, row | {"prediction": "2+4"}]
    accepted, rejected = zen_cot.importance(rows, MODEL, "answer", task="own_task.py:Sum")
    (expected,) = zen_cot.importance([row | {"answer": "2+3"}], MODEL, "answer")
    np.testing.assert_allclose(accepted["without_step"], expected["without_step"], rtol=1e-4)
    assert min(accepted["with_step"]) > 0
    assert rejected["with_step"] == [0, 0]


def test_credit_passes_real_gold_to_custom_grader(mock_sampler):
    mock_sampler("1+4</answer>", "1+5</answer>")
    task, chains = (
        registry.load_task("own_task.py:Sum"),
        [(Problem("p", "5"), Chain(("a",), "2+3"))],
    )
    (effects,) = credit.estimate_chain_effects(
        MODEL, task, chains, [True], estimators.Estimator("answer", 2), masking.LAYOUT
    )
    assert effects.with_step.tolist() == [0.5]


def test_explain_and_explorer_use_task(mock_sampler):
    mock_sampler("12</answer>", "13</answer>")
    options = {"mode": "answer", "samples": 2, "task": TASK}
    chain = zen_cot.explain(MODEL, ROW, ROW["steps"], **options)
    assert (chain["correct"], chain["labels"], chain["with_step"]) == (True, [-1, 1, 1], [0.5] * 2)
    explorer = zen_cot.Explorer(MODEL, ROW, ROW["steps"], **options)
    assert explorer.chain == chain
    explorer.steps.children[1].children[1].value = "So => 13"
    assert explorer.chain["correct"] is False


@pytest.mark.parametrize(
    ("method", "expected"),
    [("symbolic", [(-1, 1, 1)] * 2), ("importance", [(-1, -1, 1), (None, None, None)])],
)
def test_label_chains_includes_answer_label(mock_sampler, method, expected):
    mock_sampler("12</answer>")
    problem = Problem("p", extra_columns={"divisor": 3})
    chains = [(problem, Chain(tuple(ROW["steps"]), answer)) for answer in ("12", None)]
    settings = methods.LabelSettings(
        registry.load_task(TASK), True, MODEL, estimators.Estimator("answer", 1)
    )
    assert methods.label_chains(method, chains, settings) == expected


def test_default_task_follows_model_and_never_problem_text(mock_sampler):
    steps = [*WORD_PROBLEM.solution.steps, "The sky is blue."]
    row = {"problem": WORD_PROBLEM.text, "steps": steps}
    by_task = {name: zen_cot.verify([row], name)[0] for name in ("", "math", "synthetic")}
    assert by_task[""] == by_task["math"] != by_task["synthetic"]
    mock_sampler("<think>\n" + "".join(f"Step 1: {step}\n" for step in steps))
    for name, expected in by_task.items():
        (solved,) = zen_cot.solve(dataclasses.replace(MODEL, task_name=name), WORD_PROBLEM.text)
        assert solved["reasons"][:-1] == expected["reasons"]


@pytest.mark.parametrize(
    "call",
    [
        lambda model: zen_cot.solve(model, "p"),
        lambda model: zen_cot.evaluate("synthetic", model, problems=1),
        lambda model: zen_cot.importance([ROW | {"answer": 1}], model),
        lambda model: zen_cot.label([ROW | {"answer": 1}], ["monte_carlo"], model=model),
        lambda model: zen_cot.explain(model, "p"),
        lambda model: zen_cot.Explorer(model, "p"),
    ],
)
def test_model_trained_on_custom_task_requires_task(call):
    with pytest.raises(InputError, match="give --task"):
        call(dataclasses.replace(MODEL, task_name=TASK))


def test_user_exception_names_file_and_line():
    with pytest.raises(UserCodeError, match=r"own_task.py:8, in grade_answer: KeyError"):
        zen_cot.grade([{"output": "=> 1"}], TASK)


def test_records_path_depends_on_task(task_file, tmp_path):
    def get_path(**fields):
        return running.get_records_path(
            Experiment(make_tiny_config("unused", **fields), tmp_path), "vcot"
        )

    paths = [get_path(task=name) for name in ("", "math", TASK)]
    assert get_path(task="synthetic") == paths[0]
    task_file.write_text(SOURCE.replace("guess", "assume"))
    assert len({*paths, get_path(task=TASK)}) == 4


def test_run_evaluates_with_task_of_evaluation_source(tmp_path):
    source = write_rows(tmp_path / "test.jsonl", [{"problem": "p", "answer": "1"}])
    for fields, expected in [({}, "synthetic"), ({"evaluation.data": source}, "math")]:
        evaluator = running._make_evaluator(
            Experiment(make_tiny_config("unused", **fields), tmp_path), "vcot"
        )
        assert registry.get_task_name(evaluator.task) == expected


@pytest.mark.parametrize(
    ("verb", "field", "expected"),
    [
        ("grade", "correct", True),
        ("verify", "first_error", 0),
        ("label", "labels", [-1, 1]),
        ("extract", "prediction", "12"),
    ],
)
def test_text_commands_accept_task_without_importing_jax(verb, field, expected):
    write_rows(Path("in.jsonl"), [ROW | {"output": "So => 12"}])
    arguments = ["-X", "importtime", "-m", f"zen_cot.launch.{verb}", "--input=in.jsonl"]
    process = subprocess.run(
        [sys.executable, *arguments, f"--task={TASK}"], capture_output=True, text=True, check=True
    )
    assert json.loads(process.stdout)[field] == expected
    assert " jax\n" not in process.stderr


def test_model_commands_accept_task(tmp_path):
    saving.save_model(dataclasses.replace(MODEL, task_name="Multiples"), tmp_path / "model")
    arguments = ["--model=model", "--task=own_task:Multiples"]
    process = run_row_command("solve", [ROW], *arguments, "--max_new_tokens=2")
    assert json.loads(process.stdout)["correct"] is False, process.stderr
    assert (
        "A multiple of 3?||3" in run_row_command("importance", [ROW], *arguments, "--show").stdout
    )
    process = run_cli(
        "evaluate", *arguments, "--data=generated", "--problems=1", "--max_new_tokens=2"
    )
    assert json.loads(process.stdout)["dataset"] == "generated"
    assert "give --task" in run_row_command("solve", [ROW], "--model=model").stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["grade", "--input=missing.jsonl"],
        ["solve", "--input=missing.jsonl", "--model=/missing"],
        ["sweep", "--config=quickstart", "--workdir=run"],
        ["plan", "--config=quickstart", "--tpu=v5e-8"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_invalid_task_fails_before_any_work(arguments):
    process = run_cli(*arguments, "--task=own_task.py:Other")
    assert process.stderr == "error: own_task.py does not define 'Other'\n"
    assert not Path("run").exists()


def test_user_exception_keeps_output_and_edited_task_restarts(task_file):
    Path("out.jsonl").write_text("earlier output\n")
    rows = [ROW] * 256 + [{"problem": "no divisor", "steps": ["a"]}]
    arguments = ("verify", rows, f"--task={TASK}", "--output=out.jsonl")
    process = run_row_command(*arguments)
    assert process.stderr.endswith(f"error: {task_file}:11, in verify_steps: KeyError: 'divisor'\n")
    assert Path("out.jsonl").read_text() == "earlier output\n"
    (partial,) = Path().glob("*.partial")
    assert len(partial.read_text().splitlines()) == 256

    task_file.write_text(SOURCE.replace("{problem.extra_columns['divisor']}", "edited"))
    run_row_command(*arguments)
    lines = Path("out.jsonl").read_text().splitlines()
    assert [json.loads(line)["reasons"][0][-6:] for line in lines] == ["edited"] * 257
