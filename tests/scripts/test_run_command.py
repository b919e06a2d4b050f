"""`ftlaunch run`, with real commands."""

import os
import shlex
import signal
import sys

import psutil
import pytest

from tests.driving import (
    ROOT,
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    ftlaunch_json,
    is_gone,
    started,
    wait_for,
    wait_for_step,
)
from tests.scripts.train import build

CUDA_FAULT = "raise RuntimeError('CUDA error: unspecified launch failure')"
FAILS_ONCE = f"import os\nif not os.path.exists('tried'): open('tried', 'w'); {CUDA_FAULT}"
LEAVES_A_DAEMON = """
import os, sys, time
if not os.fork():
    os.setsid()
    if pid := os.fork():
        print("daemon", pid)
        os._exit(0)
    time.sleep(1000)
os.wait()
time.sleep(float(sys.argv[1]))
"""


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def python(run, code, *words):
    return ["run", f"run.dir={run}", *words, "--", sys.executable, "-c", code]


def output_of(run):
    return "".join(log.read_text() for log in sorted(run.glob("logs/*.log")))


def test_output_is_shown_and_kept_and_the_folder_is_understood(run, tmp_path):
    words = [*python(run, "import os, sys; print(sys.argv[1:], os.environ['MY_TOKEN'])"), "a b", "--json", "x=${y}"]
    done = ftlaunch(*words, variables={"MY_TOKEN": "very-secret"})
    assert "['a b', '--json', 'x=${y}'] ***" in done.stdout
    assert output_of(run) == "['a b', '--json', 'x=${y}'] ***\n"
    assert ftlaunch_json("status", run)["status"] == "finished"
    assert "sys.argv" in (run / "report.html").read_text()
    assert "already" in ftlaunch("resume", run).stdout
    assert "holds no model" in ftlaunch("generate", run, "Hi", expect=2).stderr
    assert "a command of your own" in ftlaunch(f"run.dir={run}", expect=2).stderr


def test_the_cpu_is_used_when_asked_for_whatever_gpus_the_shell_names(run):
    words = python(run, "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])", "hardware.device=cpu")
    ftlaunch(*words, variables={"CUDA_VISIBLE_DEVICES": "0"})
    assert output_of(run) == "-1\n"


def test_a_command_that_cannot_resume_is_restarted_only_when_asked_to(run, tmp_path):
    done = ftlaunch(*python(run, FAILS_ONCE), cwd=tmp_path, expect=1)
    assert failures(run) == [("cuda_fault", "stop")]
    assert "a restart might lose" in done.stderr and "recovery.restart_command=true" in done.stderr
    (tmp_path / "tried").unlink()
    assert "it starts over" in ftlaunch("resume", run, "recovery.restart_command=true").stdout
    assert failures(run)[1:] == [("cuda_fault", "retry")]


@pytest.mark.parametrize(
    ("code", "cause", "evidence"),
    [
        ("import os; os.kill(os.getpid(), 9)", "crash", "SIGKILL"),
        ("raise SystemExit('no such file')", "unknown", "exit status 1, after: no such file"),
        ("import time; print('begun'); time.sleep(1000)", "hang", "no output for"),
    ],
)
@pytest.mark.release(but_first=1)
def test_a_death_without_a_traceback_is_named(run, code, cause, evidence):
    assert evidence in ftlaunch(*python(run, code, "recovery.hang_seconds=1"), expect=1).stderr
    assert failures(run) == [(cause, "stop")]


def test_a_missing_package_gets_its_own_fix(run):
    assert "install that package" in ftlaunch(*python(run, "import nothing_of_the_kind"), expect=1).stderr


def test_a_stop_signal_is_passed_on(run):
    code = "import signal, time; signal.signal(15, lambda *_: print('saved') or exit()); print('up'); time.sleep(99)"
    with started(*python(run, code)) as process:
        wait_for(lambda: "up" in output_of(run), process)
        process.send_signal(signal.SIGTERM)
        assert "saved\n" in finish(process, expect=75)


@pytest.mark.parametrize("seconds", [0, 1000], ids=["at its end", "when the supervisor is killed"])
def test_no_process_is_left_behind(run, seconds):
    with started(*python(run, LEAVES_A_DAEMON), seconds) as process:
        daemon = int(wait_for(lambda: output_of(run).endswith("\n") and output_of(run)).split()[1])
        process.kill() if seconds else finish(process)
        wait_for(lambda: is_gone(daemon))


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        ([], "after --"),
        (["python", "train.py", "--lr", "1"], "ftlaunch run -- python train.py --lr 1"),
        (["--", "train.py"], "python train.py"),
        (["train.lr=1", "--", "true"], "train.lr does nothing"),
    ],
)
def test_mistakes_in_the_command_line(tmp_path, words, fix):
    assert fix in ftlaunch("run", *words, cwd=tmp_path, expect=2).stderr
    assert list(tmp_path.iterdir()) == []


def test_it_can_be_submitted(run):
    script = ftlaunch("submit", "--dry-run", "slurm.gpus=2", f"run.dir={run}", "--", "echo", "$HOME; x").stdout
    line = script.replace("\\\n", "").partition("-m ftlaunch")[2].splitlines()[0]
    assert shlex.split(line) == ["run", f"run.dir={run}", "--", "echo", "$HOME; x"]


@pytest.mark.release
def test_an_unedited_script_survives_a_kill_and_a_damaged_checkpoint_and_then_a_stop(tiny, run, tmp_path):
    calm = build(tiny(), tmp_path / "calm")
    calm.train()
    calm.save_model(tmp_path / "calm" / "model")
    script = [sys.executable, ROOT / "tests" / "scripts" / "train.py", tiny(), tmp_path / "out"]
    words = ["run", f"run.dir={run}", "checkpoint.every_steps=3", "hardware.device=cpu", "--", *script]
    with started(*words, variables={"PACE": "0.15"}) as process:
        (keeper,) = wait_for_step(run, 7, process)
        (worker,) = psutil.Process(keeper).children()
        worker.suspend()
        os.truncate(run / "checkpoints" / "step-000006" / "optimizer.pt", 100)
        worker.kill()
        wait_for_step(run, 10, process)
        process.send_signal(signal.SIGTERM)
        assert "step 6 is damaged" in finish(process, expect=75)
    status = ftlaunch_json("status", run)
    assert (status["status"], status["total_steps"], status["saved_step"]) == ("stopped", 14, status["step"])
    assert not (tmp_path / "out" / "model").exists()
    ftlaunch("resume", run)
    assert failures(run) == [("crash", "retry")]
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 3, status["step"]]
    assert_same_weights(tmp_path / "out", tmp_path / "calm")
