import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import OWN_CODE, assert_same_weights, events, ftlaunch, ftlaunch_json, train


def test_measure_times_real_steps_and_leaves_nothing(job, tmp_path):
    plan = ftlaunch_json("plan", "--measure", *job, "hardware.processes=2", "hardware.price_per_hour=2", cwd=tmp_path)
    assert (plan["time"]["basis"], plan["processes"]) == ("measured", 2)
    assert 0 < plan["time"]["low_seconds"] < plan["time"]["estimate_seconds"] < plan["time"]["high_seconds"]
    assert list(tmp_path.iterdir()) == []


def test_a_step_that_fails_is_named_by_measure(job):
    refused = ftlaunch_json("plan", "--measure", *job, f"trainer={OWN_CODE}:OutOfRangeRecipe", expect=2)
    assert refused["findings"][-1]["code"] == "index_out_of_range"


@pytest.mark.release
def test_a_run_by_batch_tokens_is_that_of_its_batch_size_and_continues(job, tmp_path):
    words = [word for word in job if not word.startswith("train.batch_size")]
    run = train(tmp_path / "run", *words, "train.batch_tokens=120", "train.max_steps=2")
    size = round(120 / RunFolder(run).record().data.mean_length)
    assert RunFolder(run).config().batch_size == size != 8
    assert_same_weights(run, train(tmp_path / "sized", *words, f"train.batch_size={size}", "train.max_steps=2"))
    train(run, *words, "train.batch_tokens=120", "train.max_steps=3")
    assert events(run, "attempt")[-1]["from_step"] == 2
    assert "train.batch_tokens was 120" in ftlaunch(*words, "train.batch_tokens=500", f"run.dir={run}", expect=2).stderr
