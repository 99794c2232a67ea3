"""The protocol with compare.py: one JSON object on stdin, and one on stdout."""

import contextlib
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

Work = dict[str, Any]
Result = dict[str, Any]


def serve_job(jobs: Mapping[str, Callable[[Work], Result]]) -> None:
    work = json.load(sys.stdin)
    if work["job"] not in jobs:
        sys.exit(f"error: unknown job {work['job']!r}; choose from {', '.join(jobs)}")
    with contextlib.redirect_stdout(sys.stderr):  # The trainers print their logs.
        result = jobs[work["job"]](work)
    print(json.dumps(result))


def get_end_ids(tokenizer: Any, work: Work) -> list[int]:
    end_ids = [tokenizer.eos_token_id]
    for text in work.get("stop", []):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) != 1:
            sys.exit(f"error: the stop string {text!r} is {len(ids)} tokens, not one")
        end_ids += ids
    return end_ids


def compute_substring_rewards(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """A reward of negligible cost, with the signature that TRL and Tunix both call."""
    return [float(str(gold) in text) for text, gold in zip(completions, answer, strict=True)]


def find_largest_divisor(number: int, upper_bound: int) -> int:
    return max(size for size in range(1, max(upper_bound, 1) + 1) if number % size == 0)
