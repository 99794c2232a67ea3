"""The ProntoQA recipe on StepGame's stories of 1 to 4 hops. With no directory, they are downloaded.

zen-cot run --config=stepgame --config.data.source=stepgame:DIRECTORY --workdir=runs/stepgame
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("prontoqa")
    config.task = config.data.source = "stepgame"
    config.max_new_tokens = config.evaluation.max_new_tokens = 192
    return config
