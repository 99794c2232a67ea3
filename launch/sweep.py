"""Runs an experiment at each point and seed of a sweep, then reports. Run it again to resume.

zen-cot sweep --config=gamma_sweep --workdir=runs/gamma
zen-cot sweep --config=quickstart --vary=vcot.gamma=0,1 --config.sweep.seeds=0 --workdir=runs/two
zen-cot sweep --config=gamma_sweep --add=vcot.gamma=0.2 --workdir=runs/gamma
"""

import re

from absl import flags

import zen_cot
from zen_cot.launch import options, script
from zen_cot.runtime import storage

CONFIG, WORKDIR = options.define_experiment()
options.define_config_task()
options.define_hosts()
VARY = flags.DEFINE_multi_string("vary", [], "FIELD=A,B,... Replaces the config's studies.")
ADD = flags.DEFINE_multi_string("add", [], "FIELD=A,B,... Adds values to the studies that vary it.")
SHARD = flags.DEFINE_string("shard", "0/1", "I/N: run the I-th of N parts, from 0.")


def parse_field_values(flag: flags.FlagHolder[list[str]]) -> dict[str, list[str]]:
    assignments = [text.partition("=") for text in flag.value]
    if not all(values for _, _, values in assignments):
        raise zen_cot.InputError(f"--{flag.name} takes FIELD=A,B")
    return {field: values.split(",") for field, _, values in assignments}


def main(overrides: dict[str, str]) -> None:
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", SHARD.value)):
        raise zen_cot.InputError("--shard takes I/N")
    vary, add = parse_field_values(VARY), parse_field_values(ADD)
    config = options.load_config(CONFIG.value, overrides)
    if zen_cot.sweep(config, WORKDIR.value, vary, (int(shard[1]), int(shard[2])), add):
        print((storage.resolve_path(WORKDIR.value) / "report/tables.md").read_text("utf-8"))


if __name__ == "__main__":
    script.run_script(main)
