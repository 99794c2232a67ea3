"""Stage 2: trains the PRM on labelled chains, from the corpus and from the policy."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
from ml_collections import ConfigDict

from zen_cot.data import shuffle
from zen_cot.inference import lengths, rollouts
from zen_cot.models import networks, provenance
from zen_cot.models.networks import Model, Params
from zen_cot.stages import health, settings
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.stages.prm_trainer import ChainGroup, PrmTrainer
from zen_cot.training.health import History, get_values
from zen_cot.training.loop import Batch
from zen_cot.training.optimizers import Optimizer


class PrmStage(Stage):
    name = "prm"
    headline = "prm/accuracy"
    learner_name = "prm"

    def __init__(self, config: ConfigDict, inputs: StageInputs) -> None:
        super().__init__(config, inputs)
        config = self.config
        prm, backbone = config.prm, networks.PRM_BACKBONES[config.prm.backbone]
        model = inputs.prm or networks.truncate_layers(inputs.policy, backbone.size_ratio)
        if not prm.model:
            model = networks.add_new_head(model, networks.PRM_HEADS[prm.head], config.seed)
        optimizer = Optimizer(
            steps=prm.steps, head_learning_rate=prm.head_learning_rate, **prm.optimizer
        )
        self._trainer = PrmTrainer(config, inputs.task, model, optimizer)
        self.model, self.learners = self._trainer.model, {"prm": self._trainer.learner}
        self.frozen_models = [inputs.policy]
        self.sampling = settings.make_training_sampling(config) if prm.policy_problems else None
        self._get_sampled_block = functools.lru_cache(maxsize=1)(self._sample_block)

    def make_batch(self, step: int, params: Mapping[str, Params]) -> Batch:
        return self._trainer.build_batch(self._collect_groups(step), self.inputs.policy)

    def check_history(self, history: History) -> None:
        health.check_prm_labels(history, self.config.prm.steps)
        super().check_history(history)

    def get_trained_model(self, params: Mapping[str, Params], history: History) -> Model:
        scores_answer = has_trained_answer_score(history, self.config)
        return dataclasses.replace(self.model, params=params["prm"], scores_answer=scores_answer)

    def _collect_groups(self, step: int) -> list[ChainGroup]:
        config, prm = self.config, self.config.prm
        corpus = shuffle.sample_batch(
            self.inputs.corpus, prm.corpus_problems, config.seed, "prm", step
        )
        groups = [(problem, list(problem.iter_labelled_chains())) for problem in corpus]
        for index in range(step * prm.policy_problems, (step + 1) * prm.policy_problems):
            block, offset = divmod(index, config.vcot.problems)
            groups += self._get_sampled_block(block)[offset : offset + 1]
        return groups

    def _sample_block(self, block: int) -> list[ChainGroup]:
        """Samples in blocks of the VCoT stage's shape, so that both use one compiled sampler."""
        config, policy, count = self.config, self.inputs.policy, self.config.vcot.problems
        problems = shuffle.sample_batch(
            self.inputs.problems, count, config.seed, "prm problems", block
        )
        problems = lengths.filter_problems_by_length([policy], problems, config.max_new_tokens)
        if not problems or not self.sampling:
            return []
        rng = shuffle.make_rng(config.seed, "prm chains", block)
        groups = rollouts.sample_rollouts(
            policy, self.inputs.task, problems, self.sampling, rng, count
        )
        # A repeated chain would cost as much again, and it is usually a sound one.
        distinct_chains = (dict.fromkeys(x.chain for x in group) for group in groups)
        return [
            (problem, [(chain, ()) for chain in chains])
            for problem, chains in zip(problems, distinct_chains, strict=True)
        ]


def has_trained_answer_score(history: History, config: ConfigDict) -> bool:
    """Most data labels steps only. Half of the batches must have had an answer labelled +1."""
    if not (counts := get_values(history, "sound_answers")).size:
        return provenance.infer_scores_answer(config.to_dict())
    return bool(np.mean(counts > 0) >= 0.5)
