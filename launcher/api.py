"""`ftlaunch.train(...)` for notebooks and scripts. It runs the command itself, so the supervision is the same."""

import atexit
import html
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ftlaunch.commands import CONFIG_ENDINGS
from ftlaunch.common.files import digest_of
from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.common.system import INTERRUPT, detached
from ftlaunch.config.compose import config_to_yaml, load_config
from ftlaunch.config.overrides import Setting
from ftlaunch.config.schema import Config
from ftlaunch.findings import FINDINGS_VARIABLE, Exit, Finding, Refusal, refuse
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.prediction.tables.originals import numbered_name
from ftlaunch.python_objects import is_table, name_of, source_of, write_code, write_table
from ftlaunch.report.page import report_page
from ftlaunch.report.status import run_status
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RUNS, RunFolder

COMMAND = [sys.executable, "-P", "-X", "utf8", "-m", "ftlaunch"]
"""UTF-8 on both ends of the pipes: Windows' own code page cannot hold every prompt."""
OBJECTS = ".objects"
"""The folder beside the runs that holds the tables and the code of Python sessions."""


@dataclass(frozen=True)
class Run:
    """A run folder. `Run("runs/mine")` opens an existing one."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", RunFolder.open(self.path).path)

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
            answers = [each["tuned"] for each in _RESIDENT.ask("generate", self.path, *flags)] if prompts else []
        return answers[0] if isinstance(prompt, str) else answers

    def evaluate(self, *overrides: str, data: Any = None) -> dict[str, Any]:
        """Returns what `ftlaunch eval --json` prints. `data` is a table or a file, in place of the held-out rows."""
        if is_table(data):
            data = write_table(data, self.path.parent / OBJECTS)
        rows = [] if data is None else [f"data.eval_path={data}"]
        return dict(_RESIDENT.ask("eval", self.path, *overrides, *rows))

    def predict(self, data: Any, out: str | Path | None = None, *overrides: str, overwrite: bool = False) -> Any:
        """Answers each row of a table or a file.

        Without `out`, it returns a DataFrame of the rows, each with a `prediction`. With it, they are written to that
        file, which is returned. `overwrite` replaces a file of your own.
        """
        with tempfile.TemporaryDirectory() as folder:
            file = write_table(data, Path(folder)) if is_table(data) else data
            if not isinstance(file, str | Path):
                raise refuse("usage", "there are no rows to predict", "give a DataFrame, a Dataset, rows or a file")
            flags = [f"--out={out or Path(folder) / 'answered.jsonl'}", *["--overwrite"] * overwrite]
            result = _RESIDENT.ask("predict", self.path, file, *flags, *overrides)
            return Path(result["out"]) if out else _answered(data, Path(result["out"]), result["added"])

    def compare(self, *others: "Run | str | Path") -> dict[str, Any]:
        """Returns what `ftlaunch compare --json` prints."""
        return dict(
            _RESIDENT.ask("compare", *(each.path if isinstance(each, Run) else each for each in (self, *others)))
        )

    def close(self) -> None:
        """Frees the model that the last call has loaded. The next call loads it again."""
        _RESIDENT.close()

    def _repr_html_(self) -> str:
        """Shows the report in a notebook."""
        run = RunFolder(self.path)
        page = report_page(run, reloads=False)
        return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:40em;border:0"></iframe>'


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


class TrainingFailed(Exception):
    """Recovery could not save the run. The message has the cause, the evidence and the fix."""

    def __init__(self, run: Run) -> None:
        last = next(reversed(RunFolder(run.path).events("failure")), {})
        super().__init__(f"{last.get('cause')}: {last.get('message')}\nfix: {last.get('fix')}")
        self.run = run


def train(*overrides: str | Path | Mapping[str, Any], **settings: Any) -> Run:
    """Trains, with settings as `"train.lr=1e-4"`, `{"train.lr": 1e-4}` and `train={"lr": 1e-4}` alike.

    A YAML file of settings may come first. A path may be a DataFrame, a Dataset or a list of rows, and rewards, tools
    and environments may be functions and classes. Raises `Refusal` or `TrainingFailed`. An interrupt saves a
    checkpoint and returns the stopped run.
    """
    file = None
    if overrides and str(overrides[0]).endswith(CONFIG_ENDINGS) and "=" not in str(overrides[0]):
        file = str(Path(str(overrides[0])).expanduser().absolute())
    given: list[Setting] = []
    for each in (*overrides[bool(file) :], settings):
        given += _flat(each) if isinstance(each, Mapping) else [str(each)]
    folder = load_config([each for each in given if _key_of(each) == "run.dir"], config_name=file).run.dir
    words = [each if isinstance(each, str) else (each[0], _as_setting(*each, folder)) for each in given]
    config = load_config(words, config_name=file)
    _RESIDENT.close()  # Training needs its memory.
    return in_run_folder(config, lambda run: _launch(config, run.path))


def _key_of(setting: Setting) -> str:
    return setting.partition("=")[0] if isinstance(setting, str) else setting[0]


def _flat(tree: Mapping[str, Any], prefix: str = "") -> list[Setting]:
    """Returns a setting for each leaf. A dictionary of environments is one."""
    settings: list[Setting] = []
    for name, value in tree.items():
        key = prefix + name
        is_group = isinstance(value, Mapping) and value and key != "grpo.environment"
        settings += _flat(value, f"{key}.") if is_group else [(key, str(value) if isinstance(value, Path) else value)]
    return settings


def _as_setting(key: str, value: Any, run_folder: str | None) -> Any:
    """Returns a value as JSON has it. Tables and code are written as files beside the run, and named."""
    objects = (Path(run_folder).expanduser().parent if run_folder else RUNS).absolute() / OBJECTS
    taken: set[str] = set()

    def write(code: Any) -> str:
        # With a run.dir, the file stays the same, so that code can be mended and the run continued.
        folder = Path(run_folder).name if run_folder else digest_of(source_of(code))[:12]
        name = next(
            each for number in count(1) if (each := f"{name_of(code)}{number if number > 1 else ''}") not in taken
        )
        taken.add(name)
        if run_folder and RunFolder(Path(run_folder)).exists() and RunFolder(Path(run_folder)).is_in_use():
            raise refuse(
                "run_in_use", f"{run_folder} is in use by another run", "wait for it, or choose another run.dir"
            )
        return write_code(code, objects / folder / key / f"{name}.py")

    def visit(name: str, each: Any) -> Any:
        if name.endswith("path") and is_table(each):
            return str(write_table(each, objects))
        if callable(each) or (name == "grpo.environment" and isinstance(each, dict)):
            return write(each)
        if isinstance(each, Mapping):
            return {inner: visit(inner, part) for inner, part in each.items()}
        if isinstance(each, list | tuple):
            return [visit("", part) for part in each]
        if isinstance(each, Run | Path):
            return str(each.path if isinstance(each, Run) else each)
        if isinstance(each, str | int | float | None):
            return each
        if hasattr(each, "item") and not hasattr(each, "__len__"):  # One of numpy's numbers
            return each.item()
        raise refuse("config", f"{key} cannot be a {type(each).__name__}", "give text, a number, or a table as a path")

    return visit(key, value)


def _launch(config: Config, path: Path) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        text = config_to_yaml(replace(config, run=replace(config.run, dir=str(path))))
        (Path(folder) / "config.yaml").write_text(text, encoding="utf-8")
        findings = Path(folder) / "findings.json"
        status = _relay([*COMMAND, "--config-dir", folder], {FINDINGS_VARIABLE: str(findings)})
        if findings.exists():
            raise Refusal(*from_json(list[Finding], read_json(findings)))
    if status == Exit.REFUSED or not RunFolder(path).exists():
        raise refuse("refused", f"the launch ended with status {status} before training", "see its output")
    if status not in (Exit.DONE, Exit.STOPPED):
        raise TrainingFailed(Run(path))
    return Run(path)


def _relay(command: list[str], variables: dict[str, str]) -> int:
    """Runs the command, and prints its output through `sys.stdout`, which is all that a notebook shows."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | variables, **detached()}
    with subprocess.Popen(command, encoding="utf-8", errors="replace", **options) as process:
        while True:
            try:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
                return process.wait()
            except KeyboardInterrupt:
                process.send_signal(INTERRUPT)


class _Resident:
    """Runs commands in one process that stays, so that a model is loaded once for many calls."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def ask(self, *words: object) -> Any:
        """Returns the command's JSON, or raises its `Refusal`."""
        request = json.dumps({"words": list(map(str, words)), "folder": str(Path.cwd())})
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start()
            assert self._process and self._process.stdin and self._process.stdout
            try:
                print(request, file=self._process.stdin, flush=True)
                line = self._process.stdout.readline()
            except BaseException:  # After an interrupt, its answer would be taken for the next call's.
                self.close()
                raise
        if not line:
            status = self._process.wait()
            raise RuntimeError(f"the model's process ended with status {status}; its last words are above")
        answer = json.loads(line)
        if "result" not in answer:
            raise Refusal(*(from_json(Finding, finding) for finding in answer["findings"]))
        return answer["result"]

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None

    def _start(self) -> None:
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*COMMAND[:-1], "ftlaunch.resident"]
        self._process = subprocess.Popen(command, encoding="utf-8", errors="replace", **streams, **detached())
        threading.Thread(target=_show, args=[self._process.stderr], daemon=True).start()


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", file=sys.stderr)


_RESIDENT = _Resident()
