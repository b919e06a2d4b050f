"""`ftlaunch.train`. It runs the command itself, so the supervision is the same."""

import os
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftlaunch.api.asking import COMMAND, RESIDENT
from ftlaunch.api.runs import Run
from ftlaunch.api.settings import as_setting, flat_settings
from ftlaunch.commands import CONFIG_ENDINGS
from ftlaunch.common.serialization import from_json, read_json
from ftlaunch.common.system import INTERRUPT, detached
from ftlaunch.config.compose import config_to_yaml, load_config
from ftlaunch.config.overrides import Setting
from ftlaunch.config.schema import Config
from ftlaunch.findings import FINDINGS_VARIABLE, Exit, Finding, Refusal, refuse
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.run.folder import RunFolder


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
        given += flat_settings(each) if isinstance(each, Mapping) else [str(each)]
    folder = load_config([each for each in given if _key_of(each) == "run.dir"], config_name=file).run.dir
    words = [each if isinstance(each, str) else (each[0], as_setting(*each, folder)) for each in given]
    config = load_config(words, config_name=file)
    RESIDENT.close()  # Training needs its memory.
    return in_run_folder(config, lambda run: _launch(config, run.path))


def _key_of(setting: Setting) -> str:
    return setting.partition("=")[0] if isinstance(setting, str) else setting[0]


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
