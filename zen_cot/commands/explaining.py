"""Annotates one chain with step importance, PRM scores and the verifier's labels."""

import dataclasses
from collections.abc import Sequence

from zen_cot.commands import solving
from zen_cot.commands.attributing import DEFAULT_MODE, compute_importance_fields, create_estimator
from zen_cot.data import fields
from zen_cot.data.chain_rows import get_chain_answer, read_chain
from zen_cot.data.rows import InputRecord
from zen_cot.errors import InputError
from zen_cot.evaluation.task_selection import preload_task, select_task
from zen_cot.inference import lengths, scoring
from zen_cot.models.networks import Model
from zen_cot.reporting.display import AnnotatedChain
from zen_cot.runtime.storage import Source
from zen_cot.tasks import calls
from zen_cot.tasks.registry import TaskLike, load_task
from zen_cot.tasks.task import Task
from zen_cot.text.chains import Chain, Problem, format_answer, split_accepted_answers

_LOCATION = "the chain"  # For error messages.

Answer = str | float | Sequence[str | float] | None


def explain(
    model: Source | Model,
    problem: solving.ProblemLike,
    steps: str | Sequence[str] | Chain | None = None,
    answer: Answer = None,
    prm: Source | Model | None = None,
    *,
    mode: str = DEFAULT_MODE,
    samples: int | None = None,
    matrix: bool = False,
    openings: bool = True,
    temperature: float = 1.0,
    seed: int = 0,
    prompt_template: str = "",
    task: TaskLike = "",
) -> AnnotatedChain:
    """Annotates `steps`, which may be lines of text, or else a chain sampled from the model.

    Importance is measured for `answer`, the problem's gold answer, or else the chain's answer.
    `prm` defaults to a work directory's own. The other options are those of `importance`.
    """
    estimator, task = create_estimator(mode, samples, seed, openings), preload_task(task)
    problem = replace_gold(solving.to_problem(problem, "problem", task), answer, load_task(task))
    policy, prm = solving.load_policy_and_prm(model, prm, prompt_template)
    task = select_task(task, policy)
    if steps is None:
        (solved,) = solving.solve(policy, problem, temperature=temperature, seed=seed, task=task)
        chain = Chain(tuple(solved["steps"]), solved["prediction"])
    else:
        chain = steps if isinstance(steps, Chain) else _parse_steps(problem.text, steps)
        chain = Chain(chain.steps, get_chain_answer(task, chain))

    importance_task, target = make_importance_target(task, problem, chain)
    lengths.check_lengths([policy], [(_LOCATION, target)])
    matrix = matrix or not estimator  # Mode `likelihood` computes it anyway.
    (results,) = compute_importance_fields(policy, importance_task, [target], estimator, matrix)
    verdict = calls.verify_chain(task, problem, chain)
    correct = None
    if calls.can_grade(task, problem):
        correct = calls.grade_answers(task, [(problem, chain.answer)])[0].correct
    return AnnotatedChain(
        problem=problem.text,
        steps=list(chain.steps),
        answer=target.answer,
        mode=mode,
        samples=estimator.samples if estimator else 0,
        **results,
        prediction=chain.answer,
        correct=correct,
        scores=scoring.score_steps(prm, [problem.text], [[chain]])[0].tolist() if prm else None,
        labels=verdict.labels,
        reasons=verdict.reasons,
    )


def replace_gold(problem: Problem, answer: Answer, task: Task) -> Problem:
    """Returns `problem` with `answer` as its gold answer, unless `answer` is None."""
    if answer is None:
        return problem
    gold = format_answer(answer)
    if not fields.has_custom_answers(task):
        gold = fields.extract_gold(split_accepted_answers(gold))
    return dataclasses.replace(problem, answer=gold)


def make_importance_target(task: Task, problem: Problem, chain: Chain) -> tuple[Task, Problem]:
    """Returns the task and the problem, with `chain` as its solution, that define the reward."""
    gold = problem.answer
    if not calls.can_grade(task, problem):
        if not chain.answer:
            raise InputError("the chain has no answer, and the problem has none: give answer=")
        gold = chain.answer
        if task.overrides("grade_answer"):  # A user's grader must only see real gold answers.
            task = Task()
    if not task.overrides("grade_answer"):  # The same seed as `importance` on a row of steps.
        chain = Chain(chain.steps, None)
    return task, Problem(problem.text, gold, chain, extra_columns=problem.extra_columns)


def _parse_steps(problem_text: str, steps: str | Sequence[str]) -> Chain:
    is_blank = isinstance(steps, str) and not steps.strip()
    row = InputRecord({"problem": problem_text, "steps": [] if is_blank else steps}, "", _LOCATION)
    return read_chain(row).solution
