"""All three stages on Countdown, from the embedded base model.

zen-cot run --config=examples/countdown_config.py --workdir=runs/countdown
"""

from pathlib import Path

from ml_collections import ConfigDict

import zen_cot

DIRECTORY = Path(__file__).parent


def get_config() -> ConfigDict:
    config = zen_cot.load_config("quickstart")
    config.task = f"{DIRECTORY}/countdown.py:Countdown"
    config.vcot.reward = f"{DIRECTORY}/countdown_reward.py:penalize_bad_steps"
    config.data.source = "generated"
    config.update(prompt_width=64, max_new_tokens=64)
    config.scratchpad.update(steps=800, problems=32, mask_rate=0.0, blank_rate=0.0)
    config.scratchpad.optimizer.learning_rate = 3e-3
    config.prm.update(steps=200, corpus_problems=0, policy_problems=4)
    config.vcot.update(steps=100)
    config.vcot.optimizer.learning_rate = 2e-4
    config.validation.interval = 100
    config.evaluation.max_new_tokens = 64
    return config
