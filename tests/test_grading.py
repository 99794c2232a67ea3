import json
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest
from helpers import PUBLISHED_DATA_DIRECTORY, needs_published_data, run_cli, write_rows

import zen_cot
from zen_cot.data import rows, sources
from zen_cot.tasks.math import answers, comparators, grader, worker_pool
from zen_cot.text import chains


def grade_row(output, answer):
    (row,) = zen_cot.grade([{"output": output, "answer": answer}])
    return row


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        ("$29.00", "29"), ("29.", "29"), ("29 dollars", 29), ("1,000", "1000"), ("1000", "1,000"),
        ("-$3", "-3"), ("1/2", 0.5), ("40%", "40"), ("40%", "0.4"), ("5 square feet", "5"),
        ("51", 51.0), ("0.00001", 1e-5), ("0.333333333", "1/3"), ("0", 0), ("3 + sqrt(4)", 5),
        ("2 + 3 = 5\n#### 5", "1 + 4 = <<1+4=5>>5\n#### 5"), ("So 4.\nA: 5", "5"),
        ("It is 4 more, so the answer is 5 apples, not counting 2.", "5"),
        ("She pays $4 and then $1, which makes $5 in all.", "5"),
        ("#### Step 1\nAdd 2.\n#### Step 2\nThat makes 5.", "5"),
        ("<think>\nStep 1: <answer>4</answer>\n</think>\n<answer>5</answer>", "5"),
        ("<think>maybe \\boxed{4}</think> It is 5.", "5"), ("<answer>\n5\n</answer>", "5"),
        (r"First \boxed{4}, but in fact $\boxed{5}$.", r"so $\boxed 5$."),
        (r"\boxed{10{,}000}", "10000"), (r"\boxed{5 \text{ cm}}", "5"),
        (r"\boxed{30}", r"30^\circ"),
        (r"\boxed{\dfrac{\sqrt2}{2}}", r"\frac{1}{\sqrt{2}}"), ("x + 1", "1+x"),
        (r"$\boxed{2}$ and $\boxed{-1}$", "-1, 2"), (r"\boxed{\{1,2\}}", r"\boxed{\{2, 1\}}"),
        (r"Thus \(x = 11\).", "11"), (r"\boxed{\text{Evelyn}}", "Evelyn"), ("(B)", r"\text{(B)}"),
    ],
)  # fmt: skip
def test_grade_accepts_correct_answers_in_any_thread(output, answer):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade_row, output, answer).result()["correct"] is True


@pytest.mark.parametrize(
    "output",
    ["-5", "5/7", "5 or 6", "6 or 5", "5 or more", "5 million", "5 k", "5/0", "55", "", None,
     r"\boxed{5} no, \boxed{", r"\boxed{6} or \boxed{5}", r"\boxed{5 \text{ or more}}",
     "<answer>6</answer><answer>5</answer>", "<answer>5</answer><answer>", "<think>so 5",
     "The answer is 5 or 6.", "It is either 6 or 5", "5.001", "#### 5 + her age",
     r"\boxed{5x}", "#### 5\n#### 6"],
)  # fmt: skip
def test_grade_rejects_wrong_answers_and_hedges(output):
    assert grade_row(output, "5")["correct"] is False


def test_grade_compares_sign_and_returns_none_without_gold():
    assert grade_row("3", "-3")["correct"] is False
    assert grade_row("3", r"so \boxed{}")["correct"] is None


def test_grade_compares_numbers_by_value_in_any_format():
    rng = random.Random(0)
    templates = ["{}", "${}", "{} eggs", "The answer is {}.", r"\boxed{{{}}}", "1 + 1\n#### {}"]
    input_rows, expected = [], []
    for _ in range(500):
        value, gold = (
            Fraction(rng.choice([-1, 1, 1250, 2500]), rng.choice([1, 2, 4])) for _ in "ab"
        )
        spelling = rng.choice([str(value), f"{float(value):,}", f"{float(value):.3f}"])
        input_rows.append({"output": rng.choice(templates).format(spelling), "answer": float(gold)})
        expected.append(value == gold)
    assert [row["correct"] for row in zen_cot.grade(input_rows)] == expected


