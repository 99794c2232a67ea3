"""Packs token sequences into rows of a fixed shape, with each shared prompt stored once.

For example, `pack_groups` with the prompts `a b c` and `d e`, the completions `x y z` and `u v` of
the first, and the completion `w` of the second:

    prompt row    tokens        a    b    d    .
                  positions     0    1    0    0

    packed row    tokens        c    x    y    c    u    e    .
                  target        x    y    z    u    v    w    NO_TARGET
                  positions     2    3    4    2    3    1    0
                  segments      1    1    1    2    2    3    0
                  prompt_span   0:2  0:2  0:2  0:2  0:2  2:3  0:0

A token attends to its own segment up to itself, and to the columns `prompt_span` of the prompt row.
Each prompt's last token moves to its completions, since it predicts their first target.

With `inline=True`, a prompt whose completions all share one row is packed in front of them, and
their `prompt_span` refers to that row. This saves a pass over the prompt.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

NO_TARGET = -1

_Groups = dict[int, dict[int, list[int]]]  # Segment indices, by prompt and then by root.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shape of one microbatch. A longer sequence widens it, which costs a compilation."""

    rows: int
    width: int
    prompt_width: int = 0
    prompt_rows: int = 0  # In a microbatch of prompts; 0 for as many as `rows`.
    # Compiles more shapes to compute less padding: wide rows grow in quarters of `width`, and a
    # microbatch that is at most half full is halved.
    trims_padding: bool = False

    def fit_row(self, length: int) -> int:
        """Returns the width of a row that holds `length` tokens."""
        if self.trims_padding and self.width < length <= 4 * self.width:
            return math.ceil(math.ceil(4 * length / self.width) * self.width / 4)
        return fit_width(self.width, [length])

    def fit_microbatch(self, row_lengths: Sequence[int]) -> tuple[int, int]:
        """Returns the rows and the width of a microbatch."""
        width = self.fit_row(max(row_lengths))
        if self.trims_padding and 2 * len(row_lengths) <= self.rows:
            return self.rows // 2, width
        if self.trims_padding and self.rows == 1 and 2 * row_lengths[0] <= self.width:
            return 1, width // 2
        return self.rows, width


@dataclasses.dataclass(frozen=True)
class Segment:
    """One sequence. Each of `fields` is a loss input: a scalar, or one value per token."""

    tokens: Sequence[int]
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    # The remaining attributes apply to `pack_groups`.
    prompt: int = 0  # The index of the prompt that it continues.
    after: int | None = None  # The length of the prompt prefix that it continues; None for all.
    # The index of a parent completion, and the length of the parent's prefix that it continues.
    fork: tuple[int, int] | None = None
    is_prompt: bool = False


class PackedBatch(NamedTuple):
    """One microbatch. Arrays are [rows, width] unless noted."""

    tokens: Any
    positions: Any
    # 1 + the sequence's index in the batch; 0 is padding; a prompt is negative. The sampler's
    # prefill has None: each of its rows is one sequence.
    segments: Any
    prompt_row: Any  # [rows]: the row of `Pack.prompts` that each row continues.
    # [rows, width, 2]: the columns [start, stop) of that row to attend to. None if no sequence
    # continues a prompt, which allows a static attention mask.
    prompt_span: Any
    fields: dict[str, Any]
    fork_span: Any = None  # [rows, width, 2]: the parent's columns [start, stop) in the same row.


class Pack(NamedTuple):
    """A microbatch of prompts, if any, and all the microbatches that continue them."""

    prompts: PackedBatch | None
    microbatches: list[PackedBatch]


class _RowPlan(NamedTuple):
    indices: list[int]  # Of the row's segments.
    prompt_row: int = 0
    prompt_columns: Mapping[int, int] = {}  # The first column of each prompt that it continues.


