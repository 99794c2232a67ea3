"""The recipe on 128 experts, on a v5p-128. It has been lowered for a TPU, but never run or tuned.

zen-cot run --config=zen_moe --workdir=gs://BUCKET/zen_moe --distributed
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("zen_7b")
    config.model = "Qwen/Qwen3-30B-A3B-Base"
    config.mesh.expert = 8
    return config
