"""Shard indexes, PEFT adapters, tensors that cannot be loaded, and training checkpoints."""

import json
import shutil
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from fake_hub import serve_hub, use_hub
from helpers import flatten_arrays, make_tiny_model
from orbax.checkpoint import v1 as ocp
from safetensors.numpy import load_file, save_file

import zen_cot
from zen_cot import InputError
from zen_cot.models import checkpoint_weights, saving

QUERY = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def directory(base_model_directory, tmp_path):
    return shutil.copytree(base_model_directory, tmp_path / "model")


@pytest.fixture
def tensors(base_model_directory):
    return load_file(base_model_directory / "model.safetensors")


def load_weights(source):
    return flatten_arrays(zen_cot.load_policy(source).params)


def write_shards(directory, tensors, prefix):
    weight_map = {name: f"{prefix}-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({k: x for k, x in tensors.items() if weight_map[k] == shard}, directory / shard)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_adapter(directory, **settings):
    """Writes a rank-4 adapter for one matrix, and returns its unscaled update."""
    rng = np.random.default_rng(0)
    factor_a, factor_b = (rng.standard_normal(x, np.float32) for x in [(4, 16), (32, 4)])
    prefix = f"base_model.model.{QUERY}"
    factors = {f"{prefix}.lora_A.weight": factor_a, f"{prefix}.lora_B.weight": factor_b}
    directory.mkdir(exist_ok=True)
    save_file(factors, directory / "adapter_model.safetensors")
    defaults = {"peft_type": "LORA", "r": 4, "lora_alpha": 2, "bias": "none", "use_dora": False}
    (directory / "adapter_config.json").write_text(json.dumps(defaults | settings))
    return factor_b @ factor_a


def write_training_checkpoint(workdir, stage, params, settings):
    """Writes the files that loading reads. `settings` are added to those of format 1."""
    checkpoint = workdir / stage / "checkpoints/1"
    ocp.save(checkpoint, {"state": {"policy": {"params": params}}})
    defaults = {"model": "embedded:policy", "--model": None, "prompt_template": ""}
    defaults |= {f"{stage}.steps": 1, f"{stage}.lora_rank": 0, f"{stage}.lora_alpha": 1}
    (workdir / stage / "settings.json").write_text(json.dumps(defaults | settings))
    return checkpoint


@pytest.mark.parametrize("prefix", ["model", "pytorch_model"])
def test_index_selects_the_shards(base_model_directory, directory, tensors, prefix):
    (directory / "model.safetensors").unlink()
    write_shards(directory, {name: -x for name, x in tensors.items()}, "model-stale")
    write_shards(directory, tensors, prefix)
    np.testing.assert_array_equal(load_weights(directory), load_weights(base_model_directory))
    (directory / f"{prefix}-1.safetensors").unlink()
    with pytest.raises(InputError, match=f"{prefix}-1.safetensors is missing"):
        zen_cot.load_policy(directory)


def test_single_file_precedes_the_index_unless_the_config_names_it(
    base_model_directory, directory, tensors
):
    write_shards(directory, {name: -x for name, x in tensors.items()}, "model")
    np.testing.assert_array_equal(load_weights(directory), load_weights(base_model_directory))
    settings = json.loads((directory / "config.json").read_text())
    settings["transformers_weights"] = "model.safetensors.index.json"
    (directory / "config.json").write_text(json.dumps(settings))
    np.testing.assert_array_equal(load_weights(directory), -load_weights(base_model_directory))


@pytest.mark.parametrize("shard", ["../model.safetensors", "/model.safetensors", "model.bin", 7])
def test_index_cannot_name_other_files(directory, shard):
    (directory / "model.safetensors").unlink()
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"a": shard}})
    )
    with pytest.raises(InputError, match="not a safetensors file in the model directory"):
        zen_cot.load_policy(directory)


def test_hub_download_follows_the_index(directory, tensors, tmp_path, monkeypatch):
    (directory / "model.safetensors").rename(directory / "model-stale.safetensors")
    write_shards(directory, tensors, "pytorch_model")
    write_adapter(directory / "lora_adapter")
    with serve_hub(directory) as server:
        use_hub(monkeypatch, server, tmp_path / "cache")
        np.testing.assert_array_equal(load_weights("mock/sharded"), load_weights(directory))
    cached_names = {file.name for file in (tmp_path / "cache").rglob("*model-*.safetensors")}
    assert cached_names == {"pytorch_model-0.safetensors", "pytorch_model-1.safetensors"}


@pytest.mark.parametrize(
    ("edit_bytes", "cause"),
    [
        (lambda data: b"", "is truncated"),
        (lambda data: data[:50], "is truncated"),
        (lambda data: data[:-1], "is truncated"),
        (lambda data: b"version https://git-lfs.example/spec/v1", "is not a safetensors file"),
        (lambda data: data.replace(b'"shape"', b'"SHAPE"'), "has an invalid header"),
        (lambda data: data.replace(b"{", b"[", 1), "has an invalid header"),
        (lambda data: data.replace(b'"F32"', b'"F16"'), "has data_offsets that do not match"),
    ],
)
def test_damaged_weight_file_is_named_in_one_line(directory, edit_bytes, cause):
    file = directory / "model.safetensors"
    file.write_bytes(edit_bytes(file.read_bytes()))
    with pytest.raises(InputError, match=rf"\A.*model.safetensors {cause}.*\Z"):
        zen_cot.load_policy(directory)


