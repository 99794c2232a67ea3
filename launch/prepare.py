"""Writes sources as one TFDS data set, and drops evaluation problems from training.

zen-cot prepare --input=gsm8k --output=data/gsm8k
zen-cot prepare --input=mine.csv --columns=problem=Task,solution=Working --output=data/mine
zen-cot prepare --input=data/mine --input=math:MATH.tar.gz --weights=3,1 --output=data/mix
"""

import json

from absl import flags

import zen_cot
from zen_cot.data.formats import FORMATS
from zen_cot.data.sources import RENAMEABLE_COLUMNS
from zen_cot.launch import script

INPUT = flags.DEFINE_multi_string(
    "input",
    None,
    f"PATH, FORMAT:PATH, or FORMAT to download it. Formats: {', '.join(FORMATS)}.",
    required=True,
)
OUTPUT = flags.DEFINE_string("output", None, "A new directory.", required=True)
WEIGHTS = flags.DEFINE_list("weights", [], "Each input's proportion in training batches.")
COLUMNS = flags.DEFINE_list(
    "columns", [], f"ROLE=NAME, where ROLE is one of {', '.join(RENAMEABLE_COLUMNS)}."
)
EXCLUDE = flags.DEFINE_multi_string("exclude", [], "More evaluation sets to exclude from training.")
TASK = flags.DEFINE_string(
    "task", "", "FILE.py:NAME or module:NAME, if that task grades or extracts answers itself."
)


def main(_: dict[str, str]) -> None:
    try:
        weights = [float(weight) for weight in WEIGHTS.value]
        columns = dict(column.split("=", 1) for column in COLUMNS.value)
    except ValueError as error:
        raise zen_cot.InputError("--weights takes numbers, and --columns ROLE=NAME") from error
    manifest = zen_cot.prepare(
        INPUT.value,
        OUTPUT.value,
        weights=weights,
        columns=columns,
        exclude=EXCLUDE.value,
        task=TASK.value,
    )
    print(*map(json.dumps, manifest["sources"]), sep="\n")


if __name__ == "__main__":
    script.run_script(main)
