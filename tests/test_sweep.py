"""`sweep` and `report`, on a randomly initialised model and on constructed records."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats
from helpers import (
    execute_notebook,
    flatten_arrays,
    make_tiny_config,
    make_tiny_model,
    record_compilations,
    write_rows,
)

import zen_cot
from zen_cot import InputError
from zen_cot.config import flatten_fields
from zen_cot.evaluation.rates import RATES, summarize_records
from zen_cot.models import saving
from zen_cot.pipeline import sweeping
from zen_cot.reporting import arms, display, intervals, latex, plots, tables
from zen_cot.stages import health

VARY = {"vcot.reward": ["bounded", "sum"], "vcot.gamma": ["0", "0.3"]}


@pytest.fixture(scope="module", autouse=True)
def allow_zero_rewards():
    """A random model gets no outcome reward, which would stop points at gamma 0 and `bounded`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(health, "check_vcot_signal", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    directory = tmp_path_factory.mktemp("base") / "model"
    saving.save_model(make_tiny_model(), directory)
    return make_tiny_config(directory, **{"sweep.seeds": (0, 1)})


@pytest.fixture(scope="module")
def finished_sweep(config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sweep")
    return directory, zen_cot.sweep(config, directory, VARY)


def test_sweep_shares_stages_and_matches_standalone_run(config, finished_sweep, tmp_path):
    directory, rows = finished_sweep
    assert [(row["name"], row["gamma"], row["reward"]) for row in rows[:5]] == [
        ("scratchpad", None, None),
        *(("vcot", gamma, reward) for reward in ("bounded", "sum") for gamma in (0, 0.3)),
    ]
    assert [row["seed"] for row in rows] == [0] * 5 + [1] * 5
    assert json.loads((directory / "results.json").read_text())["rows"] == rows
    stages = sorted(path.name.split("-")[0] for path in (directory / "seed1").iterdir())
    assert stages == ["prm", "scratchpad", "vcot", "vcot", "vcot"]

    with record_compilations() as compilations:
        zen_cot.run(make_tiny_config(config.model, seed=1, **{"vcot.reward": "sum"}), tmp_path)
    assert not compilations
    policy = zen_cot.load_policy((directory / rows[-1]["records"]).parent)
    np.testing.assert_array_equal(
        flatten_arrays(policy.params), flatten_arrays(zen_cot.load_policy(tmp_path).params)
    )


def test_gamma_notebook_resumes_sweep_and_displays_report(config, finished_sweep, tmp_path):
    shutil.copytree(finished_sweep[0], tmp_path, dirs_exist_ok=True)
    fields = dict(flatten_fields(config.to_dict())) | {"sweep.seeds": (0,)}
    outputs = execute_notebook("gamma_table", WORKDIR=str(tmp_path), OVERRIDES=fields)
    (markdown,) = (output["text/markdown"] for output in outputs if "text/markdown" in output)
    assert "| vcot gamma=1.0 reward=sum |" in markdown
    assert any("image/png" in output for output in outputs)


def test_merged_shards_equal_unsharded_sweep(config, finished_sweep, tmp_path):
    parts = [zen_cot.sweep(config, tmp_path / str(index), VARY, (index, 2)) for index in range(2)]
    assert [*parts[0], *parts[1]] == finished_sweep[1]
    shutil.copytree(tmp_path / "1", tmp_path / "0", dirs_exist_ok=True)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("0/seed*/*/[!.]*")}
    assert zen_cot.sweep(config, tmp_path / "0", VARY) == finished_sweep[1]
    assert {path: path.stat().st_mtime_ns for path in before} == before


def read_result_rows(workdir):
    return json.loads((workdir / "results.json").read_text())["rows"]


def test_later_sweeps_and_runs_keep_earlier_rows(config, finished_sweep, tmp_path):
    shutil.copytree(finished_sweep[0], tmp_path, dirs_exist_ok=True)
    one_seed = make_tiny_config(f"{config.model}/", **{"sweep.seeds": (1,)})
    assert zen_cot.sweep(one_seed, tmp_path, VARY) == finished_sweep[1][5:]
    assert read_result_rows(tmp_path) == finished_sweep[1]

    added = zen_cot.sweep(one_seed, tmp_path, {"vcot.reward": ["sum"], "vcot.gamma": [0.2]})
    assert read_result_rows(tmp_path) == [*finished_sweep[1][:5], *added, *finished_sweep[1][6:]]
    vary, add = {"vcot.reward": ["sum"], "vcot.gamma": [0, 0.3]}, {"vcot.gamma": ["0.2"]}
    assert zen_cot.sweep(one_seed, tmp_path, vary, add=add)[-1] == added[-1]

    # Another config's rows must not be merged as further seeds or points of the first table.
    other = make_tiny_config(config.model, **{"sweep.seeds": (1,), "evaluation.problems": 2})
    assert {row["study"] for row in zen_cot.sweep(other, tmp_path, VARY)} == {"sweep (2)"}
    assert {row["study"] for row in zen_cot.sweep(other, tmp_path, VARY)} == {"sweep (2)"}
    zen_cot.run(config, tmp_path)
    rows = read_result_rows(tmp_path)
    assert len(rows) == 10 + 1 + 5 + 2
    assert all(row in rows for row in finished_sweep[1])
    assert (tmp_path / "report/plots/sweep.pdf").exists()


def test_diverged_point_does_not_stop_the_others(config, finished_sweep, tmp_path):
    shutil.copytree(finished_sweep[0] / "seed1", tmp_path / "seed1")
    learning_rates = [4e4, config.vcot.optimizer.learning_rate]
    one_seed = make_tiny_config(config.model, **{"sweep.seeds": (1,)})
    with pytest.raises(InputError, match=r"1 point\(s\) failed.*rate=40000.0, seed=1: .*diverged"):
        zen_cot.sweep(one_seed, tmp_path, {"vcot.optimizer.learning_rate": learning_rates})
    assert read_result_rows(tmp_path)[-1]["records"] == finished_sweep[1][-1]["records"]


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"vcot.gamma": [0, -1]}, "0 or more"),
        ({"evaluation.data": ["", "svamp:/no/such"]}, "does not exist"),
        ({"model": ["embedded:policy", "/no/such"]}, "not a (folder|directory)"),
        ({"seed": [1]}, "sweep.seeds"),
        ({}, "nothing to sweep"),
    ],
)
def test_invalid_point_is_rejected_before_training(config, tmp_path, vary, message):
    with pytest.raises(InputError, match=message):
        zen_cot.sweep(config, tmp_path, vary)
    assert not list(tmp_path.glob("seed*"))


