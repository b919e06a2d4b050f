"""`data.transform`: the user's function that is applied to each row as it is read."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from ftlaunch.common.terminal import one_line
from ftlaunch.common.user_code import code_checksums, load_object
from ftlaunch.data.rows import BadRow, Record
from ftlaunch.findings import refuse

AXOLOTL = "axolotl:"
"""Marks a function that returns the transform, and perhaps the columns to remove, as axolotl's do."""
Row = dict[str, Any]


def transformed(records: Iterable[Record], reference: str | None) -> Iterator[Record]:
    """Adds the columns that the function returns to each row. A row on which it fails is a bad one."""
    if not reference:
        yield from records
        return
    function, removed = _load(reference)
    for line, columns in records:
        yield Record(line, columns if isinstance(columns, BadRow) else _applied(function, removed, columns))


def transform_checksums(reference: str | None) -> dict[str, str]:
    """Returns the checksums of the function's code, on which the prepared data depends."""
    if not reference:
        return {}
    _load(reference)
    return code_checksums([reference.removeprefix(AXOLOTL)])


def _applied(function: Callable[[Row], Any], removed: list[str] | str, row: Row) -> Row | BadRow:
    try:
        added = dict(function(dict(row)))
    except Exception as failure:  # It is the user's code.
        detail = f"{type(failure).__name__}: {one_line(failure, 200)}"
        return BadRow("is one on which data.transform fails", "correct the function, which must return a dict", detail)
    return {name: value for name, value in row.items() if removed != "__all__" and name not in removed} | added


def _load(reference: str) -> tuple[Callable[[Row], Any], list[str] | str]:
    function = load_object(reference.removeprefix(AXOLOTL), "transform")
    if not reference.startswith(AXOLOTL):
        return function, []
    try:
        made = function(None, dataset_idx=0)
        function, options = made if isinstance(made, tuple) else (made, {})
        if "tokenizer" in inspect.signature(function).parameters:
            function = partial(function, tokenizer=None)
    except Exception as failure:  # It is the user's code.
        message = f"the transform {reference} fails without axolotl's config: {one_line(failure, 200)}"
        raise refuse("config", message, "name a function that takes a row and returns columns") from failure
    return function, options.get("remove_columns", [])