def test_tensor_stored_under_two_names_is_rejected(directory, tensors):
    tensors["norm.weight"] = -tensors["model.norm.weight"]
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(InputError, match=r"model\.norm\.weight is stored under two names"):
        zen_cot.load_policy(directory)


@pytest.mark.parametrize(
    ("subdirectory", "use_rslora", "scale"), [("", False, 0.5), ("lora_adapter", True, 1.0)]
)
def test_lora_adapter_is_merged(
    base_model_directory, directory, tensors, tmp_path, subdirectory, use_rslora, scale
):
    update = write_adapter(directory / subdirectory, use_rslora=use_rslora)
    merged = shutil.copytree(base_model_directory, tmp_path / "merged")
    tensors[f"{QUERY}.weight"] += scale * update
    save_file(tensors, merged / "model.safetensors")
    np.testing.assert_allclose(load_weights(directory), load_weights(merged), atol=1e-6)


@pytest.mark.parametrize(
    "setting",
    [
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"alpha_pattern": {"q_proj": 4}},
        {"init_lora_weights": "pissa"},
        {"lora_alpha": 0},
        {"r": 8},
        {"future_variant": True},
    ],
    ids=str,
)
def test_unsupported_adapter_setting_is_named(directory, setting):
    write_adapter(directory, **setting)
    with pytest.raises(InputError, match=f" {next(iter(setting))}="):
        zen_cot.load_policy(directory)


def test_adapter_without_base_model_or_safetensors_is_rejected(directory, tmp_path):
    write_adapter(tmp_path / "adapter", base_model_name_or_path="organization/base")
    with pytest.raises(InputError, match=r"no base model.*organization/base"):
        zen_cot.load_policy(tmp_path / "adapter")
    write_adapter(directory)
    (directory / "adapter_model.safetensors").rename(directory / "adapter_model.bin")
    with pytest.raises(InputError, match="pickled weights are never read"):
        zen_cot.load_policy(directory)


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2, np.int8])
def test_quantized_tensor_is_named(directory, tensors, dtype):
    tensors[f"{QUERY}.weight"] = tensors[f"{QUERY}.weight"].astype(dtype)
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(InputError, match=f"{QUERY}.weight .* quantized"):
        zen_cot.load_policy(directory)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_non_finite_tensor_is_named(directory, tensors, dtype):
    weight = tensors[f"{QUERY}.weight"] = tensors[f"{QUERY}.weight"].astype(dtype)
    weight[0, :2] = jnp.finfo(dtype).min, jnp.finfo(dtype).max
    save_file(tensors, directory / "model.safetensors")
    assert np.isfinite(load_weights(directory)).all()
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        weight[3, 5] = value
        save_file(tensors, directory / "model.safetensors")
        with pytest.raises(InputError, match=f"{QUERY}.weight .* NaN or infinity"):
            zen_cot.load_policy(directory)


@pytest.mark.parametrize(
    ("stage", "settings", "start_directory"),
    [
        ("vcot", {"--model": "../start"}, "start"),
        ("scratchpad", {"--model": "../start"}, "start"),
        ("scratchpad", {"model": "../start"}, "start"),
        ("vcot", {}, "runs/a/scratchpad/model"),
        ("vcot", {"--model": "../start", "start_model": "../prior/model"}, "runs/a/prior/model"),
    ],
    ids=str,
)
def test_relative_start_model_is_resolved(
    base_model_directory, tmp_path, monkeypatch, stage, settings, start_directory
):
    """`start_model` is relative to the stage, and a typed path to the current directory."""
    shutil.copytree(base_model_directory, tmp_path / start_directory)
    (tmp_path / "current").mkdir()
    monkeypatch.chdir(tmp_path / "current")
    params = make_tiny_model(seed=1).params
    checkpoint = write_training_checkpoint(tmp_path / "runs/a", stage, params, settings)
    assert (tmp_path / start_directory).samefile(checkpoint_weights.find_start_model(checkpoint))
    np.testing.assert_array_equal(load_weights(checkpoint), flatten_arrays(params))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"task_name": "Countdown", "chain_format": "scratchpad"}, ("Countdown", "scratchpad")),
        ({"task_name": ""}, ("", "free_form")),
        ({}, ("synthetic", "free_form")),
    ],
    ids=str,
)
def test_checkpoint_overrides_task_name_and_chain_format_if_stored(tmp_path, settings, expected):
    start_model = replace(make_tiny_model(), task_name="synthetic", chain_format="free_form")
    saving.save_model(start_model, tmp_path / "scratchpad/model")
    checkpoint = write_training_checkpoint(tmp_path, "vcot", start_model.params, settings)
    policy = zen_cot.load_policy(checkpoint)
    assert (policy.task_name, policy.chain_format) == expected
