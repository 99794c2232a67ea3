"""Formats results and annotated chains for a terminal or a notebook."""

import functools
import itertools
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zen_cot.reporting import typesetting

_RATE_COLUMNS = {
    "accuracy": "accuracy",
    "verified accuracy": "verified_accuracy",
    "shortcuts (verifier)": "shortcut_rate_verified",
    "shortcuts (PRM)": "shortcut_rate_prm",
    "steps decided": "steps_decided",
    "well formed": "well_formed",
}
_LABEL_TEXTS = {1: "+1", 0: " 0", -1: "-1", None: " ?"}
_FAILURE_PROBABILITY = 0.05  # Below this, the model is said to fail.
_MODE_DESCRIPTIONS = {
    "likelihood": "log-likelihood of the later steps and the answer, in nats, with the step and "
    "with it deleted",
    "answer": "probability of a correct answer, with the step and with it masked",
    "resample": "probability of a correct answer, with the step and with it masked, when the later "
    "steps are resampled",
}


def format_results_table(rows: Sequence[dict[str, Any]]) -> str:
    columns = dict(_RATE_COLUMNS)
    if all(row.get("verified_accuracy") is None for row in rows):
        del columns["verified accuracy"]
    cells = [["model", *columns, "mean steps"]]
    for row in rows:
        rates = [_format_percent(row.get(field)) for field in columns.values()]
        cells.append([row["name"], *rates, f"{row['mean_steps']:.1f}"])
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    first = rows[0]
    lines = [
        f"{first['dataset']}, {first['n']} {first['split']} problems, "
        f"temperature {first['temperature']:g}",
        *("  ".join([name.ljust(name_width), *map(str.rjust, x, widths)]) for name, *x in cells),
    ]
    if first["bad_steps"] or first["sound_steps"]:  # Both are 0 without a PRM or a verifier.
        lines.append(
            f"On the {first['name']} model's chains, the PRM finds "
            f"{_format_percent(first['prm_bad_steps_found'])} of {first['bad_steps']} bad steps "
            f"and flags {_format_percent(first['prm_false_alarms'])} of {first['sound_steps']} "
            "sound ones."
        )
    return "\n".join(lines)


class AnnotatedLine(NamedTuple):
    """A step or the answer. A value that was not measured is None."""

    text: str
    importance: float | None
    standard_error: float | None
    with_step: float | None
    without_step: float | None
    score: float | None
    label: int | None
    reason: str | None
    is_shortcut: bool

    @property
    def cells(self) -> dict[str, str]:
        error = _format_number(self.standard_error, ".2f")
        return {
            "importance": _format_number(self.importance, "+z.2f") + (error and f" ±{error}"),
            "with": _format_number(self.with_step, "z.2f"),
            "without": _format_number(self.without_step, "z.2f"),
            "PRM": _format_number(self.score, "+.2f"),
            "verifier": _LABEL_TEXTS[self.label],
        }


