"""The whole method on the embedded task, with no download. 2 to 7 minutes on 2 cores.

zen-cot run --config=quickstart --workdir=runs/quickstart
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config, optimizer


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "embedded:policy"
    config.data.source = "synthetic"
    config.compute.dtype = "float32"  # The documented results are in float32.
    config.prompt_width = 96
    config.max_new_tokens = 128
    config.scratchpad.update(
        steps=300, problems=16, rows=4, width=208, optimizer=optimizer("muon", 1e-3, 10)
    )
    config.prm.update(
        trunk="embedded:prm_trunk",
        steps=240,
        corpus_problems=12,
        policy_problems=1,
        rows=4,
        width=144,
        optimizer=optimizer("adamw", 3e-3, 10),
    )
    config.vcot.update(
        steps=140,
        problems=8,
        group_size=8,
        baseline="none",
        rows=4,
        width=128,
        optimizer=optimizer("adamw", 4e-4, 10),
        value_optimizer=optimizer("adamw", 2e-3, 0),
    )
    config.evaluation.update(problems=2000, batch_size=128, max_new_tokens=128)
    return config
