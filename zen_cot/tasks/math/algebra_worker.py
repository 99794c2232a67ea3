"""The process that compares answers by algebra: one JSON pair per input line, one verdict out.

The kernel ends it when a comparison exceeds its time limit, even inside C code. An uncaught
exception ends it too, and the parent reports that as an error.
"""

import contextlib
import json
import os
import re
import resource
import signal
import sys
from typing import Any

import sympy
from sympy.parsing import sympy_parser

from zen_cot.tasks.math import structures, worker_pool

MEMORY_LIMIT_BYTES = 2 << 30
# Each part of the libraries that a broken installation could turn into a silent mismatch.
_SELF_TEST_PAIRS = [(r"0.5 - \sin^2 x", r"\cos^2 x - \frac12"), ("2x > 6", r"(3, \infty)")]


def serve_requests(timeout_seconds: float) -> None:
    sympy_parser.parse_expr = _parse_literal
    responses, sys.stdout = sys.stdout, sys.stderr
    for answer, gold in _SELF_TEST_PAIRS:
        if not structures.compare_answers(answer, gold):
            raise RuntimeError(f"self-test failed: {answer!r} does not equal {gold!r}")
    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    print("ready", file=responses, flush=True)
    for line in sys.stdin:
        # CPU time, so that a busy machine gives the same grades.
        signal.setitimer(signal.ITIMER_PROF, timeout_seconds)
        is_equal = _compare_untrusted(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(is_equal), file=responses, flush=True)


def _compare_untrusted(answer: str, gold: str) -> bool:
    try:
        return structures.compare_answers(answer, gold)
    except (MemoryError, RecursionError, OverflowError):
        os._exit(worker_pool.LIMIT_EXIT_CODE)
    except (ImportError, OSError):  # No answer text causes these.
        raise
    except Exception:  # The parser and sympy raise every other type on malformed mathematics.
        return False


def _parse_literal(text: str, **_: Any) -> sympy.Expr:
    """Replaces `parse_expr`, to which `sympify` passes every string and which calls `eval`."""
    if re.fullmatch(r"-?\d+", text):
        return sympy.Integer(int(text))
    # `simplify` imports sympy.physics.units, which passes the names of its prefixes.
    return sympy.Symbol(text) if text.isidentifier() else sympy.Float(text, max(30, len(text)))
