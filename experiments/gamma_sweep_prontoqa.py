"""The gamma table on ProntoQA. Every arm starts from the same scratchpad model and PRM.

zen-cot sweep --config=gamma_sweep_prontoqa --workdir=runs/gamma_prontoqa
"""

from ml_collections import ConfigDict

from zen_cot.config import grid, load_config


def get_config() -> ConfigDict:
    config = load_config("prontoqa")
    config.shared_seed = 0
    gammas, default_gamma = (0.3, 1.0, 3.0), config.vcot.gamma
    # At gamma 0 no reward reads the PRM, so refreshing it would only cost time.
    outcome_only = {"vcot.reward": "bounded", "vcot.gamma": 0.0, "vcot.label_fraction": 0.0}
    main_points = [outcome_only, {"vcot.reward": "bounded", "vcot.gamma": default_gamma}]
    points = grid({"vcot.reward": ["bounded", "sum"], "vcot.gamma": gammas})
    learning_rates = [
        outcome_only | {"vcot.optimizer.learning_rate": x} for x in (1e-5, 3e-5, 8e-5)
    ]
    config.sweep.studies = (
        ("gamma", main_points),
        ("gamma", [point for point in points if point not in main_points], 1),
        ("outcome-only learning rate", learning_rates, 1),
        ("PRM refresh", grid({"vcot.label_fraction": [0.0, config.vcot.label_fraction]}), 1),
    )
    return config
