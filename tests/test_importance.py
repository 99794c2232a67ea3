"""Step importance against a naive loop, and the display of chains. Weights are random."""

import csv
import dataclasses
import json
import re
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from helpers import (
    TOKENIZER,
    compute_naive_chain_log_probs,
    compute_naive_log_probs,
    make_tiny_config,
    make_tiny_model,
    record_compilations,
    run_cli,
    write_rows,
)

import zen_cot
from zen_cot import InputError, losses
from zen_cot.attribution import estimators, likelihood, masking, sampling
from zen_cot.inference import sampler, scoring
from zen_cot.models import networks, saving
from zen_cot.reporting import display, importance_plots
from zen_cot.reporting.importance_export import export_importance
from zen_cot.stages import settings
from zen_cot.stages.base import StageInputs
from zen_cot.stages.vcot import VcotStage
from zen_cot.tasks.synthetic import generator
from zen_cot.text import scratchpad
from zen_cot.text.chains import Chain, Problem, join_accepted_answers

MODEL = make_tiny_model()
PROBLEMS = generator.Corpus(2, 8, 0.5, 0.5, 0, 0).get_evaluation_problems("validation", 4)
ROWS = [{"problem": p.text, "steps": list(p.solution.steps), "answer": p.answer} for p in PROBLEMS]
NAIVE_FORWARD = jax.jit(lambda params, ids: compute_naive_log_probs(MODEL.config, params, ids))


def format_line(number, step):
    return f"Step {number}: {step}\n"


def encode_pair(problem, before, text):
    """Returns the prompt and completion ids for log p(text | problem, before)."""
    prompt = TOKENIZER.encode_prompt(problem) + TOKENIZER.encode(before)
    ids = TOKENIZER.encode(text)
    assert TOKENIZER.encode(before + text) == TOKENIZER.encode(before) + ids
    return prompt, ids


def compute_log_probs(pairs):
    log_probs = compute_naive_chain_log_probs(MODEL.config, MODEL.params, *zip(*pairs, strict=True))
    return np.asarray(log_probs, float)


def list_variants(steps):
    return [
        steps,
        *([*steps[:index], "<mask>", *steps[index + 1 :]] for index in range(len(steps))),
    ]


def compute_naive_log_likelihoods(model, row, indices):
    """Returns the weighted log-likelihood of each kept step and of the answer, without packing."""
    steps = [row["steps"][index] for index in indices]
    if model.chain_format == "scratchpad":
        labels = [f"Step {number + 1}: " for number in range(len(steps))]
        pieces = [("<think>\n", ""), *zip(labels, (f"{x}\n" for x in steps), strict=True)]
        pieces.append(("</think>\n<answer>", f"{row['answer']}</answer>"))
    else:
        pieces = [("", ""), *(("", f"{step}\n") for step in steps)]
        pieces.append(("The answer is $\\boxed{", f"{row['answer']}}}"))
    ids, spans = TOKENIZER.encode_prompt(row["problem"]), []
    for opening, text in pieces:
        ids += TOKENIZER.encode(opening)
        spans.append(range(len(ids), len(ids := ids + TOKENIZER.encode(text))))
    log_probs = np.asarray(NAIVE_FORWARD(model.params, np.pad(ids, (0, 256 - len(ids)))))

    def get_weight(index):
        has_digit = re.search(r"\d", TOKENIZER.decode([ids[index]]))
        return 1 if has_digit or index in spans[-1] else 0.2

    return [sum(get_weight(i) * log_probs[i - 1, ids[i]] for i in span) for span in spans[1:]]


