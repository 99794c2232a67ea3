"""The shapes of public checkpoints, for `plan` offline or without access to a gated model."""

from typing import Any

from zen_cot.models.config import DecoderConfig, from_hugging_face

_QWEN2 = {"family": "qwen2", "vocab_size": 152_064, "head_dim": 128, "max_positions": 131_072}
_QWEN3 = {"family": "qwen3", "vocab_size": 151_936, "head_dim": 128, "max_positions": 32_768}
_EXPERTS = {"family": "qwen3_moe", "experts": 128, "experts_per_token": 8}


def _make_config(
    width: int, layers: int, heads: int, kv_heads: int, mlp_width: int, **fields: Any
) -> DecoderConfig:
    return DecoderConfig(
        width=width, layers=layers, heads=heads, kv_heads=kv_heads, mlp_width=mlp_width, **fields
    )


def _apply_family_defaults(
    model_type: str, width: int, layers: int, heads: int, mlp_width: int, **settings: Any
) -> DecoderConfig:
    """Returns the config with 8 key heads, and its family's windows and soft caps."""
    settings |= {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": mlp_width}
    settings |= {"num_attention_heads": heads, "num_key_value_heads": 8}
    return from_hugging_face({"model_type": model_type, **settings})


MODEL_PRESETS = {
    "Qwen/Qwen2.5-7B": _make_config(3584, 28, 28, 4, 18_944, **_QWEN2),
    "Qwen/Qwen2.5-Math-PRM-7B": _make_config(
        3584, 28, 28, 4, 18_944, **_QWEN2 | {"max_positions": 4096}
    ),
    "Qwen/Qwen2.5-32B": _make_config(5120, 64, 40, 8, 27_648, **_QWEN2),
    "Qwen/Qwen2.5-72B": _make_config(8192, 80, 64, 8, 29_568, **_QWEN2),
    "Qwen/Qwen3-1.7B-Base": _make_config(2048, 28, 16, 8, 6144, **_QWEN3, tied_embeddings=True),
    "Qwen/Qwen3-30B-A3B-Base": _make_config(2048, 48, 32, 4, 768, **_QWEN3 | _EXPERTS),
    "mistralai/Mistral-7B-v0.1": _apply_family_defaults(
        "mistral", 4096, 32, 32, 14_336, vocab_size=32_000, max_position_embeddings=32_768
    ),
    "google/gemma-2-9b": _apply_family_defaults("gemma2", 3584, 42, 16, 14_336),
    "google/gemma-3-12b-pt": _apply_family_defaults(
        "gemma3_text", 3840, 48, 16, 15_360, sliding_window=1024
    ),
}
