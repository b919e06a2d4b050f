"""`ftlaunch.Run`: a run folder, and the commands on it as methods."""

import html
import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftlaunch.api.asking import RESIDENT
from ftlaunch.api.settings import OBJECTS
from ftlaunch.common.serialization import write_json
from ftlaunch.findings import refuse
from ftlaunch.prediction.tables.originals import numbered_name
from ftlaunch.python_objects import is_table, write_table
from ftlaunch.report.page import report_page
from ftlaunch.report.status import run_status
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder


@dataclass(frozen=True)
class Run:
    """A run folder. `Run("runs/mine")` opens an existing one."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", RunFolder.open(self.path).path)

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def model(self) -> Path:
        return RunFolder(self.path).model

    @property
    def status(self) -> str:
        """`running`, `stopped`, `dead`, `failed` or `finished`."""
        return run_status(RunFolder(self.path)).status

    @property
    def warnings(self) -> list[str]:
        """What speaks against a finished run's result."""
        return [each.message for each in run_status(RunFolder(self.path)).warnings]

    @property
    def events(self) -> list[Event]:
        return RunFolder(self.path).events()

    def generate(
        self,
        prompt: str | Iterable[Any],
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> Any:
        """Returns the answer to a prompt, or a list for a list. An entry may also be a list of messages."""
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        if prompts and all(isinstance(each, Mapping) and "role" in each for each in prompts):
            raise refuse("usage", "these are the messages of one conversation", "put them into a list: [messages]")
        options = {"temperature": temperature, "max-new-tokens": max_new_tokens, "seed": seed}
        with tempfile.TemporaryDirectory() as folder:
            files = {"prompts": _json_file(prompts, folder, "prompts"), "schema": _json_file(schema, folder, "schema")}
            flags = [f"--{name}={value}" for name, value in (options | files).items() if value is not None]
            answers = [each["tuned"] for each in RESIDENT.ask("generate", self.path, *flags)] if prompts else []
        return answers[0] if isinstance(prompt, str) else answers

    def evaluate(self, *overrides: str, data: Any = None) -> dict[str, Any]:
        """Returns what `ftlaunch eval --json` prints. `data` is a table or a file, in place of the held-out rows."""
        if is_table(data):
            data = write_table(data, self.path.parent / OBJECTS)
        rows = [] if data is None else [f"data.eval_path={data}"]
        return dict(RESIDENT.ask("eval", self.path, *overrides, *rows))

    def predict(self, data: Any, out: str | Path | None = None, *overrides: str, overwrite: bool = False) -> Any:
        """Answers each row of a table or a file.

        Without `out`, it returns a DataFrame of the rows, each with a `prediction`. With it, they are written to that
        file, which is returned. `overwrite` replaces a file of your own.
        """
        with tempfile.TemporaryDirectory() as folder:
            data = _as_rows(data, with_index=bool(out))
            file = write_table(data, Path(folder)) if is_table(data) else data
            if not isinstance(file, str | Path):
                raise refuse("usage", "there are no rows to predict", "give a DataFrame, a Dataset, rows or a file")
            flags = [f"--out={out or Path(folder) / 'answered.jsonl'}", *["--overwrite"] * overwrite]
            result = RESIDENT.ask("predict", self.path, file, *flags, *overrides)
            return Path(result["out"]) if out else _answered(data, Path(result["out"]), result["added"])

    def compare(self, *others: "Run | str | Path") -> dict[str, Any]:
        """Returns what `ftlaunch compare --json` prints."""
        return dict(
            RESIDENT.ask("compare", *(each.path if isinstance(each, Run) else each for each in (self, *others)))
        )

    def close(self) -> None:
        """Frees the model that the last call has loaded. The next call loads it again."""
        RESIDENT.close()

    def _repr_html_(self) -> str:
        """Shows the report in a notebook."""
        run = RunFolder(self.path)
        page = report_page(run, reloads=False)
        return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:40em;border:0"></iframe>'


def _as_rows(data: Any, with_index: bool) -> Any:
    """Turns a list or a Series of prompts into a table. `with_index` makes a DataFrame's named index a column."""
    if isinstance(data, list | tuple) and all(isinstance(each, str) for each in data):
        return [{"prompt": each} for each in data]
    if hasattr(data, "to_frame"):
        data = data.to_frame("prompt" if data.name is None else data.name)
    if with_index and hasattr(data, "reset_index"):
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        return data.reset_index(named) if named else data
    return data


def _json_file(value: Any, folder: str, name: str) -> Path | None:
    if value is None:
        return None
    write_json(Path(folder) / f"{name}.json", value)
    return Path(folder) / f"{name}.json"


def _answered(data: Any, file: Path, added: list[str]) -> Any:
    """Returns the rows with their answers. A DataFrame keeps its own index, columns and types."""
    import pandas

    with file.open(encoding="utf-8") as lines:
        answered = pandas.DataFrame(map(json.loads, lines))
    if not isinstance(data, pandas.DataFrame):
        return answered
    own = list(map(str, data.columns))
    renamed = data.rename(columns={name: numbered_name(name, own) for name in added if name in own})
    return renamed.assign(**{name: answered[name].to_numpy() for name in added})
