"""Measures the AUROC of importance for needed against unneeded steps, on labelled chains.

python benchmarks/importance_auroc.py --model=HuggingFaceTB/SmolLM2-135M --data=gsm8k:DIRECTORY
python benchmarks/importance_auroc.py --model=HuggingFaceTB/SmolLM2-135M --data=prmbench:FILE
python benchmarks/importance_auroc.py --model=runs/quickstart --data=synthetic --modes=resample

To add a data set, enter a function that returns its rows in `ROW_BUILDERS`.
"""

import collections
import itertools
import json
import random
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy.stats
from absl import flags

import zen_cot
from zen_cot.launch import script
from zen_cot.tasks import derivations
from zen_cot.tasks.prontoqa import statements
from zen_cot.tasks.prontoqa.task import ProntoQaTask
from zen_cot.tasks.synthetic import generator
from zen_cot.tasks.synthetic.task import SyntheticTask

MODEL = flags.DEFINE_string("model", None, "The policy.", required=True)
DATA = flags.DEFINE_string("data", "synthetic", "synthetic, or gsm8k, prmbench or prontoqa:PATH.")
SPLIT = flags.DEFINE_string("split", "test", "test, or train to compare measures.")
PROBLEMS = flags.DEFINE_integer("problems", 120, "The number of chains.")
MODES = flags.DEFINE_list("modes", "likelihood", "The values of `mode` to measure.")
SAMPLES = flags.DEFINE_integer("samples", None, "Samples per expectation, if not the default.")
OPENINGS = flags.DEFINE_bool("openings", True, "As for `zen-cot importance`.")

# problem, steps and answer; `needed`, a boolean per step; and optionally `wording`.
Row = dict[str, Any]

# Of the step that is inserted in a GSM8K solution. `a` and `b` are numbers of the problem,
# `result` is the previous step's, and `lookalike` is a step of the solution with random numbers.
WORDINGS = {
    "train": {
        "note": "We can also note that {a} + {b} = {sum}.",
        "product": "{name} has {a} * {b} = {product} {noun} in total.",
        "double": "Twice that would be {result} * 2 = {double} {noun}.",
        "premise": "{premise}",
        "lookalike": "{lookalike}",
    },
    "test": {
        "equation": "{a}+{b}={sum}",
        "difference": "The difference between the {a} {noun} and {b} is {a} - {b} = {difference}.",
        "hypothesis": "If {name} had {b} more {noun}, there would be {a} + {b} = {sum} {noun}.",
        "week": "Over a week, that makes {result} x 7 = {weekly} {noun} for {name}",
        "no number": "It helps to keep track of how many {noun} there are for {name}.",
        "total": "So the total number of {noun} is {a}*{b}={product}",
    },
}
_NUMBER = re.compile(r"\d+(?:,\d{3})*")
_NAME = re.compile(r"\b(?!(?:The|There|How|What|If|In|On|At|For|An|It|He|She|They)\b)[A-Z][a-z]+")
_COUNTED_NOUN = re.compile(r"(?:\d|many) ([a-z]{2,}s)\b")


def write_unneeded_step(
    template: str, problem: zen_cot.Problem, index: int, rng: random.Random
) -> str:
    """Returns a step in the problem's own words and numbers, to insert before step `index`."""

    def find_numbers(text: str) -> list[int]:
        return [int(number.replace(",", "")) for number in _NUMBER.findall(text)]

    steps, numbers = problem.solution.steps, find_numbers(problem.text)
    b, a = sorted(rng.sample(numbers + [2, 3][len(numbers) :], 2))
    result = [a, *find_numbers(" ".join(steps[:index]))][-1]
    return template.format(
        a=a,
        b=b,
        sum=a + b,
        difference=a - b,
        product=a * b,
        result=result,
        double=2 * result,
        weekly=7 * result,
        name=[*_NAME.findall(problem.text), "Everyone"][0],
        noun=rng.choice(_COUNTED_NOUN.findall(problem.text) or ["dollars"]),
        premise=rng.choice(re.split(r"(?<=\.) +", problem.text)[:-1] or [problem.text]),
        lookalike=_NUMBER.sub(lambda _: str(rng.randrange(2, 100)), rng.choice(steps)),
    )


def build_gsm8k_rows(source: str, split: str, count: int) -> list[Row]:
    """Inserts one step before a random step of each gold solution. The wordings take turns."""
    rng, wordings, rows = random.Random(0), list(WORDINGS[split].items()), list[Row]()
    for problem in zen_cot.load_problems(source, count, split):
        wording, template = wordings[len(rows) % len(wordings)]
        steps = list(problem.solution.steps)
        inserted_index = rng.randrange(len(steps))
        steps.insert(inserted_index, write_unneeded_step(template, problem, inserted_index, rng))
        needed = [index != inserted_index for index in range(len(steps))]
        rows.append(make_row(problem.text, steps, problem.answer, needed) | {"wording": wording})
    return rows


def build_prmbench_rows(source: str, split: str, count: int) -> list[Row]:
    """Samples the solutions that state a final answer. The file has no splits."""
    rows = []
    for line in Path(source.partition(":")[2]).read_bytes().splitlines():
        record = json.loads(line)
        text = "\0".join(record["modified_process"])
        if match := re.fullmatch(r"(?s)(.*?)\s*\0?# Answer[\s\0]+([^\0]+)", text):
            steps = match[1].split("\0")
            needed = [number not in record["error_steps"] for number in range(1, len(steps) + 1)]
            rows.append(make_row(record["modified_question"], steps, match[2], needed))
    rows = [row for row in rows if not all(row["needed"])]
    return random.Random(0).sample(rows, min(count, len(rows)))


