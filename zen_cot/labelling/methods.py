"""The table of step labelling methods, for the verb `label` and the PRM stage.

Modules that import JAX are imported on use, so that the verifier and an endpoint start without it.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from zen_cot.labelling import judge
from zen_cot.labelling.judge import Judge
from zen_cot.tasks import calls
from zen_cot.tasks.math.grader import Grade
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement, Verdict
from zen_cot.text.chains import Chain, Labels, Problem

if TYPE_CHECKING:
    from zen_cot.attribution.estimators import Estimator
    from zen_cot.inference.sampler import Sampling
    from zen_cot.models.networks import Model
    from zen_cot.packing import Layout

Chains = Sequence[tuple[Problem, Chain]]

_UNLABELLED_ANSWER = Judgement(None, "the method does not label this answer")


@dataclasses.dataclass(frozen=True)
class LabelSettings:
    """Each method needs only the fields that name it."""

    task: Task
    across_hosts: bool = False  # Divides grading and verification among hosts. Imports JAX.
    policy: "Model | None" = None  # importance, monte_carlo
    estimator: "Estimator | None" = None  # importance
    layout: "Layout | None" = None  # importance, optional
    sampling: "Sampling | None" = None  # monte_carlo
    seed: int = 0  # monte_carlo
    judge: Judge | None = None  # judge
    confidence: float = 0.7  # judge


class LabelResult(NamedTuple):
    verdict: Verdict
    output_fields: Mapping[str, Any] = {}  # `label` adds them to the row.


class Method(NamedTuple):
    compute_results: Callable[[Chains, LabelSettings], list[LabelResult]]
    grades_answers: bool = False
    needs_policy: bool = False


def label_chains(method_name: str, chains: Chains, settings: LabelSettings) -> list[Labels]:
    """Returns each chain's labels: one per step, then the answer's."""
    results = METHODS[method_name].compute_results(chains, settings)
    return [tuple(result.verdict.labels) for result in results]


def _label_by_verifier(chains: Chains, settings: LabelSettings) -> list[LabelResult]:
    if settings.across_hosts:
        from zen_cot.inference import rollouts

        return list(map(LabelResult, rollouts.verify_chains(settings.task, chains)))
    return [LabelResult(calls.verify_chain(settings.task, *pair)) for pair in chains]


def _label_by_outcome(chains: Chains, settings: LabelSettings) -> list[LabelResult]:
    """Monte Carlo labels with the chain itself as the only completion of each step."""
    results = []
    for (_, chain), grade in zip(chains, _grade_chains(chains, settings), strict=True):
        if grade.correct:
            steps = [Judgement(1, "leads to the right answer")] * len(chain.steps)
        else:
            steps = [Judgement(None, "no right answer follows")] * len(chain.steps)
            if steps and not grade.timed_out:
                steps[-1] = Judgement(-1, "does not end in the right answer")
        results.append(LabelResult(Verdict(steps, _UNLABELLED_ANSWER)))
    return results


def _label_by_judge(chains: Chains, settings: LabelSettings) -> list[LabelResult]:
    assert settings.judge is not None
    questions = [judge.build_questions(problem.text, chain.steps) for problem, chain in chains]
    results = []
    for probabilities in settings.judge(questions):
        steps = [judge.judge_by_probability(x, settings.confidence) for x in probabilities]
        verdict = Verdict(steps, _UNLABELLED_ANSWER)
        results.append(LabelResult(verdict, {"judge_probabilities": probabilities}))
    return results


def _label_by_importance(chains: Chains, settings: LabelSettings) -> list[LabelResult]:
    from zen_cot.attribution import credit, estimators, masking

    assert settings.policy is not None
    assert settings.estimator is not None
    correct = [grade.correct for grade in _grade_chains(chains, settings)]
    layout = settings.layout or masking.LAYOUT
    chain_effects = credit.estimate_chain_effects(
        settings.policy, settings.task, chains, correct, settings.estimator, layout
    )
    results = []
    for effects, is_correct in zip(chain_effects, correct, strict=True):
        steps = estimators.judge_by_effects(effects, is_correct)
        answer = Judgement(1, "the answer is correct") if is_correct else _UNLABELLED_ANSWER
        results.append(LabelResult(Verdict(steps, answer)))
    return results


def _label_by_monte_carlo(chains: Chains, settings: LabelSettings) -> list[LabelResult]:
    from zen_cot.labelling import monte_carlo

    assert settings.policy is not None
    assert settings.sampling is not None
    results = []
    for problem, chain in chains:
        values = monte_carlo.estimate_values(
            settings.policy, settings.task, problem, chain.steps, settings.sampling, settings.seed
        )
        verdict = Verdict(monte_carlo.judge_by_values(values), _UNLABELLED_ANSWER)
        results.append(LabelResult(verdict, {"values": values}))
    return results


def _grade_chains(chains: Chains, settings: LabelSettings) -> list[Grade]:
    pairs = [(problem, chain.answer) for problem, chain in chains]
    if settings.across_hosts:
        from zen_cot.inference import rollouts

        return rollouts.grade_answers(settings.task, pairs)
    return calls.grade_answers(settings.task, pairs)


# Where several methods give a step the same label, `label` reports the first one's reason.
METHODS = {
    "symbolic": Method(_label_by_verifier),
    "outcome": Method(_label_by_outcome, grades_answers=True),
    "judge": Method(_label_by_judge),
    "importance": Method(_label_by_importance, grades_answers=True, needs_policy=True),
    "monte_carlo": Method(_label_by_monte_carlo, grades_answers=True, needs_policy=True),
}