def test_grade_command_counts_timeouts_and_executes_no_text(tmp_path):
    touch = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    outputs = ["5^{5^{5^{5^5}}}", "(" * 10_000 + "5" + ")" * 10_000, touch, r"\sqrt{25}"]
    path = write_rows(
        tmp_path / "in.jsonl", [{"output": rf"\boxed{{{x}}}", "answer": "5"} for x in outputs]
    )
    result = run_cli("grade", f"--input={path}")
    graded = [
        (row["correct"], row["timed_out"]) for row in map(json.loads, result.stdout.splitlines())
    ]
    assert graded == [(False, True), (False, True), (False, False), (True, False)]
    assert "2 timed out" in result.stderr
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def fresh_workers():
    """Makes the test start its own workers, and bypass the grades cached by other tests."""
    worker_pool.stop_workers()
    grader._grade_with_algebra.cache_clear()
    yield
    worker_pool.stop_workers()


def test_timeout_applies_in_a_thread(fresh_workers, monkeypatch):
    monkeypatch.setattr(worker_pool, "TIMEOUT_SECONDS", 0.2)
    with ThreadPoolExecutor(1) as pool:
        row = pool.submit(grade_row, r"\boxed{10^{10^{10}}!}", "5").result()
    assert (row["correct"], row["timed_out"]) == (False, True)


def test_malformed_answers_are_wrong_and_raise_nothing(tmp_path):
    code = f"open('{tmp_path}/ran','w')"
    malformed = [
        r"\frac{1}{", "1 +* 2", r"\unknown{3}", "1/0", r"\sqrt{}", "x = = 1", "\ud800 + 1", code,
        r"\begin{pmatrix} 1 & 2 \\ 3 \end{pmatrix}", r"\det(3)", "(1, 2", "i < 2i", "1\x00+1",
        rf"\text{{{code}}} + 1", rf"\gcd(\text{{{code}}}, 2)", rf"\operatorname{{{code}}}(2)",
    ]  # fmt: skip
    for gold in ("5", "x + 1", "(1, 3]"):
        assert set(grader.grade_answers((answer, gold) for answer in malformed)) == {
            grader.Grade(False)
        }
    assert not (tmp_path / "ran").exists()


def test_import_failure_is_one_line_on_the_command_line(tmp_path, monkeypatch):
    (tmp_path / "sympy.py").write_text("raise ImportError('broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    path = write_rows(tmp_path / "in.jsonl", [{"output": r"\boxed{\sqrt4}", "answer": "2"}])
    arguments = [sys.executable, "-m", "zen_cot.launch.grade", f"--input={path}"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("error: ") and "ImportError: broken install" in line


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("sympy.simplify = lambda *args: [][0]", r"did not start.*IndexError"),
        ("sympy.together = lambda *args: __import__('absent')", r"failed.*ModuleNotFoundError"),
    ],
)
def test_broken_library_raises_and_is_not_cached(patch, message, fresh_workers, monkeypatch):
    pair = ("y = x + 1", "x - y = -1")
    monkeypatch.setattr(
        worker_pool, "_BOOTSTRAP", f"import sympy; {patch}; {worker_pool._BOOTSTRAP}"
    )
    with pytest.raises(ChildProcessError, match=message):
        grader.grade_answers([pair])
    assert grader._grade_with_algebra.cache_info().currsize == 0


def test_killed_worker_raises_if_busy_and_is_replaced_if_idle(fresh_workers):
    grader.warm_up()
    (worker,) = worker_pool._idle_workers
    worker.process.kill()
    worker.process.wait()
    assert grader.grade_answers([(r"\sqrt{9}", "3")]) == [grader.Grade(True)]
    (worker,) = worker_pool._idle_workers
    threading.Timer(0.3, worker.process.kill).start()
    with pytest.raises(ChildProcessError, match="signal 9"):
        grader.grade_answers([("9^{9^{9^9}}", "3")])


