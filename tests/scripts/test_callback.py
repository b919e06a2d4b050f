"""The callback on a real Trainer, in this process, with the supervisor's own reader on the other side."""

import json
import random

import pytest
import torch
import transformers
from datasets import Dataset
from transformers import Trainer

from ftlaunch.attach.ftlaunch_attach import attaching
from ftlaunch.config.compose import load_config
from ftlaunch.run import checkpoints
from ftlaunch.run.command import CommandRecord
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor.script_messages import ScriptMessages, leave_orders
from tests.driving import events, losses
from tests.scripts.train import build


class Harness:
    def __init__(self, model, folder, monkeypatch):
        self.model, self.out, self.run, self._monkeypatch = (
            model,
            folder / "out",
            RunFolder(folder / "run"),
            monkeypatch,
        )
        self.run.checkpoints.mkdir(parents=True)
        self.run.write_command_record(CommandRecord(command=["python"], working_directory="."))
        self._losses = {}

    def attempt(self, *words, change=lambda trainer: None, micro_batch_size=0, stop_at=None, **settings):
        """Returns the trained weights; None if the script was ended."""
        config, step = load_config(words), checkpoints.last_step(self.run.checkpoints)
        self.link = leave_orders(self.run, config, self.out.parent, step, micro_batch_size)
        self.script = ScriptMessages(self.run, config, self.link, step, self._losses)
        self._monkeypatch.setenv("FTLAUNCH_ATTACH", str(self.link))
        attaching.attach(kind := type("Trainer", (Trainer,), {}))
        change(trainer := build(self.model, self.out, kind, **settings))
        trainer.add_callback(stopping_at(stop_at, self.link))
        try:
            trainer.train()
        except SystemExit:
            return None
        finally:
            self.script.read()
        return trainer.model.state_dict()

    def remarks(self):
        return " ".join(each["message"] for each in events(self.run.path) if "message" in each)


def stopping_at(step, link):
    class Stopping(transformers.TrainerCallback):
        def on_step_end(self, _args, state, _control, **_):
            if state.global_step == step:
                (link / "stop").touch()

    return Stopping()


@pytest.fixture
def harness(tiny, tmp_path, monkeypatch):
    return Harness(tiny(), tmp_path, monkeypatch)


def alone(harness, change=lambda trainer: None, **settings):
    change(trainer := build(harness.model, harness.out.with_name("alone"), **settings))
    trainer.train()
    return trainer.model.state_dict()


def assert_same(weights, others, tolerance=0):
    torch.testing.assert_close(weights, others, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"eval_strategy": "steps", "eval_steps": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
    ],
    ids=["evaluated by epoch", "accumulating, and evaluated at every step"],
)
def test_stops_inside_and_between_epochs_change_no_bit(harness, settings):
    for step in (3, 5, 7, 8, 10):
        assert harness.attempt(stop_at=step, **settings) is None
        assert harness.script.has_stopped and checkpoints.newest_whole(harness.run.checkpoints) == step
    assert_same(harness.attempt(**settings), alone(harness, **settings))
    assert len(losses(harness.run.path)) == len(events(harness.run.path, "step")) == 14
    assert events(harness.run.path, "eval") and harness.remarks() == ""


def test_the_scripts_own_saving_is_left_as_it_is(harness):
    settings = {"save_strategy": "steps", "save_steps": 4, "save_total_limit": 2, "save_only_model": True}
    weights = harness.attempt("checkpoint.every_steps=3", **settings)
    assert_same(weights, alone(harness, **settings))
    own, theirs = (
        {str(file.relative_to(out)) for file in out.rglob("*")} for out in (harness.out, harness.out.with_name("alone"))
    )
    assert own == theirs and "checkpoint-12/model.safetensors" in own
    assert checkpoints.saved_steps(harness.run.checkpoints) == [12, 9]


class Shuffling(torch.utils.data.Dataset):
    """Draws from a generator of its own, and from Python's."""

    def __init__(self, rows):
        self.rows, self.dice = rows, random.Random(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, place):
        return self.rows[(place + self.dice.randrange(2) + random.randrange(2)) % len(self.rows)]


def test_the_checks_draw_nothing_and_a_script_that_resumes_inexactly_is_told(harness):
    def change(trainer):
        trainer.train_dataset = Shuffling(trainer.train_dataset)

    assert_same(harness.attempt("checkpoint.every_steps=7", change=change), alone(harness, change))
    harness.attempt(change=change)
    assert "does not resume exactly" in harness.remarks()