def make_records(correctness, text="p", **chain_fields):
    chain = {
        **dict.fromkeys(["finished", "well_formed"], True),
        **{"steps": [text], "prediction": text, "timed_out": False, "tokens": 4},
        **{"scores": [0.5, -1], "labels": [1, 1], "reasons": [text, text]},
    }
    return [
        {
            "problem": f"{text}{index}",
            "answer": text,
            "subject": [text, "b"][index % 2],
            "level": None,
        }
        | {"steps_required": 2 + index % 4, "prompt_tokens": 1, "flops_a_token": 1e8, "majority": 0}
        | {"chains": [chain | {"correct": bool(is_correct)} | chain_fields]}
        for index, is_correct in enumerate(correctness)
    ]


@pytest.mark.parametrize("correct_count", [0, 30])
def test_single_seed_gives_jeffreys_interval(correct_count):
    estimate = intervals.estimate_rate(
        RATES["accuracy"], [make_records(np.arange(100) < correct_count)]
    )
    low, high = scipy.stats.beta.ppf([0.025, 0.975], correct_count + 0.5, 100.5 - correct_count)
    assert estimate.interval == pytest.approx((low, high), abs=0.008)


def test_intervals_are_paired_and_widen_with_seed_variance():
    def estimate_accuracy(*counts, text="p"):
        by_seed = [make_records(np.arange(400) < count, text) for count in counts]
        return intervals.estimate_rate(RATES["accuracy"], by_seed)

    assert estimate_accuracy(208).compute_difference(estimate_accuracy(200)).interval[0] > 0
    assert (
        estimate_accuracy(208).compute_difference(estimate_accuracy(200, text="other")).interval[0]
        < -0.03
    )
    assert np.ptp(estimate_accuracy(100, 200, 300).interval) > 3 * np.ptp(
        estimate_accuracy(200, 200, 200).interval
    )


