"""Measures how much the rest of a chain and its answer depend on each step.

zen-cot importance --model=runs/quickstart --input=chains.jsonl
zen-cot importance --model=runs/quickstart --mode=resample --input=chains.jsonl --show
zen-cot importance --model=runs/quickstart --input=chains.jsonl --show --export=figures
"""

import functools
from typing import Any

from absl import flags

import zen_cot
from zen_cot.data.chain_rows import read_answered_chain
from zen_cot.data.rows import read_rows
from zen_cot.launch import options, rows, script
from zen_cot.runtime import storage
from zen_cot.tasks.registry import load_task

MODEL = options.define_model()
PROMPT_TEMPLATE = options.define_prompt_template()
rows.define_flags("`problem`, `steps` and `answer`")
load_task_flag = options.define_task("the model's")
_OPTIONS: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_enum(
        "mode",
        "likelihood",
        ["likelihood", "answer", "resample"],
        "The log-likelihood lost without the step, or Eq. 5 with later steps kept or resampled.",
    ),
    flags.DEFINE_integer("samples", None, "For answer (default 0, exact) and resample (16)."),
    flags.DEFINE_bool("openings", True, "For resample: each later step keeps its opening words."),
    flags.DEFINE_bool("matrix", False, "Add how each step depends on each earlier step."),
    flags.DEFINE_integer("seed", 0, "The sampling seed."),
]
SHOW = flags.DEFINE_bool("show", False, "Print annotated chains instead of JSON Lines.")
PRM = flags.DEFINE_string("prm", None, "For --show: the PRM, if not the work directory's own.")
EXPORT = flags.DEFINE_string("export", None, "For --show: a directory for figures and CSV tables.")


def show_chains(arguments: dict[str, Any]) -> None:
    from zen_cot.commands.solving import load_policy_and_prm
    from zen_cot.reporting.importance_export import export_importance

    if flags.FLAGS.output or not flags.FLAGS.input:
        raise zen_cot.InputError("--show takes an --input and no --output")
    task = load_task(arguments["task"])
    problems = [read_answered_chain(row, task) for row in read_rows(flags.FLAGS.input)]
    policy, prm = load_policy_and_prm(MODEL.value, PRM.value, PROMPT_TEMPLATE.value)
    arguments = arguments | {"matrix": bool(EXPORT.value)}
    for number, problem in enumerate(problems, 1):
        chain = zen_cot.explain(policy, problem, problem.solution, prm=prm, **arguments)
        print(chain, end="\n\n", flush=True)
        if EXPORT.value:
            export_importance(chain, storage.resolve_path(EXPORT.value) / f"chain{number}")


def main(_: dict[str, str]) -> None:
    arguments = {flag.name: flag.value for flag in _OPTIONS} | {"task": load_task_flag()}
    if SHOW.value:
        return show_chains(arguments)
    if PRM.value or EXPORT.value:
        raise zen_cot.InputError("--prm and --export apply to --show, which is not set")

    def create_job() -> rows.Job:
        policy = zen_cot.load_policy(MODEL.value, PROMPT_TEMPLATE.value)
        return rows.Job(functools.partial(zen_cot.importance, model=policy, **arguments), [policy])

    parse_row = functools.partial(read_answered_chain, task=load_task(arguments["task"]))
    rows.run_job(parse_row, create_job, chunk_size=64)


if __name__ == "__main__":
    script.run_script(main)
