"""Trains the one stage that config.stage names, and prints the directory of its model.

zen-cot train --config=quickstart --config.stage=scratchpad --workdir=runs/stages
"""

from absl import flags

import zen_cot
from zen_cot.launch import options, script

CONFIG, WORKDIR = options.define_experiment()
options.define_config_task()
options.define_hosts()
MODEL = flags.DEFINE_string("model", None, "The policy to start from, if not the previous stage's.")
PRM = flags.DEFINE_string("prm", None, "The PRM for the vcot stage, if not the workdir's.")


def main(overrides: dict[str, str]) -> None:
    config = options.load_config(CONFIG.value, overrides)
    print(zen_cot.train(config, WORKDIR.value, MODEL.value, PRM.value))


if __name__ == "__main__":
    script.run_script(main)
