import re
import shlex

import pytest

from ftlaunch.run.checkpoints import saved_steps
from tests.driving import OWN_CODE, assert_same_weights, events, failures, ftlaunch, ftlaunch_json, losses, train

GRPO = ["recipe=grpo", "grpo.num_generations=2", "grpo.max_completion_length=4", "train.batch_size=4"]


def codes(run, kind="warning"):
    return [event.get("code") for event in events(run, kind)]


@pytest.fixture(scope="module")
def too_fast(job):
    return [*job, "recipe=sft_full", "train.lr=1", "trainer_args.warmup_steps=6", "train.max_steps=16"]


def test_it_stops_early_keeps_a_sound_checkpoint_and_names_commands_that_work(too_fast, tmp_path):
    run = tmp_path / "my run"
    done = ftlaunch(*too_fast, "checkpoint.every_steps=1", f"run.dir={run}", expect=1)
    assert failures(run) == [("diverged", "stop")]
    onset = int(re.search(r"left its range in step (\d+)", done.stderr)[1])
    assert len(losses(run)) < onset + 8
    assert saved_steps(run / "checkpoints") == [onset - 2]
    assert "the learning rate: 1 is" in done.stderr
    anew, go_on = (shlex.split(command)[1:] for command in re.findall("`(.*?)`", events(run, "failure")[0]["fix"]))
    ftlaunch(*anew)
    before, after = events(tmp_path / "my run-lr2e-05", "eval")
    assert after["loss"] < before["loss"]

    ftlaunch(*go_on)
    assert "lower_lr" in codes(run, "note")
    assert max(losses(run)) < 10
    assert max(losses(run, "lr")[onset - 2 :]) <= 2e-5 < losses(run, "lr")[onset - 3]
    # Other checkpoints and a crash on either side of the cut change nothing.
    lower = ["recovery.on_divergence=lower_lr", "checkpoint.every_steps=6", "recovery.drill=crash@7,crash@14"]
    assert_same_weights(train(tmp_path / "at once", *too_fast, *lower), run)


def test_when_asked_only_to_warn_it_finishes_and_says_what_the_result_is_worth(too_fast, tmp_path):
    run = train(tmp_path / "run", *too_fast, "recovery.on_divergence=warn", "train.lr=3")
    assert {"diverged", "worse_than_original"} <= set(codes(run))
    assert len(losses(run)) == 16


@pytest.mark.release
def test_a_model_that_goes_bad_on_two_ranks_goes_back_and_on(job, tmp_path):
    words = [*job, "recipe=sft_full", "train.lr=0.05", "train.max_steps=24", "hardware.processes=2"]
    run = train(tmp_path / "run", *words, "recovery.drill=diverged@5", "recovery.on_divergence=lower_lr")
    assert failures(run) == [("diverged", "retry")]
    assert losses(run)[-1] < losses(run)[0]


def test_harder_rows_are_no_divergence(job, tmp_path):
    run = train(tmp_path / "run", *job, f"trainer={OWN_CODE}:HarderRowsRecipe", "train.max_steps=12")
    assert min(losses(run)[5:]) > 20
    assert failures(run) == []


@pytest.mark.parametrize("held_out", [4, 0])
@pytest.mark.release(but_first=1)
def test_a_loss_that_never_moves_is_a_warning(job, tmp_path, held_out):
    assert codes(train(tmp_path / "run", *job, "train.lr=1e-12", f"data.eval_size={held_out}")) == ["not_learning"]


@pytest.fixture(scope="module")
def trained_job(job, tmp_path_factory):
    """Starts from a model that knows the rows, and so has something to lose."""
    words = [*job, "recipe=sft_full", "data.eval_size=0"]
    first = train(tmp_path_factory.mktemp("first") / "run", *words, "train.max_steps=30")
    assert codes(first) == []
    return [*words, f"model.name={first / 'model'}"]


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.release
def test_a_spike_of_any_length_shows_without_held_out_rows(trained_job, tmp_path, steps):
    done = ftlaunch(*trained_job, "train.lr=0.1", "train.warmup=0", f"train.max_steps={steps}", f"run.dir={tmp_path}")
    assert "worse than the original: training loss" in done.stdout
    assert [each["code"] for each in ftlaunch_json("status", tmp_path)["warnings"]] == ["worse_than_original"]


