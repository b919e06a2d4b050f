"""Refuses a small file that would unpack into a huge one, before any of its rows is held in memory."""

import zipfile
from pathlib import Path
from typing import Any

from ftlaunch.data.readers.text_files import unpacked
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, MAX_VALUES, TOO_LARGE, TOO_MANY_VALUES
from ftlaunch.findings import refuse

FREE_BYTES = 256_000_000
MOST_RATIO = 200
"""Beyond the first size, a file may be this many times its packed size. Ordinary text packs about fivefold."""
LONGEST_XML_ROW = 8 * MAX_ROW_CHARACTERS
PIECE_BYTES = 2**20


def _check_ratio(name: str, packed: int, size: int, fix: str) -> None:
    if size > max(FREE_BYTES, MOST_RATIO * packed):
        limit = f"{MOST_RATIO} times its size, which is the limit above {FREE_BYTES // 10**6} MB"
        raise refuse("data_format", f"{name} unpacks to more than {limit}", f"if it really holds that much, {fix}")


def check_compressed(path: Path, name: str) -> None:
    with path.open("rb") as packed:
        file = unpacked(packed)
        size = 0
        while file is not packed and (piece := file.read(PIECE_BYTES)):
            _check_ratio(name, packed.tell(), size := size + len(piece), "unpack it first")


def check_workbook(path: Path, name: str) -> None:
    """openpyxl reads each row, and all shared strings, whole."""
    with zipfile.ZipFile(path) as archive:
        parts = archive.infolist()
        _check_ratio(name, path.stat().st_size, sum(part.file_size for part in parts), "save it as CSV")
        for part in parts:
            if part.file_size > LONGEST_XML_ROW and part.filename.startswith(("xl/worksheets/", "xl/sharedStrings")):
                with archive.open(part) as file:
                    since_end = 0
                    while piece := file.read(PIECE_BYTES):
                        since_end = 0 if b"row>" in piece or b"si>" in piece else since_end + len(piece)
                        if since_end > LONGEST_XML_ROW:
                            raise refuse("data_format", f"a row of {name} {TOO_LARGE}", "shorten it, or remove it")


def check_parquet(metadata: Any, name: str) -> None:
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        columns = [group.column(number) for number in range(group.num_columns)]
        packed = sum(column.total_compressed_size for column in columns)
        size = sum(column.total_uncompressed_size for column in columns)
        _check_ratio(name, packed, size, "save it without compression")
        if sum(column.num_values for column in columns) > MAX_VALUES * max(1, group.num_rows):
            raise refuse("data_format", f"a row of {name} {TOO_MANY_VALUES}", "save it without its long lists")
