"""Chooses the dtype, attention kernel and logit chunk that suit a model on a device."""

from collections.abc import Mapping
from typing import Any

from zen_cot.models.config import Compute, DecoderConfig
from zen_cot.runtime.devices import Device

_CPU_LOGIT_TOKENS, _MAX_LOGIT_TOKENS = 512, 2048
_LOGIT_MEMORY_FRACTION = 0.05


def resolve_dtype(dtype: str, device: Device) -> str:
    if dtype != "auto":
        return dtype
    return "bfloat16" if device.has_fast_bfloat16 else "float32"


def resolve_compute(settings: Mapping[str, Any], config: DecoderConfig, device: Device) -> Compute:
    """Returns `config.compute` with `settings` applied, and a value for each "auto" and 0."""
    compute = config.compute._replace(**settings)
    dtype = resolve_dtype(compute.dtype, device)
    attention = compute.attention
    if attention == "auto":
        attention = _choose_attention(config, dtype, device)
    logit_tokens = compute.logit_tokens or _choose_logit_tokens(config.vocab_size, device)
    return Compute(dtype, attention, compute.remat, logit_tokens)


def _choose_attention(config: DecoderConfig, dtype: str, device: Device) -> str:
    if device.platform == "tpu" and config.head_dim % 128 == 0:
        return "splash"
    has_cudnn_kernel = device.platform == "gpu" and device.has_fast_bfloat16
    suits_cudnn = config.head_dim in (64, 128) and not config.attention_softcap
    if has_cudnn_kernel and dtype == "bfloat16" and suits_cudnn:
        return "fused"
    return "plain"


def _choose_logit_tokens(vocab_size: int, device: Device) -> int:
    if device.platform == "cpu":
        return _CPU_LOGIT_TOKENS
    token_bytes = 8 * vocab_size  # Float32 logits and their gradient.
    token_count = int(_LOGIT_MEMORY_FRACTION * device.memory_bytes / token_bytes)
    return min(_MAX_LOGIT_TOKENS, max(128, token_count // 128 * 128))
