"""Checks that the PRM stage has usable labels, and that the VCoT stage learns from its rewards."""

import numpy as np
from ml_collections import ConfigDict

from zen_cot import losses
from zen_cot.errors import TrainingError
from zen_cot.training import health
from zen_cot.training.health import WINDOW_STEPS, History, get_values

# Sparse labels are usable only if the whole stage will see enough of them.
MIN_LABELS_PER_CHAIN, MIN_LABEL_COUNT = 0.1, 1000
# Fewer labels than this may all be of one class by chance: at the last step, and before it.
ONE_CLASS_FINAL_COUNT, ONE_CLASS_EARLY_COUNT = 100, 2000

# Steps without a learning signal: when the cause is certain, and when rewards may just be rare.
CERTAIN_CAUSE_STEPS, RARE_REWARD_STEPS = 5, 50
COLLAPSE_RATIO, COLLAPSE_Z_SCORE = 0.25, 4.0


def check_prm_labels(history: History, total_steps: int) -> None:
    is_final = len(history) == total_steps
    chain_count, sound_count, bad_count = (
        get_values(history, name).sum() for name in ("chains", "sound_labels", "bad_labels")
    )
    if not chain_count or (len(history) < WINDOW_STEPS and not is_final):
        return
    label_count = sound_count + bad_count
    is_sparse = label_count < MIN_LABELS_PER_CHAIN * chain_count
    if is_sparse and label_count * total_steps / len(history) < MIN_LABEL_COUNT:
        cause = f"{chain_count:.0f} chains had only {label_count:.0f} labelled steps"
    elif not sound_count and (is_final or label_count >= ONE_CLASS_EARLY_COUNT):
        cause = f"all {label_count:.0f} step labels are -1"
    elif not bad_count and label_count >= (
        ONE_CLASS_FINAL_COUNT if is_final else ONE_CLASS_EARLY_COUNT
    ):
        cause = f"none of {label_count:.0f} step labels is -1"
    else:
        return
    raise TrainingError(
        f"the PRM has no usable labels: {cause}; set prm.data to chains with sound and bad steps "
        "labelled, for example by `zen-cot label`"
    )


def check_vcot_signal(history: History, config: ConfigDict) -> None:
    """Requires a step at which a reward produced a gradient. The KL term alone is no reward."""
    step_count, is_final = len(history), len(history) == config.vcot.steps
    if step_count < CERTAIN_CAUSE_STEPS and not is_final:
        return
    accuracy, well_formed = (get_values(history, name) for name in ("accuracy", "well_formed"))
    # Under the `sum` reward, step scores still give a gradient when the outcome never counts.
    is_builtin = config.vcot.reward in losses.REWARDS
    ignores_outcome = (
        is_builtin and accuracy.sum() * config.vcot.problems >= 1 and not well_formed.any()
    )
    if not ignores_outcome and any(
        health.has_gradient(row, "policy") and row.get("rewarded", 1) for row in history
    ):
        return
    is_certain = True
    if not accuracy.size:
        cause = f"no problem leaves max_new_tokens={config.max_new_tokens} of the model's positions"
    elif get_values(history, "truncated").min() == 1:
        cause = f"every completion was truncated at max_new_tokens={config.max_new_tokens}"
    elif not is_builtin and not get_values(history, "rewarded").any():
        cause, is_certain = f"vcot.reward={config.vcot.reward} returned 0 for every chain", False
    elif is_builtin and not well_formed.any() and config.chain_format == "free_form":
        cause = "no completion ended with an answer; ask for a boxed one in prompt_template"
    elif is_builtin and not well_formed.any():
        cause = (
            "no chain is in the scratchpad format; train the scratchpad stage first, or longer, "
            "or set chain_format=free_form"
        )
    elif not get_values(history, "rewarded").any():
        cause = "no well-formed chain had the right answer; use a stronger model or easier problems"
        is_certain = False
    elif get_values(history, "skipped").min() == 1:
        cause, is_certain = "every chain's reward equalled its baseline", False
    else:
        cause = f"sampling at vcot.temperature={config.vcot.temperature:g} is deterministic"
    if is_certain or is_final or step_count >= RARE_REWARD_STEPS:
        raise TrainingError(f"the vcot stage had no learning signal in {step_count} steps: {cause}")


def check_vcot_collapse(history: History, problems_per_step: int) -> None:
    """Raises if accuracy or the format has collapsed, and the reward has fallen with it.

    A collapse under a rising reward is reward hacking: a result of the experiment, not a failure.
    """
    rewards = get_values(history, "reward")
    recent_count = min(WINDOW_STEPS, len(rewards) - 1)
    if recent_count < 1:
        return
    for name in ("accuracy", "well_formed"):
        values = get_values(history, name)
        # The mean of each prefix of the earlier steps is a reference for the recent ones.
        counts = np.arange(1, len(values) - recent_count + 1)
        before, recent = values.cumsum()[: len(counts)] / counts, values[-recent_count:].mean()
        reward_before = rewards.cumsum()[: len(counts)] / counts
        # A two-proportion z-test that counts problems, since a group's chains are correlated.
        pooled = (before * counts + recent * recent_count) / (counts + recent_count)
        variance = pooled * (1 - pooled) * (1 / counts + 1 / recent_count) / problems_per_step
        is_collapsed = (
            (recent < COLLAPSE_RATIO * before)
            & ((before - recent) ** 2 > COLLAPSE_Z_SCORE**2 * variance)
            & (rewards[-recent_count:].mean() < reward_before)
        )
        if is_collapsed.any():
            raise TrainingError(
                f"training diverged: {name} fell from {before[is_collapsed][0]:.2f} to "
                f"{recent:.2f} by step {len(history)}; {health.DIVERGENCE_ADVICE}"
            )
