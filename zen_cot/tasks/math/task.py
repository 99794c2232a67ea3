"""The default task."""

from zen_cot.tasks.math.symbolic import labels
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Verdict
from zen_cot.text.chains import Chain, Problem


class MathTask(Task):
    """Mathematical answers, with steps checked by the symbolic verifier."""

    def verify_steps(self, problem: Problem, chain: Chain) -> Verdict:
        return labels.verify_chain(problem.text, chain)