@pytest.mark.parametrize(
    ("chain_format", "max_row_width"),
    [("scratchpad", 1024), ("free_form", 1024), ("free_form", 64)],
)
def test_default_importance_matches_naive_deletion(chain_format, max_row_width, monkeypatch):
    """At width 64, the variants do not fit in one row, as for a long chain."""
    monkeypatch.setattr(likelihood, "_MAX_ROW_WIDTH", max_row_width)
    model = dataclasses.replace(MODEL, chain_format=chain_format)
    repeated = ROWS[1] | {"steps": ROWS[1]["steps"][:1] * 2}
    rows = [ROWS[0], repeated, ROWS[2] | {"steps": ROWS[2]["steps"][:1]}]
    for row, record in zip(rows, zen_cot.importance(rows, model, matrix=True), strict=True):
        indices = list(range(len(row["steps"])))
        complete = np.array(compute_naive_log_likelihoods(model, row, indices))
        matrix = importance_plots.get_dependency_matrix(record)
        for index in indices:
            kept_indices = indices[:index] + indices[index + 1 :]
            later = compute_naive_log_likelihoods(model, row, kept_indices)[index:]
            expected = np.pad(complete[index + 1 :] - later, (index + 1, 0))
            np.testing.assert_allclose(matrix[index], expected, atol=2e-3)
            assert record["without_step"][index] == pytest.approx(sum(later), abs=2e-3)
        np.testing.assert_allclose(record["importance"], matrix.sum(1), atol=1e-6)
        assert np.log(record["answer_probability"]) == pytest.approx(complete[-1], abs=1e-3)


def test_long_chain_runs_in_bounded_microbatches_and_reports_progress(monkeypatch):
    shapes, increments = [], []

    def record_shape(network, params, batch, prefix):
        shapes.append(batch.tokens.shape)
        return jax.numpy.zeros(batch.tokens.shape)

    monkeypatch.setattr(likelihood, "_compute_log_probs", record_shape)
    monkeypatch.setattr(scoring, "_prefill", lambda *_: None)
    steps = tuple(f"Ben has {n} + 3 = {n + 3} pens." for n in range(100))
    problem = Problem("p", "5", Chain(steps, None))
    (output,) = likelihood.compute_dependencies(MODEL, [problem], increments.append)
    token_count = len(TOKENIZER.encode(scratchpad.render_chain(problem.solution)))
    assert output.matrix.shape == (100, 101)
    assert max(map(np.prod, shapes)) <= 1.5 * token_count
    assert sum(map(np.prod, shapes)) < 0.6 * 100 * token_count
    assert len(increments) > 20 and sum(increments) == pytest.approx(1)


def test_sampled_chains_share_batches_and_keep_their_own_samples(monkeypatch):
    batches = []

    def record_batch(policy, prompts, settings, rng, batch_size, *_):
        shape = (batch_size * settings.group_size, settings.max_new_tokens, 2)
        samples = rng.random(shape, np.float32)[: len(prompts) * settings.group_size]
        batches.append(samples[..., 0].tolist())
        return [sampler.Completion([1], True)] * len(samples)

    monkeypatch.setattr(sampler, "sample_completions", record_batch)
    rows = [row | {"steps": row["steps"][:2]} for row in ROWS[:3]]
    zen_cot.importance(rows, MODEL, "answer", samples=2)
    zen_cot.importance(rows[2:], MODEL, "answer", samples=2)
    together, alone = batches
    assert together[12:] == alone
    assert len(set(map(tuple, together))) == 18


def test_exact_answer_mode_matches_naive_loop():
    pairs = [
        encode_pair(row["problem"], f"{start}</think>\n<answer>", f"{row['answer']}</answer>")
        for row in ROWS
        for start in map(scratchpad.render_start, list_variants(row["steps"]))
    ]
    expected = iter(np.exp(compute_log_probs(pairs)))
    for row, record in zip(ROWS, zen_cot.importance(ROWS, MODEL, "answer"), strict=True):
        with_step, without_step = next(expected), np.array([next(expected) for _ in row["steps"]])
        np.testing.assert_allclose(record["with_step"], with_step, rtol=1e-4)
        np.testing.assert_allclose(record["without_step"], without_step, rtol=1e-4)
        np.testing.assert_allclose(
            record["importance"], with_step - without_step, atol=1e-4 * with_step
        )
        assert record["standard_errors"] is None