def build_synthetic_rows(source: str, split: str, count: int) -> list[Row]:
    """Generates valid chains with one irrelevant step each."""
    corpus = generator.Corpus(2, 10, 1, repeat_rate=0, early_stop_rate=0, slip_rate=0)
    rows = []
    for problem in corpus.get_evaluation_problems(split, count):
        needed = [
            x.label == 1 for x in SyntheticTask().verify_steps(problem, problem.solution).steps
        ]
        rows.append(make_row(problem.text, problem.solution.steps, problem.answer, needed))
    return rows


def build_prontoqa_rows(source: str, split: str, count: int) -> list[Row]:
    """Inserts one valid but irrelevant deduction in each gold proof, where it holds."""
    rng, rows = random.Random(0), []
    for problem in zen_cot.load_problems(source, count, split):
        steps, detours = problem.solution.steps, []
        context, query = statements.split_query(problem.text)
        for index, rule in itertools.product(range(len(steps)), re.findall(r"\w[^.]*\.", context)):
            if predicate := re.search(r" (?:is|are) ((?:not )?(?!\w+pus)\w+\.)", rule):
                step = derivations.format_step(rule, f"{query.split()[0]} is {predicate[1]}")
                chain = zen_cot.Chain((*steps[:index], step, *steps[index:]), problem.answer)
                verdict = ProntoQaTask().verify_steps(problem, chain)
                if verdict.first_error == -1 and verdict.labels[index] == -1:
                    detours.append((chain.steps, [x.label == 1 for x in verdict.steps]))
        if detours:
            steps, needed = rng.choice(detours)
            rows.append(make_row(problem.text, steps, problem.answer, needed))
    return rows


ROW_BUILDERS: dict[str, Callable[[str, str, int], list[Row]]] = {
    "gsm8k": build_gsm8k_rows,
    "prmbench": build_prmbench_rows,
    "prontoqa": build_prontoqa_rows,
    "synthetic": build_synthetic_rows,
}


def make_row(problem: str, steps: Sequence[str], answer: str, needed: list[bool]) -> Row:
    return {"problem": problem, "steps": list(steps), "answer": answer, "needed": needed}


def add_baseline_scores(rows: Sequence[Row]) -> list[Row]:
    """Scores steps by a least-squares fit to the other chains' labels, on position and length."""

    def compute_features(steps: Sequence[str]) -> np.ndarray:
        index = np.arange(len(steps))
        position, length = (index + 0.5) / len(steps), np.log([len(step) + 1 for step in steps])
        is_first, is_last = index == 0, index == len(steps) - 1
        powers = [position**0, position, position**2, length, length**2]
        return np.stack([*powers, length - length.mean(), is_first, is_last], 1)

    features, scored_rows = [compute_features(row["steps"]) for row in rows], []
    for index, row in enumerate(rows):
        others = [other for other in range(len(rows)) if other != index]
        inputs = np.concatenate([features[other] for other in others])
        labels = np.concatenate([rows[other]["needed"] for other in others]).astype(float)
        scores = features[index] @ np.linalg.lstsq(inputs, labels)[0]
        scored_rows.append(row | {"importance": scores})
    return scored_rows


def compute_auroc(rows: Sequence[Row]) -> float:
    """Pools the steps of all chains."""
    values, needed = (np.concatenate([row[x] for row in rows]) for x in ("importance", "needed"))
    rank_sum = scipy.stats.rankdata(values)[needed].sum()
    return float((rank_sum / needed.sum() - (needed.sum() + 1) / 2) / (~needed).sum())


def print_aurocs(name: str, rows: Sequence[Row]) -> None:
    """Prints the AUROC with a 95% bootstrap interval over chains, overall and by wording."""
    groups = collections.defaultdict(list, {name: list(rows)})
    for row in rows:
        if "wording" in row:
            groups[f"  {row['wording']}"].append(row)
    rng = random.Random(0)
    for label, group in groups.items():
        aurocs = [compute_auroc(rng.choices(group, k=len(group))) for _ in range(1000)]
        low, high = np.percentile(aurocs, [2.5, 97.5])
        print(f"{label}: {compute_auroc(group):.3f} [{low:.3f}, {high:.3f}], {len(group)} chains")


def main(_: dict[str, str]) -> None:
    rows = ROW_BUILDERS[DATA.value.partition(":")[0]](DATA.value, SPLIT.value, PROBLEMS.value)
    needed = np.concatenate([row["needed"] for row in rows])
    print(f"{needed.sum()} needed and {(~needed).sum()} unneeded steps")
    print_aurocs("position and length", add_baseline_scores(rows))
    policy = zen_cot.load_policy(MODEL.value)
    for mode in MODES.value:
        start = time.process_time()
        options: Row = {"samples": SAMPLES.value, "openings": OPENINGS.value}
        print_aurocs(mode, zen_cot.importance(rows, policy, mode, **options))
        print(f"{mode} took {time.process_time() - start:.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    script.run_script(main)
