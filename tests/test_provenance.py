"""Evaluation reads no training problem, and no reward reads an untrained score."""

import dataclasses
import json

import numpy as np
import pytest
from helpers import TOKENIZER, make_tiny_config, make_tiny_model, write_rows

import zen_cot
from zen_cot import InputError, Problem
from zen_cot.evaluation import rates
from zen_cot.inference import rollouts, sampler
from zen_cot.models import networks
from zen_cot.stages.base import StageInputs
from zen_cot.stages.vcot import VcotStage

ROWS = [
    {"problem": f"What is {n} + 1?", "steps": [f"{n} + 1 = {n + 1}"], "answer": n + 1}
    | {"labels": [1 if n % 4 else -1]}
    for n in range(100)
]


@pytest.fixture(scope="module")
def unsplit_run(base_model_directory, tmp_path_factory):
    """A run on a file with no splits, whose PRM sees step labels alone."""
    directory = tmp_path_factory.mktemp("own_data")
    source = write_rows(directory / "mine.jsonl", ROWS)
    overrides = {"data.source": source, "prm.policy_problems": 0, "evaluation.problems": 100}
    results = zen_cot.run(make_tiny_config(base_model_directory, **overrides), directory / "run")
    return directory / "run", source, results.rows[0]


def read_problem_texts(workdir, row):
    lines = (workdir / row["records"]).read_text().splitlines()
    return {json.loads(line)["problem"] for line in lines}


def test_evaluate_on_the_training_file_uses_the_runs_test_split(unsplit_run, tmp_path):
    workdir, source, run_row = unsplit_run
    expected = read_problem_texts(workdir, run_row)
    assert 0 < len(expected) < 15
    exported = zen_cot.export(workdir, tmp_path / "exported")
    for model in (workdir, exported, zen_cot.load_policy(workdir), workdir / "vcot/checkpoints/3"):
        row = zen_cot.evaluate(source, model, workdir=tmp_path, max_new_tokens=2)
        assert read_problem_texts(tmp_path, row) == expected
    assert zen_cot.evaluate(source, prm=workdir)["n"] == len(expected)


def test_evaluate_on_another_file_drops_only_the_overlap(
    base_model_directory, unsplit_run, tmp_path
):
    workdir = unsplit_run[0]
    training_rows = [row for row in ROWS if Problem(row["problem"]).key % 16 > 1][:3]
    new_rows = [{"problem": f"What is {n} - 1?", "answer": n - 1} for n in range(5)]
    mixed = write_rows(tmp_path / "mixed.jsonl", training_rows + new_rows)
    assert zen_cot.evaluate(mixed, workdir, max_new_tokens=2)["n"] == 5
    assert zen_cot.evaluate(mixed, base_model_directory, max_new_tokens=2)["n"] == 8
    named_train = write_rows(tmp_path / "train.jsonl", new_rows)
    assert zen_cot.evaluate(named_train, base_model_directory, max_new_tokens=2)["split"] == "train"
    with pytest.raises(InputError, match="trained on all 3 problems"):
        zen_cot.evaluate(write_rows(tmp_path / "test.jsonl", training_rows), workdir)

    # A run that starts from the model inherits its training problems.
    overrides = {"evaluation.data": mixed, "evaluation.problems": 8}
    config = make_tiny_config(workdir, **overrides, **{"scratchpad.chain_of_thought": False})
    assert zen_cot.run(config, tmp_path / "second").rows[0]["n"] == 5


def test_prm_without_answer_labels_gives_no_answer_score(unsplit_run, finished_workdir, tmp_path):
    for model in (unsplit_run[0], zen_cot.export(unsplit_run[0], tmp_path / "exported")):
        chain = zen_cot.explain(model, "What is 1 + 1?", ["1 + 1 = 2"], "2", mode="answer")
        assert [score is None for score in chain["scores"]] == [False, True]
        assert "Answer: " in str(chain) and "Answer: " in chain._repr_html_()
    assert zen_cot.load_prm(finished_workdir).scores_answer


def test_best_of_n_ignores_a_missing_answer_score():
    chains = [
        {"prediction": "1", "correct": correct, "scores": [score, None]}
        for correct, score in [(False, 0.1), (True, 0.7)]
    ]
    assert rates.RATES["best_of_n"]({"chains": chains}) == (1, 1)


def test_bounded_reward_ignores_an_untrained_answer_score(monkeypatch):
    text = "<think>\nStep 1: 2+2=4\n</think>\n<answer>4</answer>"
    completion = sampler.Completion([*TOKENIZER.encode(text), *TOKENIZER.end_ids], True)
    groups = [
        rollouts.parse_rollouts(
            make_tiny_model(), zen_cot.Task(), [(Problem("p", "4"), "", completion)]
        )
    ]
    step_then_answer = np.array([[0.05, 0.1, 0.85], [0.95, 0.05, 0.0]], np.float32)
    monkeypatch.setattr(
        "zen_cot.inference.scoring.start_label_probabilities", lambda *_: lambda: [step_then_answer]
    )
    config = make_tiny_config(
        "unused", **{"vcot.reward": "bounded", "vcot.gamma": 1, "vcot.baseline": "none"}
    )
    policy, prm = make_tiny_model(), make_tiny_model(networks.ProcessRewardModel)
    for scores_answer, expected in [(True, 0.025), (False, 0.9)]:
        prm = dataclasses.replace(prm, scores_answer=scores_answer)
        stage = VcotStage(config, StageInputs(zen_cot.Task(), policy, prm=prm))
        batch = stage.build_batch(groups, {"policy": policy.params})
        assert batch.metrics["reward"] == pytest.approx(expected, abs=1e-6)