def test_exact_resampling_matches_naive_loop():
    row = ROWS[0]
    steps, count = row["steps"], len(row["steps"])
    rests = []
    for chain in list_variants(steps):
        for index, step in enumerate(steps):
            start, name = scratchpad.render_start(chain[:index]), step.split()[0]
            opening = f"Step {index + 1}: {name} has "
            rests.append(
                encode_pair(
                    row["problem"], start + opening, format_line(index + 1, step)[len(opening) :]
                )
            )
    by_rest = compute_log_probs(rests).reshape(count + 1, count)
    (answered,) = zen_cot.importance([row], MODEL, "answer")

    (record,) = zen_cot.importance([row], MODEL, "resample", samples=0)
    for name, rest in {"with_step": by_rest[:1], "without_step": by_rest[1:]}.items():
        later = np.triu(np.broadcast_to(rest, (count, count)), 1).sum(1)
        np.testing.assert_allclose(np.log(record[name]), later + np.log(answered[name]), atol=1e-3)


def test_sampling_with_shared_prefix_matches_full_prompts():
    prefix, branch_points, suffixes = list(range(30, 60)), [30, 4, 17], [[7], [1, 2, 3], [9, 9]]
    prompts = [prefix[:count] + ids for count, ids in zip(branch_points, suffixes, strict=True)]
    sampling, rng = sampler.Sampling(12, 1.0, 2), np.random.default_rng
    shared = sampler.sample_completions(
        MODEL, suffixes, sampling, rng(0), trunk=sampler.SharedPrefix(prefix, branch_points, 64)
    )
    expected = sampler.sample_completions(MODEL, prompts, sampling, rng(0))
    assert [c.tokens for c in shared] == [c.tokens for c in expected]


def test_sampler_emits_forced_tokens_and_samples_each_line():
    is_line_break = np.pad(TOKENIZER.line_breaks, (0, 9)) > 0
    forced = [5, 6, sampler.SAMPLE_LINE, 7, sampler.SAMPLE_LINE]
    completions = sampler.sample_completions(
        MODEL, [[1, 2]], sampler.Sampling(400, 9.0, 32), np.random.default_rng(0), scripts=[forced]
    )
    sequences = [
        c.tokens for c in completions if c.finished and c.tokens[-1] not in TOKENIZER.end_ids
    ]
    assert len({tuple(tokens) for tokens in sequences}) > 3
    for tokens in sequences:
        first, second = 2 + np.flatnonzero(is_line_break[tokens[2:]])
        assert (tokens[:2], tokens[first + 1], second) == ([5, 6], 7, len(tokens) - 1)


def test_standard_errors_match_the_spread_of_estimates():
    rng, samples = np.random.default_rng(0), 64
    effects = estimators.Effects(*rng.binomial(samples, [[0.8], [0.3]], (2, 5000)) / samples)
    spread = np.std(effects.with_step - effects.without_step)
    assert effects.compute_standard_errors(samples).mean() == pytest.approx(spread, rel=0.05)
    assert estimators.Effects(np.ones(1), np.zeros(1)).compute_standard_errors(samples) > 0


def test_explain_reuses_compiled_programs_and_rows_are_independent():
    prm = make_tiny_model(networks.ProcessRewardModel)

    def explain(row):
        return [
            zen_cot.explain(MODEL, row["problem"], row["steps"], row["answer"], prm, **options)
            for options in ({"mode": "answer"}, {"mode": "resample", "samples": 32})
        ]

    explain(ROWS[0])
    with record_compilations() as compilations:
        exact, sampled = explain(max(ROWS[1:], key=lambda row: len(row["steps"])))
    assert len(exact["steps"]) != len(ROWS[0]["steps"])
    assert not compilations
    assert len(sampled["standard_errors"]) == len(sampled["steps"])
    batched = {row["problem"]: row for row in zen_cot.importance(ROWS, MODEL, "answer")}
    np.testing.assert_allclose(batched[exact["problem"]]["with_step"], exact["with_step"], 1e-4)


@pytest.mark.parametrize(
    ("text", "finished", "answer"),
    [
        ("Step 1: a\n</think>\n<answer>6</answer> and so on\n", True, "6"),
        ("Step 1: a\n</think>\n<answer> 6\n", True, "6"),
        ("Step 1: a\n</think>\n<answer>6", False, None),
        ("Step 1: </think>\n  <answer>6</answer>", True, None),
    ],
)
def test_forced_answer_is_parsed_from_last_line(text, finished, answer):
    assert sampling._parse_forced_answer(text, finished) == answer


