"""The pipeline end to end through the command line, on validation problems."""

import json
import os

import numpy as np
import pytest
import scipy.stats
from helpers import execute_notebook, read_metrics, run_cli, write_gsm8k, write_rows

import zen_cot
from zen_cot import losses
from zen_cot.inference import scoring
from zen_cot.tasks.synthetic import generator
from zen_cot.text.chains import Chain

PROBLEM = (
    "Ava has 5 pens. Ben has 3 more pens than Ava. Cleo has 2 fewer pens than Ben. "
    "How many pens does Cleo have?"
)


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs") / "quickstart"
    fields = ["--config.evaluation.split=validation", "--config.mesh.data=1"]
    env = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    result = run_cli("run", "--config=quickstart", f"--workdir={directory}", *fields, env=env)
    assert result.returncode == 0, result.stderr
    assert "shortcuts (verifier)" in result.stdout
    assert "Step 1:" in result.stdout
    return directory


def test_vcot_raises_accuracy_and_halves_shortcut_rate(workdir):
    before, after = json.loads((workdir / "results.json").read_text())["rows"]
    assert after["accuracy"] > before["accuracy"] + 0.05
    assert after["shortcut_rate_verified"] < before["shortcut_rate_verified"] / 2
    assert after["well_formed"] > 0.95


def test_prm_detects_bad_policy_steps(workdir):
    before, _ = json.loads((workdir / "results.json").read_text())["rows"]
    assert before["prm_bad_steps_found"] > 0.9
    assert before["prm_false_alarms"] < 0.02


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"vcot.optimizer.learning_rate": 0.03}, "diverged: (accuracy|well_formed) fell"),
        ({"vcot.temperature": 1e-6}, "temperature=1e-06 is deterministic"),
    ],
)
def test_failing_vcot_stops_early(workdir, tmp_path, overrides, cause):
    config = zen_cot.load_config(
        "quickstart", {"stage": "vcot", "mesh.data": 1, "vcot.group_size": 2} | overrides
    )
    with pytest.raises(zen_cot.InputError, match=cause):
        zen_cot.train(config, tmp_path, workdir / "scratchpad", workdir)
    assert len(read_metrics(tmp_path, "vcot")) < 15


def test_solve_prints_labelled_steps(workdir):
    stdout = run_cli("solve", f"--model={workdir}", f"--problem={PROBLEM}").stdout
    assert "Step 2: Cleo has 8 - 2 = 6 pens.  correct and needed" in stdout


