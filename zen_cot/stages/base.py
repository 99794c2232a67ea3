"""What a stage starts from, and what it provides to the pipeline and to `plan`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from zen_cot.inference.sampler import Sampling
from zen_cot.models.networks import Model, Params
from zen_cot.runtime.devices import describe_local_device
from zen_cot.stages import microbatches
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Problem
from zen_cot.training import health
from zen_cot.training.loop import Batch
from zen_cot.training.update import Learner


@dataclasses.dataclass(frozen=True)
class StageInputs:
    task: Task
    policy: Model
    problems: Sequence[Problem] = ()  # To sample chains for.
    corpus: Sequence[Problem] = ()  # With solutions to train on.
    prm: Model | None = None  # For the PRM stage, what it starts from. For VCoT, the reward's.
    reward: Callable[..., Any] | None = None  # `vcot.reward`, if it is loaded already.


class Stage:
    """A subclass sets the attributes below, and implements `make_batch`."""

    name: str  # Its section of the config.
    headline: str  # The metric that the progress bar shows.
    learner_name: str  # The learner whose weights are the stage's result.
    model: Model  # That learner's network and initial weights.
    learners: dict[str, Learner]
    frozen_models: Sequence[Model] = ()  # Other models that stay in device memory.
    sampling: Sampling | None = None  # If the stage samples from a policy.

    def __init__(self, config: ConfigDict, inputs: StageInputs) -> None:
        """A subclass must read `self.config`, in which every microbatch shape is resolved."""
        problems = [] if config.prompt_width else inputs.problems or inputs.corpus
        decoders = [model.config for model in (inputs.policy, inputs.prm) if model]
        prompt_lengths = microbatches.measure_prompts(inputs.policy, problems)
        device = describe_local_device()
        self.config = microbatches.resolve_shapes(config, device, decoders, prompt_lengths)
        self.inputs = inputs

    def make_batch(self, step: int, params: Mapping[str, Params]) -> Batch:
        raise NotImplementedError

    def check_history(self, history: health.History) -> None:
        is_final = len(history) == self.config[self.name].steps
        health.check_supervised(history, self.learner_name, is_final)

    def get_trained_model(self, params: Mapping[str, Params], history: health.History) -> Model:
        return self.model.with_params(params[self.learner_name])

    def get_auxiliary_models(self, params: Mapping[str, Params]) -> dict[str, Model]:
        """Returns other trained models to save, by directory name."""
        return {}
