"""`ftlaunch.train(...)` for notebooks and scripts. It runs the command itself, so the supervision is the same."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftlaunch.common.serialization import from_json, read_json
from ftlaunch.common.system import INTERRUPT, detached
from ftlaunch.config.compose import config_to_yaml, load_config
from ftlaunch.config.keys import flatten
from ftlaunch.config.overrides import Setting
from ftlaunch.config.schema import Config
from ftlaunch.findings import FINDINGS_VARIABLE, Exit, Finding, Refusal, refuse
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.report.status import run_status
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder

COMMAND = [sys.executable, "-P", "-X", "utf8", "-m", "ftlaunch"]
"""UTF-8 on both ends of the pipes: Windows' own code page cannot hold every prompt."""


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

    def generate(self, prompt: str, *, max_new_tokens: int | None = None, temperature: float = 0.0) -> str:
        options = [f"--temperature={temperature}"]
        if max_new_tokens is not None:
            options.append(f"--max-new-tokens={max_new_tokens}")
        return str(_ask("generate", str(self.path), *options, text=prompt)["tuned"])

    def evaluate(self, *overrides: str) -> dict[str, Any]:
        """What `ftlaunch eval --json` prints."""
        return _ask("eval", str(self.path), *overrides)

    def predict(self, file: str | Path, out: str | Path, *overrides: str, overwrite: bool = False) -> Path:
        """Writes the rows of `file` to `out`, each with a `prediction`. `overwrite` replaces a file of your own."""
        flags = ["--overwrite"] if overwrite else []
        return Path(_ask("predict", str(self.path), str(file), f"--out={out}", *flags, *overrides)["out"])

    def compare(self, *others: "Run | str | Path") -> dict[str, Any]:
        """What `ftlaunch compare --json` prints."""
        return _ask("compare", *(str(each.path if isinstance(each, Run) else each) for each in (self, *others)))


class TrainingFailed(Exception):
    """Recovery could not save the run. The message has the cause, the evidence and the fix."""

    def __init__(self, run: Run) -> None:
        last = next(reversed(RunFolder(run.path).events("failure")), {})
        super().__init__(f"{last.get('cause')}: {last.get('message')}\nfix: {last.get('fix')}")
        self.run = run


def train(*overrides: str | Mapping[str, Any], **settings: Any) -> Run:
    """Trains, with settings as `"train.lr=1e-4"`, `{"train.lr": 1e-4}` and `train={"lr": 1e-4}` alike.

    Raises `Refusal` or `TrainingFailed`. An interrupt saves a checkpoint and returns the stopped run.
    """
    words: list[Setting] = []
    for each in (*overrides, settings):
        # Through JSON, paths become text and tuples lists.
        words += [each] if isinstance(each, str) else flatten(json.loads(json.dumps(dict(each), default=str))).items()
    config = load_config(words)
    return in_run_folder(config, lambda run: _launch(config, run.path))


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


def _ask(*words: str, text: str = "") -> dict[str, Any]:
    done = subprocess.run([*COMMAND, *words, "--json"], input=text, capture_output=True, encoding="utf-8")
    if done.returncode not in (Exit.DONE, Exit.REFUSED):
        raise RuntimeError(done.stderr)
    result: dict[str, Any] = json.loads(done.stdout)
    if done.returncode:
        raise Refusal(*(from_json(Finding, finding) for finding in result["findings"]))
    return result