def estimate_gain(before_SN, after_SN):
    def estimate_accuracy(correct_SN):
        by_seed = [[{"problem": "", "correct": x} for x in row] for row in correct_SN]
        return intervals.estimate_rate(lambda record: (record["correct"], 1), by_seed)

    return estimate_accuracy(after_SN).compute_difference(estimate_accuracy(before_SN))


def test_gain_of_one_problem_is_not_significant():
    assert estimate_gain([np.arange(200) < 190], [np.arange(200) < 191]).interval[0] < 0


@pytest.mark.parametrize(
    ("problem_count", "before", "after"),
    [(15, 0.9, 0.9), (15, 0.5, 0.98), (30, 0.5, 0.5), (100, 0.98, 0.98), (200, 0.95, 0.98)],
)
def test_paired_interval_covers_at_its_stated_rate(problem_count, before, after):
    """Sums the exact probability of each count of gained and lost problems."""
    probabilities = [after * (1 - before), before * (1 - after)]
    distribution = scipy.stats.multinomial(problem_count, [*probabilities, 1 - sum(probabilities)])
    indices, coverage = np.arange(problem_count), 0
    for gained, lost in np.ndindex(23, 23):
        if (probability := distribution.pmf([gained, lost, problem_count - gained - lost])) > 1e-4:
            is_correct_before, is_correct_after = indices >= gained, indices < problem_count - lost
            low, high = estimate_gain([is_correct_before], [is_correct_after]).interval
            coverage += probability * (low <= after - before <= high)
    assert coverage > 0.945


def test_spread_between_seeds_gives_students_t_interval():
    accuracies = np.array([0.48, 0.5, 0.55])
    half_width = scipy.stats.t.ppf(0.975, 2) * scipy.stats.sem(accuracies)
    by_seed = [[{"problem": "", "accuracy": x}] * 4000 for x in accuracies]
    estimate = intervals.estimate_rate(lambda record: (record["accuracy"], 1), by_seed)
    assert np.ptp(estimate.interval) / 2 == pytest.approx(half_width, rel=0.12)


