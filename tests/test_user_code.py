"""A user's task and reward: loading, fingerprints, errors, and their effect on cached stages."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import load_flat_weights, make_tiny_config, read_metrics, run_cli, write_rows

import zen_cot
from zen_cot import Chain, InputError, Problem, Task, user_code
from zen_cot.errors import UserCodeError
from zen_cot.tasks import calls, registry

EXAMPLES = Path(__file__).parents[1] / "examples"
SOURCE = """
import zen_cot

class Parity(zen_cot.Task):
    def generate_problem(self, rng):
        number = rng.randrange(1000)
        solution = zen_cot.Chain((f"{number} % 2",), str(number % 2))
        return zen_cot.Problem(f"Is {number} odd?", number % 2, solution)

    def verify_steps(self, problem, chain):
        return [1 if "%" in step else -1 for step in chain.steps] + [None]

def reward_length(sample):
    return len(sample.text) / 100
"""


@pytest.fixture
def source_path(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    return path


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def make_config(base_model_directory, path, **overrides):
    fields = {"task": f"{path}:Parity", "vcot.reward": f"{path}:reward_length", "data.source": ""}
    return make_tiny_config(base_model_directory, **fields | overrides)


def list_outdated_stages(workdir):
    return sorted(path.name.partition(".")[0] for path in workdir.glob("*.outdated-*"))


def test_load_task_accepts_each_form(source_path, monkeypatch):
    monkeypatch.chdir(source_path.parent)
    source_path.with_name("parity_module.py").write_text(SOURCE)
    task = registry.load_task("mine.py:Parity")
    for name in ("parity_module:Parity", type(task), task):
        assert registry.get_task_name(registry.load_task(name)) == "Parity"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("maths", "must be one of math, synthetic"),
        ("mine.py", "FILE.py:NAME"),
        ("missing.py:Parity", "missing.py is not a file"),
        ("mine.py:Other", "does not define 'Other'"),
        ("mine.py:reward_length", "subclass of zen_cot.Task"),
        ("no_such_module:Parity", "no_such_module: ModuleNotFoundError"),
        ("syntax.py:Parity", r"SyntaxError: .*syntax.py, line 2"),
        ("raising.py:Parity", r"raising.py:2, in <module>: ZeroDivisionError"),
    ],
)
def test_load_task_names_the_cause(source_path, monkeypatch, name, cause):
    monkeypatch.chdir(source_path.parent)
    Path("syntax.py").write_text("\nclass Parity(:")
    Path("raising.py").write_text("\n1 / 0")
    with pytest.raises(InputError, match=cause):
        registry.load_task(name)


def test_fingerprint_covers_imported_files_and_no_unused_function(source_path):
    (helper := source_path.with_name("parity_limit.py")).write_text("LIMIT = 1\n")
    edit_file(source_path, "import zen_cot", "import zen_cot\nfrom parity_limit import LIMIT")
    edit_file(source_path, "    def verify_steps", "    limit = LIMIT\n    def verify_steps")
    reference = f"{source_path}:Parity"
    original = user_code.compute_fingerprint(reference)
    edit_file(source_path, "/ 100", "/ 200")
    source_path.write_bytes(b"\xef\xbb\xbf" + source_path.read_bytes().replace(b"\n", b"\r\n"))
    assert user_code.compute_fingerprint(reference) == original
    helper.write_text("LIMIT = 2\n")  # The same size, and within the same second.
    assert user_code.compute_fingerprint(reference) != original
    assert user_code.load_object(reference).limit == 2


def test_exception_in_a_library_is_located_in_the_users_file():
    class Failing(Task):
        def grade_answer(self, problem, answer):
            return json.loads(answer)

    with pytest.raises(UserCodeError, match=r"test_user_code.py:\d+, in grade_answer: JSONDecode"):
        calls.grade_answers(Failing(), [(Problem("p", "1"), "{")])


def test_timeout_error_counts_as_a_wrong_answer():
    class Slow(Task):
        def grade_answer(self, problem, answer):
            raise TimeoutError

    assert calls.grade_answers(Slow(), [(Problem("p", "1"), "1")]) == [(False, True)]


@pytest.mark.parametrize("result", [None, "yes", 0.5, [1], [1, 2], [True, False], [np.False_, 1]])
def test_invalid_results_name_the_method(result):
    class Invalid(Task):
        def grade_answer(self, problem, answer):
            return result

        def verify_steps(self, problem, chain):
            return result

    with pytest.raises(UserCodeError, match=r"in grade_answer: returned .*expected True or False"):
        calls.grade_answers(Invalid(), [(Problem("p", "1"), "1")])
    with pytest.raises(UserCodeError, match=r"in verify_steps: returned .*expected 2 labels"):
        calls.verify_chain(Invalid(), Problem("p"), Chain(("a",), "1"))


def test_edit_retrains_only_the_stages_that_depend_on_it(
    base_model_directory, source_path, tmp_path
):
    config, workdir = make_config(base_model_directory, source_path), tmp_path / "run"
    zen_cot.run(config, workdir)
    zen_cot.run(config, workdir)
    original, reward = (
        load_flat_weights(workdir, "vcot"),
        read_metrics(workdir, "vcot")[0]["reward"],
    )
    assert list_outdated_stages(workdir) == []

    edit_file(source_path, "/ 100", "/ 200")
    zen_cot.run(config, workdir)
    assert read_metrics(workdir, "vcot")[0]["reward"] == pytest.approx(reward / 2)
    assert list_outdated_stages(workdir) == ["vcot"]
    np.testing.assert_array_equal(
        load_flat_weights(workdir, next(workdir.glob("*.outdated-*")).name), original
    )

    edit_file(source_path, "[None]", "[1]")
    zen_cot.run(config, workdir)
    assert list_outdated_stages(workdir) == ["prm", "vcot", "vcot"]
    edit_file(source_path, "odd?", "not even?")
    zen_cot.run(config, workdir)
    assert "scratchpad" in list_outdated_stages(workdir)
    with pytest.raises(InputError, match=r"vcot\.reward was .*, is 'sum'"):
        zen_cot.run(
            make_config(base_model_directory, source_path, **{"vcot.reward": "sum"}), workdir
        )


def test_grader_edit_retrains_the_scratchpad_only_if_it_selects_other_solutions(
    base_model_directory, source_path, tmp_path
):
    grader = "    def grade_answer(self, problem, answer):\n        return int(answer) < 100\n"
    edit_file(source_path, "    def verify_steps", grader + "    def verify_steps")
    rows = [{"problem": f"{n}?", "steps": [f"So \\boxed{{{n}}}."], "answer": 1} for n in range(9)]
    fields = {"data.source": write_rows(tmp_path / "train.jsonl", rows)}
    config, outdated = make_config(base_model_directory, source_path, **fields), []
    for old, new in [("< 100", "< 100"), ("< 100", "< 50"), ("< 50", "< 5")]:
        edit_file(source_path, old, new)
        zen_cot.train(config, tmp_path / "run")
        outdated.append(list_outdated_stages(tmp_path / "run"))
    assert outdated == [[], [], ["scratchpad"]]


def test_exception_saves_a_checkpoint_and_the_fixed_code_resumes_it(
    base_model_directory, source_path, tmp_path
):
    config = make_config(base_model_directory, source_path)
    zen_cot.run(config, tmp_path / "unbroken")
    # A step has 4 chains, so this raises in step 3.
    failing = "def reward_length(sample, calls=[]):\n    calls.append(1 / (8 - len(calls)))"
    edit_file(source_path, "def reward_length(sample):", failing)
    with pytest.raises(UserCodeError, match=r"mine.py:14, in reward_length: ZeroDivisionError"):
        zen_cot.run(config, tmp_path / "run")
    assert (tmp_path / "run/vcot/checkpoints/2").exists()

    source_path.write_text(SOURCE)
    zen_cot.run(config, tmp_path / "run")
    assert list_outdated_stages(tmp_path / "run") == []
    np.testing.assert_array_equal(
        *(load_flat_weights(tmp_path / x, "vcot") for x in ("run", "unbroken"))
    )
    edit_file(source_path, "/ 100", "/ 200")  # Only the first edit counts as the fix.
    zen_cot.run(config, tmp_path / "run")
    assert list_outdated_stages(tmp_path / "run") == ["vcot"]


def test_free_form_run_skips_stages_and_evaluates_the_base_model(
    base_model_directory, source_path, tmp_path
):
    fields = {"chain_format": "free_form", "prm.steps": 0, "vcot.baseline": "group_normalized"}
    fields |= {"vcot.updates": 2, "vcot.advantage": "step", "sweep.seeds": (1,)}
    config = make_config(base_model_directory, source_path, **fields)
    results = zen_cot.run(config, tmp_path / "run")
    assert [row["name"] for row in results.rows] == ["base", "vcot"]
    assert not {"scratchpad", "prm"} & {path.name for path in (tmp_path / "run").iterdir()}
    policy = zen_cot.load_policy(tmp_path / "run")
    assert (policy.chain_format, policy.task_name) == ("free_form", "Parity")
    assert "base" in str(results)
    with pytest.raises(InputError, match="skips the scratchpad stage"):
        zen_cot.train(config, tmp_path / "run")

    rows = zen_cot.sweep(config, tmp_path / "sweep", {"vcot.updates": [1, 2]})
    assert [row["name"] for row in rows[:3]] == ["base", "vcot", "vcot"]


def test_countdown_accepts_its_own_solutions_and_no_wrong_result():
    task = registry.load_task(f"{EXAMPLES}/countdown.py:Countdown")
    for problem in zen_cot.load_problems("generated", 200, task=task):
        assert task.grade_answer(problem, problem.solution.answer)
        assert calls.verify_chain(task, problem, problem.solution).labels == [1, 1, 1]
        first, second = problem.solution.steps
        wrong = Chain((first, second + "7"), "(0 + 0) + 0")
        assert calls.verify_chain(task, problem, wrong).labels == [1, -1, -1]


def test_countdown_example_trains_from_the_command_line(tmp_path):
    assert len((EXAMPLES / "countdown.py").read_text().splitlines()) < 80
    assert len((EXAMPLES / "countdown_reward.py").read_text().splitlines()) < 20
    fields = {"scratchpad.steps": 100, "scratchpad.problems": 8, "prm.steps": 4, "vcot.steps": 6}
    fields |= {"evaluation.problems": 64, "evaluation.batch_size": 64, "mesh.data": 1}
    result = run_cli(
        "run",
        f"--config={EXAMPLES}/countdown_config.py",
        f"--workdir={tmp_path}",
        *(f"--config.{name}={value}" for name, value in fields.items()),
    )
    assert result.returncode == 0, result.stderr
    assert re.search(r"Make -?\d+ from", result.stdout)
    assert max(row["reward"] for row in read_metrics(tmp_path, "vcot")) > 0
