"""Trains an embedded base model from random weights, on text with no scratchpad and no labels.

Trained on solutions only, a model this small does not learn to retrieve a fact. So it first copies
random phrases, then mostly restates facts, and the problems become longer during training.
"""

import dataclasses
import random
from collections.abc import Mapping

import jax.numpy as jnp
from ml_collections import ConfigDict

from zen_cot.data import shuffle
from zen_cot.models import networks
from zen_cot.models.config import DecoderConfig
from zen_cot.models.networks import Model, Params
from zen_cot.packing import Layout
from zen_cot.stages import objectives
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.stages.documents import Document, build_document_batch
from zen_cot.tasks.synthetic import base_corpus, generator
from zen_cot.tasks.synthetic.task import SyntheticTask
from zen_cot.training.health import History
from zen_cot.training.loop import Batch
from zen_cot.training.optimizers import Optimizer
from zen_cot.training.update import Learner

COPYING_STEPS = 400
RESTATING_STEPS = 800
RESTATING_RATE_EARLY, RESTATING_RATE_LATE = 0.7, 0.1
STEPS_PER_LENGTH = 200  # Training steps before problems may be one step longer.


class PretrainStage(Stage):
    name = "pretrain"
    headline = "policy/loss"
    learner_name = "policy"

    def __init__(self, config: ConfigDict) -> None:
        network = networks.Policy(DecoderConfig(base_corpus.VOCAB_SIZE, **config.decoder))
        self.model = networks.init_random_model(network, base_corpus.make_tokenizer(), config.seed)
        self.config, self.inputs = config, StageInputs(SyntheticTask(), self.model)
        objective = objectives.NextTokenObjective(network)
        optimizer = Optimizer(steps=config.steps, **config.optimizer)
        layout = Layout(config.rows, config.width)
        self.learners = {"policy": Learner(self.model.params, objective, optimizer, layout)}
        self._tag_ids = jnp.array(self.model.tokenizer.encode("".join(base_corpus.MARKUP)))
        self._tag_embeddings = self.model.params["decoder"]["embedding"][self._tag_ids]

    def make_batch(self, step: int, params: Mapping[str, Params]) -> Batch:
        tokenizer = self.model.tokenizer
        documents = [
            Document(tokenizer.encode_prompt(prompt), [*tokenizer.encode(text), *tokenizer.end_ids])
            for prompt, text in self._generate_texts(step)
        ]
        return build_document_batch(documents, self.learners["policy"].layout)

    def check_history(self, history: History) -> None:
        """The curriculum makes the loss rise, so only the loop's own checks apply."""

    def get_trained_model(self, params: Mapping[str, Params], history: History) -> Model:
        # Training makes all unseen tokens' embeddings equal, so the tags get their initial ones.
        decoder = params["policy"]["decoder"]
        embedding = decoder["embedding"].at[self._tag_ids].set(self._tag_embeddings)
        return self.model.with_params({"decoder": decoder | {"embedding": embedding}})

    def _generate_texts(self, step: int) -> list[tuple[str, str]]:
        config, rng = self.config, random.Random(f"{self.config.seed}/{step}")
        if step < COPYING_STEPS:
            return [(base_corpus.generate_random_phrases(rng),) * 2 for _ in range(config.problems)]
        corpus = generator.Corpus(**config.corpus)
        max_steps = min(corpus.max_steps, corpus.min_steps + step // STEPS_PER_LENGTH)
        split = generator.ProblemSplit(dataclasses.replace(corpus, max_steps=max_steps), "train")
        restating_rate = RESTATING_RATE_EARLY if step < RESTATING_STEPS else RESTATING_RATE_LATE
        texts = []
        for problem in shuffle.sample_batch(split, config.problems, config.seed, "pretrain", step):
            if rng.random() < restating_rate:
                texts.append((problem.text, base_corpus.generate_restated_facts(problem, rng)))
            else:
                texts.append((problem.text, base_corpus.generate_prose_solution(problem, rng)))
        return texts
