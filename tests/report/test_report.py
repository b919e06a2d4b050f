import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

from ftlaunch.cli import main
from ftlaunch.report.charts import extremes, ticks
from ftlaunch.report.page import write_report
from ftlaunch.report.status import run_status
from ftlaunch.run.folder import RunFolder
from tests.driving import train

MARKUP = '</td></svg><script>alert("{{ 7 * 7 }}")</script><img src=x>'


@pytest.fixture(scope="module")
def real(tmp_path_factory, job):
    path = tmp_path_factory.mktemp("runs") / "real"
    return RunFolder(train(path, *job, "checkpoint.every_steps=4", "recovery.drill=cuda_fault@7"))


@pytest.fixture
def written(real, tmp_path):
    """A run with the real one's records and the given events, each a pair of time and fields."""

    def write(*events, name="run"):
        run = RunFolder(tmp_path / "runs" / name)
        run.path.mkdir(parents=True)
        for file in ("run.json", "plan.json", "config.yaml"):
            (run.path / file).write_bytes((real.path / file).read_bytes())
        run.events_file.write_text("".join(json.dumps({"time": time, **fields}) + "\n" for time, fields in events))
        return run

    return write


def attempt(from_step=0):
    return {"event": "attempt", "from_step": from_step}


def step(number, **fields):
    return {"event": "step", "step": number, "loss": 1 / number, "tokens": 100, "seconds": 2, "memory_gib": 1, **fields}


def failure(action="retry", **fields):
    return {"event": "failure", "cause": "crash", "action": action, "message": "killed by SIGKILL", **fields}


