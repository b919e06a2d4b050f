import csv
import gzip
import io
import json
from datetime import timedelta

import datasets
import openpyxl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ftlaunch.data.readers.json_files import json_records
from ftlaunch.data.readers.text_files import file_encoding
from ftlaunch.data.rows import MAX_ROW_CHARACTERS
from tests.data.helpers import assistant, numbered, prepare, refusal, user, write_jsonl

CELLS = [["Café, please", "007"], ["two\nlines", "1.10"], ['say "hi"; now', "NA"], ["nothing", "None"]]
ROWS = [{"question": question, "answer": answer} for question, answer in CELLS]
EXPECTED = [f"user:{question}|assistant:{answer}|" for question, answer in CELLS]


def table(delimiter=",", header=("question", "answer"), rows=CELLS) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
FILES = {
    "plain.csv": table().encode(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "utf16_no_mark.csv": table().encode("utf-16-be"),
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "old_mac.csv": table().replace("\n", "\r").encode(),
    "semicolons.csv": table(";").encode(),
    "declared.csv": ("sep=|\n" + table("|")).encode(),
    "tabs.tsv": table("\t").encode(),
    "excel_unicode.txt": table("\t").encode("utf-16"),
    "header_case.csv": table(header=(" Question ", "ANSWER")).encode(),
    "titled.csv": ("Support tickets, 2024\nExported by Ana,\n\n" + table()).encode(),
    "wide_title.csv": ("Exported by:,Ana\n" + table()).encode(),
    "named_title.csv": ("Author,Ana\n" + table()).encode(),
    "empty_rows.csv": table(rows=[CELLS[0], ["", ""], [], *CELLS[1:], [" ", ""]]).encode(),
    "index_column.csv": table(header=("", "question", "answer"), rows=[[7, *row] for row in CELLS]).encode(),
    "joined.csv": (table(rows=CELLS[:2]) + table(rows=CELLS[2:])).encode(),
    "packed.CSV.gz": gzip.compress(table().encode(), mtime=0),
    "plain.jsonl": LINES.encode(),
    "windows.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "number.jsonl": LINES.replace('"1.10"', "1.10").encode(),
    "packed.jsonl.gz": gzip.compress(LINES.encode(), mtime=0),
    "lines.json": LINES.encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "one_line.json": json.dumps(ROWS).encode(),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1).encode(),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in ROWS)) for key in ROWS[0]}).encode(),
    "[draft] no extension": LINES.encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_give_the_same_examples(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert prepare(tmp_path / name).texts() == EXPECTED


def test_a_note_names_any_encoding_but_utf8_and_the_setting_overrules_it(tmp_path):
    path = tmp_path / "a.csv"
    for name, notes in (("bom.csv", []), ("utf16.csv", ["utf-16"]), ("windows.csv", ["cp1252"])):
        path.write_bytes(FILES[name])
        assert [each.message for each in prepare(path).findings] == [f"a.csv is read as {n}, not UTF-8" for n in notes]
    path.write_bytes("question,answer\nжди,шлюз\n".encode("cp1251"))
    assert prepare(path, encoding="cp1251").texts() == ["user:жди|assistant:шлюз|"]
    path.write_bytes("question,answer\né,b\n".encode() + b"c,\xff\n")
    assert "bytes that are not valid text (line 3)" in refusal(path, encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("plain words\n" * 300_000 + "café\n", "cp1252"),
        *(("a" * shift + "これは日本語の文です。😀\n" * 80_000, "utf-8") for shift in range(3)),
        *(("a" * shift + "ok 😀\n" * 200_000, "utf-16") for shift in range(3)),
    ],
    ids=lambda value: value[:7],
)
def test_the_encoding_of_a_large_file_is_told_from_a_sample(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert file_encoding(tmp_path / "a.txt", "a.txt") == encoding


def test_utf8_with_a_few_foreign_bytes_is_not_taken_for_windows_text(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes("question,answer\ncafé,Zoë\n".encode() + b"a plain question,it\x92s a \x93plain answer\n" * 9)
    assert "also bytes that are not UTF-8" in refusal(path)


def test_typed_formats_give_the_same_examples(tmp_path):
    rows = pyarrow.Table.from_pylist(ROWS)
    pyarrow.parquet.write_table(rows, tmp_path / "a.parquet")
    for name, writer in (("file.arrow", pyarrow.ipc.new_file), ("stream.arrow", pyarrow.ipc.new_stream)):
        with writer(tmp_path / name, rows.schema) as file:
            file.write_table(rows)
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[:1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "file.arrow", "stream.arrow", "saved"):
        assert prepare(tmp_path / name).texts() == EXPECTED
    assert prepare(tmp_path / "saved", eval_path=str(tmp_path / "saved")).texts("eval") == EXPECTED[:1]


def test_a_workbook_is_read_as_it_is_shown(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes for the team"])
    sheet = workbook.create_sheet("rows")
    for row in (["Title"], [], ["Question", "Answer"], [CELLS[0][0], 7], [CELLS[1][0], 1.1], *CELLS[2:]):
        sheet.append(row)
    sheet["B4"].number_format, sheet["B5"].number_format = "000", "0.00"
    workbook.save(tmp_path / "a.xlsx")
    assert prepare(tmp_path / "a.xlsx").texts() == EXPECTED
    assert "has no sheet" in refusal(tmp_path / "a.xlsx", subset="other")


def test_arrow_adds_no_null_arguments_to_tool_calls(tmp_path):
    calls = [{"name": "f", "arguments": {"city": "Oslo"}}, {"name": "g", "arguments": {"count": 2}}]
    rows = [{"messages": [user("go"), assistant("", tool_calls=[{"function": call}])]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    expected = [[f"<tool_call>\n{json.dumps(call)}\n</tool_call><|im_end|>"] for call in calls]
    assert prepare(tmp_path / "a.parquet").learned() == expected


@pytest.mark.parametrize(
    ("value", "style", "shown"),
    [
        (0.125, "0%", "13%"),
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (-0.125, "0.00", "-0.13"),
        (-0.001, "0.0", "0.0"),
        (12345678, "00000\\-0000", "01234-5678"),
        (15551234567, "(000) 000-0000", "(1555) 123-4567"),
        (timedelta(hours=36, minutes=5), "[h]:mm", "36:05"),
    ],
)
def test_a_workbooks_numbers_are_rounded_as_excel_does(tmp_path, value, style, shown):
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "answer"])
    workbook.active.append(["q", value])
    workbook.active["B2"].number_format = style
    workbook.save(tmp_path / "a.xlsx")
    assert prepare(tmp_path / "a.xlsx").learned() == [[f"{shown}<|im_end|>"]]


@pytest.mark.parametrize(
    "text",
    [
        "Ticket,Type\nMy card is late,Problem\nWhere is it?,Question\n",
        "Ticket,Type\nCard late,Problem\nThanks,Praise\n",
        "Ticket,Type,Via\nLate,Problem,Chat\nLost,Praise,Mail\n",
        "Ticket,Type,How can we help you today?\nLate,Problem,Refund\nLost,Praise,None\n",
        "Ticket,Type,Q1\nLate,Problem,Yes\nLost,Problem,No\n",
    ],
)
def test_a_cell_that_is_a_known_name_does_not_make_its_row_the_header(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert 'its columns are "Ticket", "Type"' in refusal(tmp_path / "a.csv")


def test_a_row_of_totals_is_named(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("question,answer\nOne and two?,3\nTwo and two?,4\nTotal,7\n,\n")
    assert "line 4 looks like a row of totals" in prepare(file).message("data_format")
    file.write_text("question,answer\nTotal,7\nSum,What adding gives\n")
    assert not prepare(file).findings


def test_a_quote_does_not_swallow_rows_unnoticed(tmp_path):
    text = 'text\tlabel\n"Best box ever\tgood\nIt broke\tbad\nThe lid is 12"\tfair\nFine\tfair\n'
    (tmp_path / "a.tsv").write_text(text)
    assert prepare(tmp_path / "a.tsv").learned() == [[f"{each}<|im_end|>"] for each in ("good", "bad", "fair", "fair")]
    (tmp_path / "a.csv").write_text(text.replace("\t", ","))
    assert "line 2 has a quoted cell that holds what looks like 3 whole rows" in prepare(tmp_path / "a.csv").message(
        "data_format"
    )
    (tmp_path / "a.csv").write_text('text,label\n"Hello, you\nbye",good\n')
    assert not prepare(tmp_path / "a.csv").findings


def test_a_tab_separated_file_without_quoting_keeps_its_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tresponse\n"Well" he said\tyes\n"Open\tno\n')
    assert prepare(tmp_path / "a.tsv").texts() == ['user:"Well" he said|assistant:yes|', 'user:"Open|assistant:no|']


@pytest.mark.parametrize(("text", "rows"), [("a b\nc\n\n\nd e\n", ["a b\nc|", "d e|"]), ("a\nb\n\n", ["a|", "b|"])])
def test_plain_text_is_read_by_paragraph_or_else_by_line(tmp_path, text, rows):
    (tmp_path / "a.txt").write_text(text)
    assert prepare(tmp_path / "a.txt").texts() == rows


def test_folders_and_globs_never_train_on_held_out_files(tmp_path):
    for name in ("train-1", "train-2", "test"):
        write_jsonl(tmp_path / f"{name}.jsonl", numbered(1, name))
    (tmp_path / "README.md").write_text("About this data")
    expected = ["user:train-10|assistant:a0|", "user:train-20|assistant:a0|"]
    assert prepare(tmp_path).texts() == expected
    assert prepare(tmp_path / "*.jsonl", eval_path=str(tmp_path / "test.jsonl")).texts() == expected


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", b"", "has no rows"),
        ("a.csv", b"question,answer\na,b\nc,d,e\n", "has more cells than the header's 2 (line 3)"),
        ("a.csv", b'question,answer\na,b\n"c,d\ne,f\n', "unclosed or misplaced (line 3: it runs on to line 4)"),
        ("a.csv", b"question,answer,Answer\na,b,c\n", 'names the column "answer" more than once'),
        ("a.csv", b"Where is it?,there\nWho?,me\n", "needs a header row"),
        ("a.csv", ("question,answer\n" + "Где моя карта,Уже в пути\n" * 9).encode("cp1251"), "data.encoding=cp1251"),
        ("a.csv", b"```csv\nquestion,answer\na,b\n```\n", "Markdown code fence"),
        ("a.jsonl", b'{"text": "a"\n{"text": "b"}\n', "is not valid JSON (line 1"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}\n', "bytes that are not valid text (line 2)"),
        ("a.jsonl", b'{"text": "a"}\n7\n', "is not a JSON object (line 2)"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}\n]', "a.json line 3 is not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "may have been cut short"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.xlsx", b"PK\x03\x04 and no more", "cannot be read"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    assert said in refusal(tmp_path / name)


@pytest.mark.parametrize("layout", ['{"text": "a"}\n%s\n', '[{"text": "a"},\n%s]'])
def test_rows_over_the_limits_are_refused(tmp_path, layout):
    for value, said in [
        ('"' + "x" * MAX_ROW_CHARACTERS * 3 + '"', "4,000,000 characters"),
        ("[" * 70 + "]" * 70, "64 levels"),
        ("[" * 100_000 + "]" * 100_000, "64 levels"),
    ]:
        (tmp_path / "a.json").write_text(layout % f'{{"text": {value}}}')
        assert said in refusal(tmp_path / "a.json")


def test_a_conversation_over_the_limit_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [user("q"), assistant("a")] * 501}])
    assert "1,000 messages" in refusal(path)


def test_a_mistyped_path_suggests_the_file(tmp_path):
    write_jsonl(tmp_path / "train.jsonl", ROWS)
    assert f"did you mean {tmp_path / 'train.jsonl'}?" in refusal(tmp_path / "trian.jsonl")


words = st.text('a"\\[]{},: \né😀')


class Trickle(io.StringIO):
    def read(self, size=-1):
        return super().read(7)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(st.lists(st.dictionaries(words, words | st.integers() | st.booleans() | st.none()), max_size=5))
def test_a_json_array_is_read_whole_wherever_its_blocks_end(rows):
    assert [record.columns for record in json_records(Trickle(json.dumps(rows, indent=1)), "a")] == rows


def test_a_sheets_errors_are_missing_values_and_a_remark_beside_the_table_is_no_cell(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["question", "answer"], ["q1", "a1", None, "ask Kim"], ["q2", "#N/A"], ["q3", "a3"]):
        workbook.active.append(row)
    workbook.save(tmp_path / "a.xlsx")
    assert "1 of 3 rows" in refusal(tmp_path / "a.xlsx")
    assert sorted(prepare(tmp_path / "a.xlsx", on_bad_rows="skip").learned()) == [["a1<|im_end|>"], ["a3<|im_end|>"]]


@pytest.mark.parametrize("header", ["question,answer", '"question","answer"'])
def test_joined_files_do_not_teach_their_second_header(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"\ufeff{header}\nq1,a1\n\ufeff{header}\nq2,a2\n", encoding="utf-8")
    assert sorted(prepare(tmp_path / "a.csv").learned()) == [["a1<|im_end|>"], ["a2<|im_end|>"]]


def test_a_single_precision_number_keeps_the_digits_that_it_was_given(tmp_path):
    table = pyarrow.table({"question": ["q"], "answer": pyarrow.array([0.1], pyarrow.float32())})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert prepare(tmp_path / "a.parquet").learned() == [["0.1<|im_end|>"]]
