"""The paper's recipe at 32B, on a v5p-128. It has been lowered for a TPU, but never run or tuned.

zen-cot run --config=zen_32b --workdir=gs://BUCKET/zen_32b --distributed
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("zen_7b")
    config.model = "Qwen/Qwen2.5-32B"
    config.mesh.tensor = 4
    return config
