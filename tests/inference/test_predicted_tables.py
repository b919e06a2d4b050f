"""`predict` hands the user's cells back as they were. csv, openpyxl and pyarrow read what it writes."""

import codecs
import csv
import datetime
import json
import zipfile
from decimal import Decimal

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from ftlaunch.common.outputs import Output
from ftlaunch.config.overrides import keys_set_by
from ftlaunch.findings import Refusal
from ftlaunch.inference.models import TrainedRun
from ftlaunch.prediction.prediction import Prediction, open_prediction
from ftlaunch.run.folder import RunFolder
from tests.inference.tasks import TICKETS, read_lines, write_lines

(A, TEAM_A), (B, TEAM_B) = TICKETS[:2]
SKIP = "data.on_bad_rows=skip"


@pytest.fixture
def predict(tickets, tmp_path):
    """Answers a file freely, so with one column. `predict.said` then has the findings."""

    def run(source, ending, *overrides):
        out = tmp_path / "out" / f"answered{ending}"
        trained = TrainedRun.open(RunFolder(tickets), RunFolder(tickets).config(overrides))
        with open_prediction(trained, str(source), keys_set_by(overrides), Output(out), free=True) as prediction:
            run.said = " ".join(each.message for each in prediction.file.findings + prediction.run())
        return out

    return run


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def answering(monkeypatch, texts):
    """Puts words into the model's mouth that no tiny model would say."""
    monkeypatch.setattr(Prediction, "_answers", lambda *_: [{"prediction": text} for text in texts])


def csv_rows(path, encoding="utf-8", **options):
    with path.open(newline="", encoding=encoding) as file:
        return list(csv.reader(file, **options))


def sheet_cells(path, **options):
    sheet = openpyxl.load_workbook(path, **options).active
    return [[(cell.value, cell.data_type, cell.number_format) for cell in row] for row in sheet.rows]


@pytest.mark.parametrize(
    ("mark", "encoding", "delimiter", "end"),
    [
        (b"", "utf-8", ",", "\n"),
        (codecs.BOM_UTF8, "utf-8", ";", "\r\n"),
        (codecs.BOM_UTF16_BE, "utf-16-be", "\t", "\r\n"),
        (b"", "cp1252", "|", "\r"),
    ],
)
def test_a_csv_file_comes_back_byte_for_byte_with_one_more_column(predict, saved, mark, encoding, delimiter, end):
    lines = [
        ("Tickets of the café", ""),
        ("¦-delta¦text¦ Phone ", "¦prediction"),
        (f'0¦"007"¦{A}¦+44 20 7946 0958', f"¦{TEAM_A}"),
        ("", ""),
        ("¦¦¦", "¦"),
        (f'1¦"=1+1\r\n@anna"¦{B}', f"¦¦{TEAM_B}"),
    ]
    before = "".join(own + end for own, _ in lines).replace("¦", delimiter)
    after = "".join(own + added + end for own, added in lines).replace("¦", delimiter)
    assert predict(saved("in.csv", mark + before.encode(encoding)), ".csv").read_bytes() == mark + after.encode(
        encoding
    )
    assert "is empty, and so has no prediction" in predict.said


def test_ragged_and_broken_rows_stay_and_no_cell_of_theirs_passes_for_an_answer(predict, saved):
    source = saved("in.csv", f'id,text\n1,{A}\n2,{B},extra\n3,"un"closed\n4,{B}\n5,{A}')
    with pytest.raises(Refusal, match="line 3 has more cells"):
        predict(source, ".csv")
    expected = f'id,text,,prediction\n1,{A},,{TEAM_A}\n2,{B},extra,\n3,"un"closed\n4,{B},,{TEAM_B}\n5,{A},,{TEAM_A}'
    assert predict(source, ".csv", SKIP).read_text() == expected
    assert read_lines(predict(source, ".jsonl", SKIP))[1:4] == [
        {"id": "2", "text": B, "column_3": "extra", "prediction": None},
        {"unread_row": '3,"un"closed', "prediction": None},
        {"id": "4", "text": B, "prediction": TEAM_B},
    ]


