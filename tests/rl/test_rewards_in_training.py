"""Users' rewards through real launches: whatever they do, nothing false is learned."""

import json
import signal
from pathlib import Path

import pytest

from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Examples
from ftlaunch.run.checkpoints import saved_steps
from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_weights, events, failures, finish, ftlaunch, losses, started, train, wait_for

OWN = Path(__file__).parent / "own_rewards.py"


@pytest.fixture(scope="module")
def grpo(job):
    return [*job, "recipe=grpo", "grpo.num_generations=2", "grpo.max_completion_length=4", "train.max_steps=4"]


def rewards(*names):
    return f"grpo.rewards=[{','.join(f'{OWN}:{name}' for name in names)}]"


def test_what_works_under_trl_works_here_and_shows_in_the_report(grpo, tmp_path):
    run = train(tmp_path / "run", *grpo, rewards("async_judge", "with_alarm", "guarded", "looks_for_a_word"))
    forms = RunFolder(run).record().rewards_take_messages
    assert [spec.rpartition(":")[2] for spec, takes_messages in forms.items() if takes_messages] == ["guarded"]
    step = events(run, "step")[-1]
    assert (step["rewards/guarded"], step["my_hack_rate"], step["metrics/loss"], step["turns"]) == (1, 0.25, 7, 1)
    assert step["loss"] != 7 and 5 < step["entropy"] < 7 and step["clipped"] == 0 and step["cut_off"] > 0.5
    assert 0 <= step["sampler_kl"] < 1e-9 and step["epochs_done"] == pytest.approx(3 / 7)
    constant = [each["message"] for each in events(run, "warning") if each["code"] == "constant_reward"]
    assert [message.split()[2] for message in constant] == ["guarded", "looks_for_a_word"]
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("The best of step 1", "The worst of step 4", "my_hack_rate", "&lt;b&gt;"))
    (logged, *_) = json.loads((run / "logs" / "completions.jsonl").read_text())["completions"]
    assert logged["rewards"]["guarded"] == 1 and logged["verdict"].startswith("<b>")


def test_a_reward_that_fails_on_an_empty_completion_is_refused(grpo, tmp_path):
    said = ftlaunch(*grpo, rewards("first_letter"), f"run.dir={tmp_path / 'run'}", expect=2).stderr
    assert "raised IndexError" in said and 'each[0] == "A"' in said and "empty completion" in said


def test_an_outage_a_busy_loop_and_a_death_change_no_bit(grpo, tmp_path):
    words = [*grpo, rewards("troubled"), "grpo.reward_seconds=1.5", "data.eval_size=0"]
    run = train(tmp_path / "run", *words, variables={"TROUBLE": str(tmp_path)})
    assert losses(run, "retries") == [0, 3, 0, 0] and len(events(run, "attempt")) == 1
    assert any("429: slow down; it is tried again" in each["message"] for each in events(run, "warning"))
    assert_same_weights(run, train(tmp_path / "calm", *words))


@pytest.mark.release
def test_what_fails_for_good_stops_the_run_saved_with_its_row_and_traceback(grpo, tmp_path):
    words = [*grpo, rewards("fails_on_a_row"), "hardware.processes=2"]
    calm = RunFolder(train(tmp_path / "calm", *words))
    examples = Examples(calm.data, "train")
    row = rows_of_step(calm.config(), len(examples), 3)[1]
    (tmp_path / "prompt").write_text(json.dumps(examples.row(row).columns["prompt"]))
    run = tmp_path / "run"
    said = ftlaunch(*words, f"run.dir={run}", variables={"TROUBLE": str(tmp_path)}, expect=1).stderr
    assert failures(run) == [("reward", "stop")] and saved_steps(run / "checkpoints") == [2]
    assert f"(on {examples.origin(row)};" in said and 'raise KeyError("grade")' in said
    ftlaunch("resume", run)
    assert_same_weights(run, calm.path)


def test_a_stop_during_an_outage_saves_at_once(grpo, tmp_path):
    run = tmp_path / "run"
    with started(*grpo, rewards("down_from_step_3"), f"run.dir={run}", variables={"TROUBLE": str(tmp_path)}) as process:
        wait_for(lambda: any(each["code"] == "reward" for each in events(run, "warning")), process)
        process.send_signal(signal.SIGTERM)
        assert "the judge is down; it is tried again" in finish(process, expect=75)
    assert saved_steps(run / "checkpoints") == [2]


@pytest.mark.release
def test_a_restart_asks_no_judge_again_and_the_mirror_has_the_episodes(grpo, tmp_path):
    words = [*grpo, rewards("counted"), "train.max_steps=7", "checkpoint.every_steps=2", "recovery.drill=crash@4"]
    run = train(
        tmp_path / "run", *words, f"checkpoint.mirror={tmp_path / 'mirror'}", variables={"TROUBLE": str(tmp_path)}
    )
    assert [(tmp_path / f"step-{done}").read_text() for done in range(1, 7)] == ["."] * 6
    first, again = (each for each in events(run, "step") if each["step"] == 3)
    assert (first["reward"], first["grad_norm"]) == (again["reward"], again["grad_norm"])
    kept = sorted(file.name for file in (run / "episodes").iterdir())
    assert kept[-1] == "step-000007.json" and "step-000002.json" not in kept
    ftlaunch("resume", tmp_path / "mirror", f"run.dir={tmp_path / 'back'}", variables={"TROUBLE": str(tmp_path)})
    assert sorted(file.name for file in (tmp_path / "back" / "episodes").iterdir()) == kept


@pytest.mark.release
def test_a_run_that_ended_inside_a_batch_can_be_made_longer(grpo, tmp_path):
    words = [*grpo, rewards("by_length"), "trainer_args.steps_per_generation=2", "train.schedule=constant"]
    run = train(tmp_path / "run", *words, "train.max_steps=3")
    ftlaunch("resume", run, "train.max_steps=6")
    assert_same_weights(run, train(tmp_path / "whole", *words, "train.max_steps=6"))


@pytest.mark.release
def test_a_restart_repeats_the_episodes_of_an_environment_that_answers_at_random(grpo, tmp_path):
    words = [*grpo, f"grpo.environment={OWN}:Dice", "data.eval_size=0", "checkpoint.every_steps=2"]
    run = train(tmp_path / "run", *words, "recovery.drill=crash@4", variables={"TROUBLE": str(tmp_path)})
    first, again = (each for each in events(run, "step") if each["step"] == 3)
    assert (first["rewards/Dice"], first["grad_norm"]) == (again["rewards/Dice"], again["grad_norm"])


def test_groups_that_teach_nothing_are_replaced(grpo, tmp_path):
    run = train(tmp_path / "run", *grpo, rewards("flat_when_thinking"), "grpo.resample=true", "data.eval_size=0")
    assert max(losses(run, "resampled")) > 0
    for file in (run / "episodes").iterdir():
        batch = json.loads(file.read_text())
        kept = [each for each in batch["episodes"] if "Think" not in each["prompt"][-1]["content"]]
        figures = batch["figures"]
        assert len(kept) / 4 == 1 - figures["flat_groups"] + figures["resampled"]
