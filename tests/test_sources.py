"""Reading files, each format, and `prepare`."""

import collections
import csv
import functools
import gzip
import http.server
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from helpers import (
    PUBLISHED_DATA_DIRECTORY,
    needs_published_data,
    run_cli,
    serve_http,
    write_gsm8k,
    write_rows,
)

import zen_cot
from zen_cot import InputError
from zen_cot.data import datasets, formats, shuffle, sources, splits, store
from zen_cot.tasks.registry import load_task
from zen_cot.text.chains import Alternative, Chain, Problem

ROWS = [
    {"problem": "Café, 2 + 3?", "solution": 'Add "them".\nThat is 5.', "answer": 5},
    {"problem": "Half of 1?", "solution": "Halve it.", "answer": 0.5},
]
PROBLEMS = [
    Problem("Café, 2 + 3?", "5", Chain(('Add "them".', "That is 5."), "5")),
    Problem("Half of 1?", "0.5", Chain(("Halve it.",), "0.5")),
]
CSV = """problem,solution,answer
"Café, 2 + 3?","Add ""them"".
That is 5.",5
Half of 1?,Halve it.,0.5
"""
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read_problems(text, **columns):
    return [problem for _, problem in sources.Source.parse(str(text), columns).read()]


def convert_row(tmp_path, name, row):
    (problem,) = read_problems(f"{name}:{write_rows(tmp_path / 'rows.jsonl', [row])}")
    return problem


