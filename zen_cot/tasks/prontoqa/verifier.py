"""The exact step verifier of ProntoQA.

A step is any number of sentences, so both `RULE So CONCLUSION` and the published proofs, with one
sentence per step, are verified. A wrong conclusion is blamed once: later steps may build on it.
"""

from zen_cot.tasks import derivations
from zen_cot.tasks.prontoqa import statements
from zen_cot.tasks.prontoqa.statements import Fact, Rule, Theory
from zen_cot.tasks.verdict import Judgement, Mistake, Verdict
from zen_cot.text.chains import Chain

_REPEATED = Judgement(0, "repeats an earlier statement")
_IRRELEVANT = Judgement(-1, "does not lead to the queried property")


def verify_chain(theory: Theory, chain: Chain) -> Verdict:
    proof = _Proof(theory)
    steps = [proof.add_step(step) for step in chain.steps]
    return Verdict(steps, proof.judge_answer(chain.answer))


class _Proof:
    def __init__(self, theory: Theory) -> None:
        self._theory, self._entity = theory, theory.query.entity
        self._known_facts = set(theory.facts)
        self._stated_facts, self._stated_rules = set[Fact](), set[Rule]()

    def add_step(self, step: str) -> Judgement:
        cited_rules, judgements = list[Rule](), list[Judgement]()
        for sentence in derivations.split_sentences(step):
            statement = statements.parse_statement(sentence)
            if isinstance(statement, Rule):
                judgements.append(self._add_rule(statement))
                cited_rules.append(statement)
            elif isinstance(statement, Fact):
                judgements.append(self._add_fact(statement, cited_rules))
            else:
                judgements.append(derivations.judge_other_sentence(sentence))
        # A conclusion's reason says more than its premise's.
        return derivations.combine_judgements(reversed(judgements))

    def judge_answer(self, answer: str | None) -> Judgement:
        query = self._theory.query
        supported_answers = [
            text
            for text, fact in (("true", query), ("false", query.negate()))
            if fact in self._stated_facts
        ]
        if not answer:
            return Judgement(-1, "the chain has no answer")
        if not supported_answers:
            return Judgement(-1, "no step concludes the query or its negation")
        if supported_answers != [answer.strip(" .").lower()]:
            return Mistake(-1, "contradicts a step's conclusion")
        return Judgement(1, "follows from the steps")

    def _add_rule(self, rule: Rule) -> Judgement:
        if rule not in self._theory.rules:
            return Mistake(-1, "cites a rule that the problem does not state")
        if rule in self._stated_rules:
            return _REPEATED
        self._stated_rules.add(rule)
        derivable_facts = statements.compute_closure(self._theory.rules, self._known_facts)
        if rule.get_premise(self._entity) not in derivable_facts:
            return Judgement(-1, "cites a rule that does not apply")
        return self._judge_relevance(rule.get_conclusion(self._entity), "a rule of the problem")

    def _add_fact(self, fact: Fact, cited_rules: list[Rule]) -> Judgement:
        """A fact that follows rules in its step must be the conclusion of one of them."""
        is_given = fact in self._theory.facts
        is_repeated = fact in self._stated_facts
        is_derived = any(
            rule.get_conclusion(fact.entity) == fact
            and rule.get_premise(fact.entity) in self._known_facts
            for rule in cited_rules or self._theory.rules
        )
        # A known fact that follows a rule may be its premise.
        is_restated = fact in self._known_facts and (
            not cited_rules or any(rule.get_premise(fact.entity) == fact for rule in cited_rules)
        )
        self._known_facts.add(fact)
        self._stated_facts.add(fact)
        if not (is_derived or is_restated):
            source = "the cited rule" if cited_rules else "one rule of the problem"
            return Mistake(-1, f"does not follow from {source} and an earlier fact")
        if is_repeated:
            return _REPEATED
        reason = "a fact of the problem" if is_given else "follows from a rule and an earlier fact"
        return self._judge_relevance(fact, reason)

    def _judge_relevance(self, fact: Fact, reason: str) -> Judgement:
        query = self._theory.query
        consequences = statements.compute_closure(self._theory.rules, [fact])
        return Judgement(1, reason) if {query, query.negate()} & consequences else _IRRELEVANT
