"""Trains a model to find step boundaries, on solutions whose line breaks are removed."""

import itertools
from collections.abc import Mapping

from ml_collections import ConfigDict

from zen_cot import packing
from zen_cot.data import shuffle
from zen_cot.labelling import boundaries
from zen_cot.models import networks
from zen_cot.models.networks import Params
from zen_cot.stages import objectives, settings
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.training.loop import Batch


class ExtractorStage(Stage):
    name = "extractor"
    headline = "extractor/loss"
    learner_name = "extractor"

    def __init__(self, config: ConfigDict, inputs: StageInputs) -> None:
        super().__init__(config, inputs)
        config = self.config
        trunk = networks.truncate_layers(inputs.policy, config.extractor.size_ratio)
        model = networks.add_new_head(trunk, networks.StepExtractor, config.seed)
        self.model = settings.prepare_trainable_model(model, config, self.name)
        objective = objectives.BoundaryObjective(self.model.network)
        self.learners = {self.name: settings.make_learner(self.model, objective, config, self.name)}

    def make_batch(self, step: int, params: Mapping[str, Params]) -> Batch:
        seed, count, windows = self.config.seed, self.config.extractor.problems, []
        for problem in shuffle.sample_batch(self.inputs.corpus, count, seed, "extractor", step):
            steps = [" ".join(text.split()) for text in problem.solution.steps]
            ends = {end - 1 for end in itertools.accumulate(len(text) + 1 for text in steps)}
            windows += boundaries.encode_windows(self.model, " ".join(steps), ends)
        gap_count = max(1, sum((window.fields["gap"] > 0).sum() for window in windows))
        segments = [
            packing.Segment(x.tokens, {**x.fields, "weight": (x.fields["gap"] > 0) / gap_count})
            for x in windows
        ]
        packs = packing.pack_sequences(segments, self.learners[self.name].layout)
        return Batch({self.name: packs}, {})
