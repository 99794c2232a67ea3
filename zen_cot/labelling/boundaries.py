"""Predicts which gaps in a text are step boundaries, with the step extractor model."""

import bisect
from collections.abc import Collection, Sequence

import numpy as np

from zen_cot import packing
from zen_cot.inference import scoring
from zen_cot.models.networks import EXTRACTOR_LOOKAHEAD, Model
from zen_cot.packing import Segment
from zen_cot.text import segmentation
from zen_cot.text.segmentation import Gap

# A long text is split into windows no longer than those that the model was trained on.
_WINDOW_TOKENS, _CONTEXT_TOKENS = 128, 32


def encode_windows(extractor: Model, text: str, step_ends: Collection[int] = ()) -> list[Segment]:
    """Splits `text` into windows. A token's `gap` field is 1 + the index of the gap before it.

    Its `label` field is 1 if that gap starts at one of the character offsets in `step_ends`.
    """
    tokenizer, gaps = extractor.tokenizer, list(segmentation.find_gaps(text))
    # Line breaks are replaced, as they were in training.
    ids, spans = tokenizer.encode_with_spans(text.replace("\n", " "))
    gap_numbers, labels = np.zeros((2, len(ids) + 1), int)
    for number, (start, end) in enumerate(gaps, 1):
        token_index = bisect.bisect_right(spans[:, 1], end)
        gap_numbers[token_index], labels[token_index] = number, start in step_ends
    # Padding keeps the head's lookahead out of the next segment in the packed row.
    pad = [tokenizer.end_ids[0]]
    padded_ids = pad + ids + pad * EXTRACTOR_LOOKAHEAD
    windows = []
    for start in range(0, len(ids), _WINDOW_TOKENS):
        stop = min(start + _WINDOW_TOKENS, len(ids))
        context_length = min(start + 1, _CONTEXT_TOKENS)
        padding = (context_length, EXTRACTOR_LOOKAHEAD)
        fields = {
            "gap": np.pad(gap_numbers[start:stop], padding),
            "label": np.pad(labels[start:stop], padding),
        }
        window_ids = padded_ids[start + 1 - context_length : stop + 1 + EXTRACTOR_LOOKAHEAD]
        windows.append(Segment(window_ids, fields))
    return windows


def predict_step_boundaries(extractor: Model, texts: Sequence[str]) -> list[list[Gap]]:
    window_lists = [encode_windows(extractor, text) for text in texts]
    if not (all_windows := [window for windows in window_lists for window in windows]):
        return [[] for _ in texts]
    packs = packing.pack_sequences(all_windows, scoring.get_default_layout())
    logits = iter(scoring.start_forward(extractor, packs, scoring.compute_outputs)())
    boundaries = []
    for text, windows in zip(texts, window_lists, strict=True):
        gap_numbers: set[int] = set()
        for window in windows:
            gap_numbers.update(window.fields["gap"][next(logits) > 0])
        gaps = enumerate(segmentation.find_gaps(text), 1)
        boundaries.append([gap for number, gap in gaps if number in gap_numbers])
    return boundaries