def make_numbered_rows(name, numbers):
    return [{"problem": f"{name} {n}?", "solution": f"So {n}.", "answer": n} for n in numbers]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.jsonl", "\ufeff" + LINES.replace("\n", "\r\n\r\n").replace('"answer"', '"Answer"')),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=1)),
        ("a.json", LINES),
        ("a.csv", CSV),
        (
            "A.CSV",
            "\ufeff\n" + CSV.replace("\n", "\r\n").replace("problem,", " Problem ,") + ",,\n",
        ),
        ("a.csv", CSV.replace(",", ";").replace("Café;", "Café,")),
        ("a.tsv", CSV.replace(",", "\t").replace("Café\t", "Café,")),
        ("a.csv", CSV.replace("\n", "\r").replace(',"', ', "')),
        ("a.jsonl", LINES.replace("\n", "\r")),
        ("a.jsonl.gz", LINES),
        ("a.parquet", ""),
    ],
)
def test_file_format_does_not_change_problems(tmp_path, name, text):
    path = tmp_path / name
    path.write_bytes(gzip.compress(text.encode()) if name.endswith("gz") else text.encode())
    if name.endswith("parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    assert read_problems(path) == PROBLEMS


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES.encode() + b"{", "line 3: not JSON"),
        ("a.jsonl", b"\n[]", "line 2: a row must be an object"),
        ("a.jsonl", LINES.encode() + b'{"problem": "\xff"}', "line 3: not UTF-8"),
        ("a.jsonl", b'{"task": "q"}', 'line 1: no text in "problem"; the row has task'),
        ("a.jsonl", b'{"problem": "q", "steps": ["a"], "labels": [2]}', "label '2'"),
        ("a.jsonl", b'{"problem": "q", "steps": ["a"], "labels": [1, 1, 1]}', "3 labels for 1"),
        ("a.csv", b"problem,answer\nq,1,000", "line 2: 3 cells under 2"),
        ("a.csv", b"problem;answer\nq;1,500", "line 2: 1,500 may have a decimal comma"),
        ("a.csv", b"problem;answer\nq;1.500\nr;2,5\ns;0.5", "line 2: 1.500 may have a thousands"),
        ("a.csv", b"problem;answer\nq;0.5\nr;1,2", "line 3: 1,2 may have a decimal comma"),
        ("a.tsv", b"problem\tanswer\nq\t2,5", "line 2: 2,5 may have a decimal comma: write 2.5"),
        ("a.csv", b"problem,answer\nq,(40)", r"line 2: \(40\) may be negative: write -40"),
        (
            "a.csv",
            b"problem,answer\nq,#DIV/0!",
            "line 2: the answer #DIV/0! is a spreadsheet error",
        ),
        ("a.csv", b"problem,answer\nq,4\nTotal,4", "line 3: this is a row of totals"),
        ("a.csv", b"problem,steps\nq,\"['a', 'b\"", "line 2: the list .* is truncated"),
        ("a.csv", b"problem,steps\nq,['a' ... 'z']", "line 2: the list .* is truncated"),
        ("a.jsonl", b'{"problem": "q"\n{"problem": "r"}', "line 1: not JSON"),
        ("a.json", b'[{"problem": "q"},\n', "line 2: not JSON: the array is not closed"),
        ("a.xlsx", b"nothing", "cannot be read"),
        ("a.csv", b'problem,answer\n"q,1', "line 2: not CSV"),
        ("a.json", b'[{"problem": "q"},\n{', "line 2: not JSON"),
        ("a.json", b'[\n{"problem": "q"},\n{"task": "q"}]', "line 3, row 2: no text"),
        ("a.json", b"5", "line 1: a row must be an object"),
        pytest.param(
            "a.json",
            b'[{"a":' * 5000 + b"1" + b"}]" * 5000,
            "cannot be read: .* 100 levels",
            id="deep",
        ),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0)[:10] + b"\xff" * 9, "cannot be read"),
        ("a.parquet", b"nothing", "cannot be read"),
    ],
)
def test_prepare_names_malformed_file_and_writes_nothing(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        zen_cot.prepare(str(tmp_path / name), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv"])
def test_oversized_row_is_rejected_while_streaming(tmp_path, suffix):
    (path := tmp_path / f"a{suffix}.gz").write_bytes(
        gzip.compress(b'\n{"problem": "') + gzip.compress(b"x" * 2**24) * 300  # 5 GB.
    )
    with pytest.raises(InputError, match="line 2: a row is longer than 16 MiB"):
        read_problems(path)


@pytest.mark.parametrize(("short_row_count", "location"), [(0, "parquet"), (2, "row 3")])
def test_oversized_parquet_row_is_rejected(tmp_path, short_row_count, location):
    def write_parquet(*sizes):
        table = pyarrow.table({"problem": ["x" * size for size in sizes]})
        pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
        return tmp_path / "a.parquet"

    assert len(read_problems(write_parquet(2**23, 2**23, 2**23))) == 3
    assert read_problems(write_parquet()) == []
    with pytest.raises(InputError, match=f"{location}: a row is longer than 16 MiB"):
        read_problems(write_parquet(*[1] * short_row_count, 2**24 + 1))


def test_directory_skips_hidden_files_and_logs_omitted_files(tmp_path, caplog):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for name in ("socratic_train.jsonl", ".ipynb_checkpoints/train-checkpoint.jsonl", "b.jsonl"):
        write_rows(tmp_path / name, ROWS)
    assert read_problems(tmp_path) == PROBLEMS
    assert "name no split: b.jsonl" in caplog.text


def test_rows_from_python_may_hold_tuples_and_arrays():
    steps = ["1 + 1 = 2", "2 + 2 = 5"]
    rows = [{"problem": "q", "steps": convert(steps)} for convert in (list, tuple, np.array)]
    assert [row["first_error"] for row in zen_cot.verify(rows)] == [1, 1, 1]


def test_columns_argument_renames_columns(tmp_path):
    (tmp_path / "a.csv").write_text(CSV.replace("problem,solution", "Text,Working"))
    assert read_problems(tmp_path / "a.csv", problem="text", solution="Working") == PROBLEMS
    with pytest.raises(InputError, match='no field "Work"'):
        read_problems(tmp_path / "a.csv", solution="Work")


def test_stored_labels_distinguish_none_from_zero(tmp_path):
    row = {"problem": "q", "steps": list("abcd"), "labels": [-1, 0, 1, None]}
    (tmp_path / "a.csv").write_text('problem,steps,labels\nq,"a\nb\nc\nd","[-1, 0, 1, null]"')
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    for name in ("a.json", "a.jsonl"):
        write_rows(tmp_path / name, [row])
    for name in ("a.json", "a.jsonl", "a.csv", "a.parquet"):
        dataset = datasets.load_dataset(tmp_path / name, all_for_training=True)
        (problem,) = dataset.get_training_problems("steps")
        assert problem.labels == (-1, 0, 1, None, None)


def test_stepwise_formats_convert_labels(tmp_path):
    trl = {"prompt": "q", "completions": ["a", "b", "c"], "labels": [True, False, True]}
    text = "q Step 1: 1 + a {}\nStep 2: b - {}\nStep 3: c {}"
    shepherd = {"input": text.format(*["ки"] * 3), "label": text.format(*"+-+")}
    bench = {"problem": "q", "steps": ["a", "b", "c"], "label": 1}
    mistake = {"input": "q", "steps": ["a", "b", "c"], "target": 1, "mistake_index": 0}
    assert convert_row(tmp_path, "trl", trl).labels == (1, -1, 1, None)
    assert convert_row(tmp_path, "math_shepherd", shepherd).labels == (1, -1, 1, None)
    assert convert_row(tmp_path, "math_shepherd", shepherd).solution.steps == ("1 + a", "b -", "c")
    assert convert_row(tmp_path, "processbench", bench).labels == (1, -1, None, None)
    assert convert_row(tmp_path, "bigbench_mistake", mistake).labels == (-1, None, None, None)
    mistake["mistake_index"] = None
    assert convert_row(tmp_path, "bigbench_mistake", mistake).labels == (1, 1, 1, None)
    with pytest.raises(InputError, match="line 1"):
        convert_row(tmp_path, "prm800k", bench | {"question": {}})


def test_prm800k_keeps_rejected_steps_and_follows_the_chosen_path(tmp_path):
    def make_step(chosen_index, correction, **ratings):
        return {
            "completions": [{"text": text, "rating": rating} for text, rating in ratings.items()],
            "chosen_completion": chosen_index,
            "human_completion": correction and {"text": correction, "rating": None},
        }

    steps = [
        make_step(1, None, a=-1, b=1, c=None),
        make_step(None, "e", d=-1),
        make_step(None, None, f=-1, g=0),
    ]
    row = {"question": {"problem": "q"}, "label": {"steps": steps, "finish_reason": "found_error"}}
    path = write_rows(tmp_path / "a.jsonl", [row])
    dataset = datasets.load_dataset(f"prm800k:{path}", all_for_training=True)
    (problem,) = dataset.get_training_problems("steps")
    assert problem.alternatives == tuple(map(Alternative, (0, 1, 2), "adg", (-1, -1, 0)))
    assert [(chain.steps, labels) for chain, labels in problem.iter_labelled_chains()][::3] == [
        (("b", "e", "f"), (1, 1, -1, None)),
        (("b", "e", "g"), (None, None, 0, None)),
    ]
    for invalid_completion in (None, {"text": "b", "rating": 7}):
        steps[0]["completions"][1] = invalid_completion
        with pytest.raises(InputError, match="line 1"):
            convert_row(tmp_path, "prm800k", row)


def test_overlap_is_dropped_and_counted_across_sources(tmp_path):
    upper_case_rows = [{"problem": f"WHAT IS {n}  DOUBLED?", "answer": n} for n in (20, 21)]
    own_path = write_rows(
        tmp_path / "own.jsonl", upper_case_rows + make_numbered_rows("Own", range(200))
    )
    excluded_directory = str(tmp_path / "exam")
    Path(excluded_directory).mkdir()
    write_rows(Path(excluded_directory, "a.jsonl"), make_numbered_rows("own", range(100)))
    manifest = zen_cot.prepare(
        [own_path, write_gsm8k(tmp_path / "g")], tmp_path / "out", exclude=[excluded_directory]
    )
    first, second = manifest["sources"]
    assert sum(first[name] for name in (*sources.SPLITS, "dropped")) == 202
    assert (second["test"], second["dropped"]) == (4, 1)
    data = datasets.load_dataset(str(tmp_path / "out"))
    training_keys = {problem.key for problem in data.get_training_problems("answer")}
    assert len(training_keys) == first["train"] + second["train"] > 80
    assert not training_keys & (
        data.get_evaluation_keys() | {problem.key for problem in read_problems(excluded_directory)}
    )
    with pytest.raises(InputError, match="already exists"):
        zen_cot.prepare(own_path, tmp_path / "out")


def test_evaluation_uses_all_rows_unless_file_has_splits(tmp_path):
    rows = make_numbered_rows("Own", range(200))
    path = write_rows(tmp_path / "a.jsonl", rows)
    assert len(zen_cot.load_problems(path, None, "test")) == 200
    rows_with_split = [row | {"split": "dev" if row["answer"] < 5 else "Train"} for row in rows]
    path = write_rows(tmp_path / "b.jsonl", rows_with_split)
    for split in ("validation", "test"):
        expected = datasets.load_dataset(path).get_evaluation_problems(split)
        assert zen_cot.load_problems(path, None, split) == expected


def test_mixture_samples_by_weight_and_omits_unusable_problems(tmp_path):
    small = [*make_numbered_rows("Small", range(10)), {"problem": "Unsolved?", "answer": 1}]
    paths = [
        write_rows(tmp_path / "small.jsonl", small),
        write_rows(tmp_path / "large.jsonl", make_numbered_rows("Large", range(100))),
    ]
    result = run_cli(
        "prepare", *(f"--input={p}" for p in paths), "--weights=3,1", f"--output={tmp_path}/mix"
    )
    large_count = json.loads(result.stdout.splitlines()[1])["train"]
    all_problems = list(datasets.load_dataset(f"{tmp_path}/mix").get_training_problems("answer"))
    excluded = all_problems[-3]
    dataset = datasets.load_dataset(f"{tmp_path}/mix", [excluded.key])
    problems = dataset.get_training_problems("solution")
    epoch = shuffle.sample_batch(problems, len(problems), 0, "any", 0)
    counts = collections.Counter(problem.text.split()[0] for problem in epoch)
    assert counts == {"Small": 3 * (large_count - 1), "Large": large_count - 1}
    assert {p.text for p in all_problems} - {p.text for p in epoch} == {excluded.text, "Unsolved?"}


def test_download_matches_local_files_and_opens_without_tensorflow(tmp_path, monkeypatch):
    local = write_gsm8k(tmp_path / "files", "\ufeff", "\r\n")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with serve_http(handler) as url:
        urls = tuple(f"{url}/files/{split}.jsonl" for split in ("train", "test"))
        for name, format_urls in (("gsm8k", urls), ("math", (f"{url}/gone.jsonl",))):
            monkeypatch.setitem(
                formats.FORMATS, name, formats.FORMATS[name]._replace(urls=format_urls)
            )
        assert zen_cot.prepare("gsm8k", tmp_path / "a") == zen_cot.prepare(local, tmp_path / "b")
        with pytest.raises(InputError, match="math:PATH"):
            zen_cot.prepare("math", tmp_path / "c")
    assert store.StoredSplit(tmp_path / "a", "test")[1].solution == Chain(("20*2 = 40",), "40")
    script = (
        "import sys, tensorflow_datasets as tfds\n"
        "test = tfds.builder_from_directory(sys.argv[1]).as_data_source(split='test')\n"
        "print(test[1]['answer'], 'tensorflow' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", script, tmp_path / "a"]) == b"b'40' False\n"
    )


