"""Measures the symbolic verifier's recall of first errors, and its false-positive rate.

python benchmarks/verifier_accuracy.py --data=DIRECTORY
"""

import time
from collections.abc import Iterator
from pathlib import Path

from absl import app, flags

from zen_cot.data import rows
from zen_cot.tasks.math.symbolic.labels import verify_chain
from zen_cot.text.chains import Chain

DATA = flags.DEFINE_string(
    "data", None, "Contains processbench-dev/, bigbench-mistake/ and gsm8k/.", required=True
)

Solution = tuple[str, Chain, int]  # The problem, the chain and its first wrong step or -1.


def read_rows(name: str) -> Iterator[rows.InputRecord]:
    return rows.read_rows(Path(DATA.value, name))


def read_datasets() -> dict[str, list[Solution]]:
    datasets = {}
    for subset in ("gsm8k", "math"):
        datasets[f"ProcessBench, {subset}"] = [
            (row["problem"], Chain(tuple(row["steps"]), None), row["label"])
            for row in read_rows(f"processbench-dev/{subset}.json")
        ]
    datasets["BIG-Bench Mistake, arithmetic"] = [
        (row["input"], Chain(tuple(row["steps"]), None), -1 if index is None else index)
        for row in read_rows("bigbench-mistake/multistep_arithmetic.jsonl")
        for index in [row["mistake_index"]]
    ]
    for split in ("train", "test"):
        datasets[f"GSM8K gold, {split}"] = [
            (row["question"], Chain(tuple(solution.split("\n")), answer), -1)
            for row in read_rows(f"gsm8k/{split}.jsonl")
            for solution, answer in [row["answer"].split("\n#### ")]
        ]
    return datasets


def format_rate(outcomes: list[bool]) -> str:
    count, total = sum(outcomes), len(outcomes)
    return f"{count / total:.1%} ({count}/{total})" if total else ""


def main(_: list[str]) -> None:
    print(
        "| solutions | incorrect: first error reported | incorrect: that step gets +1 | "
        "correct: error reported | correct: any -1 | steps labelled | solutions per CPU second |\n"
        + "|---" * 7
        + "|"
    )
    for name, solutions in read_datasets().items():
        start = time.process_time()
        verdicts = [
            (verify_chain(problem, chain), first_error) for problem, chain, first_error in solutions
        ]
        speed = len(solutions) / (time.process_time() - start)
        incorrect = [
            (verdict, first_error) for verdict, first_error in verdicts if first_error != -1
        ]
        correct = [verdict for verdict, first_error in verdicts if first_error == -1]
        columns = [
            [verdict.first_error == first_error for verdict, first_error in incorrect],
            [verdict.labels[first_error] == 1 for verdict, first_error in incorrect],
            [verdict.first_error != -1 for verdict in correct],
            [-1 in verdict.labels[:-1] for verdict in correct],
            [label is not None for verdict, _ in verdicts for label in verdict.labels[:-1]],
        ]
        print("|", " | ".join([name, *map(format_rate, columns), f"{speed:.0f}"]), "|")


if __name__ == "__main__":
    app.run(main)
