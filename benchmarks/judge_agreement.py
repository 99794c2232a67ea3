"""Measures a judge's agreement with human step labels.

python benchmarks/judge_agreement.py --judge=MODEL --data=bigbench_mistake:logical_deduction.jsonl
"""

import numpy as np
from absl import flags

import zen_cot
from zen_cot.data import datasets
from zen_cot.launch import script

JUDGE = flags.DEFINE_string("judge", None, "The judge model.", required=True)
JUDGE_URL = flags.DEFINE_string("judge_url", None, "The URL of its server, if it is remote.")
DATA = flags.DEFINE_string("data", None, "A source with step labels.", required=True)
PROBLEMS = flags.DEFINE_integer("problems", None, "Use a fixed random sample of this many.")


def main(_: dict[str, str]) -> None:
    problems = datasets.load_evaluation_problems(DATA.value, "test", PROBLEMS.value)[1]
    # The human labels end at the first error.
    gold_labels = [[label > 0 for label in p.labels if label is not None] for p in problems]
    rows = [
        {"problem": problem.text, "steps": list(problem.solution.steps[: len(labels)])}
        for problem, labels in zip(problems, gold_labels, strict=True)
    ]
    judge = zen_cot.Endpoint(JUDGE_URL.value, JUDGE.value) if JUDGE_URL.value else JUDGE.value
    outputs = zen_cot.label(rows, ["judge"], judge=judge)
    probabilities = np.array([p for row in outputs for p in row["judge_probabilities"]], float)
    is_sound = np.concatenate(gold_labels)
    agrees = np.where(is_sound, probabilities >= 0.5, probabilities < 0.5)
    is_decided = np.array([label is not None for row in outputs for label in row["labels"]])
    print(
        f"{len(problems)} chains, {len(is_sound)} steps, {is_sound.mean():.1%} of them sound\n"
        f"agreement {agrees.mean():.1%}: {agrees[is_sound].mean():.1%} on sound steps, "
        f"{agrees[~is_sound].mean():.1%} on mistakes\n"
        f"AUROC {(probabilities[is_sound, None] > probabilities[~is_sound]).mean():.2f}; "
        f"the default confidence labels {is_decided.mean():.1%} of steps"
    )


if __name__ == "__main__":
    script.run_script(main)
