"""The ProntoQA task."""

import random

from zen_cot.tasks.prontoqa import generator, statements, verifier
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Verdict, make_undecided_verdict
from zen_cot.text.chains import Chain, Problem


class ProntoQaTask(Task):
    """Problems are written `{context} True or false: {query}`, and answered True or False."""

    def verify_steps(self, problem: Problem, chain: Chain) -> Verdict:
        if theory := statements.parse_theory(problem.text):
            return verifier.verify_chain(theory, chain)
        return make_undecided_verdict(len(chain.steps), "not a ProntoQA problem")

    def generate_problem(self, rng: random.Random) -> Problem:
        return generator.generate_problem(rng)
