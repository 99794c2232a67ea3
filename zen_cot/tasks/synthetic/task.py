"""The embedded task."""

from zen_cot.tasks.synthetic import word_problems
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Verdict, make_undecided_verdict
from zen_cot.text.chains import Chain, Problem


class SyntheticTask(Task):
    """Word problems from `generator.Corpus`. The verifier decides every step of their chains."""

    def verify_steps(self, problem: Problem, chain: Chain) -> Verdict:
        if word_problem := word_problems.parse_problem(problem.text):
            return word_problems.verify_chain(word_problem, chain)
        return make_undecided_verdict(len(chain.steps), "not a problem of the synthetic task")
