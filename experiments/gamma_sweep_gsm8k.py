"""The gamma sweep on GSM8K with a public model. It needs an accelerator, and is not tuned.

zen-cot sweep --config=gamma_sweep_gsm8k --workdir=runs/gamma_gsm8k
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config, optimizer
from zen_cot.experiments.gamma_sweep import points


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "Qwen/Qwen2.5-1.5B"
    config.max_new_tokens = 384
    config.scratchpad.update(steps=400, problems=32, rows=8, optimizer=optimizer("adamw", 1e-5, 20))
    config.prm.update(steps=2000, corpus_problems=16, policy_problems=4, rows=8)
    config.prm.optimizer.learning_rate = 1e-4
    config.vcot.update(steps=300, problems=32, rows=8, width=384)
    config.vcot.optimizer.learning_rate = 1e-6
    config.evaluation.update(problems=5000, batch_size=256)
    config.sweep.studies = (
        ("gamma", [point for reward_points in points() for point in reward_points]),
    )
    return config
