"""Drives the real command, and reads what it leaves behind."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from ftlaunch.common.system import CAN_FORK, kill_tree

FTLAUNCH = [sys.executable, "-m", "ftlaunch"]
PATIENCE = 900 if sys.platform == "win32" else 300  # Under Wine, each child imports for more than a minute.
ROOT = Path(__file__).parent.parent
OWN_CODE = Path(__file__).parent / "own_code.py"
PACED = f"trainer={OWN_CODE}:PacedRecipe"


def ftlaunch(*words, expect=0, launcher=FTLAUNCH, **options):
    """`variables` are added to the environment after the imports. `env` replaces it, in a new interpreter."""
    words = list(map(str, words))
    if CAN_FORK and launcher is FTLAUNCH and "env" not in options:
        from tests import warm

        done = warm.run(words, timeout=PATIENCE, **options)
    else:
        options["env"] = options.get("env", os.environ) | options.pop("variables", {})
        done = subprocess.run([*launcher, *words], capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr or launcher is not FTLAUNCH, done.stderr
    return done


def ftlaunch_json(*words, **options):
    return json.loads(ftlaunch(*words, "--json", **options).stdout)


def train(run, *words, **options):
    ftlaunch(*words, f"run.dir={run}", **options)
    return run


@contextmanager
def started(*words, launcher=FTLAUNCH, **options):
    """Like `ftlaunch`, without waiting. Any of `Popen`'s own options also gives a new interpreter."""
    words = list(map(str, words))
    if CAN_FORK and launcher is FTLAUNCH and options.keys() <= {"variables", "cwd"}:
        from tests import warm

        process = warm.Launch(words, merged=True, **options)
    else:
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        process = subprocess.Popen([*launcher, *words], **options)
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process.pid)


def by_hand(rank, port):
    """The variables that any launcher gives two nodes of one rank each."""
    values = {
        "RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    return os.environ | {name: str(value) for name, value in values.items()}


def finish(process, expect=0):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == expect, output
    return output


def events(run, kind=None):
    file = Path(run) / "events.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [event for event in map(json.loads, lines) if kind in (None, event["event"])]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def wait_for(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert process is None or process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return value


def wait_for_step(run, step, process=None):
    """Returns the pids of the workers that made it."""
    wait_for(lambda: any(event["step"] >= step for event in events(run, "step")), process)
    return events(run, "attempt")[-1]["pids"]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def failures(run):
    return [(event["cause"], event["action"]) for event in events(run, "failure")]


def losses(run, field="loss"):
    return [value for _, value in sorted({event["step"]: event[field] for event in events(run, "step")}.items())]


def weights(run):
    found = {
        name: value for file in (Path(run) / "model").glob("*.safetensors") for name, value in load_file(file).items()
    }
    assert found
    return found


def assert_same_weights(run, other):
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=0)


def assert_same_to_rounding(run, other):
    assert losses(run) == pytest.approx(losses(other), abs=5e-5)
    torch.testing.assert_close(weights(run), weights(other), rtol=0, atol=5e-4)
