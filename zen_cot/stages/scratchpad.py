"""Stage 1: trains a base model on the scratchpad format and the mask token."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from zen_cot.data import shuffle
from zen_cot.inference import lengths
from zen_cot.models.networks import Params
from zen_cot.stages import objectives, settings
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.stages.documents import Document, build_document_batch
from zen_cot.text.chains import Problem
from zen_cot.text.scratchpad import MASK
from zen_cot.training.loop import Batch


class ScratchpadStage(Stage):
    name = "scratchpad"
    headline = "policy/loss"
    learner_name = "policy"

    def __init__(self, config: ConfigDict, inputs: StageInputs) -> None:
        super().__init__(config, inputs)
        config = self.config
        self.model = settings.prepare_trainable_model(inputs.policy, config, self.name)
        objective = objectives.NextTokenObjective(self.model.network)
        self.learners = {"policy": settings.make_learner(self.model, objective, config, self.name)}

    def make_batch(self, step: int, params: Mapping[str, Params]) -> Batch:
        seed, count = self.config.seed, self.config.scratchpad.problems
        problems = shuffle.sample_batch(self.inputs.corpus, count, seed, "scratchpad", step)
        rng, max_length = shuffle.make_rng(seed, "mask", step), self.model.config.max_positions
        documents = lengths.filter_by_length(
            [self._make_document(problem, rng) for problem in problems],
            lambda document: len(document.prompt) + len(document.completion) <= max_length,
        )
        batch = build_document_batch(documents, self.learners["policy"].layout)
        metrics = batch.metrics | {"too_long": count - len(documents)}
        return Batch(batch.packs if documents else {}, metrics)

    def _make_document(self, problem: Problem, rng: np.random.Generator) -> Document:
        """A masked step is an input but never a target.

        Some masks are inserted and replace nothing. Otherwise the model treats every mask as a
        missing step, and masking an irrelevant step has the same effect as masking a needed one.
        """
        config, tokenizer = self.config.scratchpad, self.model.tokenizer
        steps = list(problem.solution.steps) if config.chain_of_thought else []
        masked_part = -1
        if steps and (sample := rng.random()) < config.mask_rate + config.blank_rate:
            index = int(rng.integers(len(steps)))
            masked_part = index + 1  # Part 0 is the opening tag.
            if sample < config.mask_rate:
                steps[index] = MASK
            else:
                steps.insert(index, MASK)
        chain = dataclasses.replace(problem.solution, steps=tuple(steps))
        tokens, parts = tokenizer.encode_chain(chain)
        return Document(tokenizer.encode_prompt(problem.text), tokens, parts != masked_part)
