"""For Windows itself, or for Wine under `make test-windows`. Every child starts afresh there, so launches are slow."""

import subprocess
import sys
import threading

import psutil
import pytest

from ftlaunch.common.files import atomic_write
from tests.driving import (
    PACED,
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    ftlaunch_json,
    is_gone,
    started,
    train,
    wait_for_step,
)

pytestmark = pytest.mark.windows
PRESS_CTRL_C = """
import ctypes, sys
windows = ctypes.windll.kernel32
windows.FreeConsole()
assert windows.AttachConsole(int(sys.argv[1]))
windows.SetConsoleCtrlHandler(None, True)
assert windows.GenerateConsoleCtrlEvent(0, 0)
"""


@pytest.fixture(scope="module")
def words(job):
    return [*job, PACED, "train.max_steps=40", "checkpoint.every_steps=3"]


@pytest.fixture(scope="module")
def calm(words, tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm") / "run", *words)


def test_the_main_job_learns_and_then_answers(calm):
    before, after = events(calm, "eval")
    assert after["loss"] < before["loss"]
    assert (calm / "report.html").exists()
    answers = ftlaunch_json("generate", calm, "What is 3 plus 3?", "--compare", "--max-new-tokens=6")
    assert answers["original"] != answers["tuned"]


def test_a_killed_worker_and_then_a_stop_change_no_bit(words, calm, tmp_path):
    run = tmp_path / "run"
    with started(*words, f"run.dir={run}", creationflags=subprocess.CREATE_NEW_CONSOLE) as process:
        psutil.Process(wait_for_step(run, 4, process)[0]).kill()
        (worker,) = wait_for_step(run, 10, process)
        subprocess.run([sys.executable, "-c", PRESS_CTRL_C, str(process.pid)], check=True)
        finish(process, expect=75)
    assert failures(run) == [("crash", "retry")]
    assert is_gone(worker)
    ftlaunch("resume", run)
    assert [event["from_step"] > 0 for event in events(run, "attempt")] == [False, True, True]
    assert_same_weights(run, calm)


def test_a_file_that_someone_is_reading_is_replaced_once_it_is_closed(tmp_path):
    file = tmp_path / "plan.json"
    file.write_text("old")
    threading.Timer(0.5, file.open().close).start()
    atomic_write(file, "new")
    assert file.read_text() == "new"
