"""The stages of one config: their inputs, their directories, and training them."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from zen_cot import rewards, sharding, user_code
from zen_cot.config import STAGES, with_overrides
from zen_cot.data import datasets, held_out
from zen_cot.data.generated import GeneratedDataset
from zen_cot.errors import InputError
from zen_cot.evaluation import solver
from zen_cot.inference import lengths
from zen_cot.models import compute, pretrained, saving, weights, workdirs
from zen_cot.models.networks import Model
from zen_cot.pipeline import config_checks, model_sources, stage_directory, training, validating
from zen_cot.runtime import storage
from zen_cot.runtime.devices import describe_local_device
from zen_cot.stages import settings
from zen_cot.stages.base import Stage, StageInputs
from zen_cot.stages.table import STAGE_TYPES, list_stages
from zen_cot.tasks import registry
from zen_cot.text.chains import Problem
from zen_cot.text.tokens import PLAIN_PROMPT
from zen_cot.training import wandb_log


@dataclasses.dataclass
class Experiment:
    config: ConfigDict
    workdir: Path
    model: str | None = None  # Replaces the policy of the earlier stages.
    prm: str | None = None
    shared: bool = (
        False  # In a sweep, directories are named by their settings, and points share them.
    )
    _shared_directories: dict[str, Path] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        config_checks.check_experiment_config(self.config)
        if self.config.compute.dtype == "auto":
            self.config = with_overrides(self.config, {"compute.dtype": self._choose_dtype()})
        # Loaded together and once, so that an edit during the run changes neither.
        task, vcot = self.config.task, self.config.vcot
        self.task, self._reward = settings.load_task(self.config), rewards.load_reward(vcot.reward)
        self.task_fingerprint = (
            user_code.compute_fingerprint(task) if user_code.is_reference(task) else None
        )
        self._reward_fingerprint = rewards.compute_fingerprint(vcot.reward, vcot.gamma)

    @property
    def stages(self) -> tuple[str, ...]:
        return list_stages(self.config)

    @property
    def policies(self) -> list[str]:
        """The policies that `run` evaluates. `base` is `config.model`, if RL starts from it."""
        first = "scratchpad" if "scratchpad" in self.stages else "base"
        return [first, "vcot"] if "vcot" in self.stages else [first]

    @property
    def has_prm(self) -> bool:
        return bool(self.prm or self.config.prm.model) or "prm" in self.stages

    def use_mesh(self) -> Any:
        return sharding.use_mesh(self.config.mesh.to_dict())

    @functools.cached_property
    def data(self) -> datasets.Dataset:
        return settings.load_dataset(self.config, self.task, self._external_evaluation_keys)

    @functools.cached_property
    def evaluation_data(self) -> tuple[str, list[Problem]]:
        """The data set's name, and the problems."""
        source, split = self.config.evaluation.data, self.config.evaluation.split
        limit = self.config.evaluation.problems
        if source:
            name, problems = datasets.load_evaluation_problems(source, split, limit, task=self.task)
        else:
            name, problems = self.data.name, self.data.get_evaluation_problems(split, limit)
        return name, datasets.filter_answered_problems(name, problems, task=self.task)

    @functools.cached_property
    def evaluation_digest(self) -> str:
        return stage_directory.compute_digest(self.evaluation_data)

    @functools.cached_property
    def _external_evaluation_keys(self) -> set[int]:
        source = self.config.evaluation.data
        return datasets.read_evaluation_keys(source, task=self.task) if source else set()

    @functools.cached_property
    def _prm_data(self) -> datasets.Dataset:
        if not self.config.prm.data or not self.config.prm.steps:
            return self.data
        excluded = self._external_evaluation_keys | self.data.get_evaluation_keys()
        return datasets.load_dataset(
            self.config.prm.data, excluded, all_for_training=True, task=self.task
        )

    def get_stage_config(self, stage: str) -> ConfigDict:
        """Before RL, `shared_seed` replaces `seed`, so that seeds can share those stages."""
        if stage == "vcot" or self.config.shared_seed < 0:
            return self.config
        return with_overrides(self.config, {"seed": self.config.shared_seed})

    def describe_inputs(self, stage: str) -> dict[str, Any]:
        """Returns everything that the stage's weights depend on."""
        fields = stage_directory.get_stage_fields(self.get_stage_config(stage), stage)
        if stage != "base":
            fields["training_data"] = _identify_dataset(self.data)
        uses_grader = "scratchpad" in self.stages and self.task.overrides("grade_answer")
        if uses_grader and isinstance(self.data, datasets.PreparedDataset):
            # The user's grader selects the solutions that the scratchpad stage imitates.
            fields["rejected_solutions"] = stage_directory.compute_digest(
                self.data.unsound_indices.tolist()
            )
        fingerprints = {
            name: self._fingerprint_model(fields[name], first_stage)
            for name, first_stage in (("model", "scratchpad"), ("prm.trunk", "prm"))
            if name in fields
        }
        if fields.get("prm.model"):
            fingerprints["prm.model"] = self.fingerprint_prm()
        if stage in STAGES[1:]:
            fields["prm_data"] = _identify_dataset(self._prm_data)
            fingerprints["task"] = self.task_fingerprint
        if stage == "vcot":
            fingerprints["vcot.reward"] = self._reward_fingerprint
            if "prm" in self.stages and not self.prm:
                fingerprints["prm.task"] = fingerprints["task"]
        return fields | {"fingerprints": fingerprints}

    def get_directory(self, stage: str) -> Path:
        if not self.shared:
            return self.workdir / stage
        if stage not in self._shared_directories:
            self._shared_directories[stage] = self._find_shared_directory(stage)
        return self._shared_directories[stage]

    def check_stages(self, stages: Sequence[str]) -> None:
        """Raises now what a later stage would raise when it starts."""
        config = self.config
        for stage in reversed(stages):  # A stage's settings include those of the ones before it.
            if stage in STAGES and stage not in self.stages:
                raise InputError(
                    f"this config skips the {stage} stage: see {stage}.steps, chain_format and "
                    "scratchpad.chain_of_thought"
                )
            stage_directory.check_resumable(
                self.get_directory(stage), stage, self._get_settings(stage)
            )
        if "vcot" in stages and not config.vcot.outcome_reward and not self.has_prm:
            raise InputError("vcot.outcome_reward=false needs a PRM, but prm.steps is 0")
        if "vcot" in stages and config.vcot.label_fraction and not self.has_prm:
            raise InputError("vcot.label_fraction above 0 needs a PRM, but prm.steps is 0")
        if config.wandb_project:
            wandb_log.import_wandb()
        for stage in stages:
            self._load_problems(stage)
        sources = [(self.stages[0], self.model or config.model), ("prm", config.prm.trunk)]
        for stage, source in sources:
            if stage in stages and source and not self._is_finished(stage):
                weights.check_mesh(pretrained.read_config(self._resolve_model(source, stage)))
        if config.prm.model and not self.prm and not self._is_finished("vcot"):
            weights.check_mesh(pretrained.read_prm_config(config.prm.model))

    def check_evaluation(self) -> None:
        """Raises before training what the evaluation would raise after it."""
        config, (_, problems) = self.config, self.evaluation_data
        if self._is_finished(self.stages[-1]):
            return
        has_scratchpad = "scratchpad" in self.stages and self._is_finished("scratchpad")
        source = self.get_directory("scratchpad") if has_scratchpad else config.model
        policy = pretrained.load_metadata(source, config.prompt_template)
        if shots := config.evaluation.shots:
            policy = solver.add_few_shot_prompt(policy, self.data, shots, config.seed)
        trunk = None
        if config.prm.trunk and "prm" in self.stages and not self._is_finished("prm"):
            trunk = pretrained.load_metadata(config.prm.trunk)
        lengths.check_prompt_lengths([policy, trunk], problems, config.evaluation.max_new_tokens)

    def train(self, name: str) -> Path:
        """Trains or resumes a stage, unless it is finished. Returns its model's directory."""
        directory = self.get_directory(name)
        with stage_directory.lock_directory(directory, wait=True):
            if not self._is_finished(name):
                stage, source = self._make_stage(name), self._find_start_model(name)
                description = {
                    "start_model": workdirs.describe_source(source, directory),
                    "task_name": stage.model.task_name,
                }
                validation = validating.make_validation(stage, self.data)
                training.train_stage(
                    stage, directory, self._get_settings(name), description, validation
                )
        return directory / "model"

    def load_policy(self, name: str) -> Model:
        """Loads one of `policies`."""
        if name == "base":
            return self._load_start_model(self.config.model, self.config.prompt_template)
        return pretrained.load_policy(self.get_directory(name)).with_compute(**self.config.compute)

    def load_prm(self, source: storage.Source = "") -> Model:
        """Loads `source`, or else the PRM that scores this experiment's chains."""
        if not (source := source or self.prm or ""):
            is_trained = "prm" in self.stages
            source = (
                self._get_finished_model("prm", "--prm") if is_trained else self.config.prm.model
            )
        return pretrained.load_prm(source).with_compute(**self.config.compute)

    def fingerprint_prm(self) -> str | None:
        """Identifies `prm.model` by its files, if they are local."""
        return self._fingerprint_model(self.config.prm.model, "prm", ("prm",))

    def _choose_dtype(self) -> str:
        """A work directory keeps the dtype that it was trained in, on another device too."""
        directories = [self.workdir / stage for stage in STAGE_TYPES]
        if self.shared:
            points = (point for study in self.config.sweep.studies for point in study[1])
            is_swept = any("compute.dtype" in point for point in points)
            directories = [] if is_swept else sorted(self.workdir.glob("seed*/*-*"))
        trained = filter(stage_directory.has_weights, directories)
        stored = (stage_directory.read_settings(x).get("compute.dtype") for x in trained)
        return compute.resolve_dtype(next(filter(None, stored), "auto"), describe_local_device())

    def _make_stage(self, name: str) -> Stage:
        config = self.get_stage_config(name)
        policy = self._load_input(self._find_start_model(name), name, config.prompt_template)
        if name != "extractor":
            policy.config.check_length(config.max_new_tokens)
        prm = None
        if name == "vcot" and self.has_prm:
            prm = self.load_prm()
        elif name == "prm" and config.prm.model:
            prm = self.load_prm(config.prm.model)
        elif name == "prm" and config.prm.trunk:
            prm = self._load_input(self._resolve_model(config.prm.trunk, name), name, "")
        inputs = StageInputs(self.task, policy, *self._load_problems(name), prm, self._reward)
        stage = STAGE_TYPES[name](config, inputs)
        sources = [self.data, self._prm_data] if name == "prm" else [self.data]
        keys = [stage.model.training_keys, *map(held_out.read_training_keys, sources)]
        stage.model = dataclasses.replace(
            stage.model,
            training_keys=held_out.merge_keys(keys),
            task_name=registry.get_task_name(self.task),
        )
        return stage

    def _load_problems(self, stage: str) -> tuple[Sequence[Problem], Sequence[Problem]]:
        """Returns `StageInputs.problems` and `StageInputs.corpus`."""
        if stage == "vcot":
            return self.data.get_training_problems("answer"), ()
        if stage != "prm":
            return (), self.data.get_training_problems("solution")
        prm = self.config.prm
        corpus = self._prm_data.get_training_problems("steps") if prm.corpus_problems else ()
        return self.data.get_training_problems("answer") if prm.policy_problems else (), corpus

    def _find_start_model(self, stage: str) -> storage.Source:
        if self.model or stage not in STAGES[1:] or "scratchpad" not in self.stages:
            return self._resolve_model(self.model or self.config.model, stage)
        return self._get_finished_model("scratchpad", "--model")

    def _load_input(self, source: storage.Source, stage: str, template: str) -> Model:
        directory = self.get_directory(stage)
        version = stage_directory.get_format_version(directory, stage, self._get_settings(stage))
        # Format 1 used no chat template by default, and a resumed stage must keep its prompt.
        if version == 1 and not template and pretrained.load_metadata(source).is_foreign:
            template = PLAIN_PROMPT
        return self._load_start_model(source, template)

    def _load_start_model(self, source: storage.Source, template: str) -> Model:
        model = pretrained.load_policy(source, template).with_compute(**self.config.compute)
        return dataclasses.replace(model, chain_format=self.config.chain_format)

    def _get_finished_model(self, stage: str, flag: str) -> Path:
        if not self._is_finished(stage):
            raise InputError(
                f"{self.workdir} has no finished {stage} stage: train it first, or give {flag}"
            )
        return self.get_directory(stage) / "model"

    def _is_finished(self, stage: str) -> bool:
        directory = self.get_directory(stage)
        updates = stage_directory.find_updates(directory, self.describe_inputs(stage))
        return saving.is_saved(directory / "model") and not updates

    def _get_settings(self, stage: str) -> dict[str, Any]:
        fields = self.describe_inputs(stage)
        fields["fingerprints"] |= {
            "--model": self._fingerprint_model(self.model, stage),
            "--prm": self._fingerprint_model(self.prm, stage, ("prm",)),
        }
        return fields | {"--model": self.model, "--prm": self.prm}

    def _find_shared_directory(self, stage: str) -> Path:
        """Returns a directory with equivalent settings, or else one named by a hash of them."""
        expected = self.describe_inputs(stage)
        parent = self.workdir / f"seed{expected.get('seed', self.config.seed)}"
        if (named := parent / f"{stage}-{stage_directory.compute_digest(expected)}").exists():
            return named
        for directory in sorted(parent.glob(f"{stage}-*")):
            if not stage_directory.list_changes(stage_directory.read_settings(directory), expected):
                return directory
        return named

    def _resolve_model(self, source: str, stage: str) -> storage.Source:
        return model_sources.resolve_model(source, self.workdir, stage)

    def _fingerprint_model(
        self, source: str | None, stage: str, stages: tuple[str, ...] = workdirs.POLICY_STAGES
    ) -> str | None:
        if not source:
            return None
        return model_sources.fingerprint_source(source, self.workdir, stage, stages)


def _identify_dataset(dataset: datasets.Dataset) -> str:
    """The prefix tells `stage_directory` that an edit to the task's code changes this data."""
    return "generated-" * isinstance(dataset, GeneratedDataset) + dataset.digest
