"""Computes a PRM's label probabilities for chains, and compares them with the chains' labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from zen_cot import losses
from zen_cot.data.chain_rows import Record
from zen_cot.errors import InputError
from zen_cot.inference import lengths, scoring
from zen_cot.models.networks import Model
from zen_cot.text.chains import Chain, Problem

CALIBRATION_BIN_COUNT = 10
_PROBLEMS_PER_BATCH = 64


def score_labelled_chains(prm: Model, problems: Sequence[Problem]) -> list[Record]:
    """Returns a record per labelled chain, with P(-1), P(0) and P(+1) for each step."""
    if not (labelled := [problem for problem in problems if problem.labels]):
        raise InputError("the data has no step labels to evaluate a PRM on")
    lengths.check_lengths([prm], lengths.locate_problems(labelled))
    probabilities = compute_probabilities(prm, labelled)
    return [
        {
            "problem": problem.text,
            "steps": list(chain.steps),
            "alternative": index > 0,
            "labels": list(labels[:-1]),
            "probabilities": chain_probabilities[index][:-1].tolist(),
        }
        for problem, chain_probabilities in zip(labelled, probabilities, strict=True)
        for index, (chain, labels) in enumerate(problem.iter_labelled_chains())
    ]


def compute_probabilities(prm: Model, problems: Sequence[Problem]) -> list[list[np.ndarray]]:
    """Returns an array of shape [steps + 1, 3] for each labelled chain of each problem."""
    probabilities = []
    for start in tqdm(range(0, len(problems), _PROBLEMS_PER_BATCH), "scoring", delay=2, leave=None):
        batch = problems[start : start + _PROBLEMS_PER_BATCH]
        # Chains with the same problem text share its prompt and their common steps.
        groups: dict[str, list[Chain]] = {problem.text: [] for problem in batch}
        for problem in batch:
            groups[problem.text] += [chain for chain, _ in problem.iter_labelled_chains()]
        texts, chains_by_text = list(groups), list(groups.values())
        outputs = iter(scoring.start_label_probabilities(prm, texts, chains_by_text, None, True)())
        by_text = {text: iter([next(outputs) for _ in chains]) for text, chains in groups.items()}
        for problem in batch:
            arrays = by_text[problem.text]
            probabilities.append([next(arrays) for _ in problem.iter_labelled_chains()])
    return probabilities


def summarize_records(records: Sequence[Record], threshold: float = 0.0) -> dict[str, Any]:
    """Returns ProcessBench's F1 and per-step metrics. A step with q < `threshold` is flagged."""
    error_matches: list[bool] = []
    clean_matches: list[bool] = []
    for record in records:
        if not record["alternative"] and record["steps"]:
            is_flagged = losses.step_quality(np.array(record["probabilities"])) < threshold
            is_wrong = np.array([label == -1 for label in record["labels"]])
            if is_wrong.any():
                error_matches.append(is_flagged.any() and is_flagged.argmax() == is_wrong.argmax())
            else:
                clean_matches.append(not is_flagged.any())
    error_accuracy, clean_accuracy = _compute_mean(error_matches), _compute_mean(clean_matches)

    steps = [
        (label, *probabilities)
        for record in records
        for label, probabilities in zip(record["labels"], record["probabilities"], strict=True)
        if label is not None
    ]
    table = np.array(steps).reshape(-1, 4)
    labels, probabilities = table[:, 0], table[:, 1:]
    predicted_labels = probabilities.argmax(-1) - 1
    calibration = _compute_calibration(probabilities[:, 0], labels == -1)
    return {
        "n": len(error_matches) + len(clean_matches),
        "threshold": threshold,
        "first_error_found": error_accuracy,
        "clean_passed": clean_accuracy,
        "f1": _compute_harmonic_mean(error_accuracy, clean_accuracy),
        "label_accuracy": {
            str(label): _compute_mean(predicted_labels[labels == label] == label)
            for label in (-1, 0, 1)
        },
        "calibration_error": sum(
            entry["steps"] / len(labels) * abs(entry["predicted"] - entry["observed"])
            for entry in calibration
        ),
        "calibration": calibration,
    }


def _compute_calibration(error_probabilities: np.ndarray, is_wrong: np.ndarray) -> list[Record]:
    """Returns the predicted and observed error rates in each non-empty probability bin."""
    bins = np.minimum(error_probabilities * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1)
    bins = bins.astype(int)
    return [
        {
            "steps": int((bins == index).sum()),
            "predicted": float(error_probabilities[bins == index].mean()),
            "observed": float(is_wrong[bins == index].mean()),
        }
        for index in np.unique(bins)
    ]


def _compute_harmonic_mean(first: float | None, second: float | None) -> float | None:
    if first is None or second is None:
        return None
    return 2 * first * second / (first + second) if first and second else 0.0


def _compute_mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None
