"""SmolLM2-135M on GSM8K, in about an hour on 2 cores. With no directory, GSM8K is downloaded.

zen-cot run --config=smollm2_gsm8k --config.data.source=gsm8k:DIRECTORY --workdir=runs/gsm8k
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.model = "HuggingFaceTB/SmolLM2-135M"
    config.data.source = "gsm8k"
    config.max_new_tokens = 320
    config.evaluation.problems = 640  # All 1,319 take a quarter of an hour more.
    return config
