"""Trains the stages of an experiment, then evaluates it. Run it again to resume.

zen-cot run --config=quickstart --workdir=runs/quickstart
"""

from absl import flags

import zen_cot
from zen_cot.launch import options, script

CONFIG, WORKDIR = options.define_experiment()
options.define_config_task()
options.define_hosts()
MODEL = flags.DEFINE_string("model", None, "The base model, overriding config.model.")


def main(overrides: dict[str, str]) -> None:
    if MODEL.value:
        overrides["model"] = MODEL.value
    config = options.load_config(CONFIG.value, overrides)
    print(zen_cot.run(config, WORKDIR.value))


if __name__ == "__main__":
    script.run_script(main)
