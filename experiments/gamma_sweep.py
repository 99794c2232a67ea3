"""The paper's gamma table on the embedded task: two rewards, five gammas, three seeds.

zen-cot sweep --config=gamma_sweep --workdir=runs/gamma
"""

from typing import Any

from ml_collections import ConfigDict

from zen_cot.config import grid, load_config


def points() -> list[list[dict[str, Any]]]:
    """Returns points for `bounded` and for `sum`, whose large rewards need the value baseline."""
    gammas = (0.0, 0.1, 0.3, 0.5, 1.0)
    return [
        grid({"vcot.gamma": gammas, "vcot.reward": [reward], "vcot.baseline": [baseline]})
        for reward, baseline in (("bounded", "none"), ("sum", "value"))
    ]


def get_config() -> ConfigDict:
    config = load_config("quickstart")
    # On the quickstart's shorter problems, outcome-only training exceeds 95% accuracy.
    config.data.synthetic.max_steps = 15
    config.update(prompt_width=128, max_new_tokens=176)
    config.scratchpad.update(steps=400, mask_rate=0.1, blank_rate=0.0, width=288)
    config.prm.update(steps=600, policy_problems=8, width=176)
    config.vcot.update(steps=140, problems=32, group_size=1, width=176)
    config.evaluation.max_new_tokens = 176
    config.validation.interval = 0  # The table uses only the final models.
    bounded_points, sum_points = points()
    # Each baseline has the learning rate at which outcome-only training did best with it.
    sum_points = [point | {"vcot.optimizer.learning_rate": 2e-4} for point in sum_points]
    config.sweep.studies = (("gamma", bounded_points + sum_points),)
    return config
