"""The table of model families: everything that differs between the values of `model_type`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from zen_cot.errors import InputError

Settings = Mapping[str, Any]  # The contents of config.json.


class Family(NamedTuple):
    architecture: str
    # What `transformers` uses for keys missing from config.json, where `DecoderConfig` differs.
    defaults: Mapping[str, Any] = {}
    # The config.json keys of the `DecoderConfig` fields that not every family has.
    json_keys: Mapping[str, str] = {}
    # Keys that change this family's logits, with the one value of each that is implemented.
    supported_values: Mapping[str, Any] = {"hidden_act": "silu"}

    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
    qkv_bias: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0  # RMSNorm multiplies by `norm_offset + weight`.
    has_output_norms: bool = False  # On the outputs of attention and the MLP.
    scales_embeddings: bool = False  # By the square root of the width.

    # Whether the layer at an index has a sliding window. None if the family has no windows.
    is_sliding_layer: Callable[[Settings, int], bool] | None = None
    reads_layer_types: bool = True  # If config.json has them, they override `is_sliding_layer`.
    window_flag: str = ""  # A key that must be true for `sliding_window` to apply.
    has_local_rope: bool = False  # Sliding layers have their own RoPE base, without scaling.

    tokenizer_class: str = ""  # For a checkpoint that declares none.
    ignores_declared_tokenizer: bool = False


_QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN = Family(
    "",
    defaults=_QWEN_DEFAULTS,
    is_sliding_layer=lambda settings, index: index >= settings["max_window_layers"],
    window_flag="use_sliding_window",
    tokenizer_class="Qwen2Tokenizer",
)
_GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA_JSON_KEYS = {
    "query_scalar": "query_pre_attn_scalar",
    "logit_softcap": "final_logit_softcapping",
}
_GEMMA = Family(
    "",
    supported_values={
        "hidden_activation": "gelu_pytorch_tanh",
        "use_bidirectional_attention": False,
    },
    activation=jax.nn.gelu,
    norm_offset=1.0,
    has_output_norms=True,
    scales_embeddings=True,
    tokenizer_class="GemmaTokenizer",
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family(
        "MistralForCausalLM",
        defaults={
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
        is_sliding_layer=lambda settings, index: True,
        ignores_declared_tokenizer=True,
    ),
    "qwen2": _QWEN._replace(
        architecture="Qwen2ForCausalLM", qkv_bias=True, ignores_declared_tokenizer=True
    ),
    "qwen3": _QWEN._replace(
        architecture="Qwen3ForCausalLM", defaults=_QWEN_DEFAULTS | {"head_dim": 128}, qk_norm=True
    ),
    "qwen3_moe": _QWEN._replace(
        architecture="Qwen3MoeForCausalLM",
        defaults=_QWEN_DEFAULTS | {"num_key_value_heads": 4},
        json_keys={
            "mlp_width": "moe_intermediate_size",
            "experts": "num_experts",
            "experts_per_token": "num_experts_per_tok",
            "normalize_routing": "norm_topk_prob",
            "balance_weight": "router_aux_loss_coef",
        },
        qk_norm=True,
        is_sliding_layer=lambda settings, index: True,
        reads_layer_types=False,
    ),
    "gemma2": _GEMMA._replace(
        architecture="Gemma2ForCausalLM",
        defaults={
            **_GEMMA_DEFAULTS,
            "vocab_size": 256_000,
            "max_position_embeddings": 8192,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        json_keys=_GEMMA_JSON_KEYS | {"attention_softcap": "attn_logit_softcapping"},
        is_sliding_layer=lambda settings, index: index % 2 == 0,
    ),
    "gemma3_text": _GEMMA._replace(
        architecture="Gemma3ForCausalLM",
        defaults={
            **_GEMMA_DEFAULTS,
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": 6,
        },
        json_keys=_GEMMA_JSON_KEYS,
        qk_norm=True,
        is_sliding_layer=lambda settings, i: (i + 1) % settings["sliding_window_pattern"] > 0,
        has_local_rope=True,
    ),
}
# By a multimodal `model_type`: the settings that override those of its `text_config`.
_MULTIMODAL_OVERRIDES = {"gemma3": {"model_type": "gemma3_text", "final_logit_softcapping": None}}


def get_family(model_type: str) -> Family:
    if model_type not in FAMILIES:
        supported_types = ", ".join([*FAMILIES, *_MULTIMODAL_OVERRIDES])
        raise InputError(f"model_type={model_type!r} is not one of {supported_types}")
    return FAMILIES[model_type]


def resolve_text_settings(settings: Settings) -> dict[str, Any]:
    """Returns the settings of the checkpoint's text decoder, with its family's defaults."""
    if overrides := _MULTIMODAL_OVERRIDES.get(str(settings.get("model_type"))):
        if not isinstance(text_settings := settings.get("text_config") or {}, dict):
            raise InputError(f"text_config={text_settings!r} must be a JSON object")
        outer_settings = {key: value for key, value in settings.items() if value is not None}
        settings = text_settings | outer_settings | overrides
    return {**get_family(str(settings.get("model_type"))).defaults, **settings}
