"""Files as spreadsheets, pandas and Windows save them."""

import io
import json
import tarfile
import zipfile

import numpy as np
import pytest

from zen_cot import InputError
from zen_cot.data import fields, literals, rows
from zen_cot.data.readers import decoding
from zen_cot.runtime import storage


def read_file(tmp_path, name, content, renamed=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(rows.read_rows(tmp_path / name, renamed))


def build_workbook(sheets, merged_range="Z9:Z9"):
    """Returns a minimal .xlsx file. `sheets` maps titles to lists of rows."""

    def format_cell(value):
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    entries = relationships = ""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for index, (title, grid) in enumerate(sheets.items(), 1):
            data = "".join(f"<row>{''.join(map(format_cell, cells))}</row>" for cells in grid)
            merges = f'<mergeCells><mergeCell ref="{merged_range}"/></mergeCells>'
            sheet = f"<worksheet><sheetData>{data}</sheetData>{merges}</worksheet>"
            archive.writestr(f"xl/worksheets/{index}.xml", sheet)
            entries += f'<sheet name="{title}" sheetId="{index}" r:id="r{index}"/>'
            relationships += (
                f'<Relationship Id="r{index}" Type="{schema}/worksheet" '
                f'Target="worksheets/{index}.xml"/>'
            )
        workbook = f'<workbook xmlns:r="{schema}"><sheets>{entries}</sheets></workbook>'
        root = f'<Relationship Id="r" Type="{schema}/officeDocument" Target="xl/workbook.xml"/>'
        archive.writestr("xl/workbook.xml", workbook)
        for name, content in (("xl/_rels/workbook.xml", relationships), ("_rels/", root)):
            archive.writestr(f"{name}.rels", f"<Relationships>{content}</Relationships>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "Zoë pays €2 for a crêpe"),
        ("cp1252", "What is 8 ÷ 2"),
        ("cp1252", "A seat at the café"),
        ("cp1251", "Сколько будет пять минус четыре"),
        ("gb18030", "小红有五本书又买了两本"),
        ("utf-16", "Is π > 3"),
        ("utf-8-sig", "Is π > 3"),
        ("utf-8", "<meta charset='windows-1252'> é"),
    ],
)
def test_read_decodes_encodings(tmp_path, encoding, text):
    expected = [{"answer": "4", "problem": text}]
    for name, content in (
        ("a.csv", f"answer,problem\r\n4,{text}\r\n"),
        ("a.txt", f"answer\tproblem\r\n4\t{text}"),
        ("a.json", json.dumps(expected, ensure_ascii=False)),
    ):
        assert read_file(tmp_path, name, content.encode(encoding)) == expected


@pytest.mark.parametrize("block_bytes", [7, 20, 33])
def test_read_joins_rows_across_blocks(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
    expected = [{"problem": f'√{n} "is"\r\n?', "answer": "-1.5e3" * n} for n in range(9)]
    table = "".join(f'"√{n} ""is""\r\n?",{"-1.5e3" * n}\r\n' for n in range(9))
    assert read_file(tmp_path, "a.csv", "problem,answer\r\n" + table) == expected
    typed = [row | {"values": [-1.5e-30, True, None, float("-inf")]} for row in expected]
    assert read_file(tmp_path, "a.json", json.dumps(typed, indent=1)) == typed
    assert read_file(tmp_path, "a.jsonl", rows.format_jsonl(typed))[8].location.endswith("line 9")


def test_read_detects_encoding_after_ascii_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 100)
    content = "problem\n" + "Add.\n" * 100 + "The café's price is £4.\n"
    last_row = read_file(tmp_path, "a.csv", content.encode("cp1252"))[-1]
    assert last_row == {"problem": "The café's price is £4."}


@pytest.mark.parametrize(
    "text",
    [
        "Term 2; final, checked,\n,\nproblem,answer\nq,4\n",
        "Problem\nsheet 1\nQuestions,Results\nproblem,answer\nq,4\n",
        "sep=;\nproblem;answer\nq;4\n",
        "sep=^\nproblem^answer\nq^4\n",
        "problem|answer\nq|4\n",
        "```csv\nproblem,answer\n,-\nq,4\nproblem,answer\n```\n",
    ],
)
def test_read_finds_header_and_delimiter(tmp_path, text):
    assert read_file(tmp_path, "a.csv", text) == [{"problem": "q", "answer": "4"}]


def test_read_applies_renamed_columns_to_header_and_numbers(tmp_path):
    renamed = {"problem": "Frage", "answer": "Wert"}
    result = read_file(tmp_path, "a.csv", "Blatt 1\nFrage;Wert\n1,5;1,5", renamed)
    assert result == [{"Frage": "1,5", "Wert": "1.5"}]


def test_read_keeps_pandas_index(tmp_path):
    result = read_file(tmp_path, "a.csv", ",problem,\n17,q,\n")
    assert result == [{"Unnamed: 0": "17", "problem": "q"}]


