"""The StepGame task and its exact step verifier.

A step cites a sentence and places an agent: `A is above B. So A is at (0, 1).` The question's
second agent is at the origin. A wrong position is blamed once: later steps may build on it.
"""

import re

from zen_cot.tasks import derivations
from zen_cot.tasks.stepgame import stories
from zen_cot.tasks.stepgame.stories import Position, Relation, Story
from zen_cot.tasks.task import Task
from zen_cot.tasks.verdict import Judgement, Mistake, Verdict, make_undecided_verdict
from zen_cot.text.chains import Chain, Problem

_PLACEMENT = re.compile(r"([A-Z]) is at \( ?(-?\d{1,6}) ?, ?(-?\d{1,6}) ?\)")


class StepGameTask(Task):
    """Problems are a story and its question. The answer is one of nine relations."""

    def verify_steps(self, problem: Problem, chain: Chain) -> Verdict:
        if not (story := stories.parse_story(problem.text)):
            return make_undecided_verdict(len(chain.steps), "not a StepGame problem")
        layout = _Layout(story)
        steps = [layout.add_step(step) for step in chain.steps]
        return Verdict(steps, layout.judge_answer(chain.answer))


class _Layout:
    def __init__(self, story: Story) -> None:
        self._story = story
        self._positions = {story.reference: stories.ORIGIN}
        self._needed_agents = {relation.agent for relation in story.find_path() or ()}

    def add_step(self, step: str) -> Judgement:
        cited_relations, judgements = list[Relation](), list[Judgement]()
        for sentence in derivations.split_sentences(step):
            if placement := _PLACEMENT.fullmatch(sentence):
                position = int(placement[2]), int(placement[3])
                judgements.append(self._place_agent(placement[1], position, cited_relations))
            elif (
                relation := stories.parse_relation(sentence)
            ) and relation in self._story.sentences:
                judgements.append(Judgement(0, "restates the story"))
                cited_relations += [relation, relation.invert()]
            else:
                judgements.append(derivations.judge_other_sentence(sentence))
        return derivations.combine_judgements(judgements)

    def judge_answer(self, answer: str | None) -> Judgement:
        if not answer:
            return Judgement(-1, "the chain has no answer")
        if (position := self._positions.get(self._story.agent)) is None:
            return Judgement(-1, f"no step places {self._story.agent}")
        if stories.get_answer(position) != answer.strip(" .").lower().replace(" ", "-"):
            return Mistake(-1, f"does not match the position {position}")
        return Judgement(1, "follows from the steps")

    def _place_agent(self, agent: str, position: Position, cited: list[Relation]) -> Judgement:
        if self._positions.get(agent) == position:
            return Judgement(0, "repeats an earlier position")
        is_derived = agent not in self._positions and any(
            relation.agent == agent
            and relation.reference in self._positions
            and relation.get_position(self._positions[relation.reference]) == position
            for relation in cited or self._story.sentences
        )
        self._positions[agent] = position
        if not is_derived:
            source = "the cited sentence" if cited else "one sentence of the story"
            return Mistake(-1, f"does not follow from {source} and an earlier position")
        if agent not in self._needed_agents:
            return Judgement(-1, "does not lead to the queried agent")
        return Judgement(1, "follows from a sentence and an earlier position")
