"""Splits derivations in prose or LaTeX into steps, and writes each as a scratchpad document.

zen-cot extract --input=solutions.jsonl
zen-cot extract --input=solutions.jsonl --model=runs/extractor
"""

import functools

from absl import flags

import zen_cot
from zen_cot.commands.extracting import read_derivation
from zen_cot.launch import options, rows, script

MODEL = flags.DEFINE_string("model", None, "A trained extractor, for text with no structure.")
rows.define_flags("`solution` or `text`")
load_task_flag = options.define_task("the model's, or math")


def main(_: dict[str, str]) -> None:
    task = load_task_flag()

    def create_job() -> rows.Job:
        model = zen_cot.load_extractor(MODEL.value) if MODEL.value else None
        extract = functools.partial(zen_cot.extract, model=model, task=task)
        return rows.Job(extract, [model], has_length_limit=False)

    rows.run_job(read_derivation, create_job, chunk_size=256)


if __name__ == "__main__":
    script.run_script(main)
