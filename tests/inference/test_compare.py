import numpy as np
import pytest

from ftlaunch.evaluation.measures import Measure
from tests.driving import ftlaunch, ftlaunch_json, train


def test_the_best_the_settings_that_differ_and_a_real_difference(tickets, untaught, tmp_path):
    result = ftlaunch_json("compare", untaught, tickets, "-o", tmp_path / "page.html")
    worse, better = result["runs"]
    assert (result["best"], result["measure"], result["rows"]) == (str(tickets), "label_accuracy", 30)
    assert worse["settings"] == {"train.max_steps": 1, "train.lr": 1e-5}
    gap = worse["differences"]["label_accuracy"]
    assert gap["mean"] == pytest.approx(worse["scores"]["label_accuracy"] - 29 / 30)
    assert gap["is_real"] and gap["interval"][1] < 0 and better["differences"] == {}
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "really worse" in page and page.count('<polyline class="curve"') == 2 * 4 and "<script" not in page
    again = ftlaunch("compare", untaught, tickets, "--by=invalid_labels", "-o", tmp_path / "page.html")
    assert "scoring" not in again.stderr and f"{tickets}, by invalid_labels" in " ".join(again.stdout.split())


@pytest.mark.release
def test_a_sweep_ends_by_naming_its_best(job, on_cpu, tmp_path):
    printed = ftlaunch("--multirun", *job, "train.lr=1e-6,1e-2", "run.dir=sweep", cwd=tmp_path).stdout
    result = ftlaunch_json("compare", "sweep", "--by=loss", cwd=tmp_path)
    (best,) = (run for run in result["runs"] if run["run"] == result["best"])
    assert best["settings"] == {"train.lr": 1e-2} and f"best {best['run']}," in " ".join(printed.split())
    assert "may be chance" in printed or "it ties with" in printed  # Four rows prove nothing.
    assert (tmp_path / "sweep" / "comparison.html").exists()
    assert "needs two runs" in ftlaunch("compare", on_cpu, on_cpu, expect=2).stderr


@pytest.mark.release
def test_runs_are_scored_only_on_rows_that_none_trained_on(job, on_cpu, rows, tickets, tmp_path):
    other = train(tmp_path / "other", *job, "data.eval_size=8", "train.max_steps=1")
    result = ftlaunch_json("compare", on_cpu, other, cwd=tmp_path)
    assert result["rows"] == 4 and "held out different rows" in result["findings"][0]["message"]
    assert ftlaunch_json("compare", on_cpu, other, f"data.eval_path={rows}", cwd=tmp_path)["rows"] == 17
    assert "no rows in common" in ftlaunch("compare", on_cpu, tickets, expect=2).stderr


def test_chance_is_called_real_about_once_in_twenty_times():
    random = np.random.default_rng(0)
    pairs = ((random.random((2, 100)) < 0.7).astype(float).tolist() for _ in range(1000))
    assert 25 <= sum(Measure(one).difference(Measure(other)).is_real for one, other in pairs) <= 70


def test_pairing_finds_a_small_gain_that_the_runs_own_intervals_hide():
    losses = np.random.default_rng(0).exponential(size=100)
    one, other = Measure(losses.tolist()), Measure((losses * 0.97).tolist())
    assert other.interval()[1] > one.mean and other.difference(one).is_real
