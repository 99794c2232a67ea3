"""A judge behind an OpenAI-compatible chat endpoint."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import sqlite3
import urllib.parse
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import requests
import urllib3

from zen_cot.errors import InputError
from zen_cot.labelling import replies

KEY_VARIABLE = "ZEN_COT_JUDGE_KEY"  # Not OPENAI_API_KEY, which would then go to any server.
RETRY = urllib3.Retry(
    total=6,
    connect=2,
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
)
_TIMEOUT_SECONDS, _REASONING_TIMEOUT_SECONDS = 120, 900
_MAX_REASONING_TOKENS = 8192
_DEFAULT_FIELDS = {"temperature": 0, "max_tokens": 4, "logprobs": True, "top_logprobs": 20}


@dataclasses.dataclass(frozen=True)
class Endpoint:
    """`url` is the base, as in `http://localhost:8080/v1`. Verdicts are cached in `cache`.

    `fields` are added to each request, as in `{"reasoning_effort": "low"}`. They override the
    defaults, and None omits a field. A default that the server rejects is omitted from then on.
    """

    url: str
    model: str
    cache: str | Path = "~/.cache/zen_cot/judge.sqlite"
    threads: int = 8
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    _rejected_fields: set[str] = dataclasses.field(
        default_factory=set, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if not isinstance(self.fields, Mapping) or {"model", "messages", "stream"} & {*self.fields}:
            raise InputError(
                f"fields={self.fields!r} must be a JSON object without model, messages or stream"
            )
        try:
            json.dumps(dict(self.fields), sort_keys=True, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"fields={self.fields!r} is not valid JSON: {error}") from error

    def __call__(self, chains: Sequence[Sequence[str]]) -> list[list[float | None]]:
        keys = {question: self._hash_request(question) for chain in chains for question in chain}
        path = Path(self.cache).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as cache:
            # The file's table `replies`, from earlier versions, holds unvalidated probabilities.
            cache.execute("CREATE TABLE IF NOT EXISTS verdicts (key BLOB PRIMARY KEY, yes REAL)")
            probabilities = {
                question: probability
                for question, key in keys.items()
                for (probability,) in cache.execute("SELECT yes FROM verdicts WHERE key = ?", [key])
            }
            pool = ThreadPoolExecutor(self.threads)
            try:
                futures = {
                    pool.submit(self._judge_step, question): question
                    for question in keys
                    if question not in probabilities
                }
                for future in as_completed(futures):
                    question = futures[future]
                    probabilities[question] = probability = future.result()
                    if probability is not None:
                        row = [keys[question], probability]
                        cache.execute("REPLACE INTO verdicts VALUES (?, ?)", row)
            finally:
                pool.shutdown(cancel_futures=True)
        return [[probabilities[question] for question in chain] for chain in chains]

    @property
    def _description(self) -> str:
        """Names the server without the password that `url` may contain."""
        return f"the judge at {urllib.parse.urlsplit(self.url).netloc.rpartition('@')[2]}"

    def _hash_request(self, question: str) -> bytes:
        request = json.dumps([self.url, self.model, dict(self.fields), question], sort_keys=True)
        return hashlib.sha256(request.encode()).digest()

    def _judge_step(self, question: str) -> float | None:
        """Requests a few tokens first, and a full reply only if those are not the verdict."""
        probability = None
        for max_tokens in (_DEFAULT_FIELDS["max_tokens"], _MAX_REASONING_TOKENS):
            response, defaults = self._request_completion(question, max_tokens)
            try:
                choice = response.json()["choices"][0]
                probability = replies.read_probability(choice)
                can_continue = "max_tokens" in defaults and replies.is_truncated(choice)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                message = f"{self._description} did not answer with a chat completion"
                raise InputError(message) from error
            if probability is not None or not can_continue:
                break
        return probability

    def _request_completion(
        self, question: str, max_tokens: int
    ) -> tuple[requests.Response, dict[str, Any]]:
        """Returns the successful response, and the default fields that its request included."""
        api_key = os.environ.get(KEY_VARIABLE, "").strip()
        while True:
            defaults = self._select_defaults(max_tokens)
            body = {"model": self.model, "messages": [{"role": "user", "content": question}]}
            body |= defaults | {name: x for name, x in self.fields.items() if x is not None}
            response = self._post_request(body, api_key)
            if response.ok:
                return response, defaults
            rejected = {name for name in defaults if re.search(rf"\b{name}\b", response.text, re.I)}
            if response.status_code not in (400, 403, 422) or not rejected:
                break
            self._rejected_fields.update(rejected)
        detail = f"check {KEY_VARIABLE}" if response.status_code in (401, 403) else response.text
        # A server's error message may quote the key.
        detail = " ".join((detail.replace(api_key, "...") if api_key else detail).split())[:200]
        raise InputError(f"{self._description} answered {response.status_code}: {detail}")

    def _select_defaults(self, max_tokens: int) -> dict[str, Any]:
        omitted = self._rejected_fields | set(self.fields)
        if "max_completion_tokens" in self.fields:
            omitted.add("max_tokens")
        if "logprobs" in omitted and not self.fields.get("logprobs"):
            omitted.add("top_logprobs")
        defaults = _DEFAULT_FIELDS | {"max_tokens": max_tokens}
        return {name: value for name, value in defaults.items() if name not in omitted}

    def _post_request(self, body: dict[str, Any], api_key: str) -> requests.Response:
        is_short = body.get("max_tokens") == _DEFAULT_FIELDS["max_tokens"]
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=RETRY))
            try:
                return session.post(
                    self.url.rstrip("/") + "/chat/completions",
                    json=body,
                    headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                    timeout=_TIMEOUT_SECONDS if is_short else _REASONING_TIMEOUT_SECONDS,
                )
            except (requests.RequestException, UnicodeError) as error:
                message = f"{self._description} did not answer ({type(error).__name__})"
                raise InputError(message) from None
