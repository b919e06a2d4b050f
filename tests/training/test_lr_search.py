"""`train.lr=auto`."""

import json
import math
import os
import signal

import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.planning.lr_search import MOST_TRIALS, Search, Trial, choose_rate, next_rate
from tests.driving import (
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    ftlaunch_json,
    started,
    train,
    wait_for,
)


def searched(loss_of):
    config = load_config(["train.lr=auto"])
    search = Search(steps=10)
    while rate := next_rate(config, search):
        search.trials.append(Trial(rate, loss_of(rate)))
    return search


@pytest.mark.parametrize("best", [2e-4, 7e-4, 1e-3, 4e-3])
def test_the_search_finds_the_bottom_of_a_parabola_and_lowers_it_for_a_longer_run(best):
    search = searched(lambda rate: 1 + math.log(rate / best) ** 2)
    assert len(search.trials) <= MOST_TRIALS
    assert choose_rate(search, total_steps=10) == pytest.approx(best, rel=0.05)
    assert best / 3 < choose_rate(search, total_steps=70) < best * 0.9


def test_no_rate_is_tried_that_would_be_warned_of_if_it_were_typed():
    assert max(trial.lr for trial in searched(lambda rate: 1 / rate).trials) == pytest.approx(9e-3)


def test_no_rate_is_chosen_above_the_best_one_where_the_next_diverged():
    search = searched(lambda rate: None if rate > 2e-4 else -math.log(rate))
    assert choose_rate(search, total_steps=10) == pytest.approx(1e-3 / 9, rel=0.05)


@pytest.fixture(scope="module")
def auto_job(job):
    return [*job, "train.lr=auto", "train.batch_size=2"]


@pytest.fixture(scope="module")
def found(auto_job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("auto") / "run", *auto_job)


def search_of(run):
    return json.loads((run / "lr_search.json").read_text())


def test_the_run_is_the_one_that_the_chosen_rate_gives(found, auto_job, tmp_path):
    search = search_of(found)
    assert len({trial["step_losses"][0] for trial in search["trials"]}) == 1  # The same weights, on the same rows
    assert len(search["trials"]) >= 3
    assert_same_weights(found, train(tmp_path / "run", *auto_job, f"train.lr={search['chosen']}"))
    assert events(found, "note")[-1]["lr"] == search["chosen"]
    assert ftlaunch_json("status", found)["restarts"] == 0
    assert f"the run takes {search['chosen']:g}" in (found / "report.html").read_text()
    assert str(search["chosen"]) in (found / "model/README.md").read_text()


@pytest.mark.release
def test_the_search_survives_the_death_of_a_worker_and_of_the_supervisor(found, auto_job, tmp_path):
    run = tmp_path / "run"
    with started(*auto_job, f"run.dir={run}") as process:
        os.kill(wait_for(lambda: events(run, "attempt")[1:], process)[-1]["pids"][0], signal.SIGKILL)
        wait_for(lambda: failures(run) and len(events(run, "attempt")) > 3, process)
        process.kill()
        finish(process, expect=-signal.SIGKILL)
    ftlaunch("resume", run)
    assert search_of(run) == search_of(found)
    assert_same_weights(run, found)


@pytest.mark.release
@pytest.mark.parametrize(
    "words", [["hardware.processes=2"], ["recipe=sft_full", "strategy=fsdp", "hardware.processes=2"]]
)
def test_several_processes_search_as_one_does(auto_job, words, tmp_path):
    one = search_of(train(tmp_path / "one", *auto_job, *words[:-2]))
    several = search_of(train(tmp_path / "several", *auto_job, *words))
    assert several["chosen"] == pytest.approx(one["chosen"], rel=0.1)


@pytest.mark.release
def test_the_plan_counts_the_search_and_refuses_it_for_rl(job, auto_job):
    fixed, auto = (ftlaunch_json("plan", *auto_job, f"train.lr={lr}", "train.max_steps=5000") for lr in (1e-3, "auto"))
    assert auto["time"]["estimate_seconds"] > fixed["time"]["estimate_seconds"]
    words = ["recipe=grpo", "grpo.rewards=[length]", "train.batch_size=8"]
    assert "--multirun" in ftlaunch("plan", *auto_job, *words, expect=2).stderr
