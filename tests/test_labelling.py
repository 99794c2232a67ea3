"""The judge, the endpoint, Monte-Carlo labels, and behaviour common to row commands."""

import http.server
import json
import math

import jax
import numpy as np
import pytest
from helpers import (
    compute_naive_log_probs,
    make_tiny_config,
    make_tiny_model,
    run_cli,
    serve_http,
    write_rows,
)

import zen_cot
from zen_cot import InputError
from zen_cot.inference import rollouts
from zen_cot.labelling import endpoint, judge, local_judge, monte_carlo
from zen_cot.labelling.local_judge import ModelJudge
from zen_cot.models import saving
from zen_cot.pipeline.experiment import Experiment
from zen_cot.runtime import hosts
from zen_cot.tasks.math.task import MathTask
from zen_cot.text.chains import Chain

ROW = {
    "problem": "Tom has 2 cats and 3 dogs. How many pets?",
    "steps": ["Cats and dogs are pets.", "So he has 2 + 3 = 6 pets."],
}


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers No for a step that contains `never`. Responds with `statuses` first."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.requests.append((self.path, self.headers["Authorization"], body))
        step = body["messages"][0]["content"].split("\n")[-3]
        status = self.statuses.pop(0) if self.statuses and "fine" not in step else 200
        yes = 0.1 if "never" in step else 0.6
        top = {" Yes": yes - 0.05, "yes": 0.05, "No": 0.8 - yes, "Not": 0.2}
        candidates = [{"token": token, "logprob": math.log(p)} for token, p in top.items()]
        choice = {"message": {"content": "**No**." if "never" in step else "Hmm"}}
        if body["model"] != "text only":
            choice["logprobs"] = {"content": [{"top_logprobs": candidates}]}
        self.send_response(status)
        self.end_headers()
        reply = {"choices": [choice]} if status == 200 else {"error": self.requests[-1][1]}
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def url(monkeypatch, tmp_path):
    Handler.requests, Handler.statuses = [], []
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(endpoint.KEY_VARIABLE, "secret")
    with serve_http(Handler) as address:
        yield address + "/v1"


def test_model_judge_matches_a_naive_pass_for_each_question(monkeypatch):
    model = make_tiny_model()
    chains = [judge.build_questions(**ROW), [], judge.build_questions("Other?", ["One."])]
    assert ModelJudge(model)(chains) == [[None, None], [], [None]]  # Random weights: no verdict.
    monkeypatch.setattr(local_judge, "_read_verdict", lambda probabilities, _: probabilities)
    replies = ModelJudge(model)(chains)
    token_ids = np.array([model.tokenizer.encode(word)[0] for word in ("<think>", "Yes", "No")])
    compute_log_probs = jax.jit(
        lambda ids: compute_naive_log_probs(model.config, model.params, ids)
    )
    for question, reply in zip([*chains[0], *chains[2]], [*replies[0], *replies[2]], strict=True):
        ids = model.tokenizer.encode_prompt(question)
        expected = np.exp(
            compute_log_probs(np.pad(ids, (0, 300 - len(ids))))[len(ids) - 1, token_ids]
        )
        np.testing.assert_allclose(reply, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("think_yes_no", "expected"),
    [
        ([0.0, 0.6, 0.2], 0.75),
        ([1.0, math.exp(-24), math.exp(-27)], None),
        ([0.7, 0.29, 0.01], None),
        ([0.0, 0.01, 0.0], None),
    ],
)
def test_model_judge_is_undecided_unless_it_starts_with_a_verdict(think_yes_no, expected):
    assert local_judge._read_verdict(np.array(think_yes_no), 1) == pytest.approx(expected)


def test_chat_template_is_rendered_in_sandbox(tmp_path):
    saving.save_model(make_tiny_model(), tmp_path / "model")
    template = tmp_path / "model/chat_template.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[me]")
    assert zen_cot.load_policy(tmp_path, "chat").tokenizer.prompt_template == "[user]{problem}[me]"
    template.write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="unsafe"):
        zen_cot.load_policy(tmp_path, "chat")


def test_endpoint_retries_and_caches_requests(url, tmp_path):
    Handler.statuses += [429]
    questions = [judge.build_questions("q", ["always", "never"])]
    for _ in range(2):
        assert zen_cot.Endpoint(url, "m")(questions) == [pytest.approx([0.75, 0.125])]
    assert [request[:2] for request in Handler.requests] == [
        ("/v1/chat/completions", "Bearer secret")
    ] * 3
    assert zen_cot.Endpoint(url, "text only")(questions) == [[None, 0]]
    assert b"secret" not in (tmp_path / ".cache/zen_cot/judge.sqlite").read_bytes()


@pytest.mark.parametrize("status", [400, 401])
def test_endpoint_error_omits_api_key(url, status):
    Handler.statuses += [status]
    with pytest.raises(InputError, match=f"answered {status}") as caught:
        zen_cot.Endpoint(url, "m")([judge.build_questions("q", ["a"])])
    assert "secret" not in str(caught.value)