@pytest.mark.parametrize("held_out", [4, 0])
@pytest.mark.release(but_first=1)
def test_a_last_update_that_undoes_the_learning_shows_though_the_original_was_worse(job, tmp_path, held_out):
    words = [*job, "recipe=sft_full", "train.max_steps=30", f"trainer={OWN_CODE}:LateSpikeRecipe"]
    run = train(tmp_path / "run", *words, f"data.eval_size={held_out}")
    assert max(losses(run)[-5:]) < losses(run)[0] / 2
    assert codes(run) == ["harmed"] and "harmed" in (run / "model" / "README.md").read_text()


def test_a_healthy_run_gets_no_warning(on_cpu):
    assert codes(on_cpu) == []


def test_a_loss_without_a_gradient_is_stopped(job, tmp_path):
    done = ftlaunch(*job, f"trainer={OWN_CODE}:DetachedRecipe", "train.max_steps=99", f"run.dir={tmp_path}", expect=1)
    assert "diverged in step 10" in done.stderr and "no weight has had a gradient since step 1" in done.stderr


@pytest.mark.release
def test_a_judge_that_is_down_is_named_and_costs_nothing_once_it_is_back(job, tmp_path):
    words = [*job, *GRPO, f"grpo.rewards=[{OWN_CODE}:judge_that_may_be_down]", "train.max_steps=13"]
    words += ["checkpoint.every_steps=2"]
    run = tmp_path / "run"
    done = ftlaunch(*words, f"run.dir={run}", variables={"JUDGE": "down"}, expect=1)
    assert "the reward judge_that_may_be_down has returned None for everything since step 3" in done.stderr
    ftlaunch("resume", run)
    assert events(run, "attempt")[-1]["from_step"] == 2
    assert_same_weights(run, train(tmp_path / "calm", *words))


@pytest.mark.release
def test_a_reward_that_throws_dice_throws_the_same_after_a_crash(job, tmp_path):
    words = [*job, *GRPO, f"grpo.rewards=[{OWN_CODE}:dice]", "train.max_steps=4", "checkpoint.every_steps=2"]
    assert_same_weights(train(tmp_path / "run", *words, "recovery.drill=crash@4"), train(tmp_path / "calm", *words))


@pytest.mark.release
def test_the_last_step_is_saved_before_an_evaluation_whose_reward_never_returns(job, tmp_path):
    words = [*job, *GRPO, f"grpo.rewards=[{OWN_CODE}:spins_at_the_end]", "train.max_steps=2"]
    limits = ["grpo.reward_seconds=2", "grpo.outage_seconds=3"]
    said = ftlaunch(*words, *limits, f"run.dir={tmp_path}", expect=1).stderr
    assert "spins_at_the_end hangs" in " ".join(said.split())
    assert failures(tmp_path) == [("reward", "stop")]
    assert saved_steps(tmp_path / "checkpoints") == [2]


@pytest.mark.release
def test_keep_best_turned_on_later_keeps_the_best_that_it_still_can(job, tmp_path):
    words = [*job, "recipe=sft_full", "train.lr=0.05", "train.eval_every=1", "train.patience=2", "train.max_steps=30"]
    run = train(tmp_path / "run", *words)
    stopped_at = len(losses(run))
    assert "stopped_early" in codes(run, "note")
    done = ftlaunch("resume", run, "train.keep_best=true", "train.patience=3", "train.max_steps=31")
    assert "has no checkpoint" in done.stdout and "damaged" not in done.stderr
    assert len(losses(run)) > stopped_at