def test_step_opening_contains_no_digits():
    steps = ["Ben has 5 + 3 = 8 pens.", "48/2 = 24", "So the owl must be on the left."]
    assert list(map(masking.get_step_opening, steps)) == ["Ben has ", "", "So the owl must"]


def test_importance_weights_good_steps_and_labels_correct_chains():
    q = losses.weight_by_importance(np.array([0.8, 0.8, -0.9]), np.array([1.0, 0.25, 0.0]))
    np.testing.assert_allclose(q, [0.8, 0.2, -0.9])
    effects = estimators.Effects(np.array([0.4, 0.9, 0.0]), np.array([0.1, 1.0, 0.0]))
    np.testing.assert_allclose(effects.shares, [0.75, 0, 0])
    assert [j.label for j in estimators.judge_by_effects(effects, True)] == [1, -1, None]
    assert {j.label for j in estimators.judge_by_effects(effects, False)} == {None}


def test_importance_credit_scales_reward():
    from zen_cot.inference.rollouts import Rollout

    problem, prm = PROBLEMS[0], make_tiny_model(networks.ProcessRewardModel, seed=3)
    prm.params["step_label"]["bias"] += np.array([0, 0, 9.0])
    text = scratchpad.render_chain(problem.solution)
    completion = sampler.Completion([1], True)
    rollout = Rollout(
        problem, completion, text, problem.solution, True, False, True, MODEL.tokenizer
    )
    config = make_tiny_config("unused", **{"vcot.credit": "importance", "importance.samples": 0})
    stage = VcotStage(config, StageInputs(zen_cot.Task(), MODEL, prm=prm))
    ((reward,),) = stage._compute_returns(
        [rollout], stage._start_scoring([[rollout]], {})(), MODEL.params
    )
    (effects,) = estimators.estimate_effects(
        MODEL, zen_cot.Task(), [problem], settings.make_estimator(config)
    )
    q = np.array(zen_cot.score(ROWS[:1], prm)[0]["scores"])
    assert q.min() > 0
    assert 0 < effects.shares.mean() < 0.9
    assert reward == pytest.approx(1 + 0.3 * q @ effects.shares, rel=1e-3)


def test_explain_escapes_markup():
    markup = "<img src=x onerror=alert(1)> $x$ \x1b[31m </think>"
    chain = zen_cot.explain(MODEL, markup, [markup, "So 5."], "5", mode="answer")
    assert "<img" not in chain._repr_html_()
    assert chain._repr_html_().count("&lt;img") == 2
    assert "mathjax_ignore" in chain._repr_html_()
    assert "\x1b" not in str(chain)
    assert json.loads(json.dumps(chain))["steps"][0] == markup


def make_annotated_chain(steps, **fields):
    record = {"problem": "p", "steps": steps, "answer": "5", "prediction": "5", "correct": True}
    return display.AnnotatedChain(record, labels=[None] * (len(steps) + 1), **fields)


def test_table_shows_terms_method_and_steps_where_the_model_fails():
    terms = {"with_step": [0, 0, 0.75, 0], "without_step": [0, 0, 0.25, 0]}
    terms |= {"importance": [0, 0, 0.5, 0], "standard_errors": [0.1] * 4}
    chain = make_annotated_chain(list("abcd"), mode="resample", samples=16, **terms)
    assert re.search(r"\+0.50 ±0.10 +0.75 +0.25 +Step 3: c", str(chain))
    for text in (str(chain), chain._repr_html_()):
        assert "fails with or without steps 1-2, 4," in text
        assert "Mode resample" in text and "16 samples each; ± is one standard error" in text
    chain |= {"mode": "likelihood", "samples": 0, "answer_probability": 0.001}
    assert "a probability of 0.10%" in str(chain)
    assert "fails" not in str(display.AnnotatedChain(chain, answer_probability=0.5))


def test_only_formulas_without_active_commands_are_typeset():
    step = r"$5 and then $6 are prices, so $\frac{1}{2} < x$ and $\href{javascript:f()}{y}$"
    page = make_annotated_chain([step])._repr_html_()
    assert re.findall("<span>(.*?)</span>", page) == [r"$\frac{1}{2} &lt; x$"]


