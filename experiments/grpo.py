"""GRPO on an instruct model's own text: no scratchpad stage, no PRM, and the outcome as reward.

zen-cot run --config=grpo --task=FILE.py:NAME --workdir=runs/grpo

Its loss is TRL's default. examples/arithmetic.py sizes it for 2 cores.
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config, optimizer


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.chain_format = "free_form"
    config.scratchpad.steps = 0
    config.prm.steps = 0
    config.vcot.update(
        steps=100,
        problems=8,
        baseline="group_normalized",
        loss_normalization="tokens",
        kl_term="token",
        optimizer=optimizer("adamw", 2e-5, 2),
    )
    return config
