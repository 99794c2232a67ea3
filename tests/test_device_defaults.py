"""Settings that are chosen for the device, and host work that overlaps the device's."""

import dataclasses
import json

import pytest
from helpers import make_tiny_config, make_tiny_model

import zen_cot
from zen_cot.evaluation import solver
from zen_cot.inference import rollouts, sampler, scoring
from zen_cot.models import networks
from zen_cot.models.compute import resolve_compute
from zen_cot.models.config import Compute
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.packing import Layout
from zen_cot.pipeline import experiment
from zen_cot.runtime.devices import Device
from zen_cot.stages import budget, microbatches, monitoring
from zen_cot.stages.base import StageInputs
from zen_cot.stages.vcot import VcotStage
from zen_cot.text.chains import Problem
from zen_cot.text.tokens import Tokenizer
from zen_cot.training import loop, update

QWEN = MODEL_PRESETS["Qwen/Qwen3-1.7B-Base"]
H100, T4 = Device("gpu", 60 << 30, True), Device("gpu", 11 << 30, False)
PROBLEMS = [Problem(f"What is {index} + 1?", "1") for index in range(4)]


@pytest.mark.parametrize(
    ("device", "overrides", "expected"),
    [
        (Device("cpu"), {}, Compute("float32", "plain", logit_tokens=512)),
        (H100, {}, Compute("bfloat16", "fused", logit_tokens=2048)),
        (H100, {"dtype": "float32"}, Compute("float32", "plain", logit_tokens=2048)),
        (T4, {}, Compute("float32", "plain", logit_tokens=384)),
        (
            Device("tpu", 16 << 30, True),
            {"logit_tokens": 7},
            Compute("bfloat16", "splash", logit_tokens=7),
        ),
    ],
)
def test_automatic_compute_settings_follow_the_device(device, overrides, expected):
    settings = zen_cot.default_config().compute.to_dict() | overrides
    assert resolve_compute(settings, QWEN, device) == expected


def test_automatic_rows_fit_the_memory_and_explicit_shapes_are_kept():
    config = zen_cot.default_config()
    config.scratchpad.problems, config.prm.rows, config.vcot.width = 256, 3, 300
    decoder = dataclasses.replace(QWEN, compute=Compute("bfloat16", "fused"))
    row_counts = []
    for gib in (48, 60, 140):
        shapes = microbatches.resolve_shapes(config, Device("gpu", gib << 30, True), [decoder])
        assert (shapes.prm.rows, shapes.prm.width, shapes.vcot.width) == (3, 512, 300)
        layout = Layout(shapes.scratchpad.rows, shapes.scratchpad.width)
        usage = budget.estimate_update_bytes(decoder, layout, False)
        assert (usage + budget.estimate_resident_bytes(decoder, "adamw")).total() < gib << 30
        row_counts.append(layout.rows)
    assert row_counts[0] < row_counts[2] == 8
    assert config.scratchpad.rows == 0


def test_workdir_keeps_its_dtype_on_another_device(
    monkeypatch, finished_workdir, base_model_directory, tmp_path
):
    stored = json.loads((finished_workdir / "vcot/settings.json").read_text())
    assert stored["compute.dtype"] == "float32"
    monkeypatch.setattr(experiment, "describe_local_device", lambda: H100)
    config = make_tiny_config(base_model_directory, **{"compute.dtype": "auto"})
    assert experiment.Experiment(config, finished_workdir).config.compute.dtype == "float32"
    assert experiment.Experiment(config, tmp_path).config.compute.dtype == "bfloat16"


@pytest.fixture
def calls(monkeypatch):
    """The order in which device work is dispatched and host work is done."""
    names = []

    def record_calls(owner, attribute, name):
        original = getattr(owner, attribute)

        def record_call(*args, **kwargs):
            names.append(name)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, attribute, record_call)

    record_calls(sampler, "generate_tokens", "sample")
    record_calls(scoring, "start_forward", "score")
    record_calls(update.Gradients, "__call__", "gradient")
    record_calls(Tokenizer, "_encode_new_prompt", "encode")
    record_calls(rollouts, "grade_answers", "grade")
    record_calls(rollouts, "verify_chains", "verify")
    record_calls(monitoring, "verify_chains", "verify")
    return names


def test_vcot_step_grades_during_scoring_and_verifies_during_the_gradient(calls):
    config = make_tiny_config("unused", **{"vcot.baseline": "none"})
    prm = make_tiny_model(networks.ProcessRewardModel)
    stage = VcotStage(config, StageInputs(zen_cot.Task(), make_tiny_model(), PROBLEMS, prm=prm))
    states = {"policy": update.init_state(stage.learners["policy"])}
    list(loop.take_steps(stage, states, range(1)))
    assert [x for x in calls if x != "encode"] == ["sample", "score", "grade", "gradient", "verify"]
    # Each of the two tokenizers encodes the empty prompt, to check lengths, and two problems.
    assert calls.count("encode") == 6


def test_solver_samples_the_next_batch_before_grading_the_last(calls):
    decoding = solver.Decoding(max_new_tokens=4, batch_size=2)
    solver.solve_problems(make_tiny_model(), None, zen_cot.Task(), PROBLEMS, decoding)
    assert [x for x in calls if x != "encode"] == ["sample", "sample", *["grade", "verify"] * 2]
    assert calls.count("encode") == len(PROBLEMS) + 1
