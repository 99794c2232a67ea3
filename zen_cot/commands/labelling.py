"""The verb `label`. With the verifier or an endpoint, it does not import JAX."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zen_cot.data import chain_rows
from zen_cot.data.chain_rows import Record
from zen_cot.data.rows import InputRecord, to_input_records
from zen_cot.errors import InputError
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.inference import lengths
from zen_cot.labelling.judge import Judge
from zen_cot.labelling.methods import METHODS, LabelResult, LabelSettings
from zen_cot.tasks.registry import TaskLike, load_task
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement
from zen_cot.text.chains import Chain, Problem

if TYPE_CHECKING:
    from zen_cot.models.networks import Model
    from zen_cot.runtime.storage import Source


def label(
    rows: Iterable[Mapping[str, Any]],
    methods: Sequence[str] = ("symbolic",),
    *,
    judge: "Source | Judge | None" = None,
    confidence: float = 0.7,
    model: "Source | Model | None" = None,
    completions: int = 8,
    temperature: float = 1.0,
    max_new_tokens: int = 256,
    seed: int = 0,
    prompt_template: str = "",
    task: TaskLike = "",
) -> list[Record]:
    """Rows {problem, steps} gain `labels` and `reasons`: each step's lowest label of `methods`.

    `judge` is a model or an `Endpoint`. `monte_carlo` samples completions of `model` from each
    step, and `importance` masks each step. They need the rows' `answer`, as does `outcome`.
    `prompt_template` applies to `model`.
    """
    methods = [methods] if isinstance(methods, str) else methods
    check_methods(methods, judge, model)
    if not 0.5 <= confidence <= 1 or min(completions, max_new_tokens) < 1 or not temperature > 0:
        raise InputError(
            "confidence must be from 0.5 to 1; completions, temperature and max_new_tokens above 0"
        )
    task, input_rows = preload_task(task), to_input_records(rows)
    settings = LabelSettings(load_task(task), confidence=confidence, seed=seed)
    problems = [read_problem(row, methods, settings.task) for row in input_rows]
    if model is not None:
        from zen_cot.attribution.estimators import Estimator
        from zen_cot.inference.sampler import Sampling
        from zen_cot.models.pretrained import load_policy

        policy = load_policy(model, prompt_template)
        settings = dataclasses.replace(
            settings,
            task=select_task(task, policy),
            policy=policy,
            estimator=Estimator("resample", completions, seed) if "importance" in methods else None,
            sampling=Sampling(max_new_tokens, temperature, completions),
        )
        located_problems = zip((row.location for row in input_rows), problems, strict=True)
        new_token_count = max_new_tokens if "monte_carlo" in methods else 0
        lengths.check_lengths([policy], located_problems, new_token_count)
    if judge is not None and not callable(judge):
        from zen_cot.labelling.local_judge import load_judge

        judge = load_judge(judge)
    settings = dataclasses.replace(settings, judge=judge)

    method_results = [_run_method(name, problems, settings) for name in METHODS if name in methods]
    return [
        chain_rows.add_step_fields(row, problem, _merge_results(results))
        for row, problem, *results in zip(input_rows, problems, *method_results, strict=True)
    ]


def read_problem(row: InputRecord, methods: Sequence[str], task: Task) -> Problem:
    if any(METHODS[name].grades_answers for name in methods):
        return chain_rows.read_answered_chain(row, task)
    return chain_rows.read_chain(row, task)


def check_methods(methods: Sequence[str], judge: object, model: object) -> None:
    if not methods or not set(methods) <= set(METHODS):
        raise InputError(f"methods must be among {', '.join(METHODS)}")
    policy_methods = [name for name, method in METHODS.items() if method.needs_policy]
    for names, argument, value in ((["judge"], "judge", judge), (policy_methods, "model", model)):
        is_needed = any(name in methods for name in names)
        if is_needed != (value is not None):
            raise InputError(
                f"the method {' or '.join(names)} and a {argument} go together: "
                "give both or neither"
            )


def _run_method(
    name: str, problems: Sequence[Problem], settings: LabelSettings
) -> list[LabelResult]:
    chains = [problem.solution for problem in problems]
    if METHODS[name].grades_answers:  # A row's prediction may be stated in its steps only.
        chains = [Chain(x.steps, chain_rows.get_chain_answer(settings.task, x)) for x in chains]
    return METHODS[name].compute_results(list(zip(problems, chains, strict=True)), settings)


def _merge_results(results: Sequence[LabelResult]) -> Record:
    """Returns the fields for one chain, with the lowest label of each step."""
    record = {name: value for result in results for name, value in result.output_fields.items()}
    step_judgements = zip(*(result.verdict.steps for result in results), strict=True)
    lowest = [min(judgements, key=_get_rank) for judgements in step_judgements]
    record["labels"] = [judgement.label for judgement in lowest]
    record["reasons"] = [judgement.reason for judgement in lowest]
    return record


def _get_rank(judgement: Judgement) -> int:
    return 2 if judgement.label is None else judgement.label