def test_a_smaller_micro_batch_keeps_the_global_batch(harness):
    harness.attempt(stop_at=7, dropout=0)
    weights = harness.attempt(micro_batch_size=3, dropout=0)
    assert harness.script.micro_batch_size == 2
    assert_same(weights, alone(harness, dropout=0), tolerance=5e-4)


@pytest.mark.parametrize("max_grad_norm", [1, 0])
def test_no_nan_reaches_the_weights(harness, max_grad_norm):
    def change(trainer):
        harness.trainer = trainer
        trainer.model.lm_head.weight.register_hook(
            lambda each: each * (float("nan") if trainer.state.global_step else 1)
        )

    with pytest.raises(ArithmeticError, match="at step 2"):
        harness.attempt(change=change, max_grad_norm=max_grad_norm)
    assert all(weight.isfinite().all() for weight in harness.trainer.model.parameters())


def in_row(place, **values):
    return lambda trainer: trainer.train_dataset[place].update(values)


def as_table(change):
    def both(trainer):
        change(trainer)
        trainer.train_dataset = Dataset.from_list(trainer.train_dataset)

    return both


def without_labels(trainer):
    for row in trainer.train_dataset:
        row["labels"] = [-100] * len(row["labels"])


def with_an_empty_answer(trainer):
    end = trainer.data_collator.tokenizer.eos_token_id
    trainer.train_dataset[5] = {"input_ids": [5, 6, end], "labels": [-100, -100, end]}


def split_twice(trainer):
    trainer.eval_dataset = trainer.train_dataset[:3] + trainer.eval_dataset[:1]


MISTAKES = {
    "row 18 has token 9999": in_row(17, input_ids=[5, 9999], labels=[5, 6]),
    "row 4 has token 9999": as_table(in_row(3, input_ids=[5, 9999], labels=[5, 6])),
    "the pad token's id is": lambda trainer: trainer.data_collator.tokenizer.add_special_tokens({"pad_token": "[P]"}),
    "has a label to learn": without_labels,
    "nothing to train": lambda trainer: trainer.model.requires_grad_(False),
    "3 of 4 held-out rows are also trained on": as_table(split_twice),
    "empty answer (lines 6 ": as_table(with_an_empty_answer),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_before_the_first_step(harness, message):
    assert harness.attempt(change=MISTAKES[message]) is None
    assert message in harness.script.refusal.evidence and harness.script.refusal.fix
    assert events(harness.run.path, "step") == []


def test_a_check_can_be_turned_into_a_warning(harness):
    assert harness.attempt("run.checks=warn", change=split_twice, max_steps=1)
    assert "also trained on" in harness.remarks()


def test_a_resume_with_other_data_or_settings_is_refused_and_one_with_more_steps_is_not(harness):
    harness.attempt(stop_at=2)
    for message, changes in {
        "the data has changed": {"change": in_row(9, input_ids=[5, 6], labels=[5, 6])},
        "learning_rate was 0.003, is now 0.1": {"learning_rate": 0.1},
        "the global batch was 4, is now 2": {"per_device_train_batch_size": 2},
    }.items():
        assert harness.attempt("run.checks=warn", **changes) is None
        assert message in harness.script.refusal.evidence
    assert harness.attempt(max_steps=15, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert len(events(harness.run.path, "step")) == 15


def test_what_cannot_be_promised_is_said_at_the_start(harness, monkeypatch):
    harness.attempt(ignore_data_skip=True, max_steps=1)
    assert "may not end with the very same weights: ignore_data_skip" in harness.remarks()
    monkeypatch.setattr(attaching, "OLDEST", "99")
    assert harness.attempt(max_steps=1)
    assert "is older than 99" in harness.remarks()


def test_a_divergence_is_a_warning(harness):
    harness.attempt(learning_rate=1.0, warmup_steps=6)
    assert [each["code"] for each in events(harness.run.path, "warning")] == ["diverged"]


def test_creeping_memory_asks_the_script_to_save_and_stop(harness):
    harness.attempt(max_steps=1)
    with (harness.link / "messages.jsonl").open("a") as file:
        for step in range(2, 12):
            memory = {"pid": 1, "held": step * 2**30, "peak": step * 2**30, "limit": 16 * 2**30}
            print(json.dumps({"time": 0, "event": "step", "step": step, "seconds": 1, "memory": memory}), file=file)
    harness.script.read()
    assert [each["cause"] for each in events(harness.run.path, "refresh")] == ["out_of_memory"]
    assert (harness.link / "stop").exists()