def fit_width(width: int, lengths: Iterable[int]) -> int:
    """Returns the first of 1, 1.5, 2, 3, 4, 6... times `width` that is at least `max(lengths)`.

    These buckets limit the number of shapes to compile.
    """
    width, max_length = width or 64, max(lengths)
    bucket_widths = (
        (width * halves // 2) << doublings for doublings in itertools.count() for halves in (2, 3)
    )
    return next(bucket_width for bucket_width in bucket_widths if bucket_width >= max_length)


def pack_sequences(segments: Sequence[Segment], layout: Layout) -> list[Pack]:
    """Packs independent sequences, which have no prompts."""
    lengths = {index: len(segment.tokens) for index, segment in enumerate(segments)}
    row_plans = [_RowPlan(indices) for indices in _assign_to_rows(lengths, layout)]
    return [Pack(None, _build_microbatches(segments, row_plans, layout))]


def pack_groups(
    prompts: Sequence[Sequence[int]],
    completions: Sequence[Segment],
    layout: Layout,
    forks: bool = False,
    inline: bool = False,
) -> list[Pack]:
    """Packs `completions` and their `prompts`. With `forks`, `Segment.fork` may be set.

    Inputs are shifted right by one token, so every token of a completion is a target in the
    completion's own row, at the same index as its fields.
    """
    prompts, completions = _detach_oversized_forks(prompts, completions, layout.width)
    # The completions keep their indices in `segments`, and the prompts follow them.
    segments = [_shift_right(completion, prompts, completions) for completion in completions]
    segments += [Segment(prompt[:-1], is_prompt=True) for prompt in prompts]
    # A tree is a root completion followed by its forks. It is packed into a single row.
    groups: _Groups = {}
    for index, segment in sorted(enumerate(segments), key=lambda item: bool(item[1].fork)):
        if not segment.is_prompt:
            root = segment.fork[0] if segment.fork else index
            groups.setdefault(segment.prompt, {}).setdefault(root, []).append(index)

    inlined = {}
    for prompt, trees in groups.items() if inline else ():
        indices = [len(completions) + prompt, *itertools.chain(*trees.values())]
        if len(trees) == 1 or _count_tokens(segments, indices) <= layout.width:
            inlined[prompt] = indices
    groups = {prompt: trees for prompt, trees in groups.items() if prompt not in inlined}
    packs = _pack_with_prompt_rows(segments, len(completions), groups, layout, forks)
    if inlined:
        rows = _join_into_rows(segments, list(inlined.values()), layout)
        row_plans = [
            _RowPlan(row, 0, _locate_prompts(segments, row, len(completions))) for row in rows
        ]
        packs.append(Pack(None, _build_microbatches(segments, row_plans, layout, forks)))
    return packs


def count_padded_tokens(packs: Sequence[Pack]) -> int:
    """Returns the size of all microbatches, to which the time of a pass is proportional."""
    batches = [x for pack in packs for x in (pack.prompts, *pack.microbatches) if x]
    return sum(batch.tokens.size for batch in batches)


def count_shared_tokens(first: Sequence[int], second: Sequence[int]) -> int:
    """Returns the length of the longest common prefix."""
    mismatches = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def unpack_outputs(microbatches: Sequence[PackedBatch], outputs: Sequence[Any]) -> list[np.ndarray]:
    """Converts one [rows, width, ...] output per microbatch to one array per sequence, in order."""
    segment_ids = np.concatenate([batch.segments.ravel() for batch in microbatches]).clip(0)
    values = np.concatenate([x.reshape(-1, *x.shape[2:]) for x in outputs])
    sorted_values = values[np.argsort(segment_ids, kind="stable")]
    boundaries = np.cumsum(np.bincount(segment_ids))[:-1]
    return np.split(sorted_values, boundaries)[1:]  # The first has the padding and the prompts.


def _detach_oversized_forks(
    prompts: Sequence[Sequence[int]], completions: Sequence[Segment], width: int
) -> tuple[Sequence[Sequence[int]], Sequence[Segment]]:
    """Where forks do not fit their parent's row, copies the tokens they share into a new prompt."""
    shared_lengths_by_parent: dict[int, dict[int, int]] = {}
    for index, completion in enumerate(completions):
        if completion.fork:
            parent_index, shared_length = completion.fork
            shared_lengths_by_parent.setdefault(parent_index, {})[index] = shared_length
    prompts, completions = list(prompts), list(completions)
    for parent_index, shared_lengths in shared_lengths_by_parent.items():
        parent = completions[parent_index]
        tree_length = _count_tokens(completions, [parent_index, *shared_lengths])
        # Up to twice the parent's length, a wider row is cheaper than the copy.
        if tree_length > max(width, 2 * len(parent.tokens)):
            prefix = prompts[parent.prompt][: parent.after]
            prompts.append([*prefix, *parent.tokens[: max(shared_lengths.values())]])
            for index, shared_length in {parent_index: 0, **shared_lengths}.items():
                original = completions[index]
                completions[index] = Segment(
                    original.tokens, original.fields, len(prompts) - 1, len(prefix) + shared_length
                )
    return prompts, completions


def _shift_right(
    completion: Segment, prompts: Sequence[Sequence[int]], completions: Sequence[Segment]
) -> Segment:
    """Returns the completion's inputs. `after` then counts the prompt tokens that precede them."""
    after = (completion.after or len(prompts[completion.prompt])) - 1
    previous_token = prompts[completion.prompt][after]
    if completion.fork:
        parent_index, shared_length = completion.fork
        previous_token = completions[parent_index].tokens[shared_length - 1]
    fields = {"target": completion.tokens, **completion.fields}
    inputs = [previous_token, *completion.tokens[:-1]]
    return Segment(inputs, fields, completion.prompt, after, completion.fork)


def _pack_with_prompt_rows(
    segments: Sequence[Segment], first_prompt: int, groups: _Groups, layout: Layout, forks: bool
) -> list[Pack]:
    """Prompt `i` is `segments[first_prompt + i]`."""
    prompts = [[first_prompt + prompt] for prompt in groups]
    packs, prompt_layout = [], Layout(layout.prompt_rows or layout.rows, layout.prompt_width)
    all_prompt_rows = _join_into_rows(segments, prompts, prompt_layout)
    for prompt_rows in itertools.batched(all_prompt_rows, prompt_layout.rows):
        row_plans = []
        for prompt_row, indices in enumerate(prompt_rows):
            columns = _locate_prompts(segments, indices, first_prompt)
            trees = [tree for prompt in columns for tree in groups[prompt].values()]
            rows = _join_into_rows(segments, trees, layout)
            row_plans += [_RowPlan(row, prompt_row, columns) for row in rows]
        prompt_batch = _build_microbatch(segments, list(map(_RowPlan, prompt_rows)), prompt_layout)
        microbatches = _build_microbatches(segments, row_plans, layout, forks)
        packs.append(Pack(prompt_batch._replace(fields={}), microbatches))
    return packs


def _locate_prompts(
    segments: Sequence[Segment], row: list[int], first_prompt: int
) -> dict[int, int]:
    """Returns the first column of each prompt in `row`."""
    columns = itertools.accumulate((len(segments[index].tokens) for index in row), initial=0)
    pairs = zip(row, columns, strict=False)
    return {index - first_prompt: column for index, column in pairs if index >= first_prompt}


def _join_into_rows(
    segments: Sequence[Segment], runs: list[list[int]], layout: Layout
) -> list[list[int]]:
    """Returns each row's segment indices. The indices of each of `runs` stay adjacent."""
    lengths = {index: _count_tokens(segments, run) for index, run in enumerate(runs)}
    return [[i for run in row for i in runs[run]] for row in _assign_to_rows(lengths, layout)]


def _count_tokens(segments: Sequence[Segment], indices: Iterable[int]) -> int:
    return sum(len(segments[index].tokens) for index in indices)


def _assign_to_rows(lengths: Mapping[int, int], layout: Layout) -> list[list[int]]:
    """Returns the keys of `lengths` in each row, by best-fit-decreasing bin packing."""
    rows: list[list[int]] = []
    rows_by_capacity: dict[int, list[list[int]]] = {}  # Capacity is the number of free columns.
    for index, length in sorted(lengths.items(), key=lambda item: -item[1]):
        capacities = [c for c, open_rows in rows_by_capacity.items() if open_rows and c >= length]
        if capacities:
            capacity = min(capacities)
            row = rows_by_capacity[capacity].pop()
        else:
            capacity, row = layout.fit_row(length), []
            rows.append(row)
        row.append(index)
        rows_by_capacity.setdefault(capacity - length, []).append(row)
    return rows


def _build_microbatches(
    segments: Sequence[Segment],
    row_plans: list[_RowPlan],
    layout: Layout,
    forks: bool = False,
) -> list[PackedBatch]:
    # Rows of the same width are adjacent, so that a wide row widens few microbatches.
    row_plans.sort(key=lambda plan: -layout.fit_row(_count_tokens(segments, plan.indices)))
    chunks = itertools.batched(row_plans, layout.rows)
    return [_build_microbatch(segments, chunk, layout, forks) for chunk in chunks]


def _build_microbatch(
    segments: Sequence[Segment],
    row_plans: Sequence[_RowPlan],
    layout: Layout,
    forks: bool = False,
) -> PackedBatch:
    row_lengths = [_count_tokens(segments, plan.indices) for plan in row_plans]
    row_count, width = layout.fit_microbatch(row_lengths)
    tokens, positions, segment_ids = np.zeros((3, row_count, width), np.int32)
    prompt_rows = np.zeros(row_count, np.int32)
    prompt_spans, fork_spans = np.zeros((2, row_count, width, 2), np.int32)
    fields = {
        name: np.full(
            (row_count, width),
            NO_TARGET if name == "target" else 0,
            np.float32 if np.asarray(value).dtype.kind == "f" else np.int32,
        )
        for name, value in segments[0].fields.items()
    }
    for row, (indices, prompt_row, prompt_columns) in enumerate(row_plans):
        prompt_rows[row] = prompt_row
        column, start_columns = 0, {}
        for index in indices:
            segment = segments[index]
            start_columns[index] = column
            region = np.s_[row, column : column + len(segment.tokens)]
            tokens[region] = segment.tokens
            segment_ids[region] = -index if segment.is_prompt else index + 1
            positions[region] = np.arange(len(segment.tokens))
            if segment.after and prompt_columns:
                prompt_column = prompt_columns[segment.prompt]
                prompt_spans[region] = prompt_column, prompt_column + segment.after
                positions[region] += segment.after
            if segment.fork:
                parent_index, shared_length = segment.fork
                parent_column = start_columns[parent_index]
                fork_spans[region] = parent_column, parent_column + shared_length
                positions[region] += shared_length
            for name, value in segment.fields.items():
                fields[name][region] = value
            column += len(segment.tokens)
    prompt_span = prompt_spans if any(plan.prompt_columns for plan in row_plans) else None
    fork_span = fork_spans if forks else None
    return PackedBatch(tokens, positions, segment_ids, prompt_rows, prompt_span, fields, fork_span)
