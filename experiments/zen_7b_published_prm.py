"""`zen_7b` with Qwen2.5-Math-PRM-7B as the reward, on a v5p-32. It has only been lowered.

zen-cot run --config=zen_7b_published_prm --workdir=gs://BUCKET/published_prm --distributed
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("zen_7b")
    config.prm.update(model="Qwen/Qwen2.5-Math-PRM-7B", steps=0)
    config.vcot.baseline = "none"  # A value network would be a third model of 7B parameters.
    return config
