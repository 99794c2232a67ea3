"""Evaluates a policy on a data set, for `evaluate`, `run` and `sweep`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from zen_cot.data import held_out
from zen_cot.data.chain_rows import Record
from zen_cot.data.datasets import Dataset
from zen_cot.evaluation import rates, solver
from zen_cot.evaluation.results import ResultRecord
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem


@dataclasses.dataclass(frozen=True)
class Evaluator:
    task: Task
    dataset_name: str
    split: str
    problems: Sequence[Problem]
    decoding: solver.Decoding
    shot_count: int = 0
    few_shot_dataset: Dataset | None = None  # Required if `shot_count` is positive.

    def compute_records(
        self, policy: Model, prm: Model | None, layout: Layout | None = None
    ) -> list[Record]:
        """Returns a record for each problem that neither model was trained on."""
        training_keys = held_out.merge_keys(model.training_keys for model in (policy, prm) if model)
        problems = held_out.drop_trained_problems(self.dataset_name, self.problems, training_keys)
        if self.shot_count:
            assert self.few_shot_dataset is not None
            policy = solver.add_few_shot_prompt(
                policy, self.few_shot_dataset, self.shot_count, self.decoding.seed
            )
        return solver.solve_problems(policy, prm, self.task, problems, self.decoding, layout)

    def build_row(
        self, model_name: str, records: Sequence[Record], **training_settings: Any
    ) -> ResultRecord:
        """Returns the model's row of results.json, without the path of its records."""
        return {
            "name": model_name,
            "dataset": self.dataset_name,
            "split": self.split,
            "shots": self.shot_count,
            "temperature": self.decoding.temperature,
            "beam_width": self.decoding.beam_width,
            "seed": self.decoding.seed,
            **training_settings,
            **rates.summarize_records(records),
        }