def test_a_lone_columns_empty_lines_are_rows_and_plain_text_is_read_by_line(predict, saved):
    source = saved("in.csv", f"text\n{A}\n\n\n{B}\n")
    expected = [["text", "prediction"], [A, TEAM_A], ["", ""], ["", ""], [B, TEAM_B]]
    assert csv_rows(predict(source, ".csv")) == csv_rows(predict(source, ".tsv"), delimiter="\t") == expected
    assert "line 3 is empty, and so has no prediction; the same goes for 1 more" in predict.said
    assert csv_rows(predict(saved("in.txt", f"{A}\n{B}\n\n{A}\n"), ".csv"))[1:] == [
        [A, TEAM_A],
        [B, TEAM_B],
        [A, TEAM_A],
    ]


def test_columns_may_share_a_name_unless_the_model_sees_them(predict, saved):
    out = predict(saved("in.csv", f"note,text,note,prediction\na,{A},b,c\n"), ".csv")
    assert csv_rows(out) == [["note", "text", "note_1", "prediction_1", "prediction"], ["a", A, "b", "c", TEAM_A]]
    with pytest.raises(Refusal, match='"text" more than once'):
        predict(saved("in.csv", f"text,text\n{A},{B}\n"), ".csv")


def test_the_models_text_is_never_a_formula(predict, saved, monkeypatch, tmp_path):
    texts = ["=1+1", "@SUM(A1)", "+cmd|x", " -2+3", "\t=1", "-3.5", 'Zoë,\n"two" <&>']
    answering(monkeypatch, texts)
    source = saved("in.csv", "text\n" + f"{A}\n" * len(texts))
    for ending, delimiter in ((".csv", ","), (".tsv", "\t")):
        found = [row[1] for row in csv_rows(predict(source, ending), delimiter=delimiter)[1:]]
        assert found == [f"'{text}" for text in texts[:5]] + texts[5:]
    workbook = predict(source, ".xlsx").rename(tmp_path / "in.xlsx")
    for path in (workbook, predict(workbook, ".xlsx")):
        assert [row[-1][:2] for row in sheet_cells(path)[1:]] == [(text, "s") for text in texts]


def test_an_answer_that_the_files_form_cannot_hold_changes_the_form(predict, saved, monkeypatch):
    answering(monkeypatch, ["東京\tor\nnot"])
    out = predict(saved("in.csv", f"name,text\nZoë at the café,{A}\n".encode("cp1252")), ".csv")
    assert csv_rows(out, "utf-8-sig")[1] == ["Zoë at the café", A, "東京\tor\nnot"] and "in UTF-8" in predict.said
    out = predict(saved("in.tsv", f'size\ttext\n"5" wide\t{A}\n'), ".tsv")
    assert csv_rows(out, delimiter="\t")[1] == ['"5" wide', A, "東京\tor\nnot"]


@pytest.fixture
def workbook(tmp_path):
    """It has a formula with its computed value, and a float of 17 digits, as Excel saves them."""
    book = openpyxl.Workbook()
    sheet = book.active
    day = datetime.datetime(2024, 2, 1)
    for row in (["Title"], ["id", "text", "sum", "share", "day", "twice"], [42, A, 1234.5678, 0.256, day, "=A3*2"], []):
        sheet.append(row)
    sheet.append(["007", B, 0.25, True])
    for name, style in {"A3": "00000", "C3": "0.00", "D3": "0%", "E3": "dd.mm.yyyy", "G3": "@", "K5": "0.0"}.items():
        sheet[name].number_format = style
    book.create_sheet("notes").append(["kept"])
    book.save(tmp_path / "plain.xlsx")
    with zipfile.ZipFile(tmp_path / "plain.xlsx") as old, zipfile.ZipFile(tmp_path / "in.xlsx", "w") as new:
        for name in old.namelist():
            content = old.read(name).replace(b"<v>0.25</v>", b"<v>0.30000000000000004</v>")
            for uncomputed in (b"<v></v>", b"<v/>", b"<v />"):
                content = content.replace(uncomputed, b"<v>84</v>")
            new.writestr(name, content)
    return tmp_path / "in.xlsx"


def test_a_workbook_keeps_its_cells_formats_formulas_and_sheets(predict, workbook):
    out = predict(workbook, ".xlsx")
    for options in ({}, {"data_only": True}):
        found = sheet_cells(out, **options)
        assert [row[:6] for row in found] == [row[:6] for row in sheet_cells(workbook, **options)]
        assert [row[6][0] for row in found] == [None, "prediction", TEAM_A, None, TEAM_B]
    assert found[2][5][0] == 84 and found[4][2][0] == 0.1 + 0.2 and found[4][10][2] == "0.0"
    streamed = openpyxl.load_workbook(out, read_only=True)
    assert list(streamed["notes"].values) == [("kept",)] and list(streamed.active.values)[2][6] == TEAM_A


