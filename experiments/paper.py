"""The paper's method as printed, on the quickstart's task and base model.

zen-cot run --config=paper --workdir=runs/paper

The PRM is a separate network of 1/8 size. `use_paper_method` applies to any other config too.
On this task the policy learns to pad its chains: see docs/results.md.
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def use_paper_method(config: ConfigDict) -> ConfigDict:
    """Selects a PRM with a linear head, Eq. 2 to 4 as printed, and a value baseline."""
    config.chain_format = "scratchpad"
    config.prm.update(head="plain", loss="paper", language_weight=0.0, labels="verifier")
    config.vcot.update(
        reward="sum",
        gamma=0.3,
        credit="equal",
        outcome_reward=True,
        baseline="value",
        advantage="chain",
        loss_normalization="chains",
        updates=1,
        kl_weight=0.0,
    )
    return config


def get_config() -> ConfigDict:
    config = use_paper_method(load_config("quickstart"))
    config.vcot.optimizer.learning_rate = 2e-4  # As in the gamma sweep, for the value baseline.
    return config
