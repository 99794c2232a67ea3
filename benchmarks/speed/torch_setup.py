"""Loading and timing for the peers that run on PyTorch."""

import time
from importlib import metadata
from typing import Any

import torch
import transformers
from peer_protocol import Result, Work

ON_GPU = torch.cuda.is_available()
ATTENTION = "sdpa"
# The dynamic cache is copied at every token, which is slow on a CPU.
CACHE_IMPLEMENTATION = "dynamic" if ON_GPU else "static"


def load_model(work: Work, model_class: Any = transformers.AutoModelForCausalLM) -> tuple[Any, Any]:
    """Returns the model, warmed up on a few tokens, and its tokenizer."""
    transformers.set_seed(work["seed"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = model_class.from_pretrained(
        work["model"], dtype=getattr(torch, work["dtype"]), attn_implementation=ATTENTION
    ).to("cuda" if ON_GPU else "cpu")
    model(torch.arange(8, device=model.device)[None]).logits.sum().backward()
    model.zero_grad()
    return model, tokenizer


def read_clock() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def build_result(library: str, units: int, seconds: float, **settings: Any) -> Result:
    return {
        "version": ", ".join(
            f"{name} {metadata.version(name)}"
            for name in dict.fromkeys([library, "transformers", "torch"])
        ),
        "units": units,
        "seconds": seconds,
        "compile_seconds": 0.0,
        "settings": {"attention": ATTENTION, "device": "gpu" if ON_GPU else "cpu", **settings},
    }