def test_grade_works_in_a_forked_pool_without_importing_sympy_or_jax():
    code = """
import multiprocessing, sys, zen_cot
def grade_square(n):
    rows = [{"output": f"({n} + x)^2", "answer": f"x^2 + {2 * n}x + {c}"} for c in (n * n, 0)]
    return [row["correct"] for row in zen_cot.grade(rows)]
results = [grade_square(1)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    results += pool.map(grade_square, range(2, 6))
assert [*results, grade_square(6)] == [[True, False]] * 6
assert not {"sympy", "jax"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-W", "error::ResourceWarning", "-c", code], check=True)


def test_plain_answers_start_no_worker(monkeypatch):
    monkeypatch.setattr(worker_pool, "compare_in_worker", None)
    pairs = [("$1,200.50", "1200.5"), ("3 1/2 cups", "4"), ("(B) 7", "B"), ("Amy", "Ann")]
    assert [grade.correct for grade in grader.grade_answers(pairs)] == [True, False, True, False]


def test_any_accepted_answer_matches_but_a_prediction_is_not_split():
    gold = chains.join_accepted_answers(["NYC", r"\boxed{12}", "x + 1"])
    assert answers.find_gold(gold) == gold
    predictions = ["nyc", "12.0", "1 + x", "13", gold, chains.join_accepted_answers(["12", "13"])]
    grades = grader.grade_answers((prediction, gold) for prediction in predictions)
    assert [grade.correct for grade in grades] == [True] * 3 + [False] * 3


@pytest.mark.parametrize(
    ("solution", "gold"),
    [
        (" 1,000 (apples). ", "1,000 (apples)."),
        ("**$\\dfrac12$**", "**$\\dfrac12$**"),
        ("The answer is 3 + 4.\n#### 1,007", "1,007"),
        (r"The answer is 3, so $\boxed{ 5\text{ cm} }$ or 50 mm.", r"5\text{ cm}"),
        ("Two rows of four make 8. The answer is 8.", "8"),
        (r"$x = \boxed{2}$ or $x = \boxed{7}$", "2, 7"),
    ],
)
def test_find_gold_extracts_without_normalizing(solution, gold):
    assert answers.find_gold(solution) == gold


def test_gold_solution_may_end_in_a_marked_word():
    assert grade_row(r"\boxed{C}", "Only 7 is prime.\n#### C")["correct"] is True


def test_find_last_box_ignores_earlier_boxes():
    texts = [r"$\boxed{2}$ and $\boxed{ 7 }$", "7", r"\boxed{7"]
    assert [answers.find_last_box(text) for text in texts] == ["7", "", ""]


def test_truncated_calculation_has_no_answer():
    assert answers.find_answer("There are eight rows, so the total is 8 * 8") is None


@pytest.mark.parametrize(
    "fragment",
    ["1", "1 ", "1,", "1 a ", "x+", "$", "$1 ", "(", "{", "*", "**a", " ", "\n", "#### ", "A:\n",
     "answer is ", "\\boxed{1} or ", "\\frac{", "\\text{", "<answer>", "\\(", "1 m ", "1 or ", "½"],
)  # fmt: skip
def test_repetitive_text_is_processed_quickly(fragment):
    start = time.process_time()
    for prefix in ("", "The answer is ", r"\boxed{1}", "#### "):
        answers.find_answer(prefix + fragment * 10_000 + "!")
    text = (fragment * 2000)[:1990] + "!"
    comparators.compare_answers(text, "5")
    comparators.compare_answers("5", text)
    assert time.process_time() - start < 2


@needs_published_data
def test_grade_matches_published_gsm8k_counts():
    problems = list(
        rows.read_rows(PUBLISHED_DATA_DIRECTORY / "gsm8k/example_model_solutions.jsonl")
    )
    counts = [
        sum(grade_row(row[model]["solution"], row["ground_truth"])["correct"] for row in problems)
        for model in ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
    ]
    assert counts == [286, 515, 458, 742]


@needs_published_data
def test_every_gold_solution_equals_itself():
    solutions = [
        row["solution"] for row in rows.read_rows(PUBLISHED_DATA_DIRECTORY / "math/MATH.tar.gz")
    ]
    graded = [
        row["correct"] for row in zen_cot.grade({"output": x, "answer": x} for x in solutions)
    ]
    assert (graded.count(True), graded.count(None)) == (12_498, 2)
    assert len(list(sources.Source.parse(f"gsm8k:{PUBLISHED_DATA_DIRECTORY}/gsm8k").read())) == 8792
    gold = [
        row["answer"]
        for x in ("train", "test")
        for row in rows.read_rows(PUBLISHED_DATA_DIRECTORY / f"gsm8k/{x}.jsonl")
    ]
    assert all(row["correct"] for row in zen_cot.grade({"output": x, "answer": x} for x in gold))


@pytest.mark.parametrize("template", ["{}\0", "\x1b[1;32m{}\x1b[0m", "<b>{}</b>&nbsp;"])
def test_grade_ignores_terminal_and_html_markup(template):
    outputs = [template.format("the answer is 7"), "the answer is " + template.format("7")]
    rows = [{"output": output, "answer": answer} for output in outputs for answer in (7, 32)]
    assert [row["correct"] for row in zen_cot.grade(rows)] == [True, False] * 2
