"""Labels each step from the relation checks and the dependence analysis."""

import collections
import itertools
import re
from collections.abc import Iterator

from zen_cot.tasks.math.symbolic import checks, dependence, units
from zen_cot.tasks.math.symbolic.checks import Step
from zen_cot.tasks.math.symbolic.claims import Side
from zen_cot.tasks.verdict import Judgement, Mistake, Verdict
from zen_cot.text.chains import Chain

MAX_STEPS = 300
MAX_STEP_CHARACTERS = 8_000
MAX_CHAIN_CHARACTERS = 40_000

_TOO_LONG = Judgement(None, "too long to check")
_ANSWER_MARKER = re.compile(
    r"\\boxed|^#### (?=\S+$)|\banswer(?: is|:)", re.IGNORECASE | re.MULTILINE
)
# A word problem states all its numbers. A problem that matches this needs external facts.
_ABSTRACT_MATH = re.compile(
    r"[\\^=]|\$[^$ ]{1,40}\$|\b(?:integer|digit|prime|factor|divis[oi]|multiples?\b|probab|ways\b"
    r"|perfect|cube|arrange|asy\b|root|sequence|remainder when|angle|[a-z]{2,7}gon\b)"
)
_SIGNED_QUANTITY = re.compile(r"degree|temperature|negative|point|below|(?<!\w)-\d")
_CHECK_WORDS = {"check", "checking", "verify", "verifying", "confirm", "indeed"}
_STOP_WORDS = set(
    "a again also an and are as be has have hence in is it means now of other recall so step that "
    "for from her his its the then there therefore this thus to we which words".split()
)


def verify_chain(problem: str, chain: Chain) -> Verdict:
    texts = _truncate_steps(chain.steps)
    is_complete = texts == list(chain.steps) and len(problem) <= MAX_STEP_CHARACTERS
    question, *steps = checks.check_steps(problem[:MAX_STEP_CHARACTERS], texts)
    given = dependence.find_values(question)
    is_word_problem = is_complete and bool(given) and not _ABSTRACT_MATH.search(problem)
    is_counting_problem = is_word_problem and not _SIGNED_QUANTITY.search(problem)
    answer = _find_answer_values(chain.answer, texts, steps)
    needed = dependence.find_needed_steps(question, steps, answer)
    needed_steps = [steps[index] for index in sorted(needed)]
    is_derived = is_word_problem and dependence.is_fully_derived(question, needed_steps, answer)
    unsourced = dependence.find_unsourced_numbers(question, steps) if is_word_problem else {}
    repeats = _find_repeats(question, steps)
    conclusion_index = next((i for i, text in enumerate(texts) if _ANSWER_MARKER.search(text)), -1)
    derived_answer = answer & {value for step in steps for value in dependence.find_results(step)}

    def judge_step(index: int, step: Step) -> Judgement:
        if texts[index] != chain.steps[index]:
            return _TOO_LONG
        if error := next(_find_errors(step, is_counting_problem), None):
            return Mistake(-1, error)
        if index in unsourced:
            return Mistake(-1, f"{unsourced[index]:.9g} has no source")
        if index == conclusion_index and is_word_problem and not step.checks:
            stated_answer = answer & dependence.find_values(step)
            if dependence.is_unsupported(stated_answer, [question, *steps[:index]]):
                return Mistake(-1, "states a result that no step reached")
        if index in repeats and index != conclusion_index:
            return Judgement(0, f"repeats step {repeats[index] + 1}")
        if not any(check.holds for check in step.checks):
            if index == conclusion_index and index in needed and derived_answer:
                return Judgement(1, "states the result that the steps reached")
            return Judgement(None, "nothing that can be checked")
        if index in needed:
            return Judgement(1, "correct, and the answer depends on it")
        if _CHECK_WORDS.intersection(step.words) or (
            needed and index > max(needed) and dependence.find_results(step) & given
        ):
            return Judgement(0, "correct, but only a check")
        if is_derived and dependence.find_results(step):
            return Judgement(-1, "irrelevant: the answer does not depend on it")
        return Judgement(None, "correct, but the answer cannot be traced to it")

    judgements = [judge_step(index, step) for index, step in enumerate(steps)]
    judgements += [_TOO_LONG] * (len(chain.steps) - len(steps))
    if chain.answer is None or not chain.steps:
        return Verdict(judgements, Judgement(-1, "no answer, or no step before it"))
    if is_word_problem and dependence.is_unsupported(answer, [question, *steps]):
        return Verdict(judgements, Judgement(-1, "has no source"))
    if is_complete and answer and answer <= dependence.find_values(steps[-1]):
        return Verdict(judgements, Judgement(1, "appears in the last step"))
    return Verdict(judgements, Judgement(None, "not in the last step"))


