"""The embedded PRM trunk: the base policy's training, at an eighth of its size.

zen-cot pretrain --config=base_prm_trunk --workdir=runs/base_prm_trunk
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("base_policy")
    config.decoder.update(width=48, layers=3, heads=6, kv_heads=3, head_dim=16, mlp_width=72)
    config.optimizer.learning_rate = 1.2e-2
    return config
