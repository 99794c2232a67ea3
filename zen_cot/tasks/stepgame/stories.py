"""Parses StepGame's stories into offsets on a grid, and solves them."""

import re
from typing import NamedTuple

from zen_cot.tasks import derivations
from zen_cot.text.chains import Chain

Position = tuple[int, int]  # x grows to the right, and y upwards.

ORIGIN = (0, 0)
_ANSWERS = {
    (-1, 1): "upper-left", (0, 1): "above", (1, 1): "upper-right",
    (-1, 0): "left", (0, 0): "overlap", (1, 0): "right",
    (-1, -1): "lower-left", (0, -1): "below", (1, -1): "lower-right",
}  # fmt: skip
_DIRECTIONS = {
    **dict.fromkeys("left lefthand west".split(), (-1, 0)),
    **dict.fromkeys("right righthand east".split(), (1, 0)),
    **dict.fromkeys("above front north over top up upper".split(), (0, 1)),
    **dict.fromkeys("below bottom down lower south under".split(), (0, -1)),
}
_DIRECTION_WORD = re.compile(rf"\b(?:{'|'.join(_DIRECTIONS)})\b(?! there)")
_HOUR = re.compile(r"\b(1[0-2]|[1-9])(?=:00| o.clock| position| and \d)")
_AGENT = re.compile(r"\b[A-Z]\b")
_SUBJECT = re.compile(r"(?<!angle to )\b[A-Z]\b(?!['\u2019]s)")
_QUESTION = re.compile(r"What is the relation of the agent ([A-Z]) to the agent ([A-Z])")


class Relation(NamedTuple):
    """`agent` is at `offset` from `reference`."""

    agent: str
    reference: str
    offset: Position

    def invert(self) -> "Relation":
        return Relation(self.reference, self.agent, (-self.offset[0], -self.offset[1]))

    def get_position(self, reference_position: Position) -> Position:
        return reference_position[0] + self.offset[0], reference_position[1] + self.offset[1]


class Story(NamedTuple):
    sentences: dict[Relation, str]  # Each relation in both directions.
    agent: str  # The question asks where it is from `reference`, which is at the origin.
    reference: str

    def find_path(self) -> list[Relation] | None:
        """Returns the fewest relations that lead from `reference` to `agent`, or None."""
        paths: dict[str, list[Relation]] = {self.reference: []}
        for name in (queue := [self.reference]):
            for relation in self.sentences:
                if relation.reference == name and relation.agent not in paths:
                    paths[relation.agent] = [*paths[name], relation]
                    queue.append(relation.agent)
        return paths.get(self.agent)


def parse_relation(sentence: str) -> Relation | None:
    """Reads a sentence literally. Its subject is the last agent before the first direction."""
    agents = set(_AGENT.findall(sentence))
    words, hour = list(_DIRECTION_WORD.finditer(sentence)), _HOUR.search(sentence)
    first_cue = words[0] if words else hour
    if len(agents) != 2 or not first_cue:
        return None
    if not (subjects := _SUBJECT.findall(sentence, 0, first_cue.start())):
        return None
    directions = [_DIRECTIONS[word[0]] for word in words]
    if hour:
        directions.append(_convert_hour(int(hour[1])))
    # A later word on an axis describes the other agent: "A is on the top and B at the bottom".
    x, y = (next(filter(None, axis), 0) for axis in zip(*directions, strict=True))
    return Relation(subjects[-1], (agents - {subjects[-1]}).pop(), (x, y))


def parse_story(text: str) -> Story | None:
    """Returns None if `text` does not ask StepGame's question."""
    if not (question := _QUESTION.search(" ".join(text.split()))):
        return None
    sentences: dict[Relation, str] = {}
    for sentence in derivations.split_sentences(text):
        if relation := parse_relation(sentence):
            sentences |= dict.fromkeys((relation, relation.invert()), f"{sentence}.")
    return Story(sentences, question[1], question[2])


def solve_story(story: Story) -> Chain:
    """Returns a step for each hop, or an empty chain if the story does not relate the agents."""
    position, steps = ORIGIN, []
    for relation in story.find_path() or ():
        position = relation.get_position(position)
        conclusion = f"{relation.agent} is at {position}."
        steps.append(derivations.format_step(story.sentences[relation], conclusion))
    return Chain(tuple(steps), get_answer(position) if steps else None)


def get_answer(position: Position) -> str:
    x, y = position
    return _ANSWERS[(x > 0) - (x < 0), (y > 0) - (y < 0)]


def _convert_hour(hour: int) -> Position:
    x = 0 if hour % 6 == 0 else 1 if hour < 6 else -1
    y = 0 if hour % 6 == 3 else -1 if 3 < hour < 9 else 1
    return x, y
