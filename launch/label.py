"""Labels steps for the PRM stage. With several methods, a step takes the lowest label.

zen-cot label --input=chains.jsonl --output=labels.jsonl
zen-cot label --methods=symbolic,monte_carlo --model=runs/quickstart --input=chains.jsonl
zen-cot label --methods=judge --judge=NAME --judge_url=http://localhost:8080/v1 --input=chains.jsonl
"""

import functools
import json
from typing import Any

from absl import flags

import zen_cot
from zen_cot.commands import labelling
from zen_cot.launch import options, rows, script
from zen_cot.tasks.registry import TaskLike, load_task

METHODS = flags.DEFINE_list("methods", "symbolic", f"Any of {', '.join(labelling.METHODS)}.")
JUDGE = flags.DEFINE_string("judge", None, "The judge model; with --judge_url, its name there.")
JUDGE_URL = flags.DEFINE_string("judge_url", None, "An OpenAI-compatible server, up to /v1.")
JUDGE_FIELDS = flags.DEFINE_string(
    "judge_fields", "", 'JSON fields for each request, such as {"reasoning_effort": "low"}.'
)
CONFIDENCE = flags.DEFINE_float("confidence", 0.7, "The judge's minimum probability for a label.")
MODEL = flags.DEFINE_string("model", None, "The policy for monte_carlo and importance.")
PROMPT_TEMPLATE = options.define_prompt_template()
COMPLETIONS = flags.DEFINE_integer("completions", 8, "Completions to sample from each step.")
TEMPERATURE = flags.DEFINE_float("temperature", 1.0, "For monte_carlo's completions.")
MAX_NEW_TOKENS = flags.DEFINE_integer("max_new_tokens", 256, "The maximum length of a completion.")
SEED = flags.DEFINE_integer("seed", 0, "The sampling seed.")
rows.define_flags("`problem`, `steps` and, unless for symbolic and judge alone, `answer`")
load_task_flag = options.define_task("the model's, or math")


def create_endpoint(url: str, model: str) -> zen_cot.Endpoint:
    try:
        fields = json.loads(JUDGE_FIELDS.value or "{}")
    except ValueError as error:
        raise zen_cot.InputError(f"--judge_fields is not valid JSON: {error}") from error
    return zen_cot.Endpoint(url, model, fields=fields)


def create_job(task: TaskLike) -> rows.Job:
    judge: Any = JUDGE.value
    if judge:
        url = JUDGE_URL.value
        judge = create_endpoint(url, judge) if url else zen_cot.load_judge(judge)
    policy = zen_cot.load_policy(MODEL.value, PROMPT_TEMPLATE.value) if MODEL.value else None
    label = functools.partial(
        zen_cot.label,
        methods=METHODS.value,
        judge=judge,
        confidence=CONFIDENCE.value,
        model=policy,
        completions=COMPLETIONS.value,
        temperature=TEMPERATURE.value,
        max_new_tokens=MAX_NEW_TOKENS.value,
        seed=SEED.value,
        task=task,
    )
    models = [policy, judge.model if judge and not JUDGE_URL.value else None]
    return rows.Job(label, models, MAX_NEW_TOKENS.value if "monte_carlo" in METHODS.value else 0)


def main(_: dict[str, str]) -> None:
    if JUDGE_URL.value and not JUDGE.value:
        raise zen_cot.InputError("--judge_url needs --judge, the model's name on that server")
    if JUDGE_FIELDS.value and not JUDGE_URL.value:
        raise zen_cot.InputError("--judge_fields applies to --judge_url, which is not set")
    if PROMPT_TEMPLATE.value and not MODEL.value:
        raise zen_cot.InputError("--prompt_template applies to --model, which is not set")
    labelling.check_methods(METHODS.value, JUDGE.value, MODEL.value)
    task = load_task_flag()
    parse_row = functools.partial(
        labelling.read_problem, methods=METHODS.value, task=load_task(task)
    )
    rows.run_job(parse_row, lambda: create_job(task), chunk_size=16)


if __name__ == "__main__":
    script.run_script(main)
