"""Measures `grade` against published flags, for false accepts, and for speed beside math-verify.

python benchmarks/grader.py --data=DIRECTORY
"""

import itertools
import re
import time
from pathlib import Path

from absl import flags

import zen_cot
from zen_cot.data import rows, sources
from zen_cot.launch import script
from zen_cot.tasks.math import grader

DATA = flags.DEFINE_string(
    "data", None, "Contains gsm8k/, math/, model-outputs/ and processbench-dev/.", required=True
)
SHOW = flags.DEFINE_bool("show", False, "Prints each disagreement and each accepted mismatch.")
GSM8K_MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def measure_gsm8k(data: Path) -> None:
    problems = list(rows.read_rows(data / "gsm8k/example_model_solutions.jsonl"))
    input_rows = [
        {"output": row[model]["solution"], "answer": row["ground_truth"], **row[model]}
        for model in GSM8K_MODELS
        for row in problems
    ]
    start = time.perf_counter()
    graded = zen_cot.grade(input_rows)
    seconds = time.perf_counter() - start
    counts = [
        sum(row["correct"] for row in model_rows)
        for model_rows in itertools.batched(graded, len(problems))
    ]
    mismatch_count = sum(row["correct"] != row["is_correct"] for row in graded)
    print(f"GSM8K: {counts} correct; {mismatch_count} of {len(graded)} flags differ")

    start = time.perf_counter()
    import math_verify  # Timed, because `grade` is timed with its worker startup.

    for row in input_rows:
        gold = math_verify.parse(row["answer"].rpartition("A:")[2])
        math_verify.verify(gold, math_verify.parse(row["output"]))
    baseline_seconds = time.perf_counter() - start
    print(
        f"grade {seconds:.2f} s, math-verify {baseline_seconds:.2f} s: "
        f"{baseline_seconds / seconds:.1f} times as fast"
    )


def measure_agreement(name: str, input_rows: list[dict[str, object]]) -> None:
    """Each row has `output`, `answer` and the published verdict as `flag`."""
    graded = zen_cot.grade(input_rows)
    mismatches = [row for row in graded if row["correct"] != row["flag"]]
    timeout_count = sum(row["timed_out"] for row in graded)
    agreed_count = len(graded) - len(mismatches)
    print(f"{name}: {agreed_count} of {len(graded)} flags agree; {timeout_count} timeouts")
    for row in mismatches if SHOW.value else ():
        print(f"  flag {row['flag']}: {row['prediction']!r} against {row['answer']!r}")


def measure_mismatched_pairs(gold_answers: set[str]) -> None:
    """Grades distinct gold answers against each other, pairing those with the same digits."""
    ordered = sorted(gold_answers, key=lambda gold: (sorted(re.findall(r"\d", gold)), gold))
    neighbors = list(itertools.pairwise(ordered))
    pairs = neighbors + [pair[::-1] for pair in neighbors]
    grades = grader.grade_answers(pairs)
    accepted = [pair for pair, grade in zip(pairs, grades, strict=True) if grade.correct]
    timeout_count = sum(grade.timed_out for grade in grades)
    print(f"MATH gold pairs: {len(accepted)} of {len(pairs)} accepted; {timeout_count} timeouts")
    for answer, gold in accepted if SHOW.value else ():
        print(f"  {answer!r} against {gold!r}")


def main(_: dict[str, str]) -> None:
    data = Path(DATA.value)
    measure_gsm8k(data)
    gold = {p.key: p.answer for _, p in sources.Source.parse(f"math:{data}/math").read()}
    measure_agreement(
        "ProcessBench MATH",
        [
            {
                "output": "\n\n".join(row["steps"]),
                "answer": gold[zen_cot.Problem(row["problem"]).key],
                "flag": row["final_answer_correct"],
            }
            for row in rows.read_rows(data / "processbench-dev/math.json")
        ],
    )
    measure_agreement(
        "Qwen MATH outputs",
        [
            {"output": output, "answer": row["answer"], "flag": flag}
            for row in rows.read_rows(data / "model-outputs/qwen_math_cot_100.jsonl")
            for output, flag in zip(row["code"], row["score"], strict=True)
        ],
    )
    measure_mismatched_pairs(set(gold.values()) - {""})


if __name__ == "__main__":
    script.run_script(main)