def test_read_distinguishes_literal_from_enclosing_quotes_in_tsv(tmp_path):
    cells = [('"Open', "1"), ('A 3" nail', "2"), ('"Two" words', "3"), ('Shut"', '"4'), ("q", "5")]
    text = "problem\tanswer\n" + "".join(f"{a}\t{b}\n" for a, b in cells)
    assert [tuple(row.values()) for row in read_file(tmp_path, "a.tsv", text)] == cells
    text = 'problem\tsteps\n"Say ""a"""\t"One.\n\nTwo."\n"q\nr"\t"a\tb"\n'
    result = [tuple(row.values()) for row in read_file(tmp_path, "a.tsv", text)]
    assert result == [('Say "a"', "One.\n\nTwo."), ("q\nr", "a\tb")]


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["3.000", "7,25", "1,125", "2 400,5"], ["3000", "7.25", "1.125", "2400.5"]),
        (";", ["-9.876,50 €", "7,5 %", "1,5 kg"], ["-€9876.50", "7.5 %", "1.5 kg"]),
        (";", ["1.125", "0.5", "3,000"], ["1.125", "0.5", "3,000"]),
        (";", ["2,5", "(1,2)", "1, 2", "1,2,3"], ["2.5", "(1,2)", "1, 2", "1,2,3"]),
        ("\t", ["2,5", "1.000,5"], ["2.5", "1000.5"]),
        (",", ["$1,2$", "3,4 each", "10 200", "\uff14.5"], ["$1,2$", "3,4 each", "10 200", "4.5"]),
        ("\t", ["2,5", "x+1"], ["2,5", "x+1"]),
        (",", ["1,2", "3,000", "1.125", "$4,500"], ["1,2", "3,000", "1.125", "$4,500"]),
        (",", ["[1, 2]", "[7]", "['a' 'b']", "(2)"], ["[1, 2]", "7", "a <or> b", "(2)"]),
    ],
)
def test_read_gold_from_cells(tmp_path, delimiter, cells, expected):
    text = f"problem{delimiter}answer\n" + "".join(f'q{delimiter}"{cell}"\n' for cell in cells)
    assert list(map(fields.read_gold, read_file(tmp_path, "a.csv", text))) == expected


@pytest.mark.parametrize(
    "value",
    [
        ["it's", 'a "b", c', "\\frac{1}{2}\n", "] ["],
        ["long step " * 9] * 3,
        [True, False],
        [1, -1, 0],
        [1, None],
        [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}],
    ],
)
def test_parse_literal_reads_python_and_numpy_reprs(value):
    array = np.array(value)
    for text in (repr(value), repr(tuple(value)), str(array), repr(array), repr(list(array))):
        assert literals.parse_literal(text) == value


@pytest.mark.parametrize("text", ["[1, 2)", "[1] First", "[print(1)]", "['a'] * 9", "[" * 9999])
def test_parse_literal_rejects_other_text(text):
    assert literals.parse_literal(text) is None


def test_read_workbook_repeats_merged_cell(tmp_path):
    grid = [["passage", "question"], ["p", "q"], ["", "r"]]
    result = read_file(tmp_path, "a.xlsx", build_workbook({"Sheet1": grid}, "A2:A3"))
    assert list(map(fields.read_problem_text, result)) == ["p\nq", "p\nr"]


def test_read_workbook_with_title_and_split_sheets(tmp_path):
    content = build_workbook(
        {
            "Notes": [["Nothing here"]],
            "Train": [["Week 1"], ["problem", "answer"], ["q", 4], ["r", 0.1 + 0.2]],
            "Test": [["problem", "answer"], ["s", "1.000,5"]],
        }
    )
    result = read_file(tmp_path, "a.xlsx", content)
    assert [(row["problem"], fields.read_gold(row), row["split"]) for row in result] == [
        ("q", "4", "train"),
        ("r", "0.3", "train"),
        ("s", "1000.5", "test"),
    ]
    assert result[1].location.endswith("a.xlsx, sheet Train, row 4")


@pytest.mark.parametrize(
    "text",
    [
        '[{"problem": "q", "answer": 4}, {"problem": "r", "answer": NaN},]',
        '{"problem": {"0": "q", "1": "r"}, "answer": {"0": 4.0, "1": null}}',
        '{"0": {"problem": "q", "answer": 4}, "1": {"problem": "r"}}',
        '{"columns": ["problem", "answer"], "index": [0, 1], "data": [["q", 4], ["r", null]]}',
        '// Exported.\n{"data": [{"problem": "q", "answer": 4}, {"problem": "r"}]}',
    ],
)
def test_read_json_layouts(tmp_path, text):
    result = read_file(tmp_path, "a.json", text)
    assert [(row["problem"], fields.read_gold(row)) for row in result] == [("q", "4"), ("r", "")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.tar", "manifest"])
def test_json_depth_limit_is_exact(tmp_path, name):
    def read_nested(depth):
        content = b'{"a":' * depth + b"1" + b"}" * depth
        (path := tmp_path / name).write_bytes(content)
        if name == "a.tar":
            with tarfile.open(path, "w") as archive:
                (member := tarfile.TarInfo("1.json")).size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return storage.read_json(path) if name == "manifest" else next(rows.read_rows(path))

    assert list(read_nested(100)) == ["a"]
    for depth in (101, 200_000):
        with pytest.raises(InputError, match="nested more than 100 levels"):
            read_nested(depth)
