"""Selects the problems of a training step, as a pure function of the seed and the step."""

import dataclasses
import hashlib
import math
import zlib
from collections.abc import Sequence

import numpy as np

from zen_cot.runtime import hosts
from zen_cot.text.chains import Problem

_FEISTEL_ROUNDS = 6


def make_rng(seed: int, purpose: str, index: int) -> np.random.Generator:
    """Returns an independent generator for each combination of the arguments."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), index])


def sample_indices(size: int, count: int, seed: int, purpose: str, step: int) -> list[int]:
    """Returns batch number `step` of a stream that permutes `range(size)` in each epoch."""
    indices = []
    for position in range(step * count, (step + 1) * count):
        epoch, offset = divmod(position, size)
        indices.append(_permute_index(offset, size, f"{seed} {purpose} {epoch}"))
    return indices


def sample_batch(
    problems: Sequence[Problem], count: int, seed: int, purpose: str, step: int
) -> list[Problem]:
    """Returns the same batch on every host. Each host reads one shard and receives the others."""
    indices = sample_indices(len(problems), count, seed, purpose, step)
    serialized = hosts.map_across_hosts(
        lambda shard: [dataclasses.astuple(problems[index]) for index in shard], indices
    )
    return list(map(Problem.from_fields, serialized))


def _permute_index(index: int, size: int, key: str) -> int:
    """Permutes `range(size)` in constant memory, by a Feistel cipher with cycle walking."""
    half_range = 1 << math.ceil(size.bit_length() / 2)
    while True:
        left, right = divmod(index, half_range)
        for round_index in range(_FEISTEL_ROUNDS):
            message = f"{key} {round_index} {right}".encode()
            digest = hashlib.blake2b(message, digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(digest) % half_range)
        index = left * half_range + right
        if index < size:
            return index