def read_csv(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def read_latex(directory):
    return (directory / "tables.tex").read_text().replace(r"\penalty999{}", "")


def test_report_computes_cells_and_escapes_text(tmp_path):
    text = r"=1|<script>$x_\input{y}$ 5%"
    rows = [
        {"study": "s", "point": {"vcot.gamma": gamma}, "gamma": gamma, "name": "vcot", "n": 8}
        | {"dataset": text, "samples": 1, "accuracy": 0, "records": f"{gamma}.jsonl"}
        for gamma in (0, 0.5)
    ]
    for row, correctness in zip(rows, ([1, 1, 0, 0] * 2, [1, 1, 1, 0] * 2), strict=True):
        write_rows(tmp_path / row["records"], make_records(correctness, text))
    (tmp_path / "results.json").write_text(json.dumps({"rows": rows}))
    directory = zen_cot.report(tmp_path)
    assert read_csv(directory / "tables/s.csv")[1]["gain %"] == "25.0"
    assert read_csv(directory / "tables/s_accuracy_by_steps_required.csv")[1]["4-5 %"] == "50.0"
    assert read_csv(directory / "tables/s_accuracy_by_subject.csv")[0][f"'{text} %"] == "50.0"
    assert "<script>" not in (directory / "index.html").read_text()
    assert r"=1\|\<script\>\$x_\\input" in (directory / "tables.md").read_text()
    assert r"\$x\_\textbackslash{}input\{y\}\$ 5\%" in read_latex(directory)


USER_REWARD = "path/to/<b>$my_file$.py:my_reward"
NO_VERIFIER = {"labels": [None, None], "reasons": ["the task has no step verifier"] * 2}


def write_result(
    workdir, name, correct_count, chain_fields, point=None, seed=0, verified_count=None, **fields
):
    """Writes the records of 20 problems, and adds their row to results.json."""
    rows = read_result_rows(workdir) if (workdir / "results.json").exists() else []
    records = make_records(np.arange(20) < correct_count, **chain_fields)
    if verified_count is not None:
        for index, record in enumerate(records):
            record["chains"][0]["verified"] = index < verified_count
        fields["verified_accuracy"] = verified_count / 20
    path = workdir / f"{name}-{len(rows)}/test.jsonl"
    path.parent.mkdir()
    write_rows(path, records)
    row = {"name": name, "dataset": "d", "split": "test", "temperature": 0.0, "seed": seed}
    row |= {"gamma": None, "reward": None, "records": str(path.relative_to(workdir))}
    row |= summarize_records(records) | fields
    if point is not None:
        row |= {"study": "d", "point": point}
    (workdir / "results.json").write_text(json.dumps({"rows": [*rows, row]}))
    return path.parent


def read_summary(workdir):
    """Writes the report, and returns its summary's values by model and column."""
    rows = read_csv(zen_cot.report(workdir) / "tables/d.csv")
    columns = [name for name in rows[0] if name.endswith("%")]
    return {(row["model"], x): float(row[x]) for row in rows for x in columns if row[x]}


@pytest.mark.parametrize("has_prm", [False, True])
@pytest.mark.parametrize("has_verifier", [False, True])
def test_outputs_omit_missing_prm_and_verifier(tmp_path, has_prm, has_verifier):
    chain_fields = ({} if has_prm else {"scores": None}) | ({} if has_verifier else NO_VERIFIER)
    write_result(tmp_path, "base", 5, chain_fields)
    write_result(tmp_path, "vcot", 15, chain_fields, gamma=0.0, reward="bounded")
    summary = read_summary(tmp_path)
    assert summary["vcot", "gain %"] == 50
    assert (("base", "PRM shortcuts %") in summary) == has_prm
    assert (("base", "verified shortcuts %") in summary) == has_verifier

    page = (tmp_path / "report/index.html").read_text()
    assert (">PRM</th>" in page, ">verifier</th>" in page) == (has_prm, has_verifier)
    table = display.format_results_table(read_result_rows(tmp_path))
    assert ("On the base model's chains" in table) == (has_prm and has_verifier)
    assert table.count("n/a") == 2 * [has_prm, has_verifier].count(False) + (
        has_prm and has_verifier  # No step is labelled -1, so the PRM's recall is undefined.
    )
    (record,) = make_records([True], **chain_fields)
    text = str(display.AnnotatedChain(record | record["chains"][0]))
    assert ("PRM" in text) == has_prm
    assert text.count("no step verifier") == (not has_verifier)
    assert "None" not in text


def test_user_reward_is_escaped_and_compared_with_outcome_only(tmp_path):
    write_result(tmp_path, "base", 5, {}, {})
    for reward, correct_count in {"bounded": 10, USER_REWARD: 14}.items():
        point = {"vcot.reward": reward}
        write_result(tmp_path, "vcot", correct_count, {}, point, gamma=0.0, reward=reward)
    gains = {model: x for (model, column), x in read_summary(tmp_path).items() if "gain" in column}
    assert gains == {f"vcot reward={USER_REWARD}": 20}
    for name, expected in {
        "index.html": "path/to/&lt;b&gt;$my_file$.py:my_reward",
        "tables.md": r"path/to/\<b\>\$my_file\$.py:my_reward",
        "tables.tex": r"path/to/\textless{}b\textgreater{}\$my\_file\$.py:my\_reward",
    }.items():
        text = (tmp_path / "report" / name).read_text().replace(r"\penalty999{}", "")
        assert expected in text and USER_REWARD not in text


def test_labels_distinguish_scratchpad_steps_from_vcot_steps(tmp_path):
    for name, steps in {"base": 0, "scratchpad": 9}.items():
        point = {"scratchpad.steps": steps}
        write_result(tmp_path, name, 5 + steps, {}, point)
        write_result(tmp_path, "vcot", 16, {}, point | {"vcot.steps": steps + 1}, gamma=0.3)
    summary = read_summary(tmp_path)
    assert summary["vcot scratchpad.steps=0 steps=1", "gain %"] == 55
    assert summary["vcot scratchpad.steps=9 steps=10", "gain %"] == 10


def test_field_plot_omits_shortcut_panel_without_verifier(tmp_path):
    for gamma in (0.0, 0.3, 1.0):
        write_result(tmp_path, "vcot", 10, NO_VERIFIER, {"vcot.gamma": gamma}, gamma=gamma)
    study_arms = arms.read_arms(tmp_path)[0]
    figure = plots.plot_against_field(tables.build_study_tables("d", study_arms)[0], study_arms)
    assert [axes.get_ylabel() for axes in figure.axes] == ["accuracy %"]


def test_training_curves_average_seeds_and_skip_null_metrics(tmp_path):
    write_result(tmp_path, "base", 5, {}, {})
    assert plots.plot_training_curves(arms.read_arms(tmp_path)[0]) is None
    for seed in (0, 1):
        directory = write_result(tmp_path, "vcot", 10, {}, {}, seed, gamma=0.0)
        write_rows(
            directory / "metrics.jsonl",
            [{"step": step, "entropy": step + seed, "prm_score": None} for step in (1, 2)],
        )
        write_rows(
            directory / "validation.jsonl",
            [
                {"step": step, "accuracy": accuracy, "shortcut_rate_verified": None, "chains": 8}
                for step, accuracy in enumerate([0.25, None, 0.5 + seed / 2])
            ],
        )
    figure = plots.plot_training_curves(arms.read_arms(tmp_path)[0])
    assert {axes.get_title(): axes.lines[0].get_xydata().tolist() for axes in figure.axes} == {
        "validation accuracy": [[0, 0.25], [2, 0.75]],
        "entropy": [[1, 1.5], [2, 2.5]],
    }
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["vcot"]


def test_add_extends_every_setting_of_the_studies_that_vary_the_field():
    points = [{"g": gamma, **other} for other in ({"r": 1}, {"r": 2, "lr": 3}) for gamma in (0, 1)]
    studies = [("a", points, 2), ("b", [{"g": 1}])]
    assert sweeping._add_field_values(studies, "g", [5]) == [
        ("a", [*points, {"g": 5, "r": 1}, {"g": 5, "r": 2, "lr": 3}], 2),
        studies[1],
    ]
    with pytest.raises(InputError, match="no study of this sweep varies x"):
        sweeping._add_field_values(studies, "x", [5])


def test_verified_accuracy_is_shown_with_a_paired_gain_where_every_seed_has_it(tmp_path):
    for gamma, verified_count in {0.0: 4, 0.3: 10, 1.0: 12}.items():
        write_result(
            tmp_path, "vcot", 15, {}, {"vcot.gamma": gamma}, 0, verified_count, gamma=gamma
        )
    write_result(tmp_path, "vcot", 15, {}, {"vcot.gamma": 1.0}, 1, gamma=1.0)  # A stored run's.
    summary = read_summary(tmp_path)
    assert summary["vcot gamma=0.3", "verified accuracy %"] == 50
    assert summary["vcot gamma=0.3", "verified gain %"] == 30
    assert ("vcot gamma=1.0", "verified accuracy %") not in summary
    # Unpaired, 4 against 10 of 20 would not be significant.
    assert float(read_csv(tmp_path / "report/tables/d.csv")[1]["verified gain % low"]) > 0
    seed_rows = read_csv(tmp_path / "report/tables.csv")
    assert [row["verified_accuracy"] for row in seed_rows] == ["0.2", "0.5", "0.6", ""]
    table = display.format_results_table(read_result_rows(tmp_path))
    assert "verified accuracy" in table and "20.0%" in table


@pytest.fixture(scope="module")
def two_reward_workdir(tmp_path_factory):
    """Only the points of `sum` set the learning rate, as in `gamma_sweep`."""
    workdir, rate_field = tmp_path_factory.mktemp("rewards"), "vcot.optimizer.learning_rate"
    for index, (reward, extra) in enumerate({"bounded": {}, "sum": {rate_field: 2e-4}}.items()):
        for gamma, count in {1.0: 16, 0.0: 10, 0.3: 14}.items():
            point = {"vcot.gamma": gamma, "vcot.reward": reward, **extra}
            for seed in (0, 1):
                chain_fields = {"well_formed": reward == "bounded"}
                directory = write_result(
                    workdir,
                    "vcot",
                    count - 4 * index + seed,
                    chain_fields,
                    point,
                    seed,
                    gamma=gamma,
                )
                settings = {rate_field: 4e-4, "vcot.steps": 77, "seed": seed} | point
                (directory / "settings.json").write_text(json.dumps(settings))
    zen_cot.report(workdir)
    return workdir


def test_tables_name_varied_fields_and_overrides(two_reward_workdir):
    markdown = (two_reward_workdir / "report/tables.md").read_text()
    assert "| vcot gamma=0.3 reward=bounded learning_rate=0.0004 | 72.5 [" in markdown
    assert "Shared settings that differ from the defaults: vcot.steps=77." in markdown
    assert "well formed %" in markdown and "truncated %" not in markdown
    assert "| gamma | 0.0 | 0.3 | 1.0 |" in markdown
    rows = {x["model"]: x for x in read_csv(two_reward_workdir / "report/tables/d_by_gamma.csv")}
    row = rows["vcot reward=sum learning_rate=0.0002: accuracy %"]
    assert [row[gamma] for gamma in ("0.0", "0.3", "1.0")] == ["32.5", "52.5", "62.5"]


def test_csv_has_a_column_per_swept_field_and_a_row_per_seed(two_reward_workdir):
    rows = read_csv(two_reward_workdir / "report/tables.csv")
    names = ["vcot.gamma", "vcot.reward", "vcot.optimizer.learning_rate", "seed", "n", "accuracy"]
    assert len(rows) == 12
    assert [rows[1][name] for name in names] == ["1.0", "bounded", "0.0004", "1", "20", "0.85"]


def test_note_does_not_claim_seeds_for_one_seed(tmp_path):
    write_result(tmp_path, "base", 5, {})
    (summary, *_) = tables.build_study_tables("d", arms.read_arms(tmp_path)[0])
    assert summary.note.endswith("one seed. Intervals are over problems only.")


def test_models_keep_their_colours_when_another_has_no_curve(tmp_path):
    write_result(tmp_path, "base", 5, {}, {})
    directory = write_result(tmp_path, "vcot", 10, {}, {}, gamma=0.0)
    write_rows(directory / "metrics.jsonl", [{"step": 1, "entropy": 1}])
    study_arms = arms.read_arms(tmp_path)[0]
    (curve,) = plots.plot_training_curves(study_arms).axes[0].lines
    (axes,) = plots.plot_breakdown(tables.build_study_tables("d", study_arms)[1], study_arms).axes
    base, vcot = (container.lines[0] for container in axes.containers)
    assert base.get_color() != vcot.get_color() == curve.get_color()
    assert base.get_xdata()[0] != vcot.get_xdata()[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("steps required", "accuracy %")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_fits_a_column_of_five_and_a_half_inches(two_reward_workdir, tmp_path):
    text = "path/to/" + "W" * 40 + "$_{é}数.py:reward"
    estimate = intervals.Estimate(-1e9, (-1e12, 1), None, None)
    row = tables.TableRow(text, {f"{text}{index} %": estimate for index in range(13)}, {})
    (tmp_path / "main.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\textwidth=5.5in\begin{document}"
        + (two_reward_workdir / "report/tables.tex").read_text()
        + latex.format_latex([tables.Table(text, text, [row] * 2, text)])
        + r"\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "main.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert process.returncode == 0, process.stdout
    assert b"Overfull" not in process.stdout and b"too large" not in process.stdout
