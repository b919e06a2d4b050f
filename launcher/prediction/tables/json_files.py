"""Writes JSON and JSON lines."""

from pathlib import Path

from ftlaunch.prediction.tables.answered import AnsweredTable
from ftlaunch.prediction.tables.cells import to_json


def write_json_rows(path: Path, table: AnsweredTable, as_lines: bool) -> None:
    # A NaN in JSON was written so by the user's own program, which therefore reads it.
    keeps_nan = not any(each.reader.is_arrow for each in table.originals)
    rows = (to_json(own | answer, keeps_nan) for own, answer in table.rows())
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        if as_lines:
            file.writelines(f"{row}\n" for row in rows)
        else:
            file.writelines(f"{',' if number else '['}\n{row}" for number, row in enumerate(rows))
            file.write("\n]\n")
