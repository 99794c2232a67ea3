"""Chooses the microbatch shapes that a config leaves at 0, for the device, models and prompts.

The choice is made once per stage, so each stage compiles a small, fixed set of programs.
"""

import copy
import math
from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from zen_cot import sharding
from zen_cot.config import TRAINABLE_STAGES
from zen_cot.inference.lengths import is_within_context
from zen_cot.models.config import DecoderConfig
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.runtime.devices import Device, describe_local_device
from zen_cot.stages import budget
from zen_cot.text.chains import Problem

_MEASURED_PROMPT_COUNT = 512
_DEFAULT_PROMPT_WIDTH = 256  # If there is no prompt to measure.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 8192  # In a microbatch, on one device.
_MIN_TRIMMED_PARAMETERS = 100_000_000
_MEMORY_FRACTION = 0.6  # For one learner. The rest is for frozen models and the runtime.


def measure_prompts(model: Model, problems: Sequence[Problem]) -> list[int]:
    """Returns the token counts of evenly spaced prompts, without those that training skips."""
    stride = max(1, len(problems) // _MEASURED_PROMPT_COUNT)
    prompts = (Problem(problems[index].text) for index in range(0, len(problems), stride))
    kept_prompts = (x for x in prompts if is_within_context(model, x))
    return [len(model.tokenizer.encode_prompt(x.text)) for x in kept_prompts]


def resolve_shapes(
    config: ConfigDict,
    device: Device,
    decoders: Sequence[DecoderConfig],
    prompt_lengths: Sequence[int] = (),
) -> ConfigDict:
    """Returns a copy of `config` with a value for `prompt_width` and each `rows` and `width`."""
    config = copy.deepcopy(config)
    config.prompt_width = config.prompt_width or _choose_prompt_width(prompt_lengths, device)
    for stage in TRAINABLE_STAGES:
        section = config[stage]
        section.width = section.width or _choose_width(config, stage, device)
        section.rows = section.rows or _choose_row_count(config, stage, device, decoders)
    return config


def should_trim_padding(decoder: DecoderConfig) -> bool:
    """Returns whether a microbatch takes about as long to run as a new shape takes to compile."""
    is_single_cpu = (
        describe_local_device().platform == "cpu" and sharding.get_shard_count("batch") == 1
    )
    return is_single_cpu and budget.count_parameters(decoder) > _MIN_TRIMMED_PARAMETERS


def _choose_prompt_width(lengths: Sequence[int], device: Device) -> int:
    """Padding costs more than a rare compilation on a CPU, and less on an accelerator."""
    if not lengths:
        return _DEFAULT_PROMPT_WIDTH
    if device.platform == "cpu":
        return _round_up(np.quantile(lengths, 0.99, method="higher"), 16)
    return _round_up(1.25 * max(lengths), 128)


def _choose_width(config: ConfigDict, stage: str, device: Device) -> int:
    """Attention costs more in a wider row, but sequences of unknown length pack better."""
    # Given rows cannot be reduced to make wide ones fit the memory.
    if device.platform == "cpu" or config[stage].rows:
        chain_width = max(256, _round_up(config.max_new_tokens, 32))
        return min(chain_width, _CPU_TOKENS) if stage == "vcot" else _CPU_TOKENS
    if stage == "vcot":
        return max(256, _round_up(config.max_new_tokens, 128))
    return max(1024, _round_up(config.prompt_width + config.max_new_tokens, 128))


def _choose_row_count(
    config: ConfigDict, stage: str, device: Device, decoders: Sequence[DecoderConfig]
) -> int:
    width = config[stage].width
    if device.platform == "cpu":
        return max(1, round(_CPU_TOKENS / width))
    shard_count = sharding.get_shard_count("batch")

    def fits_memory(row_count: int, decoder: DecoderConfig) -> bool:
        layout = Layout(row_count * shard_count, width, config.prompt_width)
        usage = budget.estimate_update_bytes(decoder, layout, shares_prompts=True)
        usage += budget.estimate_resident_bytes(decoder, "adamw")
        return usage.total() <= _MEMORY_FRACTION * device.memory_bytes

    token_count = min(_ACCELERATOR_TOKENS, _estimate_batch_tokens(config, stage) / shard_count)
    row_count = max(1, math.ceil(token_count / width))
    while row_count > 1 and not all(fits_memory(row_count, decoder) for decoder in decoders):
        row_count //= 2
    return row_count


def _estimate_batch_tokens(config: ConfigDict, stage: str) -> float:
    """Assumes that sequences have half the maximum length. More rows would be padding."""
    group_size = config.vcot.group_size
    if stage == "vcot":
        return config.vcot.problems * group_size * config.max_new_tokens / 2
    if stage == "prm":
        count = config.prm.corpus_problems + config.prm.policy_problems * group_size
    else:
        count = config[stage].problems
    return count * (config.prompt_width + config.max_new_tokens) / 2


def _round_up(value: float, multiple: int) -> int:
    return multiple * math.ceil(value / multiple)
