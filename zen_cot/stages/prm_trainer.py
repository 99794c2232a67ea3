"""Labels chains and trains a PRM on them: in its own stage, and when VCoT refreshes it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from zen_cot.inference import lengths, scoring
from zen_cot.labelling import methods
from zen_cot.models import networks
from zen_cot.models.networks import Model
from zen_cot.packing import Segment
from zen_cot.stages import objectives, settings
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Chain, Labels, Problem
from zen_cot.training.loop import Batch
from zen_cot.training.optimizers import Optimizer
from zen_cot.training.update import Metrics

# A problem and its chains. A chain's labels are empty unless the data has them.
ChainGroup = tuple[Problem, list[tuple[Chain, Labels]]]


class _Example(NamedTuple):
    problem: Problem
    chain: Chain
    labels: Labels
    prompt_index: int


class PrmTrainer:
    def __init__(self, config: ConfigDict, task: Task, model: Model, optimizer: Optimizer) -> None:
        self._config, self._task = config, task
        self.model = settings.prepare_trainable_model(model, config, "prm")
        trains_decoder = networks.PRM_BACKBONES[config.prm.backbone].is_trained
        has_language_loss = trains_decoder and config.prm.language_weight > 0
        objective = objectives.PrmObjective(
            self.model.network, config.prm.loss, has_language_loss, trains_decoder
        )
        learner = settings.make_learner(self.model, objective, config, "prm")
        self.learner = dataclasses.replace(learner, optimizer=optimizer)
        if not trains_decoder:
            head = dict(self.model.params)
            frozen = {"decoder": head.pop("decoder")}
            self.learner = dataclasses.replace(self.learner, params=head, frozen=frozen)

    def build_batch(self, groups: Sequence[ChainGroup], policy: Model) -> Batch:
        """`policy` is needed for labels by importance."""
        candidates = [
            _Example(problem, chain, labels, prompt_index)
            for prompt_index, (problem, chains) in enumerate(groups)
            for chain, labels in chains
        ]
        examples = lengths.filter_by_length(
            candidates,
            lambda x: lengths.is_within_context(
                self.model, Problem(x.problem.text, solution=x.chain)
            ),
        )
        metrics: Metrics = {"too_long": len(candidates) - len(examples)}
        if not examples:
            return Batch({}, metrics)

        new_labels = iter(self._label_chains([x[:2] for x in examples if not x.labels], policy))
        labels = [example.labels or next(new_labels) for example in examples]
        if self.model.step_encoder:  # It has no label 0, and does not read the answer.
            labels = [(*(1 if x == 0 else x for x in chain[:-1]), None) for chain in labels]
        segments = [scoring.make_prm_segment(self.model, x.chain, x.prompt_index) for x in examples]
        segments = add_label_fields(segments, labels, self._config.prm.language_weight)
        packs = scoring.pack_completions(
            self.model,
            [problem.text for problem, _ in groups],
            scoring.share_common_steps(segments),
            self.learner.layout,
        )
        return Batch({"prm": packs}, metrics | _count_labels(labels))

    def _label_chains(self, chains: Sequence[tuple[Problem, Chain]], policy: Model) -> list[Labels]:
        config = self._config
        label_settings = methods.LabelSettings(
            self._task,
            across_hosts=True,
            policy=policy,
            estimator=settings.make_estimator(config),
            layout=settings.get_importance_layout(config),
        )
        method_name = "symbolic" if config.prm.labels == "verifier" else config.prm.labels
        return methods.label_chains(method_name, chains, label_settings)


def add_label_fields(
    segments: Sequence[Segment], labels: Sequence[Labels], language_weight: float
) -> list[Segment]:
    """Adds weights for the mean loss per labelled step, and per token of the +1 steps."""
    # The parts are the opening tag, the steps, the answer and the end token. NaN is unlabelled.
    part_labels = [np.array([None, *chain, None], float) for chain in labels]
    pairs = list(zip(part_labels, segments, strict=True))
    token_labels = [parts[segment.fields["scored"]] for parts, segment in pairs]
    target_masks = [parts[segment.fields["part"]] == 1 for parts, segment in pairs]
    step_count = max(1, sum(np.isfinite(label).sum() for label in token_labels))
    token_count = max(1, sum(mask.sum() for mask in target_masks))
    return [
        dataclasses.replace(
            segment,
            fields={
                **segment.fields,
                "label": np.nan_to_num(label).astype(int),
                "label_weight": np.isfinite(label) / step_count,
                "weight": mask * (language_weight / token_count),
            },
        )
        for segment, label, mask in zip(segments, token_labels, target_masks, strict=True)
    ]


def _count_labels(labels: Sequence[Labels]) -> Metrics:
    all_labels = [label for chain in labels for label in chain]
    step_labels = [label for chain in labels for label in chain[:-1]]
    return {
        "bad_steps": all_labels.count(-1) / len(all_labels),
        "unlabelled_steps": all_labels.count(None) / len(all_labels),
        "chains": len(labels),
        "sound_labels": step_labels.count(0) + step_labels.count(1),
        "bad_labels": step_labels.count(-1),
        "sound_answers": sum(chain[-1] == 1 for chain in labels),
    }
