"""Step importance as the PRM's labels, and as weights on step rewards, against a baseline.

zen-cot sweep --config=importance_credit --workdir=runs/credit
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("quickstart")
    # The task's wording is fixed, so exact probabilities suffice and cost less than sampling.
    config.importance.samples = 0
    config.vcot.update(problems=32, group_size=1)
    config.prm.policy_problems = 8
    defaults = {"vcot.gamma": 0.3, "prm.labels": "verifier", "vcot.credit": "equal"}
    changes: list[dict[str, object]] = [
        {"vcot.gamma": 0.0},
        {},
        {"prm.labels": "importance"},
        {"vcot.credit": "importance"},
    ]
    config.sweep.studies = (("credit", [defaults | change for change in changes]),)
    return config
