"""`ftlaunch run` on loops that use no trainer."""

import sys

import pytest

from tests.driving import events, failures, ftlaunch, ftlaunch_json

RESUMING = """
import os, sys, time
done = int(open("saved").read()) if os.path.exists("saved") else 0
for step in range(done + 1, 61):
    print(sys.argv[1].format(step=step, loss=eval(sys.argv[2])))
    open("saving", "w").write(str(step))
    os.replace("saving", "saved")
    if step % 10 == 0 and step < 60 and os.getenv("FAULTS"):
        time.sleep(0.1)
        raise RuntimeError("CUDA error: unspecified launch failure")
"""
USUAL = "step {step}/60 loss {loss}"


@pytest.fixture
def loop(tmp_path):
    (tmp_path / "loop.py").write_text(RESUMING)

    def run(form, loss, *words, expect=0, **variables):
        words = ["run.dir=run", "recovery.restart_command=true", "recovery.max_restarts=1", *words]
        command = [sys.executable, "loop.py", form, loss]
        variables["FORKED_SCRIPTS"] = "1"
        return ftlaunch("run", *words, "--", *command, cwd=tmp_path, variables=variables, expect=expect)

    return run


@pytest.mark.parametrize(
    ("form", "words"), [(USUAL, []), ("T{step} L={loss}", [r"run.progress=T(?P<step>\d+) L=(?P<loss>\S+)"])]
)
@pytest.mark.release(but_first=1)
def test_a_loop_that_resumes_by_itself_finishes_through_five_cuda_faults(loop, tmp_path, form, words):
    done = loop(form, "60 / (step + 30)", *words, FAULTS="1")
    run = tmp_path / "run"
    assert failures(run) == [("cuda_fault", "retry")] * 5
    assert [each["step"] for each in events(run, "failure")] == [10, 20, 30, 40, 50]
    assert "CUDA_LAUNCH_BLOCKING" not in done.stderr
    assert [each["step"] for each in events(run, "step")] == list(range(1, 61))
    status = ftlaunch_json("status", run)
    assert (status["step"], status["loss"], status["warnings"]) == (60, 60 / 90, [])
    assert "Training loss" in (run / "report.html").read_text()


def test_without_steps_only_a_long_attempt_is_progress(loop, tmp_path):
    loop("working", "0", FAULTS="1", expect=1)
    assert failures(tmp_path / "run") == [("cuda_fault", "retry"), ("cuda_fault", "stop")]
    loop("working", "0", FAULTS="1", LONG_ATTEMPT_SECONDS="0.1")
    assert failures(tmp_path / "run")[2:] == [("cuda_fault", "retry")] * 3


@pytest.mark.parametrize("first", [7, 60])
@pytest.mark.release
def test_a_loop_that_prints_nan_fails_and_fails_again_from_its_own_checkpoint(loop, tmp_path, first):
    loss = f"'nan' if step >= {first} else 1"
    assert f"step {first}/60 loss nan" in loop(USUAL, loss, expect=1).stderr
    loop(USUAL, loss, expect=1)
    assert failures(tmp_path / "run") == [("nonfinite", "stop")] * 2
    loop(USUAL, loss, "run.checks=warn")


@pytest.mark.parametrize("form", [USUAL, "{{'loss': {loss}}}"])
def test_a_loss_that_runs_away_is_no_plain_finish(loop, tmp_path, form):
    assert "warning: the loss left its range" in loop(form, "1 if step < 30 else step").stdout
    assert [each["code"] for each in ftlaunch_json("status", tmp_path / "run")["warnings"]][:1] == ["diverged"]


@pytest.mark.parametrize("pattern", ["(", "step [0-9]+"])
def test_a_pattern_that_cannot_work_is_refused(loop, pattern):
    assert "(?P<step>" in loop(USUAL, "1", f"run.progress={pattern}", expect=2).stderr


@pytest.mark.parametrize("edited", ["all.sh", "main.py", "helper.py"])
@pytest.mark.release(but_first=1)
def test_an_edited_script_is_not_finished_already(tmp_path, edited):
    (tmp_path / "all.sh").write_text(f"{sys.executable} main.py\n")
    (tmp_path / "main.py").write_text("import helper\n")
    (tmp_path / "helper.py").write_text("print('trained')\n")
    words = ["run", "run.dir=run", "--", "sh", "all.sh"]
    ftlaunch(*words, cwd=tmp_path)
    assert "already" in ftlaunch(*words, cwd=tmp_path).stdout
    with (tmp_path / edited).open("a") as file:
        file.write("# more\n")
    assert f"{edited} changed" in ftlaunch(*words, cwd=tmp_path, expect=2).stderr
