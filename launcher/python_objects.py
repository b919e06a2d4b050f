"""Writes the tables and functions of a Python session as files, which any process of a run can read at any time."""

import base64
import inspect
import json
import linecache
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle

from ftlaunch.common.files import atomic_write, digest_of
from ftlaunch.findings import refuse

CODE = '''"""{name}, as it was in a Python session. `ftlaunch.train` has written this file."""

import base64
import linecache
import pickle
import sys

sys.path.extend(folder for folder in {path!r} if folder not in sys.path)
linecache.cache.update({sources!r})  # for tracebacks
{name} = pickle.loads(base64.b64decode({pickled!r}))
'''


def is_table(value: Any) -> bool:
    """Whether this is a DataFrame, a `datasets.Dataset`, or a list of rows."""
    is_rows = isinstance(value, list | tuple) and bool(value) and all(isinstance(row, Mapping) for row in value)
    return is_rows or hasattr(value, "to_parquet")


def write_table(table: Any, folder: Path) -> Path:
    """Writes a table under a name that stands for its content, and returns the file."""
    if hasattr(table, "features"):
        staging = folder / ".rows.parquet"
        folder.mkdir(parents=True, exist_ok=True)
        table.to_parquet(staging)
        return staging.replace(folder / f"rows-{digest_of(staging.read_bytes().hex())[:12]}.parquet")
    try:
        text = "".join(json.dumps(row, default=_as_json) + "\n" for row in _rows(table))
    except TypeError as problem:
        raise refuse(
            "data_format", f"the table has a value that is no text or number: {problem}", "convert it"
        ) from None
    file = folder / f"rows-{digest_of(text)[:12]}.jsonl"
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        atomic_write(file, text)
    return file


def _rows(table: Any) -> list[dict[str, Any]]:
    if not hasattr(table, "convert_dtypes"):
        return list(map(dict, table.to_dicts() if hasattr(table, "to_dicts") else table))
    if table.columns.has_duplicates:
        name = table.columns[table.columns.duplicated()][0]
        raise refuse("data_columns", f"the table has two columns named {name!r}", "rename or drop one")
    narrow = [name for name in table.columns if str(table[name].dtype) in ("float16", "float32")]
    table = table.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))  # So that 0.7 stays 0.7.
    # pandas turns whole numbers into floats where one is missing, and 3.0 is not the label 3.
    has_gaps = [name for name in table.columns if table[name].dtype.kind == "f" and table[name].hasnans]
    cells = table.astype({name: table[name].convert_dtypes().dtype for name in has_gaps}).astype(object)
    return list(cells.where(table.notna(), None).rename(columns=str).to_dict("records"))


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, Path):
        return str(value.absolute())
    raise TypeError(type(value).__name__)


def source_of(code: Any) -> str:
    """Returns what tells a function or a class from another one of its name, as far as Python knows it."""
    texts = []
    for function in _functions_of(code):
        with suppress(OSError, TypeError):
            texts.append(inspect.getsource(function))
    return "".join(texts)


def write_code(code: Any, file: Path) -> str:
    """Writes a function, a class or a dictionary of classes with all that it uses, and returns its reference."""
    try:
        pickled = cloudpickle.dumps(code)
    except Exception as problem:  # Each class raises what it likes.
        message = f"{file.stem} uses something that cannot be sent to another process: {problem}"
        raise refuse("config", message, "create clients, files and locks inside the function") from None
    cells = {each.__code__.co_filename for each in _functions_of(code)}
    sources = {name: (0, None, linecache.getlines(name), name) for name in sorted(cells) if not Path(name).is_file()}
    path = [str(Path(folder).absolute()) for folder in sys.path]
    file.parent.mkdir(parents=True, exist_ok=True)
    atomic_write(file, CODE.format(name=file.stem, path=path, sources=sources, pickled=base64.b64encode(pickled)))
    file.chmod(0o600)  # The code may use a key.
    return f"{file}:{file.stem}"


def name_of(code: Any) -> str:
    named = getattr(code, "func", code)  # A partial has no name of its own.
    name = getattr(named, "__name__", "environments" if isinstance(code, dict) else type(named).__name__)
    return name if name.isidentifier() else "reward"


def _functions_of(code: Any) -> list[Any]:
    if isinstance(code, dict):
        return [function for each in code.values() for function in _functions_of(each)]
    code = getattr(code, "func", code)
    if inspect.isfunction(code):
        return [code]
    kind = code if inspect.isclass(code) else type(code)
    return [function for _, function in inspect.getmembers(kind, inspect.isfunction)]
