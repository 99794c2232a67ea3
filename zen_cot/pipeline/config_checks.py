"""Checks the config fields that depend on one another, or that name a task or a reward."""

from ml_collections import ConfigDict

from zen_cot import rewards
from zen_cot.config import check_config, default_config
from zen_cot.errors import InputError
from zen_cot.models.compute import resolve_dtype
from zen_cot.runtime.devices import describe_local_device
from zen_cot.stages import settings
from zen_cot.stages.table import list_stages


def check_experiment_config(config: ConfigDict) -> None:
    check_config(config, like=default_config())
    scratchpad, prm, vcot, stages = config.scratchpad, config.prm, config.vcot, list_stages(config)
    if vcot.baseline in ("leave_one_out", "group_normalized") and vcot.group_size < 2:
        raise InputError(f"the {vcot.baseline} baseline needs a vcot.group_size of 2 or more")
    if prm.steps and not prm.corpus_problems + prm.policy_problems:
        raise InputError("prm.corpus_problems and prm.policy_problems are both 0")
    if scratchpad.mask_rate + scratchpad.blank_rate > 1:
        raise InputError("scratchpad.mask_rate and scratchpad.blank_rate add up to over 1")
    if not stages:
        raise InputError("scratchpad.chain_of_thought=false needs the scratchpad stage")
    if config.chain_format == "free_form" and "importance" in (prm.labels, vcot.credit):
        raise InputError("importance as prm.labels or vcot.credit needs chain_format=scratchpad")
    is_fused = config.compute.attention == "fused"  # Only then is a JAX backend needed.
    if is_fused and resolve_dtype(config.compute.dtype, describe_local_device()) == "float32":
        raise InputError("fused attention needs compute.dtype=bfloat16")
    settings.make_decoding(config)
    settings.make_estimator(config)
    can_label = settings.load_task(config).overrides("verify_steps") or prm.labels != "verifier"
    if vcot.label_fraction and not can_label:
        raise InputError("vcot.label_fraction above 0 needs a task that defines verify_steps")
    if prm.model and prm.trunk:
        raise InputError("prm.model and prm.trunk are both set; prm.trunk must be empty")
    if prm.backbone == "frozen" and prm.lora_rank:
        raise InputError("prm.backbone=frozen trains only the head, so prm.lora_rank must be 0")
    rewards.load_reward(vcot.reward)
