"""The stages that `config.stage` can name, and which of them a config runs."""

from ml_collections import ConfigDict

from zen_cot.stages.base import Stage
from zen_cot.stages.extractor import ExtractorStage
from zen_cot.stages.prm import PrmStage
from zen_cot.stages.scratchpad import ScratchpadStage
from zen_cot.stages.vcot import VcotStage

STAGE_TYPES: dict[str, type[Stage]] = {
    "scratchpad": ScratchpadStage,
    "prm": PrmStage,
    "vcot": VcotStage,
    "extractor": ExtractorStage,
}


def list_stages(config: ConfigDict) -> tuple[str, ...]:
    """Returns the stages of `run`, in order."""
    has_scratchpad = config.scratchpad.steps and config.chain_format == "scratchpad"
    has_steps = config.scratchpad.chain_of_thought  # Bare answers have no steps to reward.
    is_used = {
        "scratchpad": has_scratchpad,
        "prm": has_steps and config.prm.steps,
        "vcot": has_steps,
    }
    return tuple(name for name in is_used if is_used[name])
