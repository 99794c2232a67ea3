"""The explorer's list of steps, in which to type, paste, insert, reorder and mask."""

from collections.abc import Callable, Sequence
from typing import Any

import ipywidgets as widgets

from zen_cot.text.formats import CHAIN_FORMATS

_CHARACTERS_PER_LINE, _MAX_LINE_COUNT = 75, 8


class StepEditor(widgets.VBox):
    """Each child is a row: a mask checkbox, a text area and two buttons. The last row is empty.

    Rows are moved and never recreated, so text that is typed during a computation is kept.
    """

    def __init__(self, on_edit: Callable[[], None], on_mask: Callable[[], None]) -> None:
        super().__init__(layout={"width": "100%"})
        self._on_edit, self._on_mask, self._is_splitting = on_edit, on_mask, False
        self.set_steps(())

    def get_steps(self) -> tuple[str, ...]:
        return tuple(filter(None, map(_get_text, self.children)))

    def get_masked_indices(self) -> list[int]:
        rows = filter(_get_text, self.children)
        return [index for index, row in enumerate(rows) if row.children[0].value]

    def set_steps(self, steps: Sequence[str]) -> None:
        self.children = [self._make_row(step) for step in (*steps, "")]

    def _make_row(self, step: str) -> widgets.HBox:
        checkbox = widgets.Checkbox(description="mask", indent=False, layout={"width": "5em"})
        text_area = widgets.Textarea(
            step,
            placeholder="Type a step or paste a chain, then press Tab",
            rows=_count_lines(step),
            continuous_update=False,
            layout={"width": "auto", "flex": "1"},
        )
        move_up, insert = (
            widgets.Button(description=symbol, tooltip=tooltip, layout={"width": "2.8em"})
            for symbol, tooltip in [("↑", "Move up"), ("+", "Insert a step above")]
        )
        row = widgets.HBox([checkbox, text_area, move_up, insert])
        checkbox.observe(lambda _: self._on_mask(), "value")
        text_area.observe(lambda change: self._handle_edit(row, change), "value")
        move_up.on_click(lambda _: self._move_up(row))
        insert.on_click(lambda _: self._replace_row(row, [self._make_row(""), row]))
        return row

    def _handle_edit(self, row: widgets.HBox, change: Any) -> None:
        if self._is_splitting:
            return
        text, text_area = change.new.strip(), row.children[1]
        steps = [text] if text else []
        # An edit within a step leaves it whole, even if it has several lines or sentences.
        if not change.old.strip() or text.count("\n") > change.old.strip().count("\n"):
            steps = list(CHAIN_FORMATS["free_form"].split_steps(text)) or steps
        if steps:
            self._is_splitting = True
            text_area.value, text_area.rows = steps[0], _count_lines(steps[0])
            self._is_splitting = False
        self._replace_row(row, [row, *map(self._make_row, steps[1:])] if steps else [])
        self._on_edit()

    def _move_up(self, row: widgets.HBox) -> None:
        rows = list(self.children)
        if row in rows[1:-1]:
            index = rows.index(row)
            rows[index - 1 : index + 1] = row, rows[index - 1]
            self.children = rows
            self._on_edit()

    def _replace_row(self, row: widgets.HBox, new_rows: Sequence[widgets.HBox]) -> None:
        rows = [x for old in self.children for x in (new_rows if old is row else [old])]
        self.children = rows if rows and not _get_text(rows[-1]) else [*rows, self._make_row("")]


def _get_text(row: widgets.HBox) -> str:
    return row.children[1].value.strip()


def _count_lines(text: str) -> int:
    line_count = sum(1 + len(line) // _CHARACTERS_PER_LINE for line in text.split("\n"))
    return min(line_count, _MAX_LINE_COUNT)
