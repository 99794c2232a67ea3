"""Finds the split that a path, a sheet name or a `split` value names."""

import collections
import re

SPLITS = ("train", "validation", "test")
EVALUATION_SPLITS = ("validation", "test")

_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])")
_SPLIT_BY_WORD = {"train": "train", "val": "validation", "dev": "validation", "test": "test"}


def find_split(name: str) -> str | None:
    """The last path component that names one split decides. `train_test` names none."""
    for component in reversed(name.lower().split("/")):
        names = [_SPLIT_BY_WORD[word] for word in _SPLIT_WORD.findall(component)]
        # A repeated word decides, as in train_test_split_train.csv.
        most_common = collections.Counter(names).most_common(1)
        if most_common and 2 * most_common[0][1] > len(names):
            return most_common[0][0]
        if names and "train" not in names:  # dev_test holds only evaluation problems.
            return names[-1]
    return None
