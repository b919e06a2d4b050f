"""`ftlaunch run` never changes what a script ends with: each runs alone, under `run`, and under `run` with kills."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from tests import warm
from tests.driving import events, failures, ftlaunch, ftlaunch_json
from tests.scripts import forked

MATRIX = [sys.executable, str(Path(__file__).with_name("matrix.py"))]
FORKED = {"FORKED_SCRIPTS": "1"}
EVERY = 2
KILLS = {
    "best_model": "3 7",
    "early_stopping": "6",
    "own_saving_and_resuming": "8",
    "state_in_callbacks_collators_and_modules": "5 10",
    "twice_on_one_trainer": "5 9",
    "seeds_with_those_done_passed_over": "5 8",
    "random_masks_and_grouped_lengths": "3 8",
    "grouped_lengths_in_workers": "7 12",
    "model_init": "4",
    "adapter_in_bf16_and_trained_norms": "4",
    "experts": "4",
    "sft": "5",
    "dpo": "5",
    "grpo": "8",
    "lightning": "5 8 15",
}
"""After how many of the command's updates its process is killed."""


def results(folder):
    """A restart reports again what an earlier attempt had reported, and must report the same."""
    return sorted(set((folder / "results.txt").read_text().splitlines()))


def updates(folder):
    return (folder / "updates.txt").stat().st_size


def alone(folder, command):
    folder.mkdir()
    script = warm._forks().start(forked.ALONE(list(map(str, command)), folder, dict(os.environ)))
    assert script.result() == 0, script.log.read_text()
    return folder


def supervised(folder, command, *words, kills="", expect=0):
    folder.mkdir(exist_ok=True)
    words = ["run", "run.dir=run", f"checkpoint.every_steps={EVERY}", "hardware.device=cpu", *words, "--", *command]
    return ftlaunch(*words, cwd=folder, variables=FORKED | {"KILL_AT": kills}, expect=expect)


def assert_same_in_all_three_ways(tmp_path, command, kills):
    truth = alone(tmp_path / "alone", command)
    supervised(tmp_path / "calm", command)
    assert results(tmp_path / "calm") == results(truth)
    assert updates(tmp_path / "calm") == updates(truth)
    supervised(tmp_path / "killed", command, kills=kills)
    assert results(tmp_path / "killed") == results(truth)
    run = tmp_path / "killed" / "run"
    assert failures(run) == [("crash", "retry")] * len(kills.split())
    assert updates(tmp_path / "killed") <= updates(truth) + EVERY * len(kills.split())
    assert events(run, "warning") == []
    assert ftlaunch_json("status", run)["step"] == updates(truth)


@pytest.mark.parametrize("case", KILLS)
@pytest.mark.release(but_first=3)
def test_a_script_ends_as_it_does_alone(tiny, tmp_path, case):
    if case == "lightning":
        pytest.importorskip("lightning")
    model = tiny("mixtral") if case == "experts" else tiny()
    assert_same_in_all_three_ways(tmp_path, [*MATRIX, case, model], KILLS[case])


@pytest.mark.release
def test_processes_in_turn_each_have_their_own_training_though_the_shell_hides_a_death(tiny, tmp_path):
    command = [*MATRIX, "stage", tiny(), "one", ";", *MATRIX, "stage", "one", "two", ";"]
    assert_same_in_all_three_ways(tmp_path, [*command, *MATRIX, "stage", tiny(), "three"], "7 12")


def test_a_restart_never_saves_other_weights_over_a_finished_trainings(tiny, tmp_path):
    done = supervised(tmp_path, [*MATRIX, "state_in_a_closure", tiny()], kills="3", expect=2)
    assert "ends training 1 with other weights than before" in " ".join(done.stderr.split())
    assert len(results(tmp_path)) == 1


def test_the_last_bar_of_a_failed_trainer_does_not_add_to_its_steps(tiny, tmp_path):
    supervised(tmp_path, [*MATRIX, "failing_under_a_progress_bar", tiny()], "recovery.max_restarts=0", expect=1)
    assert [each["step"] for each in events(tmp_path / "run", "failure")] == [4]


def test_a_training_that_is_not_recognized_again_is_no_progress(tiny, tmp_path):
    supervised(tmp_path, [*MATRIX, "always_failing_after_training", tiny()], "recovery.max_restarts=1", expect=1)
    assert failures(tmp_path / "run") == [("crash", "retry"), ("crash", "stop")]


@pytest.mark.release
def test_after_a_lost_disk_the_mirror_brings_back_the_run_and_the_best_model(tiny, tmp_path):
    command = [*MATRIX, "best_model", tiny()]
    truth = alone(tmp_path / "alone", command)
    folder = tmp_path / "disk"
    mirror = f"checkpoint.mirror={tmp_path / 'mirror'}"
    supervised(folder, command, mirror, "recovery.max_restarts=0", kills="7", expect=1)
    for updates_left in (2, 0):  # The second time, the run had finished.
        shutil.rmtree(folder)
        folder.mkdir()
        (folder / "updates.txt").touch()
        assert "came back from" in supervised(folder, command, mirror).stderr
        assert results(folder) == results(truth)
        assert updates(folder) == updates_left
    assert "never taken from a mirror" in ftlaunch("resume", tmp_path / "mirror", expect=2).stderr
    shutil.rmtree(folder)
    assert "another" in supervised(folder, [*MATRIX, "sft", tiny()], mirror, expect=2).stderr
