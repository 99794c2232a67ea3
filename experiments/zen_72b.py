"""The paper's recipe at 72B, on a v5p-256. It has been lowered for a TPU, but never run or tuned.

zen-cot run --config=zen_72b --workdir=gs://BUCKET/zen_72b --distributed
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("zen_7b")
    config.model = "Qwen/Qwen2.5-72B"
    config.mesh.tensor = 8
    return config