def test_label_takes_lowest_label_and_ignores_low_confidence():
    def get_labels(*probabilities):
        options = {"methods": ["symbolic", "judge"], "judge": lambda _: [list(probabilities)]}
        return zen_cot.label([ROW], **options)[0]["labels"]

    assert [get_labels(0.9, 0.9), get_labels(0.6, None), get_labels(0.1, 0.5)] == [
        [1, -1],
        [None, -1],
        [-1, -1],
    ]
    with pytest.raises(InputError, match="go together"):
        zen_cot.label([ROW], ["judge"])


@pytest.mark.parametrize("is_serialized", [False, True], ids=["one host", "several hosts"])
def test_rollout_verdicts_keep_first_error(monkeypatch, is_serialized):
    if is_serialized:
        monkeypatch.setattr(
            hosts, "gather_from_hosts", lambda make: [json.loads(json.dumps(make()))]
        )
    (verdict,) = rollouts.verify_chains(
        MathTask(), [(zen_cot.Problem(ROW["problem"]), Chain(tuple(ROW["steps"]), "6"))]
    )
    assert (verdict.first_error, verdict.labels[:2]) == (1, [None, -1])


def test_outcome_labels_correct_chain_and_last_step_of_wrong_chain():
    labelled = zen_cot.label([ROW | {"answer": 6}, ROW | {"answer": "#### 5"}], ["outcome"])
    assert [row["labels"] for row in labelled] == [[1, 1], [None, -1]]


@pytest.mark.parametrize(
    ("values", "labels"),
    [([0.5, 1, 0, 0], [1, -1, None]), ([0, 0, 0], [None, None]), ([0.5, 0, 0.5], [None, 1])],
)
def test_monte_carlo_label_is_negative_only_if_all_later_values_are_zero(values, labels):
    assert [judgement.label for judgement in monte_carlo.judge_by_values(values)] == labels


def test_label_command_resumes_partial_output(url, tmp_path):
    rows = [{"problem": f"q{n}", "steps": ["fine" if n < 20 else "never"]} for n in range(24)]
    path, output = write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    arguments = ["label", "--methods=judge", "--judge=m", f"--judge_url={url}", f"--input={path}"]
    arguments += ['--judge_fields={"seed": 7}']
    Handler.statuses += [400]
    assert run_cli(*arguments, f"--output={output}").returncode == 1
    (partial,) = tmp_path.glob("out.*")
    partial.write_text(partial.read_text() + '{"truncated')
    (tmp_path / ".cache/zen_cot/judge.sqlite").unlink()
    Handler.requests.clear()
    run_cli(*arguments, f"--output={output}")
    assert [body["seed"] for _, _, body in Handler.requests] == [7] * 8
    assert list(tmp_path.glob("out.*")) == [output]
    assert output.read_text() == run_cli(*arguments).stdout


def test_verify_reads_standard_input():
    piped = run_cli("verify", "--input=-", input=json.dumps(ROW | {"id": 7})).stdout
    assert [json.loads(piped)[name] for name in ("id", "first_error", "labels")] == [
        7,
        1,
        [None, -1],
    ]


def test_invalid_row_is_reported_before_model_loads(tmp_path):
    path = write_rows(tmp_path / "in.jsonl", [ROW, {"problem": "q", "a\n\x1b": 1}])
    process = run_cli("score", "--prm=/no/such", f"--input={path}", f"--output={tmp_path}/out")
    cause = r'no list in "steps"; the row has problem, a\n\x1b'
    assert process.stderr == f"error: {path}, line 2: {cause}\n"
    assert not list(tmp_path.glob("out*"))


def test_prm_stage_reads_label_output_without_evaluation_problems(tmp_path):
    saving.save_model(make_tiny_model(), tmp_path / "base")
    fields = {"prm.policy_problems": 0, "prm.corpus_problems": 1, "prm.data": f"{tmp_path}/a.jsonl"}
    config = make_tiny_config("unused", **fields)
    evaluation_text = Experiment(config, tmp_path).evaluation_data[1][0].text
    labelled = zen_cot.label([ROW], ["judge"], judge=lambda _: [[0.0, 0.5]])
    write_rows(
        tmp_path / "a.jsonl", [*labelled, ROW | {"problem": evaluation_text, "labels": [1, 1]}]
    )
    stage = Experiment(config, tmp_path, str(tmp_path / "base"))._make_stage("prm")
    for step in range(2):
        metrics = stage.make_batch(step, {}).metrics
        counts = {
            "too_long": 0,
            "chains": 1,
            "bad_labels": 1,
            "sound_labels": 0,
            "sound_answers": 0,
        }
        assert metrics == counts | {"bad_steps": 1 / 3, "unlabelled_steps": 2 / 3}
