"""Trains a PRM on real solutions with our own labels, then scores it on ProcessBench, and on
selecting among GSM8K's four model solutions.

python benchmarks/real_text_prm.py --data=DIRECTORY --workdir=runs/real_prm

GSM8K publishes model solutions for its test problems only. So they are divided by problem: the PRM
trains on one part, which has no ProcessBench problem, and is evaluated on the other.
"""

from pathlib import Path
from typing import Any

from absl import flags

import zen_cot
from zen_cot.data import datasets, rows
from zen_cot.evaluation import solver
from zen_cot.evaluation.rates import RATES, make_pass_at_k_rate
from zen_cot.launch import script
from zen_cot.models import networks, saving
from zen_cot.reporting import intervals

DATA = flags.DEFINE_string("data", None, "Has gsm8k/ and processbench-dev/.", required=True)
WORKDIR = flags.DEFINE_string("workdir", None, "The work directory.", required=True)
SIZE_RATIO = flags.DEFINE_float("size_ratio", 8, "SmolLM2-135M's size over the trunk's.")
STEPS = flags.DEFINE_integer("steps", 50, "Training steps, of 16 solutions each.")
SELECTION_PROBLEMS = flags.DEFINE_integer(
    "selection_problems", 300, "Problems held out for best-of-N."
)
MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def extract_solutions(problems: list[rows.InputRecord]) -> list[dict[str, Any]]:
    # Rotated, since a tied vote goes to the first, and the last model is by far the best.
    return zen_cot.extract(
        {"problem": row["question"], "output": text, "answer": row["ground_truth"]}
        for index, row in enumerate(problems)
        for offset in range(len(MODELS))
        for text in [row[MODELS[(index + offset) % len(MODELS)]]["solution"]]
    )


def train_prm(problems: list[rows.InputRecord], workdir: Path) -> None:
    config = zen_cot.default_config()
    config.update(stage="prm", prompt_width=512)
    config.data.source = "synthetic"  # Unused: every solution comes from prm.data.
    config.prm.update(data=str(workdir / "labels.jsonl"), trunk=str(workdir / "trunk"))
    config.prm.update(steps=STEPS.value, corpus_problems=16, policy_problems=0)
    config.prm.optimizer.learning_rate = 2e-4
    trunk = networks.truncate_layers(zen_cot.load_policy(config.model), SIZE_RATIO.value)
    saving.save_model(trunk, Path(config.prm.trunk))
    labelled = zen_cot.label(extract_solutions(problems), ["symbolic", "outcome"])
    Path(config.prm.data).write_text(rows.format_jsonl(labelled))
    zen_cot.train(config, workdir, model=config.prm.trunk)


def evaluate_selection(problems: list[rows.InputRecord], workdir: Path) -> None:
    chains = zen_cot.score(zen_cot.grade(extract_solutions(problems)), workdir)
    records = []
    for index in range(0, len(chains), len(MODELS)):
        group = chains[index : index + len(MODELS)]
        majority_index = solver.find_majority_index([chain["prediction"] for chain in group])
        records.append(
            {"problem": group[0]["problem"], "chains": group, "majority": majority_index}
        )
    for name, rate in {
        "random pick": RATES["accuracy"],
        "majority vote": RATES["majority_vote"],
        "PRM": RATES["best_of_n"],
        "any of the four": make_pass_at_k_rate(len(MODELS)),
    }.items():
        if estimate := intervals.estimate_rate(rate, [records]):
            low, high = estimate.interval
            print(f"{name:16}{estimate.value:.1%} [{low:.1%}, {high:.1%}]")


def main(_: dict[str, str]) -> None:
    data, workdir = Path(DATA.value), Path(WORKDIR.value)
    sources = [f"processbench:{data}/processbench-dev/{part}.json" for part in ("gsm8k", "math")]
    evaluation_keys = datasets.read_evaluation_keys(sources[0])
    problems = sorted(
        rows.read_rows(data / "gsm8k/example_model_solutions.jsonl"),
        key=lambda row: (
            zen_cot.Problem(row["question"]).key not in evaluation_keys,
            row["question"][::-1],
        ),
    )
    assert len(evaluation_keys) <= SELECTION_PROBLEMS.value
    train_prm(problems[SELECTION_PROBLEMS.value :], workdir)
    evaluate_selection(problems[: SELECTION_PROBLEMS.value], workdir)
    for part in sources:
        row = zen_cot.evaluate(part, prm=workdir, workdir=workdir)
        print(part, {name: value for name, value in row.items() if name != "calibration"})


if __name__ == "__main__":
    script.run_script(main)
