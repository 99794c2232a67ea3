"""What large models need: other attention kernels, bfloat16, experts, LoRA, and `plan`."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from helpers import (
    TINY_DECODER_CONFIG,
    compute_naive_chain_log_probs,
    flatten_arrays,
    make_tiny_config,
    make_tiny_model,
    run_cli,
)

import zen_cot
from zen_cot import InputError, losses, packing, sharding
from zen_cot.cloud import slices
from zen_cot.inference import sampler, scoring
from zen_cot.models import lora, networks, saving
from zen_cot.models.config import Compute
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.planning import lowering, planner
from zen_cot.stages import budget
from zen_cot.stages.objectives import NextTokenObjective
from zen_cot.training import update
from zen_cot.training.optimizers import Optimizer

EXPERTS = {"family": "qwen3_moe", "experts": 4, "experts_per_token": 2, "normalize_routing": True}
RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(400, size=size).tolist() for size in (90, 1, 60)]
SEGMENTS = [
    packing.Segment(RNG.integers(400, size=size).tolist(), {"weight": RNG.normal()}, prompt, after)
    for size, prompt, after in [(100, 0, None), (40, 0, 7), (5, 1, None), (70, 2, None), (9, 2, 30)]
]
SEGMENTS.append(packing.Segment([4, 5, 6], {"weight": 1.0}, 2, fork=(3, 20)))
LAYOUT = packing.Layout(2, 150, 160)


def compute_loss_and_gradient(model, layout=LAYOUT):
    params, frozen = lora.split_trainable(model.config, model.params)
    batch = update.stack_microbatches(packing.pack_groups(PROMPTS, SEGMENTS, layout, forks=True))
    grads, metrics = update.Gradients(NextTokenObjective(model.network), params)(
        params, frozen, batch
    )
    return float(sum(part["loss"] for part in metrics)), grads


def assert_close(actual, expected, tolerance=1e-4):
    assert actual[0] == pytest.approx(float(expected[0]), rel=tolerance)
    error = np.linalg.norm(
        flatten_arrays(actual[1]) - flatten_arrays(expected[1])
    ) / np.linalg.norm(flatten_arrays(expected[1]))
    assert error < tolerance


@pytest.fixture(scope="module")
def naive_result():
    model = make_tiny_model()
    prompts = [PROMPTS[s.prompt][: s.after] for s in SEGMENTS]
    prompts[-1] = prompts[-1] + SEGMENTS[3].tokens[:20]
    weights, tokens = np.array([s.fields["weight"] for s in SEGMENTS]), [s.tokens for s in SEGMENTS]
    return jax.value_and_grad(
        lambda params: (
            -weights @ compute_naive_chain_log_probs(model.config, params, prompts, tokens)
        )
    )(model.params)


@pytest.mark.parametrize(
    "compute", [Compute(attention="splash"), Compute(attention="fused"), Compute(remat="layers")]
)
def test_kernels_match_naive_decoder_on_packed_shared_prefixes(naive_result, compute):
    with jax.set_mesh(sharding.make_mesh(1, 2, 2)):
        actual = compute_loss_and_gradient(make_tiny_model(compute=compute))
    assert_close(actual, naive_result)


def test_bfloat16_is_close_and_keeps_float32_gradients(naive_result):
    model = make_tiny_model(compute=Compute("bfloat16"))
    actual = compute_loss_and_gradient(model)
    assert {x.dtype.name for x in jax.tree.leaves(actual[1])} == {"float32"}
    assert actual[0] != naive_result[0]
    assert_close(actual, naive_result, 0.05)
    (sampled,) = sampler.sample_completions(
        model, PROMPTS[:1], sampler.Sampling(20), np.random.default_rng(0)
    )
    expected = compute_naive_chain_log_probs(
        model.config, model.params, PROMPTS[:1], [sampled.tokens]
    )
    assert sum(sampled.log_probs) == pytest.approx(float(expected[0]), rel=0.01)


def test_moe_gradients_and_samples_are_invariant_to_mesh_and_packing():
    def compute_results(layout):
        model = make_tiny_model(**EXPERTS, balance_weight=5.0)
        completions = sampler.sample_completions(
            model, PROMPTS, sampler.Sampling(8), np.random.default_rng(0)
        )
        return compute_loss_and_gradient(model, layout), [
            completion.tokens for completion in completions
        ]

    unsharded, tokens = compute_results(packing.Layout(1, 100, 96))
    with jax.set_mesh(sharding.make_mesh(1, 1, 2, expert=2)):
        sharded, sharded_tokens = compute_results(LAYOUT)
    assert_close(sharded, unsharded)
    assert sharded_tokens == tokens
    assert sharded[1]["decoder"]["expert_up"].addressable_shards[0].data.shape == (2, 2, 16, 12)
    unbalanced = compute_loss_and_gradient(make_tiny_model(**EXPERTS, balance_weight=0.0))
    assert 1 < (unsharded[0] - unbalanced[0]) / 5 < 2


def test_balance_loss_matches_worked_numbers():
    chosen = np.array([[[1, 0], [1, 0], [1, 0], [0, 1]]], np.float32)
    probs = np.array([[[0.9, 0.1], [0.7, 0.3], [0.6, 0.4], [0.2, 0.8]]], np.float32)
    actual = losses.balance_loss(chosen, probs, np.array([[1, 1, 2, 2]]))
    np.testing.assert_allclose(actual, [[1.8, 1.4, 1.0, 1.0]], rtol=1e-6)


def test_lora_starts_as_identity_and_merge_preserves_log_probs(naive_result):
    adapted = lora.add_adapters(make_tiny_model(), rank=2, alpha=6.0, seed=0)
    loss, grads = compute_loss_and_gradient(adapted)
    assert loss == pytest.approx(float(naive_result[0]), rel=1e-4)
    assert all("_lora_" in name for name in grads["decoder"])
    a, d_weight = adapted.params["decoder"]["up_lora_a"], naive_result[1]["decoder"]["up"]
    np.testing.assert_allclose(grads["decoder"]["up_lora_b"], 3 * a.mT @ d_weight, atol=1e-2)

    trained = make_tiny_model(lora_rank=2, lora_scale=0.5)
    packs = packing.pack_groups(PROMPTS, SEGMENTS[:-1], LAYOUT)
    merged = lora.merge_adapters(trained)
    assert merged.config == TINY_DECODER_CONFIG
    expected, actual = (
        flatten_arrays(scoring.compute_token_log_probs(x, packs, 1.0)) for x in (trained, merged)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_every_stage_trains_with_lora_on_experts_in_bfloat16(tmp_path):
    base = make_tiny_model(**EXPERTS)
    saving.save_model(base, tmp_path / "base")
    fields = {f"{stage}.lora_rank": 1 for stage in ("scratchpad", "prm", "vcot")}
    fields |= {"compute.dtype": "bfloat16", "vcot.kl_weight": 0.1, "vcot.baseline": "none"}
    zen_cot.run(make_tiny_config(tmp_path / "base", **fields), tmp_path / "run")
    before, after = base.params["decoder"], zen_cot.load_policy(tmp_path / "run").params["decoder"]
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {"qkv", "attention_out"}
    assert np.linalg.matrix_rank(after["qkv"][0] - before["qkv"][0], tol=1e-6) == 2
    assert flatten_arrays(zen_cot.load_prm(tmp_path / "run").params["step_label"]).any()


@pytest.mark.parametrize(
    ("name", "programs"),
    [("grpo", ["vcot", "sampler"]), ("paper", ["scratchpad", "prm", "vcot", "value", "sampler"])],
)
def test_plan_lowers_the_stages_that_the_config_runs(name, programs):
    config = zen_cot.load_config(name, {"model": "embedded:policy", "vcot.updates": 2})
    assert zen_cot.plan(config, "v5e-4")["programs"] == programs


@pytest.mark.parametrize(
    ("name", "fields", "last_programs"),
    [
        ("zen_7b_published_prm", {}, ["sampler", "prm_scores"]),
        ("prontoqa", {"model": "embedded:policy", "prm.backbone": "frozen"}, ["vcot", "sampler"]),
    ],
)
def test_plan_lowers_published_and_frozen_prms(name, fields, last_programs):
    plan = zen_cot.plan(zen_cot.load_config(name, fields), "v5p-32")
    assert plan["programs"][-2:] == last_programs
    assert plan["prm_parameters"] > 0.9 * plan["parameters"]


def trace_policy_step(network, layout):
    objective, optimizer = NextTokenObjective(network), Optimizer("adamw", 1, 1)
    params, frozen = lora.split_trainable(network.config, lowering.make_abstract_params(network))
    learner = update.Learner(params, objective, optimizer, layout, frozen, True)
    return lowering.trace_train_step(learner)


def test_train_step_size_and_sampler_matmul_count_are_independent_of_layer_count():
    """The sampler unrolls its layers, but as calls of one function."""

    def measure_programs(layers):
        network = networks.Policy(dataclasses.replace(TINY_DECODER_CONFIG, layers=layers))
        step = trace_policy_step(network, LAYOUT).lower().as_text()
        sample = lowering.trace_sampler(network, sampler.Sampling(8, prompt_width=8), 2)
        return len(step.splitlines()), sample.lower().as_text().count("dot_general")

    with jax.set_mesh(sharding.make_mesh(1)):
        assert measure_programs(3) == measure_programs(12)


def measure_xla_bytes(traced):
    analysis = traced.lower().compile().memory_analysis()
    buffer_bytes = (
        analysis.argument_size_in_bytes
        + analysis.output_size_in_bytes
        - analysis.alias_size_in_bytes
    )
    return buffer_bytes + analysis.temp_size_in_bytes


@pytest.mark.parametrize(
    ("mesh", "changes"),
    [((1, 1, 1), {}), ((1, 2, 2), {"compute": Compute(remat="layers")})],
)
def test_memory_estimate_matches_xla_analysis(mesh, changes):
    shape = {"vocab_size": 32_000, "width": 1024, "layers": 16, "mlp_width": 4096, "heads": 8}
    config = dataclasses.replace(MODEL_PRESETS["Qwen/Qwen2.5-7B"], **shape, **changes)
    network = networks.Policy(config)
    with jax.set_mesh(sharding.make_mesh(*mesh)):
        layout = packing.Layout(sharding.get_shard_count("batch"), 512, 256)
        step = trace_policy_step(network, layout)
        estimate = budget.estimate_resident_bytes(config, "adamw") + budget.estimate_update_bytes(
            config, layout, True
        )
        assert estimate.total() == pytest.approx(measure_xla_bytes(step), rel=0.25)
        sample = lowering.trace_sampler(network, sampling := sampler.Sampling(256, 1.0, 8, 128), 8)
        estimate = budget.estimate_resident_bytes(config) + budget.estimate_sampling_bytes(
            config, 8, sampling
        )
        assert estimate.total() == pytest.approx(measure_xla_bytes(sample), rel=0.25)


def test_plan_lowers_and_fits_72b_model():
    result = run_cli("plan", "--config=zen_72b", "--tpu=v5p-256", "--json")
    assert result.returncode == 0, result.stderr
    plan = json.loads(result.stdout)
    assert (plan["lowered"], plan["fits"], plan["chips"]) == (True, True, 128)
    assert plan["parameters"] == 72_706_203_648  # The published parameter count.
    assert 72.7e9 * 16 / 128 / 2**30 < plan["gib_per_chip"] < 95
    assert plan["stages"]["scratchpad"]["flops_a_step"] == pytest.approx(
        6 * 72e9 * 128 * 1536, 0.05
    )


def test_plan_suggests_settings_and_slice_when_out_of_memory():
    plan = zen_cot.plan(zen_cot.load_config("zen_moe"), "v5e-32")
    assert not plan["fits"]
    settings, slice_flags = (
        dict(re.findall(r"--(?:config\.)?(\S+)=(\S+)", x)) for x in plan["advice"]
    )
    assert slice_flags == {"tpu": "v5litepod-64"}
    with planner._use_abstract_mesh(
        suggested_config := zen_cot.load_config("zen_moe", settings), slices.parse_slice("v5e-32")
    ):
        memory = planner._estimate_memory(suggested_config, planner.build_stages(suggested_config))
        assert planner._get_peak_gib(memory) < 0.9 * 16
    with pytest.raises(InputError, match="heads dimension, of size 4"):
        zen_cot.plan(zen_cot.load_config("zen_7b", {"mesh.tensor": 8}), "v5p-32")
