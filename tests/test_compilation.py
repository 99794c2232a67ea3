"""What the stages compile: how many shapes, and which collectives and hoisted products."""

import json
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import TOKENIZER, make_tiny_model

import zen_cot
from zen_cot import sharding
from zen_cot.inference import sampler
from zen_cot.kernels.log_probs import compute_log_probs
from zen_cot.models import networks
from zen_cot.models.config import DecoderConfig
from zen_cot.planning import lowering
from zen_cot.runtime.devices import Device
from zen_cot.stages import base, microbatches
from zen_cot.stages.table import STAGE_TYPES
from zen_cot.text.chains import Chain, Problem

GSM8K_LENGTHS = json.loads((Path(__file__).parent / "fixtures/gsm8k_lengths.json").read_text())
COLLECTIVE = re.compile(
    r"= (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)[-a-z]*\("
)
DECODER = DecoderConfig(1024, width=64, layers=2, heads=4, kv_heads=2, head_dim=32, mlp_width=256)


def compile_sampler(token_count=80, **mesh):
    with jax.set_mesh(sharding.make_mesh(**mesh)):
        sampling = sampler.Sampling(token_count, group_size=1, prompt_width=16)
        traced = lowering.trace_sampler(networks.Policy(DECODER), sampling, 4)
        return traced.lower().compile().as_text()


def extract_decode_loops(hlo):
    """Returns the text of all computations that the loops over tokens run."""
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) \(.*?\{\n(.*?)^\}", hlo, re.M | re.S))
    loops = re.findall(r' while\(.*op_name="jit\(generate_tokens\)(?:/shard_map)?/while".*', hlo)
    pending, reached = loops, set()
    while pending:
        names = set(re.findall(r"%[\w.-]+", pending.pop())) & bodies.keys() - reached
        reached |= names
        pending += [bodies[name] for name in names]
    text = "".join(bodies[name] for name in reached)
    assert "apply_layer" in text
    return text


def test_decode_loop_has_no_collective_under_data_parallelism():
    assert not COLLECTIVE.findall(extract_decode_loops(compile_sampler(data=4)))


@pytest.mark.parametrize("mesh", [{"data": 1, "fsdp": 4}, {"data": 2, "fsdp": 2}])
def test_decode_loop_moves_no_weights_under_fsdp(mesh):
    collectives = COLLECTIVE.findall(extract_decode_loops(compile_sampler(**mesh)))
    shapes = [shape for result, _ in collectives for shape in re.findall(r"\[([\d,]+)\]", result)]
    max_size = max(math.prod(map(int, shape.split(","))) for shape in shapes)
    smallest_weight_shard = DECODER.width * DECODER.heads * DECODER.head_dim // 4
    assert max_size < smallest_weight_shard


@pytest.mark.parametrize(("token_count", "cache_shape"), [(40, "1,4,2,40,32"), (80, "2,4,2,40,32")])
def test_decode_loop_updates_the_cache_in_place(token_count, cache_shape):
    loops = extract_decode_loops(compile_sampler(token_count, data=1))
    operations = re.findall(rf"= f32\[{cache_shape}\]\S* ([-a-z]+)\(", loops)
    assert "dynamic-update-slice" in operations
    assert "copy" not in operations


def test_logit_chunk_as_wide_as_the_row_is_not_hoisted_out_of_its_loop():
    """XLA would compute a hoisted chunk for the backward pass too, which needs none."""

    def compute_loss(hidden, table, targets, weights):
        return (compute_log_probs(hidden, table, targets, weights, 1.0, 8) * weights).sum()

    inputs = np.ones((1, 8, 4)), np.ones((37, 4)), np.ones((1, 8), int), np.ones((1, 8))
    compiled = jax.jit(jax.grad(compute_loss, (0, 1))).lower(*inputs).compile()
    hlo = compiled.as_text()
    assert "8,37]" in hlo
    assert "8,37]" not in hlo[hlo.index("\nENTRY") :]


def make_problem(prompt_length, chain_length):
    """In this tokenizer, a token has two digits, and a chain has 12 tokens of markup."""
    solution = Chain(("77" * (chain_length - 12),), "1")
    problem = Problem("77" * (prompt_length - 1), "1", solution, labels=(1, 1))
    assert len(TOKENIZER.encode_prompt(problem.text)) == prompt_length
    assert len(TOKENIZER.encode_chain(solution)[0]) == chain_length
    return problem


@pytest.fixture(scope="module")
def gsm8k_problems():
    return [make_problem(*lengths) for lengths in GSM8K_LENGTHS["lengths"]]


@pytest.mark.parametrize(
    ("device", "name", "max_shape_count"),
    [
        (Device("cpu"), "scratchpad", 2),
        (Device("cpu"), "prm", 9),
        (Device("cpu"), "vcot", 7),
        (Device("gpu", 80 << 30, True), "scratchpad", 1),
        (Device("gpu", 80 << 30, True), "prm", 4),
        (Device("gpu", 80 << 30, True), "vcot", 3),
    ],
)
def test_default_config_has_few_shapes_on_gsm8k(
    monkeypatch, gsm8k_problems, device, name, max_shape_count
):
    """Counts the sampler's and the learner's input shapes. Each is one compilation."""
    shapes, rng = set(), np.random.default_rng(0)

    def generate_tokens(network, sampling, end_ids, params, request):
        shapes.add(("sampler", request.prompts_GP.shape))
        tokens = np.full(request.uniform_samples_NT2.shape[:2], -1)
        for row, index in zip(tokens, rng.choice(len(gsm8k_problems), len(tokens)), strict=True):
            ids = TOKENIZER.encode_chain(gsm8k_problems[index].solution)[0][: len(row)]
            row[: len(ids)] = ids
        outputs = tokens, np.zeros((*tokens.shape, 2)), (tokens < 0).any(-1)
        return jax.device_put(outputs)

    monkeypatch.setattr(sampler, "generate_tokens", generate_tokens)
    for module in (base, microbatches):
        monkeypatch.setattr(module, "describe_local_device", lambda: device)
    monkeypatch.setattr(microbatches, "_MIN_TRIMMED_PARAMETERS", 0)
    config, policy = zen_cot.default_config(), make_tiny_model()
    config.vcot.update(baseline="none", outcome_reward=False)
    inputs = base.StageInputs(zen_cot.Task(), policy, gsm8k_problems, gsm8k_problems)
    stage = STAGE_TYPES[name](config, inputs)
    for step in range(100):
        for packs in stage.make_batch(step, {"policy": policy.params}).packs.values():
            for prompts, batches in packs:
                prompt_shape = prompts and prompts.tokens.shape
                shapes |= {("rows", prompt_shape, batch.tokens.shape) for batch in batches}
                shapes |= {("prompts", prompt_shape)} if prompts else set()
    assert any(shape[0] == "rows" for shape in shapes)
    assert len(shapes) <= max_shape_count, shapes
