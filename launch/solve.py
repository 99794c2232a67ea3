"""Samples a chain for each problem, and scores and verifies its steps.

zen-cot solve --model=runs/quickstart --problem="Ava has 5 pens. ..."
zen-cot solve --model=runs/quickstart --input=problems.jsonl --output=solved.jsonl
"""

import functools
from typing import Any

from absl import flags

import zen_cot
from zen_cot.data.chain_rows import read_problem
from zen_cot.data.rows import InputRecord
from zen_cot.launch import options, rows, script
from zen_cot.reporting.display import AnnotatedChain
from zen_cot.tasks.registry import TaskLike, load_task

MODEL = options.define_model()
PROMPT_TEMPLATE = options.define_prompt_template()
PRM = flags.DEFINE_string("prm", None, "The PRM, if not the work directory's own.")
PROBLEM = flags.DEFINE_string("problem", None, "One problem, whose chain is shown annotated.")
rows.define_flags("`problem` and, to be graded, `answer`")
load_task_flag = options.define_task("the model's")
TEMPERATURE = flags.DEFINE_float("temperature", 0.0, "0 is greedy.")
MAX_NEW_TOKENS = flags.DEFINE_integer("max_new_tokens", 256, "The maximum length of a chain.")
SEED = flags.DEFINE_integer("seed", 0, "The sampling seed.")
flags.mark_flags_as_mutual_exclusive(["problem", "input"], required=True)


def create_job(task: TaskLike) -> rows.Job:
    from zen_cot.commands.solving import load_policy_and_prm

    policy, prm = load_policy_and_prm(MODEL.value, PRM.value, PROMPT_TEMPLATE.value)
    decoding: dict[str, Any] = {
        flag.name: flag.value for flag in (TEMPERATURE, MAX_NEW_TOKENS, SEED)
    }
    solve = functools.partial(zen_cot.solve, policy, prm=prm, task=task, **decoding)
    return rows.Job(solve, [policy, prm], MAX_NEW_TOKENS.value)


def main(_: dict[str, str]) -> None:
    from zen_cot.commands.solving import find_format_task

    task = load_task_flag() or find_format_task(MODEL.value)
    if PROBLEM.value is None:
        parse_row = functools.partial(read_problem, task=load_task(task))
        return rows.run_job(parse_row, lambda: create_job(task), chunk_size=512)
    if flags.FLAGS.output:
        raise zen_cot.InputError("--output applies to --input, which is not set")
    row = InputRecord({"problem": PROBLEM.value}, "--problem", "")
    (solved,) = create_job(task).transform_chunk([row])
    print(AnnotatedChain(solved))


if __name__ == "__main__":
    script.run_script(main)
