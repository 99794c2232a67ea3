"""Batches of (prompt, completion) documents, for supervised next-token training."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zen_cot import packing
from zen_cot.packing import NO_TARGET, Layout, Segment
from zen_cot.training.loop import Batch


class Document(NamedTuple):
    prompt: Sequence[int]
    completion: Sequence[int]
    is_target: np.ndarray | bool = True  # For each token of the completion.


def build_document_batch(documents: Sequence[Document], layout: Layout) -> Batch:
    """Packs whole documents, weighted for the mean loss per target token."""
    targets = [
        np.concatenate([np.full(len(prompt) - 1, NO_TARGET), np.where(is_target, ids, NO_TARGET)])
        for prompt, ids, is_target in documents
    ]
    target_count = sum(int((target >= 0).sum()) for target in targets)
    segments = [
        Segment([*prompt, *ids[:-1]], {"target": target, "weight": 1 / target_count})
        for (prompt, ids, _), target in zip(documents, targets, strict=True)
    ]
    packs = packing.pack_sequences(segments, layout)
    return Batch({"policy": packs}, {"target_tokens": target_count})
