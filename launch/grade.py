"""Grades each model output against its gold answer.

zen-cot grade --input=outputs.jsonl
"""

import collections
import sys
from collections.abc import Sequence
from typing import Any

import zen_cot
from zen_cot.commands.grading import load_grading_task
from zen_cot.data.fields import read_output
from zen_cot.launch import options, rows, script

rows.define_flags("`output` and `answer`")
load_task_flag = options.define_task()

_VERDICTS = {True: "right", False: "wrong", None: "with no gold answer"}


def main(_: dict[str, str]) -> None:
    task = load_grading_task(load_task_flag())
    counts = collections.Counter[str]()

    def grade_chunk(chunk: Sequence[Any]) -> list[dict[str, Any]]:
        graded = zen_cot.grade(chunk, task)
        for row in graded:
            counts["timed out" if row["timed_out"] else _VERDICTS[row["correct"]]] += 1
        return graded

    rows.run_job(lambda row: read_output(row, task), lambda: rows.Job(grade_chunk), chunk_size=2048)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()), file=sys.stderr)


if __name__ == "__main__":
    script.run_script(main)
