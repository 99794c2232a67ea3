"""ProntoQA's exact verifier as the reward, which shows how much a perfect PRM would give.

Use it with `--config=prontoqa --config.vcot.reward=examples/verifier_reward.py:compute_reward`.
"""

import zen_cot
from zen_cot.tasks.prontoqa.task import ProntoQaTask


def compute_reward(rollout: zen_cot.RewardInput) -> float:
    verdict = ProntoQaTask().verify_steps(rollout.problem, rollout.chain)
    return float(rollout.correct and rollout.well_formed and verdict.is_sound)
