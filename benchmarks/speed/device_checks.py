"""The parts of accelerator_check.py that use the devices. Each runs in a process of its own."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import utilisation
from jax.flatten_util import ravel_pytree

from zen_cot import packing, sharding
from zen_cot.inference import sampler, scoring
from zen_cot.models import networks, saving
from zen_cot.models.config import DecoderConfig
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.runtime.devices import describe_local_device
from zen_cot.stages import budget, objectives
from zen_cot.tasks.synthetic import base_corpus
from zen_cot.training import update

# Of the relative error. bfloat16 has 8 significant bits, and a wrong mask errs by far more.
TOLERANCE = 0.05
# Dense bfloat16 FLOP/s from the makers' data sheets. The first name in `device_kind` applies.
_PEAK_FLOPS = {
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
    "A100": 312e12,
    "H100 80GB HBM3": 989e12,
    "H200": 989e12,
}
_KERNELS = {"tpu": ["splash"], "gpu": ["fused"], "cpu": ["splash", "fused"]}


Result = tuple[bool, str]  # Whether the check passed, and a description.


def choose_mesh_sizes() -> dict[str, int]:
    return {"data": 1, "fsdp": -1, "tensor": 2 - jax.device_count() % 2}


def save_small_model(directory: Path) -> dict[str, int]:
    """Returns the mesh to train it on."""
    saving.save_model(_make_small_model(), directory)
    return choose_mesh_sizes()


def check_mesh() -> Iterator[Result]:
    mesh, count = sharding.make_mesh(**choose_mesh_sizes()), jax.device_count()
    values = jax.device_put(np.arange(count), jax.NamedSharding(mesh, jax.P(sharding.AXES)))
    axes = " x ".join(f"{axis} {size}" for axis, size in mesh.shape.items())
    yield (
        int(values.sum()) == count * (count - 1) // 2,
        f"mesh: {count} x {jax.devices()[0].device_kind} as {axes}, with jax {jax.__version__}",
    )


def check_kernels() -> Iterator[Result]:
    """Compares gradients on packed rows with shared prompts, and decoding's log-probabilities."""
    device, rng = describe_local_device(), np.random.default_rng(0)
    is_old_gpu = device.platform == "gpu" and not device.has_fast_bfloat16  # cuDNN refuses it.
    prompts = [rng.integers(256, size=size).tolist() for size in (90, 1, 60)]
    segments = [
        packing.Segment(rng.integers(256, size=size).tolist(), {"weight": 1.0}, prompt_index)
        for size, prompt_index in [(100, 0), (40, 0), (5, 1), (70, 2), (9, 2)]
    ]
    with sharding.use_mesh(choose_mesh_sizes()):
        layout = packing.Layout(sharding.get_shard_count("batch"), 256, 256)
        batch = update.stack_microbatches(packing.pack_groups(prompts, segments, layout))

        def compute_gradient(model: networks.Model) -> jax.Array:
            gradients = update.Gradients(objectives.NextTokenObjective(model.network), model.params)
            return ravel_pytree(gradients(model.params, {}, batch)[0])[0]

        reference = _make_small_model().with_compute(dtype="float32", attention="plain")
        with jax.default_matmul_precision("highest"):
            expected_gradient = compute_gradient(reference)
        for kernel in ["plain", *([] if is_old_gpu else _KERNELS[device.platform])]:
            model = reference.with_compute(dtype="bfloat16", attention=kernel)
            name = f"{kernel} attention in bfloat16, gradient"
            yield _compare_arrays(name, compute_gradient(model), expected_gradient)

        model = reference.with_compute(dtype="bfloat16", attention="auto")
        completions = sampler.sample_completions(model, prompts, sampler.Sampling(16), rng)
        sampled = [packing.Segment(x.tokens, {}, index) for index, x in enumerate(completions)]
        with jax.default_matmul_precision("highest"):
            packs = packing.pack_groups(prompts, sampled, layout)
            expected = np.concatenate(scoring.compute_token_log_probs(reference, packs, 1.0))
        actual = np.concatenate([completion.log_probs for completion in completions])
        # Centred, since the mean would hide most of an error.
        mean, name = expected.mean(), "decoding in bfloat16, log-probability"
        yield _compare_arrays(name, actual - mean, expected - mean)


def check_speed() -> Iterator[Result]:
    """Measures one device, with random weights in Qwen3-1.7B's shape, or as much as fits."""
    device, config = describe_local_device(), MODEL_PRESETS["Qwen/Qwen3-1.7B-Base"]
    layout = packing.Layout(8, 1024)
    if device.platform == "cpu":
        layout = packing.Layout(2, 128)
        config = dataclasses.replace(config, layers=2, width=256, mlp_width=512, vocab_size=2048)
    model = networks.Model(networks.Policy(config), {}, base_corpus.make_tokenizer())
    model = model.with_compute(dtype="auto", attention="auto", logit_tokens=0)
    while model.config.layers > 1 and not _fits_memory(model.config, layout, device.memory_bytes):
        model = model.with_config(layers=model.config.layers // 2)
    model = networks.init_random_model(model.network, model.tokenizer, seed=0)
    config = model.config
    name = f"{budget.count_parameters(config) / 1e6:,.0f}M parameters in {config.compute.dtype}"

    seconds, byte_rate = utilisation.measure_decoding(model, layout.width // 4)
    row_count = utilisation.DECODE_BATCH_SIZE
    yield (
        True,
        f"decoding {name}: {row_count / seconds:,.0f} tokens/s in {row_count} rows, "
        f"{1e3 * seconds:.2f} ms a step, {byte_rate / 1e9:.1f} GB/s",
    )
    flops = utilisation.measure_training(model, layout)
    peak_flops, peak_name = _find_peak_flops(config.compute.dtype)
    yield (
        True,
        f"training {name}, {config.compute.attention} attention: {flops / peak_flops:.1%} MFU "
        f"({flops / 1e12:.3g} of {peak_flops / 1e12:.3g} TFLOP/s, {peak_name})",
    )


def _make_small_model() -> networks.Model:
    """Its heads have the size that selects an accelerator's attention kernel."""
    width = 48 if describe_local_device().platform == "cpu" else 384  # Divisible by 3 and by 8.
    config = DecoderConfig(
        base_corpus.VOCAB_SIZE, width, layers=2, heads=4, kv_heads=2, head_dim=128, mlp_width=width
    )
    return networks.init_random_model(networks.Policy(config), base_corpus.make_tokenizer(), seed=0)


def _compare_arrays(name: str, actual: Any, expected: Any) -> Result:
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    return bool(error < TOLERANCE), f"{name}: {error:.2%} from plain float32"


def _fits_memory(config: DecoderConfig, layout: packing.Layout, memory_bytes: int) -> bool:
    usage = budget.estimate_resident_bytes(config, "adamw")
    usage += budget.estimate_update_bytes(config, layout, shares_prompts=False)
    return not memory_bytes or usage.total() < 0.8 * memory_bytes


def _find_peak_flops(dtype: str) -> tuple[float, str]:
    for name, flops in _PEAK_FLOPS.items():
        if name in jax.devices()[0].device_kind:
            return flops, "the data sheet's"
    size = 2048 if describe_local_device().platform == "cpu" else 8192
    matrix = jnp.ones((size, size), dtype)
    return 2 * size**3 / utilisation.measure_seconds(lambda: matrix @ matrix), "a large matmul's"