def test_solve_keeps_rows_in_order_with_their_fields(workdir, tmp_path):
    longer = "Dan has 7 eggs. " + PROBLEM.replace("5", "45")
    rows = [{"id": 1, "problem": PROBLEM, "answer": 6}, {"id": 2, "problem": longer}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    solved = run_cli("solve", f"--model={workdir}", f"--input={tmp_path}/in.jsonl")
    first, second = map(json.loads, solved.stdout.splitlines())
    assert (first["id"], first["correct"], first["labels"]) == (1, True, [1, 1, 1])
    assert min(first["scores"]) > 0
    assert (second["id"], second["correct"], second["prediction"]) == (2, None, "46")


def test_best_of_n_and_beam_search_raise_accuracy_and_are_reported(workdir):
    options = {"split": "validation", "problems": 64, "max_new_tokens": 128}
    row = zen_cot.evaluate(
        "synthetic",
        workdir / "scratchpad",
        workdir,
        workdir=workdir,
        samples=4,
        beam_width=1,
        **options,
    )
    assert row["pass_at_4"] >= row["best_of_n"] > row["accuracy"] + 0.1
    assert row["beam_search"] > row["accuracy"] + 0.1
    assert "best of N" in run_cli("report", f"--workdir={workdir}").stdout


def test_monte_carlo_labels_and_prm_detect_arithmetic_error(workdir, tmp_path):
    steps = ["Ben has 5 + 3 = 8 pens.", "Cleo has 8 - 2 = 7 pens."]
    rows = [{"problem": PROBLEM, "answer": 6, "steps": steps}]
    (labelled,) = zen_cot.label(rows, ["monte_carlo"], model=workdir, max_new_tokens=64)
    assert labelled["labels"] == [1, -1]
    good, bad = zen_cot.score(rows, workdir)[0]["scores"]
    assert good > 0 > bad
    path = write_rows(tmp_path / "labelled.jsonl", [labelled])
    assert zen_cot.evaluate(path, prm=workdir)["first_error_found"] == 1


def test_repeating_or_splitting_a_step_lowers_reward(workdir):
    ben, cleo = "Ben has 5 + 3 = 8 pens.", "Cleo has 8 - 2 = 6 pens."
    split = ("Ben has 5 + 2 = 7 pens.", "Ben has 7 + 1 = 8 pens.", cleo)
    chains = [Chain(steps, "6") for steps in [(ben, cleo), (ben, ben, cleo), split]]
    original_reward, *padded_rewards = (
        losses.bounded_reward(1.0, q[:-1], np.isfinite(q[:-1]), q[-1], 0.3)
        for q in scoring.score_steps(zen_cot.load_prm(workdir), [PROBLEM], [chains])
    )
    assert max(padded_rewards) < original_reward


def test_importance_separates_needed_from_irrelevant_steps(workdir):
    problems = generator.Corpus(2, 10, 1, 0, 0, 0).get_evaluation_problems("validation", 30)
    rows = [
        {"problem": p.text, "steps": list(p.solution.steps), "answer": p.answer} for p in problems
    ]
    for mode in ("likelihood", "resample"):
        results = zen_cot.importance(zen_cot.verify(rows, "synthetic"), workdir, mode)
        values, labels = (np.concatenate([x[k] for x in results]) for k in ("importance", "labels"))
        needed, irrelevant = values[labels == 1], values[labels == -1]
        assert scipy.stats.mannwhitneyu(needed, irrelevant).statistic > 0.92 * len(needed) * 30

    answered = [row | {"prediction": row["answer"]} for row in rows[:8]]
    by_importance = zen_cot.label(answered, ["importance"], model=workdir, completions=16)
    importance_labels = np.concatenate([row["labels"] for row in by_importance])
    assert np.mean(importance_labels == labels[: len(importance_labels)]) > 0.9


@pytest.mark.parametrize("mode", ["likelihood", "resample"])
def test_explorer_meter_falls_after_masks_and_edits(workdir, mode):
    steps = ["Ben has 5 + 3 = 8 pens.", "Cleo has 8 - 2 = 6 pens."]
    explorer = zen_cot.Explorer(workdir, PROBLEM, steps, "6", mode=mode)
    first, last, _ = (row.children for row in explorer.steps.children)
    assert explorer.meter.value > 0.8
    first[0].value = last[0].value = True
    assert explorer.meter.value < 0.5
    first[0].value = last[0].value = False
    last[1].value = "Cleo has 8 - 2 = 7 pens."
    assert explorer.meter.value < 0.1


def test_importance_notebook_runs(workdir, smollm2, tmp_path):
    outputs = execute_notebook(
        "step_importance",
        RUNS=str(workdir.parent),
        OVERRIDES={"evaluation.split": "validation", "mesh.data": 1},
        OUTCOME_ONLY={"stage": "vcot", "vcot.gamma": 0.0, "vcot.steps": 2},
        CHAINS=3,
        PUBLIC_MODEL=str(smollm2),
        GSM8K=write_gsm8k(tmp_path / "gsm8k"),
    )
    tables = [output["text/html"] for output in outputs if "text/html" in output]
    assert sum("importance</th>" in table for table in tables) == 5
    assert "shortcut</b>" in next(table for table in tables if "Dan has 8 * 2" in table)
    assert sum("image/png" in output for output in outputs) == 3
    assert any("Explorer(" in output["text/plain"] for output in outputs)
