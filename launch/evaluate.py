"""Evaluates a policy on problems or, given a PRM alone, the PRM on step labels. Prints JSON.

zen-cot evaluate --model=runs/quickstart --data=synthetic --problems=200 --samples=8 --beam_width=2
zen-cot evaluate --prm=runs/gsm8k --data=processbench:gsm8k.json
"""

import json
from typing import Any

from absl import flags

import zen_cot
from zen_cot.launch import options, script

_OPTIONS: list[flags.FlagHolder[Any]] = [
    flags.DEFINE_string(
        "data", None, "A source, as for prepare; synthetic; or generated.", required=True
    ),
    flags.DEFINE_string("model", None, "A work directory, model directory or hub name."),
    flags.DEFINE_string("prm", None, "The PRM, if not the model's work directory's own."),
    flags.DEFINE_string("workdir", None, "Where to add to results.json and write the records."),
    flags.DEFINE_string("split", "test", "test or validation."),
    flags.DEFINE_integer("problems", None, "Use a fixed random sample of this many."),
    flags.DEFINE_integer("samples", 1, "Chains per problem, for pass@k, the vote and best-of-N."),
    flags.DEFINE_integer("beam_width", 0, "Above 0, also run a step-level beam search."),
    flags.DEFINE_integer("shots", 0, "Solved training problems to put in the prompt."),
    options.define_prompt_template(),
    flags.DEFINE_float("temperature", 1.0, "0 is greedy."),
    flags.DEFINE_integer("max_new_tokens", 512, "The maximum length of a chain."),
    flags.DEFINE_integer("batch_size", 64, "Chains to sample at once."),
    flags.DEFINE_integer("seed", 0, "The seed for sampling and for selecting the shots."),
    flags.DEFINE_float("threshold", 0.0, "For a PRM's F1: a step with a lower q is wrong."),
    flags.DEFINE_string(
        "dtype", "auto", "float32, bfloat16, or auto for the faster on the device."
    ),
]
load_task_flag = options.define_task("that of the data's format, or of the model, or else math")
read_mesh = options.define_mesh()
options.define_hosts()


def main(_: dict[str, str]) -> None:
    arguments = {flag.name: flag.value for flag in _OPTIONS}
    print(
        json.dumps(zen_cot.evaluate(**arguments, task=load_task_flag(), mesh=read_mesh()), indent=2)
    )


if __name__ == "__main__":
    script.run_script(main)