def end(status, at):
    return {"event": "end", "status": status, "step": at}


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed(write_report(run).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def test_status_and_report_of_a_real_run(real):
    status = run_status(real)
    assert (status.status, status.step, status.total_steps, status.seconds_left) == ("finished", 10, 10, None)
    assert status.restart_causes == ["cuda_fault"] and 0 < status.lost_seconds < status.seconds
    page = Page(real)
    assert page.tags.count("svg") == 6 and "Learning rate" in page.text and "Gradient norm" in page.text
    assert {("class", "checkpoint"), ("class", "failure"), ("class", "held-out")} <= set(page.attributes)
    for expected in ("unspecified launch failure", real.plan().reasons[0], "What is", "train.lr", "transformers 5"):
        assert expected in page.text


@pytest.mark.parametrize("command", ["status", "report"])
def test_neither_imports_torch(real, command):
    words = [sys.executable, "-X", "importtime", "-m", "ftlaunch", command, real.path]
    assert "torch" not in subprocess.run(words, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize("ending", ["stopped", "failed", "finished", None])
def test_states(written, ending):
    run = written((0, attempt()), (2, step(1)), *([(3, end(ending, 1))] if ending else []))
    assert run_status(run).status == (ending or "dead")
    with run.locked():
        assert (run_status(run).status, run_status(run).seconds_left) == ("running", 18)
        assert ("class", f"state {ending or 'running'}") in Page(run).attributes


def test_lost_time_counts_redone_steps_and_not_the_time_between_launches(written):
    crashed = [(0, attempt()), (2, step(1)), (4, step(2)), (5, failure()), (6, attempt(1)), (9, step(2)), (11, step(3))]
    stopped = [(12, end("stopped", 3)), (1000, attempt(3)), (1002, step(4))]
    killed = [(5000, attempt(3)), (5002, step(4)), (5004, step(5))]
    shrunk = [(5005, failure("shrink")), (5007, step(6))]
    status = run_status(written(*crashed, *stopped, *killed, *shrunk))
    assert status.restart_causes == ["crash", "interrupted"]
    assert (status.lost_seconds, status.seconds) == (5 + 2 + 1, 12 + 2 + 7)


@pytest.mark.parametrize("damage", ["{", "[]", '{"format": 1, "machine": 3, "reasons": 3, "findings": 3}'])
def test_damaged_runs_break_neither_table_nor_report(written, tmp_path, monkeypatch, capsys, damage):
    written((0, attempt()), (2, step(1)), name="good")
    bad = written((0, step(1, loss=float("nan"))), (1, step(2, seconds="x")), (2, {"event": "end"}), name="bad")
    for file in ("run.json", "plan.json", "config.yaml", "samples.json", "eval.json"):
        (bad.path / file).write_text(damage)
    monkeypatch.chdir(tmp_path)
    assert main(["status", "--json"]) == 0
    assert [each["status"] for each in json.loads(capsys.readouterr().out)] == ["damaged", "dead"]
    assert main(["status"]) == 0 and "1/10" in capsys.readouterr().out
    assert "run.json is damaged" in Page(bad).text
    assert main(["status", "runs/god"]) == 2 and "runs/good" in capsys.readouterr().err


def test_the_table_shows_a_held_out_reward_with_its_own_sign(written, tmp_path, monkeypatch, capsys):
    written((0, attempt()), (1, step(1, reward=0.5)), (2, {"event": "eval", "step": 1, "loss": -1.05}))
    monkeypatch.chdir(tmp_path)
    assert main(["status"]) == 0 and " 1.050" in capsys.readouterr().out


def test_a_run_that_failed_before_its_first_step(written):
    page = Page(written((0, attempt()), (1, failure("stop", step=0, fix="type this")), (2, end("failed", 0))))
    assert all(text in page.text for text in ("No step was completed", "type this", "ftlaunch resume"))


def test_users_text_stays_text_and_tokens_stay_out(written):
    token = "hf_" + "a" * 34
    told = [failure(cause=MARKUP, message=MARKUP + token, fix=MARKUP), {"event": "warning", "message": MARKUP}]
    run = written((0, attempt()), (1, step(1)), *((2, each) for each in told))
    run.samples_file.write_text(json.dumps([dict.fromkeys(("prompt", "original", "tuned"), MARKUP + "\ud800")]))
    run.config_file.write_text(json.dumps({"data": {"prompt": MARKUP}, "model": {"name": MARKUP}}))
    page = Page(run)
    assert page.text.count(MARKUP) >= 10 and token not in page.text
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & dict(page.attributes).keys()


def test_rewards_and_evaluation_are_shown_and_a_long_run_stays_small(written):
    run = written((0, attempt()), *((2 * n, step(n, reward=n % 7)) for n in range(1, 20_001)))
    sides = {"original": {"exact_match": 0.0}, "tuned": {"exact_match": 0.625, "loss": None}}
    (run.path / "eval.json").write_text(json.dumps(sides | {"intervals": {"tuned": {"exact_match": [0.5, 0.7]}}}))
    page = Page(run)
    assert page.tags.count("svg") == 6 and "62.5% 50.0% to 70.0%" in page.text
    assert (run.path / "report.html").stat().st_size < 100_000


def test_short_samples_are_marked_right_or_wrong(written):
    run = written((0, attempt()), (1, step(1)))
    samples = [("Billing ", "billing"), ("returns", "billing"), ("Another way", "One of many ways to say this")]
    run.samples_file.write_text(json.dumps([{"tuned": given, "reference": wanted} for given, wanted in samples]))
    text = Page(run).text
    assert "✓ Billing" in text and "✗ returns" in text and "✗ Another" not in text


def test_an_evaluations_text_stays_text(written):
    run = written((0, attempt()), (1, step(1)))
    entry = dict.fromkeys(("row", "prompt", "reference", "tuned", "label", "predicted"), MARKUP) | {"rows": 1}
    lists = {key: [entry] for key in ("classes", "confusions", "mistakes", "suspects")}
    run.eval_file.write_text(json.dumps({"original": {}, "tuned": {MARKUP: 1}, "data": MARKUP, **lists}))
    page = Page(run)
    assert page.text.count(MARKUP) >= 13 and not {"script", "img"} & set(page.tags)


def test_downsampling_keeps_a_spike():
    kept = extremes(np.array([(n, 9.0 if n == 54_321 else 1.0) for n in range(100_000)]))
    assert (54_321, 9.0) in kept and len(kept) <= 600


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-3, -3), (0.11, 5.3), (-1e-9, 1e-9), (1, 1e30)])
def test_an_axis_encloses_its_values(low, high):
    levels = ticks(low, high, 5)
    assert levels[0] <= low and high <= levels[-1] and 2 <= len(levels) <= 8