def test_math_split_comes_from_unique_id(tmp_path):
    row = {"problem": "q", "solution": r"\boxed{1}", "subject": "Algebra", "level": 2}
    path = write_rows(tmp_path / "train.jsonl", [row | {"unique_id": "test/algebra/1.json"}])
    ((split, problem),) = sources.Source.parse(f"math:{path}").read(["test"])
    assert (split, problem.answer, problem.subject, problem.level) == ("test", "1", "Algebra", 2)


@needs_published_data
@pytest.mark.parametrize(
    ("name", "path", "count"),
    [
        ("math500", "math500", 500),
        ("prm800k", "prm800k", 115),
        ("processbench", "processbench-dev", 693),
        ("math_shepherd", "formats", 7),
        ("bigbench_mistake", "bigbench-mistake", 900),
        ("svamp", "svamp", 1000),
    ],
)
def test_published_files_load(name, path, count):
    assert len(read_problems(f"{name}:{Path(PUBLISHED_DATA_DIRECTORY, path)}")) == count


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("train_test.csv", None),
        ("train_test_split_test.csv", "test"),
        ("dev_test.csv", "test"),
        ("test_data/train.csv", "train"),
        ("valid/train_test.csv", "validation"),
        ("contest.csv", None),
    ],
)
def test_find_split(name, expected):
    assert splits.find_split(name) == expected


