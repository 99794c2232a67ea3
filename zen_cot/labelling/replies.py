"""Reads a judge's verdict from an OpenAI-style chat completion."""

import math
import re
from typing import Any

from zen_cot.labelling import judge
from zen_cot.labelling.judge import NO, YES

_WORD = re.compile(r"[^\W_]")
_VERDICT = rf"(?P<verdict>{YES}|{NO})"
_LEADING_VERDICT = re.compile(
    rf"[\W_]*(?:(?:final )?answer(?: is)?[\W_]*)?{_VERDICT}(?![^\W_])", re.IGNORECASE
)
_TRAILING_VERDICT = re.compile(
    rf"(?:^|\banswer(?: is)?|\\boxed)[\W_]*{_VERDICT}[\W_]*\Z", re.IGNORECASE
)


def is_truncated(choice: dict[str, Any]) -> bool:
    """Returns whether the reply ended at its token limit, or before its reasoning did."""
    return choice.get("finish_reason") == "length" or not _extract_answer(choice)


def read_probability(choice: dict[str, Any]) -> float | None:
    """Returns P(Yes) / (P(Yes) + P(No)) after any reasoning, or None if there is no verdict.

    Without token probabilities, the text decides and the result is 0 or 1.
    """
    if not (answer := _extract_answer(choice)):
        return None
    match = _LEADING_VERDICT.match(answer)
    verdict_text = answer[match.start("verdict") :] if match else answer
    if not match and not is_truncated(choice):
        last_line = answer.rpartition("\n")[2][-100:]
        if match := _TRAILING_VERDICT.search(last_line):
            verdict_text = last_line[match.start("verdict") :]
    totals = {YES.lower(): 0.0, NO.lower(): 0.0}
    for candidate in _find_candidates(choice, verdict_text):
        if (word := re.sub(r"[\W_]", "", candidate["token"]).lower()) in totals:
            totals[word] += math.exp(candidate["logprob"])
    if any(totals.values()):
        return judge.normalize_verdict(*totals.values())
    return float(match["verdict"].lower() == YES.lower()) if match else None


def _extract_answer(choice: dict[str, Any]) -> str:
    """Returns the reply after its reasoning, or "" if the reasoning is unfinished."""
    answer = (choice["message"].get("content") or "").rpartition("</think>")[2]
    return "" if "<think>" in answer else answer.strip()


def _find_candidates(choice: dict[str, Any], verdict_text: str) -> list[dict[str, Any]]:
    """Returns `top_logprobs` at the first word of `verdict_text`, which ends the reply."""
    tokens = (choice.get("logprobs") or {}).get("content") or []
    texts = [token.get("token") or "" for token in tokens]
    # The tokens may include reasoning that the server removed from the message's content.
    start = "".join(texts).rfind(verdict_text)
    if start < 0:
        message = choice["message"]
        has_reasoning = message.get("reasoning") or message.get("reasoning_content")
        if has_reasoning or any("think>" in text for text in (*texts, message["content"])):
            return []
    end = 0
    for token, text in zip(tokens, texts, strict=True):
        end += len(text)
        if end > start and (not text or _WORD.search(text)):
            return token.get("top_logprobs") or []
    return []
