"""Trains one of the embedded base models from scratch, and prints its directory.

zen-cot pretrain --config=base_policy --workdir=runs/base_policy
"""

import zen_cot
from zen_cot.launch import options, script

CONFIG, WORKDIR = options.define_experiment()


def main(overrides: dict[str, str]) -> None:
    print(zen_cot.pretrain(zen_cot.load_config(CONFIG.value, overrides), WORKDIR.value))


if __name__ == "__main__":
    script.run_script(main)
