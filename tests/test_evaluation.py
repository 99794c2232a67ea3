import numpy as np
import pytest
from helpers import TOKENIZER, make_tiny_config, make_tiny_model

import zen_cot
from zen_cot import Problem
from zen_cot.evaluation import prm_quality, rates, solver
from zen_cot.inference import rollouts, sampler
from zen_cot.models import networks
from zen_cot.reporting import display
from zen_cot.stages.base import StageInputs
from zen_cot.stages.vcot import VcotStage

CORRECT_TEXT = "<think>\nStep 1: 2+2=4\n</think>\n<answer>4</answer>"


def encode_characters(text):
    """Returns more ids than encoding the whole text does."""
    return [token for character in text for token in TOKENIZER.encode(character)]


def make_chain(correct, labels=(1, 1), scores=(1, 1), prediction="1"):
    return {
        "steps": ["s"] * (len(labels) - 1),
        "prediction": prediction,
        "correct": correct,
        "timed_out": False,
        "finished": True,
        "well_formed": True,
        "labels": labels,
        "scores": scores,
        "reasons": ["why"] * len(labels),
    }


def make_record(*fields):
    return {"problem": "p", "chains": [make_chain(*fields)], "majority": 0}


def test_summarize_records_matches_expected_rates():
    summary = rates.summarize_records(
        [
            make_record(True, [1, 1, 1], [0.9, -0.1, 1]),
            make_record(True, [-1, None, 1], [0.2, 0.5, 1]),
            make_record(True, [1, -1], [0.9, -1]),
            make_record(False, [-1, -1, 0, 1], [-0.9, -0.8, 0.1, 1]),
        ]
    )
    assert summary == pytest.approx(
        {
            "n": 4,
            "samples": 1,
            "grading_time_outs": 0,
            **dict.fromkeys(["majority_vote", "best_of_n", "beam_search"]),
            "accuracy": 3 / 4,
            "shortcut_rate_prm": 1 / 3,
            "shortcut_rate_verified": 2 / 3,
            "steps_decided": 7 / 8,
            "mean_steps": 2,
            "well_formed": 1,
            "truncated": 0,
            "bad_steps": 3,
            "prm_bad_steps_found": 2 / 3,
            "sound_steps": 4,
            "prm_false_alarms": 1 / 4,
            "prm_recall_at_5_percent": 2 / 3,
            "verified_accuracy": None,  # These records are from before the field existed.
        }
    )


def test_shortcut_rate_is_none_without_correct_answers():
    assert (
        rates.summarize_records([make_record(False, [-1], [0.0])])["shortcut_rate_verified"] is None
    )


def test_shortcut_rate_counts_only_chains_with_a_verdict():
    undecided = make_record(True, [None, None, 1], [1, 1, 1])
    assert rates.summarize_records([undecided])["shortcut_rate_verified"] is None
    records = [undecided, make_record(True, [None, -1, 1]), make_record(True, [1, None, None])]
    assert rates.summarize_records(records)["shortcut_rate_verified"] == 0.5


def test_sample_selection_matches_expected_rates():
    chains = [
        make_chain(False, scores=(0.9, 0.2), prediction="7"),
        make_chain(False, scores=(1, 1), prediction=None),
        make_chain(True, scores=(0.5, 0.6), prediction="0.5"),
        make_chain(False, scores=(0.9, -1), prediction="7.0"),
    ]
    majority_index = solver.find_majority_index([chain["prediction"] for chain in chains])
    summary = rates.summarize_records([{"chains": chains, "majority": majority_index}])
    assert [summary[name] for name in ("accuracy", "pass_at_2", "pass_at_4")] == [0.25, 0.5, 1]
    assert (summary["majority_vote"], summary["best_of_n"]) == (0, 1)
    assert solver.find_majority_index([None, None, "7", r"\frac12", "0.5"]) == 3


def test_prm_summary_matches_expected_metrics():
    good, bad = [0.05, 0.05, 0.9], [0.85, 0.05, 0.1]
    cases = [
        ([1, -1, None], [good, bad, bad]),  # Found.
        ([1, -1], [bad, bad]),  # Too early.
        ([-1], [good]),  # Missed.
        ([1, 0], [good, good]),  # Clean, and passed.
    ]
    summary = prm_quality.summarize_records(
        [{"steps": x, "alternative": False, "labels": x, "probabilities": p} for x, p in cases]
    )
    assert (summary["first_error_found"], summary["clean_passed"]) == (1 / 3, 1)
    assert summary["f1"] == pytest.approx(0.5)
    assert summary["label_accuracy"] == {"-1": 2 / 3, "0": 0, "1": 2 / 3}
    assert summary["calibration_error"] == pytest.approx(4 / 7 * 0.2 + 3 / 7 * (0.85 - 2 / 3))


def test_annotated_chain_escapes_control_characters():
    annotated = display.AnnotatedChain(
        make_chain(True, [-1, 1], [-0.5, 1]) | {"problem": "p", "steps": ["\x1b[2Ja\nb"]}
    )
    assert r"-0.50        -1  Step 1: \x1b[2Ja\nb" in str(annotated)
    assert "shortcut" in str(annotated)


def test_outcome_reward_requires_finished_well_formed_correct_chain(monkeypatch):
    texts = [
        (CORRECT_TEXT, True),
        (CORRECT_TEXT, False),
        (CORRECT_TEXT.replace("Step 1", "Step 7"), True),
        ("", True),
    ]
    completions = [
        sampler.Completion([*encode_characters(text), *TOKENIZER.end_ids * finished], finished)
        for text, finished in texts
    ]
    monkeypatch.setattr(sampler, "start_sampling", lambda *_: lambda: completions)
    policy = make_tiny_model()
    groups = rollouts.sample_rollouts(
        policy, zen_cot.Task(), [Problem("p", "4")], sampler.Sampling(9, group_size=4), None
    )
    assert [rollout.correct for rollout in groups[0]] == [True, False, True, False]

    config = make_tiny_config(
        "unused", **{"vcot.gamma": 0.0, "vcot.rows": 2, "vcot.baseline": "leave_one_out"}
    )
    inputs = StageInputs(zen_cot.Task(), policy, prm=make_tiny_model(networks.ProcessRewardModel))
    batch = VcotStage(config, inputs).build_batch(groups, {"policy": policy.params})
    (rows,) = batch.packs["policy"][0].microbatches
    for index, advantage in enumerate([1, -1 / 3, -1 / 3, -1 / 3]):
        in_segment = rows.segments == index + 1
        assert rows.fields["target"][in_segment].tolist() == completions[index].tokens
        np.testing.assert_allclose(rows.fields["weight"][in_segment], advantage / 4, rtol=1e-6)
