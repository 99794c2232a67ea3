"""Sliding windows, Gemma and RoPE scaling against `transformers`, on small random checkpoints."""

import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers import TOKENIZER, flatten_arrays, make_tiny_model

import zen_cot
from zen_cot import InputError, packing, sharding
from zen_cot.inference import kv_cache, sampler, scoring
from zen_cot.kernels.softcap import apply_softcap
from zen_cot.labelling import local_judge
from zen_cot.models import fingerprints, lora, networks, rope, saving
from zen_cot.models.compute import resolve_compute
from zen_cot.models.config import from_hugging_face, to_hugging_face
from zen_cot.models.hugging_face import hf_weights
from zen_cot.models.model_presets import MODEL_PRESETS
from zen_cot.runtime.devices import Device
from zen_cot.stages import budget
from zen_cot.stages.objectives import NextTokenObjective
from zen_cot.training import update

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 512}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "eos_token_id": 1}
WINDOW = {"sliding_window": 7}
GEMMA = WINDOW | {"query_pre_attn_scalar": 9}
GEMMA3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 50.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
SETTINGS = {
    "mistral": WINDOW,
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1, "rope_scaling": YARN},
    "qwen3_moe": WINDOW | EXPERTS | {"use_sliding_window": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 16}
VISION |= {"num_attention_heads": 1}
RNG = np.random.default_rng(0)
TOKENS = RNG.integers(512, size=40).tolist()
PROMPTS = [RNG.integers(400, size=size).tolist() for size in (12, 1, 4)]