def test_a_workbooks_values_lose_no_digit_in_other_formats(predict, workbook, tmp_path):
    assert csv_rows(predict(workbook, ".csv"))[1:] == [
        ["00042", A, "1234.5678", "0.256", "2024-02-01", "84", TEAM_A],
        [""] * 7,
        ["007", B, "0.30000000000000004", "TRUE", "", "", TEAM_B],
    ]
    assert list(read_lines(predict(workbook, ".jsonl"))[0].values()) == [
        42,
        A,
        1234.5678,
        0.256,
        "2024-02-01",
        84,
        TEAM_A,
    ]
    table = pyarrow.parquet.read_table(predict(workbook, ".parquet")).to_pydict()
    assert table["id"] == ["00042", None, "007"] and table["day"][0] == datetime.datetime(2024, 2, 1)
    joined = sheet_cells(predict(tmp_path / "*n.xlsx", ".xlsx"))  # in.xlsx and plain.xlsx
    original = sheet_cells(workbook, data_only=True)
    assert [row[:6] for row in joined[:4]] == [row[:6] for row in original[1:]] and len(joined) == 7


def test_arrows_types_stay(predict, tmp_path):
    columns = {
        "text": pa.array([A, B]).dictionary_encode(),
        "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns")),
        "id": pa.array([2**64 - 1, 0], pa.uint64()),
        "tags": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "price": pa.array([Decimal("1.10"), None]),
        "nested": pa.array([{"a": None, "b": 1}, None], pa.struct({"a": pa.string(), "b": pa.int16()})),
    }
    pyarrow.parquet.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    found = pyarrow.parquet.read_table(predict(source, ".parquet"))
    assert found.drop_columns("prediction").equals(pyarrow.parquet.read_table(source))
    assert found["prediction"].to_pylist() == [TEAM_A, TEAM_B]
    row = json.loads(predict(source, ".json").read_text(), parse_float=str)[0]
    assert list(row.values())[1:-1] == [
        "2023-11-14 22:13:20.123456789",
        2**64 - 1,
        [["a", 1]],
        "1.10",
        {"a": None, "b": 1},
    ]
    assert sheet_cells(predict(source, ".xlsx"))[1][2][:2] == (str(2**64 - 1), "s")

    features = datasets.Features(text=datasets.Value("string"), kind=datasets.ClassLabel(names=["no", "yes"]))
    datasets.Dataset.from_dict({"text": [A], "kind": [1]}, features).save_to_disk(tmp_path / "saved")
    found = pyarrow.parquet.read_table(predict(tmp_path / "saved", ".parquet"))
    assert found.to_pylist() == [{"text": A, "kind": 1, "prediction": TEAM_A}]


def test_json_keeps_its_numbers_and_parquet_takes_mixed_columns_as_text(predict, saved, tmp_path):
    row = f'{{"text": "{A}", "n": [1.10, 1e400, 0.1000000000000000001, NaN], "id": 12345678901234567890123'
    lines = predict(saved("in.jsonl", f"{row}}}\n{{broken\n{row}}}\n"), ".jsonl", SKIP).read_text().splitlines()
    assert lines[0] == lines[2] == f'{row}, "prediction": "{TEAM_A}"}}'
    assert json.loads(lines[1]) == {"unread_row": "{broken", "prediction": None}
    rows = [{"text": A, "n": 1, "mixed": 1, "list": None}, {"text": B, "n": 2.5, "mixed": "x", "list": [{"a": 1}]}]
    found = pyarrow.parquet.read_table(predict(saved("in.json", json.dumps(rows)), ".parquet")).to_pylist()
    assert found == [rows[0] | {"mixed": "1", "prediction": TEAM_A}, rows[1] | {"prediction": TEAM_B}]


def test_a_table_that_cannot_be_written_is_refused_before_any_answer(predict, tmp_path, monkeypatch):
    monkeypatch.delattr(Prediction, "run")
    wide = write_lines(tmp_path / "wide.jsonl", [{"text": A} | {f"key {n}": n for n in range(20_000)}])
    sparse = write_lines(tmp_path / "sparse.jsonl", [{"text": A, f"key {n}": n} for n in range(2000)])
    for source, ending, words in ((wide, ".xlsx", "takes 16,384"), (sparse, ".csv", "2,002 different keys")):
        with pytest.raises(Refusal, match=words):
            predict(source, ending)
    assert list((tmp_path / "out").iterdir()) == []
