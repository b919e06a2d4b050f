"""Small files that stand for a great deal. The limits on unpacking are scaled down, to keep these quick."""

import gzip
import json
import tracemalloc
import zipfile

import openpyxl
import pyarrow.parquet
import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.data.readers import unpacking, workbooks
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, MAX_VALUES, BadRow, structured
from ftlaunch.findings import Refusal
from tests.data.helpers import prepare, refusal

MANY = "[" + "{}," * 4 * MAX_VALUES + "{}]"
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 13))


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def first_record(path):
    return next(Reader(path.name, path, encoding="utf-8").records(lambda cells: 3 * ("text" in cells))).columns


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize("layout", ['{"text": %s}\n{"text": "a"}\n', '[{"text": %s}]'])
def test_a_row_of_countless_values_is_refused_unparsed(tmp_path, layout):
    (path := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((layout % MANY).encode(), 1))
    assert "limit of 250,000 values" in refusal(path)


def test_values_are_counted_in_a_cell_but_not_inside_a_string(tmp_path):
    with pytest.raises(BadRow, match="250,000 values"):
        structured(MANY)
    (path := tmp_path / "a.jsonl").write_text(json.dumps({"text": f'say "{MANY}"'}) + '\n{"text": "a"}\n')
    assert first_record(path) == {"text": f'say "{MANY}"'}


@pytest.mark.parametrize(
    ("name", "start", "line"),
    [("a.csv", 'text\n"', "x" * 10**6 + '\n","'), ("a.txt", "", "x" * 10**6 + "\n")],
    ids=["cells", "paragraph"],
)
def test_a_row_of_many_lines_is_refused_as_it_passes_the_limit(tmp_path, name, start, line):
    (path := tmp_path / name).write_text(start + line * 60 + '"\n\nend\n')
    row, peak = peak_bytes(lambda: first_record(path))
    assert "4,000,000 characters" in row.problem and peak < 45e6


def test_the_sample_for_a_tables_header_does_not_grow_with_its_rows(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\n" + ("x" * 10**6 + "\n") * 50)
    row, peak = peak_bytes(lambda: first_record(path))
    assert len(row["text"]) == 10**6 and peak < 40e6


def test_a_file_that_unpacks_beyond_all_measure_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(unpacking, "FREE_BYTES", 10**6)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"x" * MAX_ROW_CHARACTERS))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["x" * 3 * 10**6]}), tmp_path / "a.parquet", compression="zstd")
    workbook(tmp_path / "a.xlsx", ["text"], *[["x" * 30_000]] * 100)
    for name in ("a.txt.gz", "a.parquet", "a.xlsx"):
        assert "more than 200 times its size" in refusal(tmp_path / name)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress("".join(f"row {n}\n" for n in range(200_000)).encode(), 1))
    assert first_record(tmp_path / "b.txt.gz") == {"text": "row 0"}


def test_a_workbook_with_an_endless_cell_is_refused_before_it_is_parsed(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", b"<sst><si><t>" + b"x" * 9 * MAX_ROW_CHARACTERS)
    assert "a row of a.xlsx is longer than the limit" in refusal(tmp_path / "a.xlsx")


def test_formatted_empty_cells_far_to_the_right_are_never_visited(tmp_path, monkeypatch):
    book = workbook(path := tmp_path / "a.xlsx", ["question", "answer"], ["q", "a"])
    for row in (1, 2, 3):
        book.active[f"XFD{row}"].number_format = "0.00"
    book.save(path)
    visited, shown = [], workbooks.shown_text
    monkeypatch.setattr(workbooks, "shown_text", lambda cell: visited.append(1) or shown(cell))
    assert prepare(path).texts() == ["user:q|assistant:a|"]
    assert len(visited) < 100


@pytest.mark.parametrize("own", [ALIASES, "a: &a [*a]", "defaults: [other]", "defaults: [{group: other}, base]"])
def test_yaml_aliases_cannot_multiply_a_config(tmp_path, own):
    (tmp_path / "group").mkdir()
    for name, text in (("config", own), ("other", ALIASES), ("group/other", ALIASES), ("base", "")):
        (tmp_path / f"{name}.yaml").write_text(text)
    with pytest.raises(Refusal, match="expand to more than 100,000 values"):
        load_config([], str(tmp_path))


def test_ordinary_aliases_work_and_those_in_a_data_file_stay_text(tmp_path):
    (tmp_path / "config.yaml").write_text("lora: {r: &rank 4, alpha: *rank}")
    assert load_config([], str(tmp_path)).lora.alpha == 4
    (tmp_path / "rows.yaml").write_text(ALIASES)
    assert "rows.yaml" in refusal(tmp_path / "rows.yaml")
