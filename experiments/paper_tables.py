"""The gamma sweep and the paper's other comparisons. It reuses the runs of `gamma_sweep`.

zen-cot sweep --config=paper_tables --workdir=runs/gamma
"""

from typing import Any

from ml_collections import ConfigDict

from zen_cot.config import grid, load_config

_FLAW_RATE_FIELDS = ("irrelevant_rate", "repeat_rate", "early_stop_rate", "slip_rate")


def get_config() -> ConfigDict:
    def pair_with_outcome_only(fields: dict[str, Any]) -> list[dict[str, Any]]:
        return [point | fields for point in grid({"vcot.gamma": [0.0, 0.3]})]

    config = load_config("gamma_sweep")
    objectives = [
        {"vcot.gamma": gamma, "vcot.outcome_reward": outcome_reward}
        for gamma, outcome_reward in [(0.0, True), (0.3, False), (0.3, True)]
    ]
    multi_sample = {"evaluation.problems": 128, "evaluation.samples": 8, "evaluation.beam_width": 1}
    flawless = {f"data.synthetic.{field}": 0.0 for field in _FLAW_RATE_FIELDS}
    # A study's third item is its seed count.
    config.sweep.studies += (
        ("objective", objectives),
        ("greedy", pair_with_outcome_only({"evaluation.temperature": 0.0})),
        ("longer chains", pair_with_outcome_only({"evaluation.data": "synthetic:16-17"})),
        ("more samples", pair_with_outcome_only(multi_sample), 1),
        ("flawless corpus", pair_with_outcome_only(flawless), 1),
        ("chain of thought", grid({"scratchpad.chain_of_thought": [False, True]}), 1),
        ("model size", grid({"model": ["embedded:prm_trunk", "embedded:policy"]}), 1),
    )
    return config