def test_split_column_overrides_file_name(tmp_path):
    (path := tmp_path / "training_data.csv").write_text(
        "problem,split\na,train\nb,Test\nc,\nd,sums"
    )
    source = sources.Source.parse(path)
    assert [problem.text for _, problem in source.read(["train"])] == ["a", "c", "d"]
    assert [problem.text for problem in zen_cot.load_problems(path, 9, "test")] == ["b"]


@pytest.mark.parametrize("prefix", ["gsm8k:", ""])
def test_hub_gsm8k_directory_is_read_once(tmp_path, prefix):
    for name in ("main", "socratic"):
        write_gsm8k(tmp_path / name)
    assert len(read_problems(f"{prefix}{tmp_path}")) == 24


def test_cache_of_earlier_reader_is_not_used(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    current_directory = datasets.load_dataset(path).directory
    monkeypatch.setattr(datasets, "_READER_VERSION", 1)
    assert datasets.load_dataset(path).directory != current_directory


@pytest.mark.parametrize("byte_limit", [100, 20_000])
def test_prepare_on_full_disk_names_output_and_leaves_nothing(tmp_path, byte_limit):
    path = write_rows(tmp_path / "a.jsonl", make_numbered_rows("Own", range(50)))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_limit, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: '.*/out'"):
            zen_cot.prepare(Path(path), tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [Path(path)]


COUNTDOWN_SOURCE = """
import re
import zen_cot

class Countdown(zen_cot.Task):
    def grade_answer(self, problem, answer):
        operands = sorted(map(int, re.findall(r"[0-9]+", answer)))
        is_valid = operands == sorted(problem.extra_columns["numbers"])
        return is_valid and eval(answer) == int(problem.answer)
"""


class ExactMatch(zen_cot.Task):
    def grade_answer(self, problem, answer):
        return answer == problem.answer


class Palindrome(zen_cot.Task):
    requires_gold_answer = False

    def grade_answer(self, problem, answer):
        return answer == answer[::-1]


class StepVerifier(zen_cot.Task):
    def verify_steps(self, problem, chain):
        return [None] * (len(chain.steps) + 1)


def load_training_problems(source, required_field, task=None):
    dataset = datasets.load_dataset(source, all_for_training=True, task=task)
    return list(dataset.get_training_problems(required_field))


@pytest.mark.parametrize("prepared", [False, True])
def test_extra_columns_reach_training_and_evaluation(tmp_path, prepared):
    extra_columns = {"Numbers": [3, 5, 7], "limit": 2.5, "tags": {"a": ["é"]}, "note": None}
    rows = [ROWS[0] | extra_columns | {"split": "train"}, ROWS[1] | extra_columns]
    rows += [{"problem": split, "split": split, **extra_columns} for split in splits.SPLITS[1:]]
    source = tmp_path / "a.csv"
    with source.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    if prepared:
        zen_cot.prepare(source, source := tmp_path / "prepared")
    dataset = datasets.load_dataset(source, task=StepVerifier())
    problems = shuffle.sample_batch(dataset.get_training_problems("answer"), 2, 0, "any", 0)
    problems += dataset.get_evaluation_problems("test") + zen_cot.load_problems(source, None)
    assert [problem.extra_columns for problem in problems] == [extra_columns] * 4


def test_extra_columns_change_digest_only_for_user_task(tmp_path):
    def compute_digest(task, **extra_columns):
        path = write_rows(tmp_path / "a.jsonl", [ROWS[0] | extra_columns])
        return datasets.load_dataset(path, all_for_training=True, task=task).digest

    assert compute_digest(None) == compute_digest(None, n=1) == compute_digest(load_task(""), n=2)
    assert compute_digest(StepVerifier(), n=1) != compute_digest(StepVerifier(), n=2)
    assert compute_digest(StepVerifier(), n=1, m=2) == compute_digest(StepVerifier(), m=2, n=1)


def test_task_without_gold_answers_uses_every_row(tmp_path):
    rows = [{"problem": word, "solution": f"Mirror it.\n#### {word}"} for word in ("aba1", "1aa1")]
    path = write_rows(tmp_path / "a.jsonl", [*rows, {"problem": "unsolved"}])
    assert [p.answer for p in load_training_problems(path, "answer", Palindrome())] == [""] * 3
    assert [p.text for p in load_training_problems(path, "solution", Palindrome())] == ["1aa1"]
    problems = zen_cot.load_problems(path, None, task=Palindrome)
    assert len(datasets.filter_answered_problems("a", problems, Palindrome())) == 3
    with pytest.raises(InputError, match="no gold answers"):
        datasets.filter_answered_problems("a", problems, ExactMatch())


@pytest.mark.parametrize("prepared", [False, True])
def test_current_grade_answer_selects_solutions(tmp_path, prepared):
    rows = [
        {"problem": answer, "solution": f"Add.\n#### {answer}", "target": 35, "numbers": [3, 4, 5]}
        for answer in ("(3+4)*5", "3+4*5", "35", "7*5")
    ]
    rows += [{"problem": split, "split": split} for split in splits.EVALUATION_SPLITS]
    source = write_rows(tmp_path / "a.jsonl", rows)
    (task_path := tmp_path / "countdown.py").write_text(COUNTDOWN_SOURCE)
    reference = f"{task_path}:Countdown"
    if prepared:
        zen_cot.prepare(source, source := tmp_path / "prepared", task=reference)

    def load_answers(task):
        return [p.solution.answer for p in load_training_problems(source, "solution", task)]

    assert load_answers(load_task(reference)) == ["(3+4)*5"]
    task_path.write_text(COUNTDOWN_SOURCE.replace("is_valid and ", ""))
    assert load_answers(load_task(reference)) == ["(3+4)*5", "35", "7*5"]
    assert "35" in load_answers(None)


def test_cache_follows_current_extract_answer(tmp_path):
    class Marked(zen_cot.Task):
        def __init__(self, marker):
            self.marker = marker

        def extract_answer(self, text):
            return next((x[2:] for x in text.splitlines() if x.startswith(self.marker)), None)

    rows = [{"problem": mark, "solution": f"Go.\n{mark} up", "answer": "up"} for mark in "@!"]
    path = write_rows(tmp_path / "a.jsonl", rows)
    for marker in "@!":
        (problem,) = load_training_problems(path, "solution", Marked(marker))
        assert (problem.text, problem.solution.answer) == (marker, "up")


def test_prepare_with_task_stores_verbatim_answers(tmp_path, caplog):
    answers = [r"\boxed{a}", [[1, 2], [3, 4]]]
    rows = [{"problem": str(x), "answer": x, "split": "test"} for x in answers]
    (task_path := tmp_path / "countdown.py").write_text(COUNTDOWN_SOURCE)
    path, output = write_rows(tmp_path / "a.jsonl", rows), tmp_path / "with_task"
    run_cli("prepare", f"--input={path}", f"--task={task_path}:Countdown", f"--output={output}")
    problems = zen_cot.load_problems(output, None, "test", task=ExactMatch)
    assert {problem.answer for problem in problems} == {r"\boxed{a}", "[[1, 2], [3, 4]]"}
    assert "--task" not in caplog.text

    zen_cot.prepare(write_rows(tmp_path / "b.jsonl", rows[:1]), tmp_path / "without_task")
    datasets.load_dataset(tmp_path / "without_task", task=ExactMatch())
    assert "were parsed as mathematics" in caplog.text


def test_released_directory_warns_user_task_about_extra_columns(tmp_path, caplog):
    shutil.unpack_archive(
        Path(__file__).with_name("fixtures") / "format_1.tar.xz", tmp_path, filter="data"
    )
    directory = next(tmp_path.rglob("prepared"))
    problems = load_training_problems(directory, "answer", StepVerifier())
    assert {len(problem.extra_columns) for problem in problems} == {0}
    assert "stores no extra columns" in caplog.text
