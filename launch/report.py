"""Writes the tables, plots and page of a run, a sweep or evaluations, and prints the tables.

zen-cot report --workdir=runs/gamma
"""

from absl import flags

import zen_cot
from zen_cot.launch import script

WORKDIR = flags.DEFINE_string("workdir", None, "A directory with a results.json.", required=True)


def main(_: dict[str, str]) -> None:
    print((zen_cot.report(WORKDIR.value) / "tables.md").read_text("utf-8"))


if __name__ == "__main__":
    script.run_script(main)
