"""A custom reward: a correct answer earns 1, minus a share for each step that the PRM rejects."""

from zen_cot import RewardInput


def penalize_bad_steps(sample: RewardInput) -> float:
    if not (sample.correct and sample.well_formed):
        return 0.0
    bad_step_count = sum(score < 0 for score in sample.scores or ())
    return (1 - sample.gamma) ** bad_step_count
