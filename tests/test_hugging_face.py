"""Logits and files against `transformers`. Needs the `reference` extra, which CI installs."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import TOKENIZER, flatten_arrays, make_tiny_model, run_cli

import zen_cot
from zen_cot import packing
from zen_cot.models import networks, saving
from zen_cot.text.tokens import Tokenizer

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
TINY_EXPERTS = {"family": "qwen3_moe", "experts": 3, "experts_per_token": 2}


def compute_actual_logits(model, tokens):
    (pack,) = packing.pack_sequences([packing.Segment(tokens)], packing.Layout(1, len(tokens)))

    def compute_logits(network, batch):
        return (
            network.compute_hidden_states(batch, None)[0][0] @ network.decoder.get_unembedding().T
        )

    def run_network(params):
        return model.network.run(params, pack.microbatches[0], method=compute_logits)

    return jax.jit(run_network)(model.params)


def compute_reference_logits(directory, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def test_smollm2_logits_equal_the_reference(smollm2):
    model = zen_cot.load_policy(smollm2)
    text = (
        "Weng earns $12 an hour. She worked for 50 minutes, so she earned 12 * 50 / 60 = $10.\n" * 6
    )
    tokens = model.tokenizer.encode(text)
    assert tokens == transformers.AutoTokenizer.from_pretrained(smollm2)(text).input_ids
    error = np.abs(
        compute_actual_logits(model, tokens) - compute_reference_logits(smollm2, tokens)
    ).max()
    print(f"largest logit error {error:.1e}")
    assert error < 1e-3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("llama", {"head_dim": 32, "rope_parameters": LLAMA3_ROPE}),
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
        ("qwen3_moe", EXPERTS),
    ],
)
def test_random_checkpoint_loads_and_saves_with_equal_logits(
    tmp_path, monkeypatch, family, settings
):
    monkeypatch.setattr(saving, "FILE_BYTES", 100_000)
    torch.manual_seed(0)
    shape = {"hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 512}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **shape, **heads, **settings)
    reference = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in reference.named_parameters():
        torch.nn.init.normal_(weight, float("norm" in name), 0.2)
    reference.save_pretrained(tmp_path / "reference", max_shard_size="100KB")
    (tmp_path / "reference/tokenizer.json").write_text(TOKENIZER.definition)
    assert "rope_theta" not in json.loads((tmp_path / "reference/config.json").read_text())

    tokens = np.random.default_rng(0).integers(512, size=700).tolist()
    expected = compute_reference_logits(tmp_path / "reference", tokens)
    model = zen_cot.load_policy(tmp_path / "reference")
    error = np.abs(compute_actual_logits(model, tokens) - expected).max()
    print(f"largest logit error {error:.1e}")
    assert error < 1e-3

    saving.save_model(model, tmp_path / "saved")
    np.testing.assert_array_equal(compute_reference_logits(tmp_path / "saved", tokens), expected)
    assert zen_cot.load_policy(tmp_path / "saved").config == model.config


def tie_config(tensors, settings):
    settings["tie_word_embeddings"] = True


def store_tied_matrix_as_head(tensors, settings):
    settings["tie_word_embeddings"] = True
    del tensors["model.embed_tokens.weight"]


def store_tied_matrix_twice(tensors, settings):
    settings["tie_word_embeddings"] = True
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()


def remove_model_prefix(tensors, settings):
    settings["tie_word_embeddings"] = True
    del tensors["lm_head.weight"]
    for name in list(tensors):
        tensors[name.removeprefix("model.")] = tensors.pop(name)


def fuse_experts(tensors, settings):
    for layer in range(settings["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{index}.{name}_proj.weight") for index in range(3)])
            for name in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], 1)
        tensors[f"{prefix}.down_proj"] = down


def omit_family_defaults(tensors, settings):
    del settings["max_position_embeddings"], settings["num_key_value_heads"]


@pytest.mark.parametrize(
    ("edit_checkpoint", "shape", "is_tied"),
    [
        (tie_config, {}, False),
        (store_tied_matrix_as_head, {}, True),
        (store_tied_matrix_twice, {}, True),
        (remove_model_prefix, {}, True),
        (fuse_experts, TINY_EXPERTS, False),
        (omit_family_defaults, TINY_EXPERTS | {"kv_heads": 4, "max_positions": 32768}, False),
    ],
)
def test_checkpoint_layouts_give_the_reference_logits(tmp_path, edit_checkpoint, shape, is_tied):
    original = make_tiny_model(**shape)
    saving.save_model(original, tmp_path)
    tensors = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    settings = json.loads((tmp_path / "config.json").read_text())
    edit_checkpoint(tensors, settings)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model, tokens = zen_cot.load_policy(tmp_path), list(range(20))
    assert model.config == replace(original.config, tied_embeddings=is_tied)
    np.testing.assert_allclose(
        compute_actual_logits(model, tokens), compute_reference_logits(tmp_path, tokens), atol=1e-4
    )


def test_export_gives_the_same_prompt_and_logits_in_transformers(tmp_path):
    policy = make_tiny_model(lora_rank=2, lora_scale=0.5, tied_embeddings=True, family="qwen2")
    tokenizer = Tokenizer(TOKENIZER.definition, TOKENIZER.end_ids, '{{ "é" }}\\ {problem}\n')
    policy, prm = replace(policy, tokenizer=tokenizer), make_tiny_model(networks.ProcessRewardModel)
    saving.save_model(policy, tmp_path / "run/vcot/model")
    saving.save_model(prm, tmp_path / "run/prm/model")
    directory = tmp_path / "out"
    flags = [f"--model={tmp_path}/run", f"--output={directory}"]
    assert run_cli("export", *flags).stdout == f"{directory}\n"
    assert "not empty" in run_cli("export", *flags).stderr

    problem = "Ava has 12 pens. How many pens does Ava have?"
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(directory).apply_chat_template(
        [{"role": "user", "content": problem}]
    )["input_ids"]
    assert tokens == tokenizer.encode_prompt(problem)
    np.testing.assert_allclose(
        compute_reference_logits(directory, tokens),
        compute_actual_logits(policy, tokens),
        atol=1e-4,
    )
    generation = transformers.GenerationConfig.from_pretrained(directory)
    assert generation.eos_token_id == list(tokenizer.end_ids)
    np.testing.assert_array_equal(
        flatten_arrays(zen_cot.load_prm(directory).params), flatten_arrays(prm.params)
    )
