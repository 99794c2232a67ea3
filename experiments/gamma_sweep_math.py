"""The gamma sweep on MATH with a public model. It needs an accelerator, and is not tuned.

zen-cot sweep --config=gamma_sweep_math --workdir=runs/gamma_math
"""

from ml_collections import ConfigDict

from zen_cot.config import load_config


def get_config() -> ConfigDict:
    config = load_config("gamma_sweep_gsm8k")
    config.data.source = "math"
    config.update(prompt_width=512, max_new_tokens=1024)
    for stage in (config.scratchpad, config.prm, config.vcot):
        stage.update(rows=4, width=1024)
    config.evaluation.update(max_new_tokens=1024, batch_size=128)
    return config
