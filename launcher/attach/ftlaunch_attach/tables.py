"""Digests every row of a `datasets.Dataset`, column by column, whatever chunks it is stored in."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pyarrow as arrow
import pyarrow.compute as compute

ROWS_AT_ONCE = 1000


def table_digest(dataset: Any) -> str:
    parts: dict[str, Any] = defaultdict(hashlib.sha256)
    for table in dataset.with_format("arrow").iter(ROWS_AT_ONCE):
        for name in table.column_names:
            for path, content in _contents(name, table[name].combine_chunks()):
                parts[path].update(content)
    return hashlib.sha256(b"".join(parts[path].digest() for path in sorted(parts))).hexdigest()[:16]


def _contents(path: str, array: Any) -> Iterator[tuple[str, bytes]]:
    if isinstance(array, arrow.ExtensionArray):
        array = array.storage
    kind = array.type
    if arrow.types.is_struct(kind):
        for field, values in zip(kind, array.flatten()):
            if field.name == "path" and kind.get_field_index("bytes") >= 0:  # An image's folder may be a cache.
                values = compute.replace_substring_regex(values, r".*[/\\]", "")
            yield from _contents(f"{path}.{field.name}", values)
    elif isinstance(array, (arrow.ListArray, arrow.LargeListArray, arrow.FixedSizeListArray)):
        yield from _contents(f"{path}.lengths", compute.list_value_length(array))
        yield from _contents(f"{path}.items", array.flatten())
    elif arrow.types.is_integer(kind) or arrow.types.is_floating(kind) or arrow.types.is_boolean(kind):
        yield path, array.to_numpy(zero_copy_only=False).astype("float64").tobytes()
    else:
        for value in array.to_pylist():
            content = value if isinstance(value, bytes) else str(value).encode(errors="replace")
            yield path, b"%d:%b" % (len(content), content)
