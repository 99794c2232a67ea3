"""Measures step-boundary F1 of the rules and of a trained extractor, with line breaks removed.

python benchmarks/extractor_f1.py --model=runs/extractor --data=gsm8k:DIRECTORY
"""

import itertools
from collections.abc import Sequence

from absl import flags

import zen_cot
from zen_cot.data import datasets
from zen_cot.launch import script
from zen_cot.text import segmentation

MODEL = flags.DEFINE_string("model", None, "A trained extractor.", required=True)
DATA = flags.DEFINE_multi_string("data", None, "Sources with step boundaries.", required=True)
SPLIT = flags.DEFINE_string("split", "test", "test or validation.")


def find_boundary_offsets(steps: Sequence[str]) -> set[int]:
    return set(itertools.accumulate(len("".join(step.split())) for step in steps[:-1]))


def main(_: dict[str, str]) -> None:
    model = zen_cot.load_extractor(MODEL.value)
    for source in DATA.value:
        name, problems = datasets.load_evaluation_problems(source, SPLIT.value, None)
        # Step numbers would reveal the boundaries.
        solutions = [
            steps
            for problem in problems
            if (steps := problem.solution.steps)
            and not segmentation.STEP_NUMBER.search(" ".join(steps))
        ]
        rows = [{"solution": " ".join(" ".join(steps).split())} for steps in solutions]
        for method, extractor in (("rules", None), ("model", model)):
            predicted = [
                find_boundary_offsets(row["steps"]) for row in zen_cot.extract(rows, extractor)
            ]
            expected = list(map(find_boundary_offsets, solutions))
            match_count = sum(len(a & b) for a, b in zip(predicted, expected, strict=True))
            predicted_count, expected_count = sum(map(len, predicted)), sum(map(len, expected))
            precision, recall = match_count / predicted_count, match_count / expected_count
            f1 = 2 * match_count / (predicted_count + expected_count)
            print(
                f"{name} ({len(rows)}), {method}: F1 {f1:.1%}, "
                f"precision {precision:.1%}, recall {recall:.1%}"
            )


if __name__ == "__main__":
    script.run_script(main)
