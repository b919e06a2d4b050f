"""Every format of data file. To add one, write a function that yields its rows, and list it here."""

from dataclasses import dataclass
from pathlib import Path

from ftlaunch.data.readers.text_files import COMPRESSED_SUFFIXES


@dataclass(frozen=True)
class Format:
    name: str
    read: str
    """As `module:function`. That takes a `Reader` and a `HeaderScore`, and yields a `Record` for each row.

    It opens `reader.file`, and calls that `reader.name` in messages. A row that it cannot read is a `Record` with a
    `BadRow`; a file that it cannot read is a `Refusal`. `predict` can pass over a bad row only if it is an
    `UnreadRow`, which has what the file holds there. `HeaderScore` is only for finding a table's header.
    """
    endings: tuple[str, ...]
    beginnings: tuple[bytes, ...] = ()
    """First bytes that mark such a file, whatever its name."""
    unit: str = "line"
    """What a record's number counts."""


TEXT = "ftlaunch.data.readers.built_in:text_records"
ARROW = "ftlaunch.data.readers.built_in:arrow_records"
FORMATS = [
    Format("json", TEXT, (".jsonl", ".json", ".ndjson")),
    Format("delimited", TEXT, (".csv", ".tsv", ".tab")),
    Format("text", TEXT, (".txt", ".text", ".md")),
    Format("parquet", ARROW, (".parquet", ".pq"), (b"PAR1",), "row"),
    Format("arrow", ARROW, (".arrow", ".feather"), (b"ARROW1", b"\xff\xff\xff\xff"), "row"),
    Format("workbook", "ftlaunch.data.readers.built_in:workbook_records", (".xlsx", ".xlsm"), (b"PK\x03\x04",), "row"),
]
UNKNOWN = Format("unknown", TEXT, ())
DATASET = Format("dataset", "ftlaunch.data.readers.built_in:dataset_records", (), unit="row")


def format_by_name(path: Path) -> str | None:
    """Returns the name of the format that a file's ending stands for, also before that of a compression."""
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return next((each.name for each in FORMATS if path.suffix.lower() in each.endings), None)


def format_of(path: Path, head: bytes) -> Format:
    """Returns a file's format by its first bytes, or else by its name."""
    by_content = [each for each in FORMATS if head.startswith(each.beginnings)]
    by_name = [each for each in FORMATS if each.name == format_by_name(path)]
    return [*by_content, *by_name, UNKNOWN][0]
