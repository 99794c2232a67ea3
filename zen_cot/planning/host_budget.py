"""Estimates a host's memory and disk, and the work directory's size, from shapes alone."""

import math
from collections.abc import Collection

from zen_cot.models import saving, weights
from zen_cot.stages import budget
from zen_cot.stages.base import Stage
from zen_cot.training import checkpoints

_GIB = 1 << 30
# Allowances, not measurements.
_PROCESS_BYTES = 16 * _GIB  # Python, the compiler, the runtime and the graders.
_SYSTEM_DISK_BYTES = 30 * _GIB  # The image, the environment and the caches.
_FLOAT32_BYTES, _BFLOAT16_BYTES = 4, 2


def estimate_host_bytes(stages: Collection[Stage], chips_per_host: int) -> int:
    """Returns a host's peak memory on the current mesh, while it loads or saves weights."""
    peak_bytes = 0
    for stage in stages:
        # An asynchronous save copies the local shards, and then encodes that copy.
        checkpoint_bytes = 2 * chips_per_host * _estimate_state_bytes(stage)
        specs = weights.describe_weights(stage.model.config).values()
        largest_size = max(math.prod(x.shape[weights.is_per_layer(x) :]) for x in specs)
        # A model file exists as tensors, as their contiguous copies and as serialized bytes.
        file_bytes = 3 * max(saving.FILE_BYTES, _FLOAT32_BYTES * largest_size)
        loaded_bytes = chips_per_host * budget.estimate_resident_bytes(stage.model.config).total()
        peak_bytes = max(peak_bytes, checkpoint_bytes + file_bytes, loaded_bytes)
    return _PROCESS_BYTES + peak_bytes


def estimate_workdir_bytes(stages: Collection[Stage]) -> int:
    """Returns the peak size of the work directory. There must be no current mesh."""
    kept_bytes, temporary_bytes = 0, 0
    for stage in stages:
        state_bytes = _estimate_state_bytes(stage)
        model_bytes = _FLOAT32_BYTES * budget.count_parameters(stage.model.config)
        model_count = 2 if stage.learner_name == "policy" else 1  # model/ and best/.
        kept_bytes += checkpoints.KEPT_COUNT * state_bytes + model_count * model_bytes
        # The oldest checkpoint is deleted only after the newest is complete.
        temporary_bytes = max(temporary_bytes, state_bytes)
    return kept_bytes + temporary_bytes


def estimate_disk_bytes(local_workdir_bytes: int, parameter_count: int) -> int:
    """A hub model is streamed if it would fill the disk, but not to leave room for a workdir."""
    download_bytes = _BFLOAT16_BYTES * parameter_count if local_workdir_bytes else 0
    return _SYSTEM_DISK_BYTES + local_workdir_bytes + download_bytes


def _estimate_state_bytes(stage: Stage) -> int:
    """Returns the bytes of the trainable weights and their moments, on one device."""
    state_bytes = 0
    for learner in stage.learners.values():
        config = learner.objective.network.config
        # AdamW has two moments per trainable weight, and frozen weights are not saved.
        state_bytes += budget.estimate_resident_bytes(config, "adamw")["optimizer"] // 2
        state_bytes += budget.estimate_resident_bytes(config, learner.optimizer.name)["optimizer"]
    return state_bytes
