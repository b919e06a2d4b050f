"""Writes Parquet. Columns that came from Arrow keep their types; others get the types of their values."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from ftlaunch.prediction.tables.answered import AnsweredTable
from ftlaunch.prediction.tables.cells import plain, to_text

GROUP_ROWS = 8192
GROUP_BYTES = 2**26
ARROW_TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}


def write_parquet(path: Path, table: AnsweredTable) -> None:
    if all(each.reader.is_arrow for each in table.originals):
        schemas = [next(each.reader.arrow_batches()).schema for each in table.originals]
        if all(schema.equals(schemas[0]) for schema in schemas):
            _append_columns(path, table, schemas[0])
            return
    _write_values(path, table)


def _append_columns(path: Path, table: AnsweredTable, own: Any) -> None:
    fields = [field.with_name(table.name_of(field.name)) for field in own]
    added = [pa.field(name, ARROW_TYPES[kind]) for name, kind in table.added.items()]
    schema = pa.schema([*fields, *added], own.metadata)
    answers = table.answers()  # Every row of Arrow has one.
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for group in _row_groups(table):
            values = [answer.values for answer in islice(answers, len(group))]
            columns = [pa.array([each.get(field.name) for each in values], field.type) for field in added]
            writer.write_table(pa.Table.from_arrays([*group.columns, *columns], schema=schema))


def _row_groups(table: AnsweredTable) -> Iterator[Any]:
    batches: list[Any] = []
    rows = 0
    size = 0
    for original in table.originals:
        for batch in original.reader.arrow_batches():
            batches.append(batch)
            rows += len(batch)
            size += batch.nbytes
            if rows >= GROUP_ROWS or size >= GROUP_BYTES:
                yield pa.Table.from_batches(batches)
                batches = []
                rows = 0
                size = 0
    if batches:
        yield pa.Table.from_batches(batches)


def _write_values(path: Path, table: AnsweredTable) -> None:
    """A column whose values have no type in common becomes text."""
    types: dict[str, Any] = {name: ARROW_TYPES.get(table.added.get(name, object), pa.null()) for name in table.columns}
    as_text: set[str] = set()
    for batch in _batches(table):
        for name in batch.keys() - as_text:
            types[name] = _common_type(types[name], list(map(plain, batch[name])))
            if types[name] is None:
                as_text.add(name)
    as_text |= {name for name, kind in types.items() if "struct<>" in str(kind)}  # Parquet has no empty objects.
    schema = pa.schema(types | dict.fromkeys(as_text, pa.string()))
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in _batches(table):
            columns = {name: list(map(_utf8 if name in as_text else plain, values)) for name, values in batch.items()}
            writer.write_table(pa.table(columns, schema))


def _batches(table: AnsweredTable) -> Iterator[dict[str, list[Any]]]:
    rows = (own | answer for own, answer in table.rows())
    while batch := list(islice(rows, GROUP_ROWS)):
        yield {name: [row.get(name) for row in batch] for name in table.columns}


def _common_type(so_far: Any, values: list[Any]) -> Any:
    """Returns the Arrow type that holds `values` too, or None."""
    examples = {type(value): value for value in values}.values()  # In one array, a number would pass for a date.
    try:
        kinds = [so_far, pa.array(values).type, *(pa.array([value]).type for value in examples)]
        schemas = [pa.schema([("column", kind)]) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pa.ArrowException, OverflowError, UnicodeEncodeError):
        return None


def _utf8(value: Any) -> bytes | None:
    return None if value is None else to_text(value).encode(errors="backslashreplace")
