"""Scores each step with a PRM.

zen-cot score --prm=runs/quickstart --input=chains.jsonl
"""

import functools

from absl import flags

import zen_cot
from zen_cot.data.chain_rows import read_chain
from zen_cot.launch import rows, script

PRM = flags.DEFINE_string(
    "prm", None, "A work directory, model directory or hub name.", required=True
)
rows.define_flags("`problem` and `steps`")


def create_job() -> rows.Job:
    prm = zen_cot.load_prm(PRM.value)
    return rows.Job(functools.partial(zen_cot.score, prm=prm), [prm])


def main(_: dict[str, str]) -> None:
    rows.run_job(read_chain, create_job, chunk_size=64)


if __name__ == "__main__":
    script.run_script(main)