def test_graph_links_each_step_to_its_strongest_parents():
    matrix = [[0, 5, 0.4, 2], [0, 0, -3, 3], [0, 0, 0, 4], [0] * 4]
    chain = make_annotated_chain(list("abcd"), matrix=matrix, answer_effects=[0, 0, 0, 9])
    figure = importance_plots.plot_graph(chain | {"importance": [1] * 4})
    paths = [arrow._path_original.vertices for arrow in figure.axes[0].patches]
    assert sorted((x[0, 1], x[-1, 1]) for x in paths) == [(0, 1), (1, 3), (2, 3), (3, 4)]


def test_export_writes_figures_and_tables_with_text_escaped(tmp_path):
    chain = zen_cot.explain(MODEL, "p", ["$\\nope$ \x1b", "So 5."], "5")
    export_importance(chain | {"reasons": ["=1+1"] * 3}, tmp_path)
    steps, matrix = (
        list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        for name in ("steps", "matrix")
    )
    assert [float(row["importance"]) for row in steps[:2]] == chain["importance"]
    assert steps[0]["reason"] == "'=1+1"
    assert float(matrix[0]["step_2"]) == chain["matrix"][0][1]
    assert (tmp_path / "matrix.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(tmp_path / "graph.svg").getroot().tag.endswith("svg")


def test_importance_command_keeps_fields_and_rejects_invalid_rows(tmp_path):
    saving.save_model(MODEL, tmp_path / "model")
    rows = [ROWS[0] | {"id": 1}, {"problem": "p", "steps": [], "answer": 5}]
    flags = [f"--model={tmp_path}", f"--input={write_rows(tmp_path / 'in.jsonl', rows)}"]
    first, second = map(json.loads, run_cli("importance", *flags).stdout.splitlines())
    assert (first["id"], len(first["importance"])) == (1, len(ROWS[0]["steps"]))
    assert second["importance"] == []
    write_rows(tmp_path / "in.jsonl", [ROWS[0], {"problem": "p", "steps": ["a"]}])
    process = run_cli("importance", *flags)
    assert (process.returncode, process.stdout) == (1, "")
    assert 'line 2: no text in "answer"' in process.stderr


@pytest.mark.parametrize(
    "options",
    [{"mode": "drop"}, {"samples": 4}, {"samples": -1, "mode": "answer"}, {"openings": False}],
)
def test_invalid_options_raise_input_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        zen_cot.importance(ROWS, MODEL, **options)


def test_encode_variant_covers_answer_when_tokens_merge_across_tag(smollm2):
    from zen_cot.text.tokens import Tokenizer

    tokenizer = Tokenizer((smollm2 / "tokenizer.json").read_text(), [0])
    policy = networks.Model(MODEL.network, MODEL.params, tokenizer)
    chain = masking.encode_variant(policy, ("It is é\nso 1/2.",), r"\frac{1}{2}")
    answer = np.array(chain.ids)[chain.is_generated & (chain.part == 2)]
    assert tokenizer.decode(answer.tolist()) == r">\frac{1}{2}</"


def test_importance_scores_the_first_accepted_answer():
    row = ROWS[0] | {"answer": join_accepted_answers([ROWS[0]["answer"], "many"])}
    expected, actual = zen_cot.importance([ROWS[0], row], MODEL)
    np.testing.assert_allclose(actual["without_step"], expected["without_step"], rtol=1e-4)


def test_importance_uses_prompt_template():
    row = ROWS[0] | {"problem": "Q: " + ROWS[0]["problem"]}
    (expected,) = zen_cot.importance([row], MODEL)
    (actual,) = zen_cot.importance(ROWS[:1], MODEL, prompt_template="Q: {problem}\n")
    assert actual["without_step"] == expected["without_step"]


def test_explain_rejects_chain_without_any_answer():
    with pytest.raises(InputError, match="no answer"):
        zen_cot.explain(
            MODEL, Problem("p", solution=Chain((), None)), ["This step states no result."]
        )
