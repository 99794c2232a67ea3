"""The scratchpad format.

Structure is read from the start of a line only, and a step's continuation lines are indented, so
any text inside a step stays text.
"""

import re

from zen_cot.text.chains import Chain

MASK = "<mask>"
INDENT = "  "

_STEP = re.compile(r"Step \d+: ?(.*)")
_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>")
_THINK = re.compile(r"</?think>")


def render_parts(chain: Chain) -> list[str]:
    """Returns the opening tag, one part per step, and the closing part with the answer."""
    steps = [step.replace("\n", "\n" + INDENT) for step in chain.steps]
    return [
        "<think>\n",
        *(f"Step {number}: {step}\n" for number, step in enumerate(steps, 1)),
        "</think>\n" + ("" if chain.answer is None else f"<answer>{chain.answer}</answer>"),
    ]


def render_chain(chain: Chain) -> str:
    return "".join(render_parts(chain))


def render_start(steps: tuple[str, ...]) -> str:
    """Returns the opening tag and `steps`, as a prefix for the policy to continue."""
    return "".join(render_parts(Chain(steps, None))[:-1])


def parse_chain(text: str) -> Chain:
    """Parses any text. An untagged line counts as a step, so the PRM scores every line."""
    steps: list[str] = []
    answers: set[str | None] = set()
    in_step = False
    for line in text.split("\n"):
        if in_step and line.startswith(INDENT):
            steps[-1] += "\n" + line.removeprefix(INDENT)
        elif step_match := _STEP.fullmatch(line):
            steps.append(step_match[1])
            in_step = True
        else:
            in_step = False
            answers.update(answer.strip() for answer in _ANSWER.findall(line))
            untagged_text = _THINK.sub("", _ANSWER.sub("", line)).strip()
            if "<answer>" in untagged_text:  # An unclosed tag makes the answer ambiguous.
                answers.add(None)
            if untagged_text:
                steps.append(untagged_text)
    return Chain(tuple(steps), answers.pop() if len(answers) == 1 else None)


def is_well_formed(text: str) -> bool:
    """Returns whether `text` matches the format exactly: numbered steps, then one answer."""
    if not text.startswith("<think>"):
        return False
    chain = parse_chain(text)
    return bool(chain.steps and chain.answer) and render_chain(chain) == text
