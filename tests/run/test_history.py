import json
import shutil

import pytest

from ftlaunch.report.curves import Curves
from ftlaunch.report.page import write_report
from ftlaunch.report.status import run_status
from ftlaunch.report.summary import show_result
from ftlaunch.run import events as event_files
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History, history_of
from ftlaunch.run.outcome import describe_result
from tests.driving import ROOT


@pytest.fixture
def run(tmp_path):
    return RunFolder(shutil.copytree(ROOT / "tests" / "run" / "format_1" / "run", tmp_path / "run"))


def write(run, *events):
    run.events_file.write_text("".join(json.dumps({"time": time, **each}) + "\n" for time, each in enumerate(events)))


def attempt(from_step):
    return {"event": "attempt", "from_step": from_step}


def steps(first, last, loss=1.0):
    return [{"event": "step", "step": n, "loss": loss, "tokens": 9, "seconds": 1} for n in range(first, last + 1)]


def evaluation(step, loss):
    return {"event": "eval", "step": step, "loss": loss}


def remark(code, kind="warning", step=4):
    return {"event": kind, "code": code, "message": code, "step": step}


def test_an_attempt_voids_what_came_after_its_start(run):
    first = [attempt(0), evaluation(0, 5), *steps(1, 6, 9.0), evaluation(6, 9), remark("overfitting")]
    second = [
        attempt(2),
        *steps(3, 4),
        remark("loss_spike"),
        remark("worse_than_original", step=3),
        remark("not_learning"),
    ]
    write(run, *first, remark("diverged"), remark("lower_lr", "note"), *second)
    assert Curves(run)["loss"].tolist() == [[1, 9], [2, 9], [3, 1], [4, 1]]
    assert run_status(run).eval_loss == 5
    result = describe_result(run, history_of(run))
    assert (result.step, result.tuned) == (4, {})
    assert [each.code for each in result.warnings] == ["diverged", "lower_lr", "not_learning"]


def test_a_long_history_adds_up_the_same_without_most_steps_being_parsed(run):
    failure = {"event": "failure", "cause": "crash"}
    before = [attempt(0), *steps(1, 3000), evaluation(3000, 2), *steps(3001, 9000), failure]
    write(run, *before, attempt(8000), *steps(8001, 14_000), attempt(13_990), *steps(13_991, 20_000))
    whole, abridged = History(), history_of(run)
    for event in run.events():
        whole.add(event)
    assert len(abridged.steps) < len(whole.steps) / 3 and abridged.steps.keys() >= set(range(19_900, 20_001))
    abridged.steps = whole.steps
    assert abridged == whole and whole.lost_seconds > 1000
    assert len(Curves(run)["loss"]) == 20_000 and len(run.events("eval", "attempt")) == 4


def test_no_flipped_bit_in_the_history_breaks_a_reader(run):
    finished = [{"event": "note", "message": "kept", "best_step": 1}, {"event": "end", "status": "finished", "step": 2}]
    upload = {"event": "upload", "repo": "a/b", "step": 2}
    write(run, attempt(0), evaluation(0, 5), *steps(1, 2), evaluation(1, 4), *finished, upload)
    whole, needed = run.events_file.read_bytes(), event_files.NEEDED_NUMBERS
    for place in range(len(whole)):
        run.events_file.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        found = run.events()
        assert len(found) >= 6 and all(name in each for each in found for name in needed.get(each["event"], ()))
        assert run.finished_at() in (2, 3, None) and not run.is_finished() and len(Curves(run)["loss"]) <= 2
        assert history_of(run).highest_step <= 3
    shutil.copytree(ROOT / "tests" / "run" / "format_1" / "model", run.model)
    run.events_file.write_bytes(whole.replace(b'"loss"', b'"lorr"').replace(b'"message"', b'"lessage"'))
    show_result(run)
    assert "finished" in write_report(run).read_text()
