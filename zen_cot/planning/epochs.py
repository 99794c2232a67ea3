"""How many times each stage passes over its training data."""

from collections.abc import Collection

from ml_collections import ConfigDict

from zen_cot.data import datasets
from zen_cot.data.formats import FORMATS
from zen_cot.errors import InputError
from zen_cot.stages import settings

# RL samples new chains in every epoch, so it overfits later than the supervised stages.
MAX_EPOCHS = {"scratchpad": 5, "prm": 5, "vcot": 20}
# Approximate training rows after the evaluation problems are left out, so that `plan` downloads
# nothing. MATH's test problems are 3/8 of PRM800K's.
_DOWNLOAD_ROW_COUNTS = {"gsm8k": 7000, "math": 7000, "prm800k": 58_000}
# The config field with a step's problem count, and the field that those problems must have.
_BATCH_FIELDS = {
    "scratchpad": ("problems", "solution"),
    "prm": ("corpus_problems", "steps"),
    "vcot": ("problems", "answer"),
}


def count_epochs(config: ConfigDict, stages: Collection[str]) -> tuple[dict[str, float], list[str]]:
    """Returns each stage's epochs, and a warning for each count that is too high or unknown."""
    epochs, warnings = {}, []
    for stage in stages:
        size_field, required_field = _BATCH_FIELDS[stage]
        if not (batch_size := config[stage][size_field]):
            continue
        try:
            row_count = _count_rows(config, stage, required_field)
        except InputError as error:
            warnings.append(f"The {stage} stage's epochs are unknown: {error}")
            continue
        epochs[stage] = config[stage].steps * batch_size / row_count
        if epochs[stage] > MAX_EPOCHS[stage]:
            max_steps = max(1, MAX_EPOCHS[stage] * row_count // batch_size)
            warnings.append(
                f"The {stage} stage trains {epochs[stage]:.0f} epochs on {row_count} rows, and may "
                f"overfit: add data, or lower {stage}.steps to {max_steps} or less"
            )
    return epochs, warnings


def _count_rows(config: ConfigDict, stage: str, required_field: str) -> int:
    task, stage_source = settings.load_task(config), config[stage].get("data")
    source = stage_source or settings.get_data_source(config, task)
    if source in _DOWNLOAD_ROW_COUNTS:
        return _DOWNLOAD_ROW_COUNTS[source]
    if source in FORMATS:
        raise InputError(f"{source} has no training split to download")
    if stage_source:
        dataset = datasets.load_dataset(source, all_for_training=True, task=task)
    else:
        dataset = settings.load_dataset(config, task)
    return len(dataset.get_training_problems(required_field))
