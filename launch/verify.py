"""Labels each step with the task's verifier, and names the first wrong one.

zen-cot verify --input=chains.jsonl
zen-cot verify --task=my_task.py:MyTask --input=chains.jsonl
"""

import functools

import zen_cot
from zen_cot.data.chain_rows import read_chain
from zen_cot.launch import options, rows, script
from zen_cot.tasks.registry import load_task

rows.define_flags("`problem` and `steps`")
load_task_flag = options.define_task()


def main(_: dict[str, str]) -> None:
    task = load_task(load_task_flag())
    verify = functools.partial(zen_cot.verify, task=task)
    rows.run_job(read_chain, lambda: rows.Job(verify), chunk_size=256)


if __name__ == "__main__":
    script.run_script(main)
