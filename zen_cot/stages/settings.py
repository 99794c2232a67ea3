"""Converts an experiment's ConfigDict to the values that the lower layers take."""

import dataclasses
import math
from collections.abc import Collection

from ml_collections import ConfigDict

from zen_cot import sharding
from zen_cot.attribution.estimators import Estimator
from zen_cot.data import datasets
from zen_cot.data.generated import GeneratedDataset
from zen_cot.evaluation.solver import Decoding
from zen_cot.inference.sampler import Sampling
from zen_cot.models import lora
from zen_cot.models.networks import Model
from zen_cot.packing import Layout
from zen_cot.stages import microbatches
from zen_cot.stages.objectives import ValueObjective
from zen_cot.tasks import registry
from zen_cot.tasks.synthetic import generator
from zen_cot.tasks.task import Task
from zen_cot.training.optimizers import Optimizer
from zen_cot.training.update import Learner, Objective


def load_task(config: ConfigDict) -> Task:
    return registry.load_task(config.task or registry.get_default_name(config.data.source))


def get_data_source(config: ConfigDict, task: Task) -> str:
    """Returns `data.source`, or if that is empty, the task's own problems or else GSM8K."""
    if config.data.source:
        return config.data.source
    if config.task == "synthetic":
        return generator.Corpus.name
    return GeneratedDataset.name if task.overrides("generate_problem") else "gsm8k"


def load_dataset(config: ConfigDict, task: Task, exclude: Collection[int] = ()) -> datasets.Dataset:
    source = get_data_source(config, task)
    if source == generator.Corpus.name:
        return generator.Corpus(**config.data.synthetic)
    return datasets.load_dataset(source, exclude, task=task)


def get_layout(config: ConfigDict, stage: str) -> Layout:
    """A stage's `rows` are for each device that shares the batch."""
    section, shard_count = config[stage], sharding.get_shard_count("batch")
    layout = Layout(section.rows * shard_count, section.width, config.prompt_width)
    if stage != "vcot":
        return layout
    prompt_rows = min(section.rows, math.ceil(section.problems / shard_count))
    return dataclasses.replace(layout, prompt_rows=prompt_rows * shard_count)


def get_importance_layout(config: ConfigDict) -> Layout:
    """A masked variant's prompt is the problem and the start of its chain."""
    layout = get_layout(config, "vcot")
    return Layout(layout.rows, layout.width, layout.prompt_width + config.max_new_tokens)


def prepare_trainable_model(model: Model, config: ConfigDict, stage: str) -> Model:
    return lora.add_adapters(model, config[stage].lora_rank, config[stage].lora_alpha, config.seed)


def make_learner(model: Model, objective: Objective, config: ConfigDict, stage: str) -> Learner:
    section = config[stage]
    updates = section.get("updates", 1)
    # The schedule counts updates, and the config counts batches.
    optimizer = Optimizer(steps=section.steps * updates, **section.optimizer)
    optimizer = dataclasses.replace(optimizer, warmup_steps=optimizer.warmup_steps * updates)
    trainable, frozen = lora.split_trainable(model.config, model.params)
    layout, shares_prompts = get_layout(config, stage), stage in ("prm", "vcot")
    layout = dataclasses.replace(
        layout, trims_padding=microbatches.should_trim_padding(model.config)
    )
    return Learner(trainable, objective, optimizer, layout, frozen, shares_prompts, updates)


def make_value_learner(model: Model, config: ConfigDict) -> Learner:
    optimizer = Optimizer(steps=config.vcot.steps, **config.vcot.value_optimizer)
    # The value network reads prompts only.
    layout = Layout(get_layout(config, "vcot").prompt_rows, config.prompt_width)
    return Learner(model.params, ValueObjective(model.network), optimizer, layout)


def make_estimator(config: ConfigDict) -> Estimator:
    return Estimator(seed=config.seed, **config.importance)


def make_decoding(config: ConfigDict) -> Decoding:
    names = (field.name for field in dataclasses.fields(Decoding) if field.name != "seed")
    return Decoding(seed=config.seed, **{name: config.evaluation[name] for name in names})


def make_training_sampling(config: ConfigDict) -> Sampling:
    """The PRM trains on chains that are sampled as those that it will score in VCoT."""
    vcot = config.vcot
    return Sampling(config.max_new_tokens, vcot.temperature, vcot.group_size, config.prompt_width)
