"""Reads Parquet and Arrow files, and the rows of `datasets`."""

import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from ftlaunch.data.readers.text_files import open_bytes
from ftlaunch.data.readers.unpacking import check_parquet
from ftlaunch.data.rows import Record

BATCH_ROWS = 32
"""Each may be as large as a row can be, however little of the file it takes."""


def file_batches(path: Path, name: str, kind: str | None) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with open_bytes(path) as file:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            check_parquet(table.metadata, name)
            batches = table.iter_batches(BATCH_ROWS)
        else:
            random_access = file.read(6) == b"ARROW1"
            file.seek(0)
            table = pyarrow.ipc.open_file(file) if random_access else pyarrow.ipc.open_stream(file)
            batches = map(table.get_batch, range(table.num_record_batches)) if random_access else table
        yield from (batch.slice(at, BATCH_ROWS) for batch in batches for at in range(0, len(batch), BATCH_ROWS))


def records_of_batches(batches: Iterator[Any]) -> Iterator[Record]:
    first = next(batches, None)
    if first is None:
        return
    described = json.loads((first.schema.metadata or {}).get(b"huggingface", b"{}"))
    rows = (row for batch in chain([first], batches) for row in batch.to_pylist())
    singles = {column.name: {"dtype": "float32"} for column in first.schema if column.type == "float"}
    flat = {column.name for column in first.schema if _is_list_of_numbers(column.type)}
    yield from typed_records(rows, described.get("info", {}).get("features", {}) | singles, flat)


def _is_list_of_numbers(kind: Any) -> bool:
    import pyarrow.types

    return pyarrow.types.is_nested(kind) and hasattr(kind, "value_type") and pyarrow.types.is_integer(kind.value_type)


def typed_records(
    rows: Iterable[dict[str, Any]], features: dict[str, Any], flat: Collection[str] = ()
) -> Iterator[Record]:
    """Numbers the rows, and gives class labels their names, which are what a model should learn.

    The `flat` columns are known to hold no objects, and so are spared a look at each of their values.
    """
    classes = {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}
    singles = [name for name, each in features.items() if isinstance(each, dict) and each.get("dtype") == "float32"]
    for number, row in enumerate(rows, 1):
        for column in singles:
            if isinstance(row.get(column), float):  # Widened as it is, 0.1 would be learned as 0.10000000149011612.
                row[column] = float(str(np.float32(row[column])))
        for column, names in classes.items():
            if isinstance(row.get(column), int):
                row[column] = names[row[column]] if 0 <= row[column] < len(names) else None
        yield Record(number, {name: value if name in flat else _without_nulls(value) for name, value in row.items()})


def _without_nulls(value: Any) -> Any:
    """Drops nested nulls: Arrow gives each object the keys of all others, so a call gains other tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
