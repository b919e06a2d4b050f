import os
from pathlib import Path

import pytest

from ftlaunch.findings import Finding, Refusal, note
from ftlaunch.hardware.trials import Probe, run_probes
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask

FUNCTIONS = """
import faulthandler, time
from pathlib import Path
from ftlaunch.findings import Finding, refuse

def describe(finding: Finding, path: Path):
    return finding, path.name

def refuses():
    raise refuse("data", "no rows", "add some")

def raises():
    raise RuntimeError("CUDA out of memory")

def segfaults():
    faulthandler._sigsegv()

def sleeps():
    time.sleep(1000)

def spins():
    while True:
        pass

def chatters():
    for _ in range(30):
        print("still here")
        time.sleep(0.1)
"""


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    (tmp_path / "functions.py").write_text(FUNCTIONS)
    (tmp_path / "stalls.py").write_text(f"import time\ntime.sleep(1000)\nopen({str(tmp_path / 'woke')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.parametrize("preload", [[], ["functions"]], ids=["afresh", "forked"])
def test_arguments_and_results_keep_their_types(preload):
    task = ChildTask[[Finding, Path], tuple[Finding, str]]("functions:describe", "describing", seconds=60)
    with Children(preload) as children:
        assert children.run(task(note("a", "é \udcff"), Path("b/c.txt"))) == (note("a", "é \udcff"), "c.txt")


@pytest.mark.parametrize(
    ("function", "limits", "code", "said"),
    [
        ("refuses", [60], "data", "no rows"),
        ("raises", [60], "out_of_memory", "trying failed: RuntimeError: CUDA out"),
        ("segfaults", [60], "crash", "SIGSEGV"),
        ("spins", [1], "hang", "did not finish in 1s"),
        ("sleeps", [60, 1], "hang", "made no progress"),
    ],
)
def test_every_other_end_is_a_refusal_that_names_it(function, limits, code, said):
    with Children(["functions"]) as children, pytest.raises(Refusal, match=said) as refusal:
        children.run(ChildTask[[], None](f"functions:{function}", "trying", *limits)())
    assert refusal.value.findings[0].code == code


def test_a_child_that_prints_is_not_idle():
    with Children(["functions"]) as children:
        children.run(ChildTask[[Finding, Path], object]("functions:describe", "starting", 60)(note("", ""), Path()))
        child = children.start(ChildTask[[], None]("functions:chatters", "chatting", 60, idle_seconds=1)())
        child.result()
        assert child.log.read_text().count("still here") == 30


def test_a_standby_whose_import_stalls_is_left_behind(tmp_path):
    probe = Probe(doing="", calls=[ChildTask[[], None]("stalls:anything", "probing", seconds=1)()])
    with Children(["stalls"]) as children:
        assert run_probes(children, [probe])[0].failure.cause == "hang"
    assert not (tmp_path / "woke").exists()
