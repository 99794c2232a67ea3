"""The step extractor: SmolLM2-135M's first quarter, tuned on GSM8K. About 6 minutes on a core.

zen-cot train --config=extractor --config.data.source=gsm8k:FOLDER --workdir=runs/extractor
"""

from ml_collections import ConfigDict

from zen_cot.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.stage = "extractor"
    return config