def load_reference(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager")


@pytest.fixture(scope="module")
def get_checkpoint(tmp_path_factory):
    """Returns a function from a `model_type` to a directory that `transformers` saved."""

    @functools.cache
    def write_checkpoint(model_type):
        settings = SHAPE | SETTINGS.get(model_type, GEMMA3)
        if model_type == "gemma3":
            settings = {"text_config": settings, "vision_config": VISION, "mm_tokens_per_image": 1}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
        model = transformers.AutoModelForCausalLM.from_config(config)
        for name, weight in model.named_parameters():
            torch.nn.init.normal_(weight, float("norm" in name and "gemma" not in model_type), 0.2)
        model.save_pretrained(directory := tmp_path_factory.mktemp(model_type))
        (directory / "tokenizer.json").write_text(TOKENIZER.definition)
        (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
        return directory

    return write_checkpoint


def compute_logits(model, tokens):
    (pack,) = packing.pack_sequences([packing.Segment(tokens)], packing.Layout(1, len(tokens)))

    def apply_head(network):
        hidden = network.compute_hidden_states(pack.microbatches[0], None).hidden_BTD[0]
        logits = hidden @ network.decoder.get_unembedding().T
        return apply_softcap(logits, network.config.logit_softcap)

    return jax.jit(functools.partial(model.network.run, method=apply_head))(model.params)


def compute_reference_logits(reference, tokens):
    return reference(torch.tensor([tokens])).logits[0]


def compute_reference_log_probs(reference, context, completion, temperature):
    logits = compute_reference_logits(reference, context + completion)[len(context) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


@pytest.mark.parametrize("model_type", [*SETTINGS, "gemma3"])
def test_logits_and_export_equal_the_reference_past_the_window(
    get_checkpoint, tmp_path, model_type
):
    directory = get_checkpoint(model_type)
    expected = compute_reference_logits(load_reference(directory), TOKENS).detach().numpy()
    model = zen_cot.load_policy(directory)
    assert model.config.sliding_layers and model.config.sliding_window < len(TOKENS) / 4
    error = np.abs(compute_logits(model, TOKENS) - expected).max()
    print(f"largest logit error {error:.1e}")
    assert error < 1e-4

    exported = load_reference(zen_cot.export(model, tmp_path))
    assert type(exported).__name__ == model.config.traits.architecture
    np.testing.assert_array_equal(compute_reference_logits(exported, TOKENS).detach(), expected)
    assert zen_cot.load_policy(tmp_path).config == model.config


def test_multimodal_tensor_prefixes_are_equivalent(get_checkpoint):
    directory = get_checkpoint("gemma3")
    model = zen_cot.load_policy(directory)
    tensors = safetensors.numpy.load_file(directory / "model.safetensors")
    assert "language_model.model.norm.weight" in tensors
    renamed = [("model." + name.replace("model.model", "model"), x) for name, x in tensors.items()]
    decoder = hf_weights.decoder_from_tensors(model.config, renamed)
    np.testing.assert_array_equal(flatten_arrays(decoder), flatten_arrays(model.params))


@pytest.mark.parametrize(
    ("model_type", "mesh", "inline"),
    [("gemma2", {"data": 1, "fsdp": 2, "tensor": 2}, False), ("gemma3_text", {}, True)],
)
def test_gradients_equal_the_reference_with_shared_prompts_and_forks(
    get_checkpoint, model_type, mesh, inline
):
    segments = [
        packing.Segment(TOKENS[start:stop], {"weight": weight}, prompt, after, fork)
        for start, stop, weight, prompt, after, fork in [
            (0, 12, 1.0, 0, None, None),
            (12, 20, -0.5, 0, 3, None),
            (20, 30, 0.3, 1, None, None),
            (30, 40, 2.0, 0, None, (0, 3)),
        ]
    ]
    reference, expected_loss = load_reference(get_checkpoint(model_type)), 0
    for segment in segments:
        context = PROMPTS[segment.prompt][: segment.after] + TOKENS[: 3 if segment.fork else 0]
        log_probs = compute_reference_log_probs(reference, context, segment.tokens, 0.7)
        expected_loss -= segment.fields["weight"] * log_probs.sum()
    expected_loss.backward()

    packs = packing.pack_groups(PROMPTS[:2], segments, packing.Layout(2, 48, 16), True, inline)
    assert (packs[0].prompts is None) == inline
    with sharding.use_mesh(mesh):
        model = zen_cot.load_policy(get_checkpoint(model_type))
        compute_gradients = update.Gradients(NextTokenObjective(model.network, 0.7), model.params)
        grads, metrics = compute_gradients(model.params, {}, update.stack_microbatches(packs))
    assert sum(float(x["loss"]) for x in metrics) == pytest.approx(expected_loss.item(), rel=1e-5)
    grads = jax.device_put(jax.device_get(grads["decoder"]))
    for name, actual in hf_weights.decoder_to_tensors(model.config, grads):
        expected = reference.get_parameter(name).grad.numpy()
        if "embed_tokens" in name:  # PyTorch gives the padding token's input embedding no gradient.
            actual, expected = actual[1:], expected[1:]
        np.testing.assert_allclose(
            actual, expected, atol=1e-4 * np.abs(expected).max(), err_msg=name
        )


@pytest.mark.parametrize(
    ("model_type", "mesh"), [("gemma2", {}), ("gemma3_text", {"data": 1, "fsdp": 2})]
)
def test_cached_decoding_equals_the_uncached_reference(
    get_checkpoint, monkeypatch, model_type, mesh
):
    """The window passes over the shared prefix, the prompt and the first block of the cache."""
    monkeypatch.setattr(kv_cache, "CPU_BLOCK_SIZE", 8)
    monkeypatch.setattr(sampler, "MAX_HALVINGS", 0)
    prefix, sampling = (
        sampler.SharedPrefix(TOKENS[:9], [9, 9, 2], 10),
        sampler.Sampling(20, 0.7, 2, 12),
    )
    with sharding.use_mesh(mesh):
        model, rng = zen_cot.load_policy(get_checkpoint(model_type)), np.random.default_rng(0)
        completions = sampler.sample_completions(model, PROMPTS, sampling, rng, 0, prefix)
    assert max(len(x.tokens) for x in completions) == 20
    reference = load_reference(get_checkpoint(model_type))
    for index, completion in enumerate(completions):
        context = TOKENS[: prefix.lengths[index // 2]] + PROMPTS[index // 2]
        expected = compute_reference_log_probs(reference, context, completion.tokens, 0.7)
        np.testing.assert_allclose(completion.log_probs, expected.detach(), atol=1e-4)


def test_gemma_with_adapters_saves_and_judges_with_capped_logits(get_checkpoint, tmp_path):
    model = lora.add_adapters(zen_cot.load_policy(get_checkpoint("gemma2")), 2, 4.0, 0)
    for name in [name for name in model.params["decoder"] if name.endswith("_lora_b")]:
        shape = model.params["decoder"][name].shape
        model.params["decoder"][name] = jax.device_put(np.float32(RNG.normal(0, 0.2, shape)))
    saving.save_model(model, tmp_path)
    token_ids = np.array([5, 6, 7])
    packs = packing.pack_groups(
        PROMPTS[:1], [packing.Segment([5])], packing.Layout(1, 16), inline=True
    )
    (actual,) = scoring.start_forward(model, packs, local_judge._compute_probabilities, token_ids)()
    expected = compute_reference_logits(load_reference(tmp_path), PROMPTS[0])[-1].softmax(-1)
    np.testing.assert_allclose(actual[-1], expected[token_ids].detach(), rtol=1e-4)


@pytest.mark.parametrize(
    "parameters",
    [
        YARN,
        {"type": "yarn", "factor": 2.0},
        YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False},
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 1.5, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_yarn_frequencies_equal_the_reference(parameters):
    settings = SHAPE | {"head_dim": 128, "rope_theta": 1e6, "max_position_embeddings": 512}
    config = from_hugging_face(settings | {"model_type": "qwen3", "rope_scaling": parameters})
    reference = transformers.Qwen3Config(**settings, rope_scaling=dict(parameters))
    expected, attention_factor = transformers.ROPE_INIT_FUNCTIONS["yarn"](reference)
    actual = rope.compute_frequencies(128, config.rope_theta, config.rope_scaling)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert config.rope_scaling.attention_factor == pytest.approx(attention_factor)
    assert config.max_positions == 1024


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "mistral"},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"] * 15},
        {"model_type": "qwen2", "sliding_window": 131_072},
        {"model_type": "qwen3", "use_sliding_window": True},
        {"model_type": "gemma2"},
        {"model_type": "gemma3_text", "sliding_window_pattern": 4},
        {"model_type": "gemma3", "text_config": {"rope_scaling": GEMMA3["rope_scaling"]}},
    ],
    ids=str,
)
def test_omitted_settings_have_the_reference_defaults(tmp_path, settings):
    if "gemma" not in settings["model_type"]:
        settings = SHAPE | {"num_hidden_layers": 30} | settings
    (tmp_path / "config.json").write_text(json.dumps(settings))
    explicit = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config().to_dict()
    config = from_hugging_face(settings)
    assert config == from_hugging_face(explicit | {"model_type": config.family})
    for saved in (config, networks.truncate_config(config)):
        assert from_hugging_face(to_hugging_face(saved)) == saved


@pytest.mark.parametrize(
    ("name", "published_count"),
    [
        ("mistralai/Mistral-7B-v0.1", 7_241_732_096),
        ("google/gemma-2-9b", 9_241_705_984),
        ("google/gemma-3-12b-pt", 11_766_034_176),  # Without the vision tower.
    ],
)
def test_preset_has_the_published_parameter_count(name, published_count):
    assert budget.count_parameters(MODEL_PRESETS[name]) == published_count


def test_flops_count_no_keys_outside_the_window():
    config = MODEL_PRESETS["google/gemma-2-9b"]
    flops = [budget.estimate_forward_flops(config, context) for context in (4095, 4096, 4097)]
    assert np.diff(flops).tolist() == [4 * layer_count * 16 * 256 for layer_count in (42, 21)]


def test_capped_attention_does_not_use_cudnn():
    config = dataclasses.replace(MODEL_PRESETS["google/gemma-2-9b"], head_dim=128)
    device = Device("gpu", 60 << 30, True)
    assert resolve_compute({"dtype": "auto", "attention": "auto"}, config, device)[1] == "plain"
    with pytest.raises(InputError, match="attn_logit_softcapping"):
        dataclasses.replace(config, compute=config.compute._replace(attention="fused"))


def test_fingerprint_is_stable_and_covers_the_window():
    model = make_tiny_model(rope_scaling=rope.Llama3Rope(8.0, 1.0, 4.0, 128))
    assert fingerprints.fingerprint_model(model) == "35041039985a"  # As computed for format 1.
    windowed = model.with_config(sliding_window=4, sliding_layers=(0,))
    assert fingerprints.fingerprint_model(windowed) != fingerprints.fingerprint_model(model)