class AnnotatedChain(dict[str, Any]):
    """A chain's record, which renders as a table in a notebook and in a terminal."""

    @property
    def is_shortcut(self) -> bool:
        return bool(self["correct"]) and -1 in self["labels"]

    @property
    def verifier_note(self) -> str:
        """Replaces the verifier's column if every label is None for the same reason."""
        reasons = set(self.get("reasons") or [""])
        if len(reasons) > 1 or any(label is not None for label in self["labels"]):
            return ""
        return f"Not verified: {reasons.pop() or 'no step has a label'}."

    @property
    def columns(self) -> list[str]:
        has_values = {
            **dict.fromkeys(["importance", "with", "without"], "with_step" in self),
            "PRM": bool(self.get("scores")),
            "verifier": not self.verifier_note,
        }
        return [name for name in has_values if has_values[name]]

    @property
    def lines(self) -> list[AnnotatedLine]:
        texts = [f"Step {number}: {step}" for number, step in enumerate(self["steps"], 1)]
        texts.append(f"Answer: {self['prediction'] or '(none)'}")
        fields = ("importance", "standard_errors", "with_step", "without_step")
        values = [self.get(field) or () for field in (*fields, "scores", "labels", "reasons")]
        is_shortcut = [self.is_shortcut and label == -1 for label in self["labels"]]
        rows = itertools.zip_longest(texts, *values, is_shortcut)
        return list(itertools.starmap(AnnotatedLine, rows))

    @property
    def importance_note(self) -> str:
        """Says what the importance columns hold."""
        if "with_step" not in self or self.get("mode") not in _MODE_DESCRIPTIONS:
            return ""
        note = f"Mode {self['mode']}: {_MODE_DESCRIPTIONS[self['mode']]}."
        if self["samples"]:
            return f"{note} {self['samples']} samples each; ± is one standard error."
        return f"{note} Nothing is sampled."

    @property
    def failure_warning(self) -> str:
        """Says where a low importance shows a failing model, and not an unneeded step."""
        if not self.importance_note:
            return ""
        if self["mode"] == "likelihood":
            probability = self["answer_probability"]
            if probability is None or probability >= _FAILURE_PROBABILITY:
                return ""
            return (
                f"The model fails even with every step: it gives the answer {self['answer']} a "
                f"probability of {probability:.2%}."
            )
        terms = enumerate(zip(self["with_step"], self["without_step"], strict=True), 1)
        if numbers := [number for number, pair in terms if max(pair) < _FAILURE_PROBABILITY]:
            return (
                f"The model fails with or without {format_step_numbers(numbers)}, so importance "
                "there is near 0 whether or not the step is needed. Try mode likelihood."
            )
        return ""

    @property
    def outcome(self) -> str:
        if not self.get("finished", True):
            return "The chain reached max_new_tokens."
        if self.is_shortcut:
            return "The answer is correct, but a line is labelled -1: a shortcut."
        if self["correct"] is None:
            return ""
        if self["correct"]:
            return "The answer is correct."
        expected = f": expected {self['answer']}" if self.get("answer") else ""
        return f"The answer is incorrect{expected}."

    def __str__(self) -> str:
        columns, lines = self.columns, self.lines
        widths = [max(len(name), *(len(line.cells[name]) for line in lines)) for name in columns]
        text_width = min(60, max(len(line.text) for line in lines))
        rows = ["  ".join(map(str.rjust, columns, widths))] if columns else []
        for line in lines:
            cells = list(map(str.rjust, (line.cells[name] for name in columns), widths))
            cells.append(line.text.ljust(text_width))
            if line.reason and "verifier" in columns:
                cells.append(line.reason)
            if line.is_shortcut:
                cells.append("<- shortcut")
            rows.append("  ".join(cells).rstrip(" "))
        rows.append(f"{self.outcome} {self.verifier_note}".strip())
        rows += filter(None, [self.importance_note, self.failure_warning])
        problem = textwrap.fill(escape_control_characters(self["problem"]), 100)
        return "\n".join([problem, "", *map(escape_control_characters, rows)]).rstrip()

    def __html__(self) -> str:
        return _load_template().render(chain=self)

    _repr_html_ = __html__

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@functools.cache
def _load_template() -> Any:
    import jinja2  # Terminal output does not need it.

    environment = jinja2.Environment(autoescape=True)
    environment.filters["split_formulas"] = typesetting.split_formulas
    return environment.from_string(Path(__file__).with_name("chain.html").read_text("utf-8"))


def format_step_numbers(numbers: Sequence[int]) -> str:
    """Returns text such as `step 2` or `steps 1-3, 5`, for ascending `numbers`."""
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    ranges = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"step{'s' if numbers[1:] else ''} {', '.join(ranges)}"


def _format_number(value: float | None, format_spec: str) -> str:
    return "" if value is None else format(value, format_spec)


def _format_percent(rate: float | None) -> str:
    return "n/a" if rate is None else f"{rate:.1%}"


def escape_control_characters(text: str) -> str:
    """Replaces control characters, which a terminal would interpret, with escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