def _truncate_steps(steps: tuple[str, ...]) -> list[str]:
    """Returns the prefix of `steps` within the limits. An overlong step becomes empty."""
    texts = [step if len(step) <= MAX_STEP_CHARACTERS else "" for step in steps[:MAX_STEPS]]
    totals = itertools.accumulate(map(len, texts))
    return texts[: sum(total <= MAX_CHAIN_CHARACTERS for total in totals)]


def _find_answer_values(answer: str | None, texts: list[str], steps: list[Step]) -> set[float]:
    """Returns the numbers in `answer`, else those after the last marker, else the last result."""
    if answer is not None:
        return dependence.find_values(checks.check_steps(answer[:200])[0])
    *earlier, marked = _ANSWER_MARKER.split("\n".join(texts[-2:]))
    if earlier and (values := _find_answer_values(marked, texts, steps)):
        return values
    for step in reversed(steps):
        if values := dependence.find_results(step) or dependence.find_values(step):
            return values
    return set()


def _find_errors(step: Step, is_counting_problem: bool) -> Iterator[str]:
    for left, relation, right, holds in step.checks:
        claim = f"{left} {relation} {right}"
        if holds is False:
            kind = "does not follow" if left.variables | right.variables else "wrong arithmetic"
            yield f"{kind}: {claim}"
        elif holds and right.is_literal and len(left.tokens) == 3 and len(left.numbers) == 2:
            amount, rate = (number.units for number in left.numbers)
            if left.tokens[1].text in "/÷" and units.is_rate_of(rate, amount):
                yield f"divides by a rate that it should multiply by: {claim}"
            noun = "".join(right.numbers[0].units[:1])
            if is_counting_problem and right.tokens[0].text == "-" and noun.endswith("s"):
                yield f"a negative number of {noun}: {claim}"


def _find_repeats(question: Step, steps: list[Step]) -> dict[int, int]:
    """Maps the index of each step that only repeats an earlier one to that step's index."""
    # Two quantities can have the same calculation. Then a later step uses that value twice, or the
    # two steps name different subjects from the problem.
    operand_counts = (
        collections.Counter(dependence.get_magnitude(number.value) for number in check.left.numbers)
        for step in steps
        for check in step.checks
    )
    reused = {value for counts in operand_counts for value, count in counts.items() if count > 1}
    contents = [(set(step.words) - _STOP_WORDS, [*map(_make_key, step.sides)]) for step in steps]
    subjects = [words.intersection(question.words) for words, _ in contents]
    calculations = [
        {frozenset([_make_key(side)]) for side in step.sides if len(side.tokens) > 1}
        | {frozenset([_make_key(check.left), _make_key(check.right)]) for check in step.checks}
        for step in steps
    ]
    results = [dependence.find_results(step) for step in steps]
    repeats: dict[int, int] = {}
    for earlier, index in itertools.combinations(range(len(steps)), 2):
        recalculates = (
            calculations[index] <= calculations[earlier]
            and results[index] <= results[earlier] - reused
            and (subjects[index] <= subjects[earlier] or subjects[index] >= subjects[earlier])
            and any(check.holds and len(check.left.tokens) > 1 for check in steps[index].checks)
        )
        if recalculates or (any(contents[index]) and contents[index] == contents[earlier]):
            repeats.setdefault(index, earlier)
    return repeats


def _make_key(side: Side) -> tuple[str, ...]:
    """Returns a key that is equal for `2 * 3.0` and `3 * 2`."""
    texts = [str(token.value) if token.kind == "number" else token.text for token in side.tokens]
    return tuple(sorted(texts) if set(texts[1::2]) in ({"+"}, {"*"}) else texts)
