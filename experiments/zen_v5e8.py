"""The recipe at 1.7B, on one v5e-8. It has been lowered for a TPU, but never run or tuned.

zen-cot run --config=zen_v5e8 --workdir=gs://BUCKET/zen_v5e8
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("zen_7b")
    config.model = "Qwen/Qwen3-1.7B-Base"
    config.scratchpad.update(steps=220, problems=64)
    config.prm.update(steps=2000, corpus_problems=32)
    config.vcot.problems = 16
    config.evaluation.batch_size = 128
    return config
