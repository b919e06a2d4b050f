import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import OWN_CODE, assert_same_weights, events, failures, ftlaunch, train

RACING = f"trainer={OWN_CODE}:RacingRecipe"
DEVICES = ["cpu", pytest.param("auto", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_an_operator_without_a_deterministic_form_costs_a_note(job, tmp_path, device):
    words = [*job, RACING, f"hardware.device={device}", "recovery.max_restarts=0", "checkpoint.every_steps=3"]
    done = ftlaunch(*words, f"run.dir={tmp_path / 'run'}")
    assert done.stdout.count("has no deterministic form") == 1
    assert events(tmp_path / "run", "note")[0]["message"].startswith("put_")
    assert failures(tmp_path / "run") == []
    assert not RunFolder(tmp_path / "run").plan().deterministic


def test_when_determinism_is_demanded_it_stops_the_run_and_the_fix_works(job, on_cpu, tmp_path):
    run = tmp_path / "run"
    train(run, *job, RACING, "train.deterministic=true", "checkpoint.every_steps=3", expect=1)
    assert failures(run) == [("nondeterministic", "stop")]
    assert "train.deterministic=auto" in events(run, "failure")[0]["fix"]
    ftlaunch("resume", run, "train.deterministic=auto")
    assert_same_weights(run, on_cpu)


def test_switched_off_it_says_nothing(job, tmp_path):
    run = train(tmp_path / "run", *job, RACING, "train.deterministic=false")
    assert (len(events(run, "attempt")), events(run, "note")) == (1, [])


@pytest.mark.release
def test_a_restart_of_three_ranks_changes_no_bit(job, tmp_path):
    words = [*job, "hardware.processes=3", "checkpoint.every_steps=3", "train.max_steps=6"]
    run = train(tmp_path / "run", *words, "recovery.drill=crash@5")
    assert_same_weights(run, train(tmp_path / "calm", *words))
