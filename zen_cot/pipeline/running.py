"""The verbs `train` and `run`."""

import dataclasses
from pathlib import Path

from ml_collections import ConfigDict

from zen_cot import user_code
from zen_cot.data import datasets, rows
from zen_cot.errors import InputError
from zen_cot.evaluation import results
from zen_cot.evaluation.evaluator import Evaluator
from zen_cot.evaluation.results import ResultRecord
from zen_cot.evaluation.task_selection import select_task
from zen_cot.models import workdirs
from zen_cot.pipeline import stage_directory
from zen_cot.pipeline.experiment import Experiment
from zen_cot.reporting import display
from zen_cot.reporting.writing import report
from zen_cot.runtime import hosts, storage
from zen_cot.runtime.devices import describe_local_device
from zen_cot.runtime.storage import Source
from zen_cot.stages import microbatches, settings
from zen_cot.tasks import registry


@dataclasses.dataclass(frozen=True)
class Results:
    rows: list[ResultRecord]  # As in results.json.
    example: display.AnnotatedChain  # By the first row's model: a shortcut, if it has one.

    def __str__(self) -> str:
        table = display.format_results_table(self.rows)
        return f"{table}\n\nOne of the {self.rows[0]['name']} model's chains:\n\n{self.example}"


def train(
    config: ConfigDict, workdir: Source, model: Source | None = None, prm: Source | None = None
) -> Path:
    """Trains or resumes `config.stage`, and returns the directory of its model.

    `model` and `prm` replace the outputs of the earlier stages in `workdir`.
    """
    model_source, prm_source = (str(source) if source else None for source in (model, prm))
    experiment = Experiment(config, storage.resolve_path(workdir), model_source, prm_source)
    if prm and config.stage != "vcot":
        raise InputError(f"config.stage={config.stage}: only the vcot stage takes a PRM")
    with experiment.use_mesh(), stage_directory.lock_directory(experiment.workdir):
        experiment.check_stages([config.stage])
        return experiment.train(config.stage)


def run(config: ConfigDict, workdir: Source) -> Results:
    """Trains or resumes every stage, evaluates the policies, and writes the report."""
    experiment = Experiment(config, storage.resolve_path(workdir))
    with stage_directory.lock_directory(experiment.workdir):
        result_rows = train_and_evaluate(experiment)
        hosts.run_on_primary_host(results.replace_run_rows, experiment.workdir, result_rows)
        hosts.run_on_primary_host(report, experiment.workdir)
    return Results(result_rows, _select_example(experiment.workdir / result_rows[0]["records"]))


def train_and_evaluate(experiment: Experiment) -> list[ResultRecord]:
    with experiment.use_mesh():
        check_experiment(experiment)
        if not experiment.shared:
            last_directory = experiment.get_directory(experiment.stages[-1])
            hosts.run_on_primary_host(workdirs.mark_scheduled, last_directory)
        for stage in experiment.stages:
            experiment.train(stage)
        return [evaluate_stage(experiment, name) for name in experiment.policies]


def check_experiment(experiment: Experiment) -> None:
    experiment.check_stages(experiment.stages)
    experiment.check_evaluation()


def get_records_path(experiment: Experiment, policy_name: str) -> Path:
    """The file name is a hash of the records' inputs, so that they are computed only once."""
    config, directory = experiment.config, experiment.get_directory(policy_name)
    fields = config.evaluation.to_dict() | {"data": experiment.evaluation_digest}
    # The default task is omitted, so that records from before tasks existed keep their names.
    if experiment.task_fingerprint:
        # `evaluation_digest` omits the extra columns, which only a user's task reads.
        extra_columns = [problem.extra_columns for problem in experiment.evaluation_data[1]]
        fields["task"] = [experiment.task_fingerprint, extra_columns]
    elif config.task not in ("", registry.get_default_name(_get_evaluation_source(config))):
        fields["task"] = config.task
    if policy_name == "base":  # It has no settings.json.
        model_identities = [experiment.describe_inputs("base")]
    else:
        model_identities = [stage_directory.read_identity(directory)]
    if "prm" in experiment.stages:
        model_identities.append(stage_directory.read_identity(experiment.get_directory("prm")))
    elif config.prm.model:
        model_identities.append({"prm": experiment.fingerprint_prm() or config.prm.model})
    digest = stage_directory.compute_digest([model_identities, fields])
    return directory / f"{config.evaluation.split}-{digest}.jsonl"


def evaluate_stage(experiment: Experiment, policy_name: str) -> ResultRecord:
    """Returns the results.json row of one of `experiment.policies`. Stored records are reused."""
    config, path = experiment.config, get_records_path(experiment, policy_name)
    evaluator, has_prm = _make_evaluator(experiment, policy_name), experiment.has_prm
    with stage_directory.lock_directory(path.parent, wait=True):
        if not path.exists():
            policy = experiment.load_policy(policy_name)
            prm = experiment.load_prm() if has_prm else None
            shapes = microbatches.resolve_shapes(
                config, describe_local_device(), [(prm or policy).config]
            )
            records = evaluator.compute_records(policy, prm, settings.get_layout(shapes, "prm"))
            hosts.run_on_primary_host(storage.write_file, path, rows.format_jsonl(records))
    gamma = reward = None
    if policy_name == "vcot":
        reward = config.vcot.reward
        gamma = config.vcot.gamma if has_prm or user_code.is_reference(reward) else 0.0
    row = evaluator.build_row(policy_name, list(rows.read_rows(path)), gamma=gamma, reward=reward)
    return row | {"records": path.relative_to(experiment.workdir).as_posix()}


def _get_evaluation_source(config: ConfigDict) -> str:
    return config.evaluation.data or config.data.source


def _make_evaluator(experiment: Experiment, policy_name: str) -> Evaluator:
    config = experiment.get_stage_config(policy_name)
    dataset_name, problems = experiment.evaluation_data
    task = select_task(
        experiment.task if config.task else "", data_source=_get_evaluation_source(config)
    )
    split = config.evaluation.split
    if config.evaluation.data:
        split = datasets.get_reported_split(config.evaluation.data, split)
    decoding, shot_count = settings.make_decoding(config), config.evaluation.shots
    few_shot_dataset = experiment.data if shot_count else None
    return Evaluator(task, dataset_name, split, problems, decoding, shot_count, few_shot_dataset)


def _select_example(records_path: Path) -> display.AnnotatedChain:
    chains = [
        display.AnnotatedChain(problem=record["problem"], **record["chains"][0])
        for record in rows.read_rows(records_path)
    ]
    return next((chain for chain in chains if chain.is_shortcut), chains[0])
