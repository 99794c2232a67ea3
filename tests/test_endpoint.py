"""Reasoning models and request fields, against a mock chat server on loopback."""

import contextlib
import hashlib
import http.server
import json
import math
import sqlite3

import pytest
from helpers import serve_http

import zen_cot
from zen_cot import InputError
from zen_cot.labelling import replies

NOISE = {"Yes": math.exp(-24), "No": math.exp(-27)}
VERDICT = {"No": 0.8, "Yes": 0.2}
REASONING = ["<think>", "Yes", ",", " wait", ".", "</think>", "\n\n"]


def build_choice(tokens, content=None, limit=None, **message):
    """The token "No" has the probabilities `VERDICT`, and any other token is certain."""
    entries = []
    for token in tokens[:limit]:
        candidates = VERDICT if token.strip() == "No" else NOISE | {token: 1.0}
        top = [{"token": text, "logprob": math.log(p)} for text, p in candidates.items()]
        entries.append({"token": token, "top_logprobs": top})
    return {
        "message": {"content": "".join(tokens[:limit]) if content is None else content, **message},
        "logprobs": {"content": entries},
        "finish_reason": "length" if len(entries) < len(tokens) else "stop",
    }


class Handler(http.server.BaseHTTPRequestHandler):
    """The model name selects the behaviour."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.bodies.append(body)
        tokens = {"thinking": [*REASONING, "No"], "undecided": ["Maybe"]}.get(body["model"], ["No"])
        status, reply = 200, {"choices": [build_choice(tokens, limit=body.get("max_tokens"))]}
        if body["model"] == "restricted":
            del reply["choices"][0]["logprobs"]
            errors = {"top_logprobs": 400, "logprobs": 403, "temperature": 400, "max_tokens": 400}
            for name in errors.keys() & body.keys():
                status, reply = errors[name], {"error": {"message": f"{name} is not supported"}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def create_endpoint(tmp_path):
    Handler.bodies = []
    with serve_http(Handler) as url:
        yield lambda model, **fields: zen_cot.Endpoint(
            url, model, tmp_path / "cache", fields=fields
        )


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (build_choice([*REASONING, "No"], limit=4), None),
        (build_choice([*REASONING, "No"], limit=4, content="", reasoning="Yes, wait"), None),
        (build_choice(["Okay", ",", " so"]), None),
        (build_choice([*REASONING, "Unclear"]), None),
        (build_choice([*REASONING, "No"]), 0.2),
        (build_choice([*REASONING[1:], "No", "."]), 0.2),
        (build_choice([*REASONING, "**", "No", "**"]), 0.2),
        (build_choice([*REASONING, "Answer", ":", " No"]), 0.2),
        (build_choice([*REASONING, "It", " fails", ".\n", "No"]), 0.2),
        (build_choice(["Yes", "?", "<|final|>", "No"], "No", reasoning_content="Yes?"), 0.2),
        (build_choice(["Yes", "?"], "No", reasoning_content="Yes?"), 0.0),
        ({"message": {"content": "<think>No.</think> Yes"}}, 1.0),
        ({"message": {"content": "Nothing is clear"}}, None),
    ],
)
def test_verdict_is_read_after_the_reasoning(choice, expected):
    assert replies.read_probability(choice) == pytest.approx(expected)


def test_request_is_repeated_with_more_tokens_for_reasoning(create_endpoint):
    assert create_endpoint("thinking")([["question"]]) == [[pytest.approx(0.2)]]
    assert [body["max_tokens"] for body in Handler.bodies] == [4, 8192]


def test_rejected_defaults_are_omitted_but_user_fields_are_not(create_endpoint):
    endpoint = create_endpoint("restricted", reasoning_effort="low")
    assert endpoint([["first"]]) == [[0.0]]
    Handler.bodies.clear()
    assert endpoint([["second"]]) == [[0.0]]
    assert [set(body) for body in Handler.bodies] == [{"model", "messages", "reasoning_effort"}]
    with pytest.raises(InputError, match="temperature is not supported"):
        create_endpoint("restricted", temperature=0.5)([["first"]])


def test_cache_depends_on_fields_and_omits_undecided_replies(create_endpoint):
    for effort in ("low", "high", "low"):
        create_endpoint("direct", reasoning_effort=effort, temperature=None)([["question"]])
    assert [body["reasoning_effort"] for body in Handler.bodies] == ["low", "high"]
    assert "temperature" not in Handler.bodies[0]
    for _ in range(2):
        assert create_endpoint("undecided")([["question"]]) == [[None]]
    assert len(Handler.bodies) == 4


def test_unvalidated_cache_entries_are_ignored(create_endpoint):
    endpoint = create_endpoint("thinking")
    key = hashlib.sha256(json.dumps([endpoint.url, "thinking", "question"]).encode()).digest()
    with contextlib.closing(sqlite3.connect(endpoint.cache, isolation_level=None)) as cache:
        cache.execute("CREATE TABLE replies (key BLOB PRIMARY KEY, yes REAL)")
        cache.execute("INSERT INTO replies VALUES (?, 0.95)", [key])
    assert endpoint([["question"]]) == [[pytest.approx(0.2)]]


@pytest.mark.parametrize("fields", [[1], {"messages": []}, {"seed": {1}}])
def test_invalid_fields_are_rejected(fields):
    with pytest.raises(InputError, match="fields="):
        zen_cot.Endpoint("http://127.0.0.1/v1", "model", fields=fields)
