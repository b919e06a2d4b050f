"""The callback on a real Trainer, in this process, with the supervisor's own reader on the other side."""

import json
import pickle
import random
import shutil
import tempfile
import threading
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from datasets import Dataset
from transformers import Trainer

from ftlaunch.attach.ftlaunch_attach import rows, transformers_trainer, weights
from ftlaunch.attach.ftlaunch_attach.pickles import only_weights
from ftlaunch.common.serialization import write_json
from ftlaunch.config.compose import load_config
from ftlaunch.run import checkpoints
from ftlaunch.run.command import CommandRecord
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor.loss_watch import LossWatch
from ftlaunch.supervisor.script_messages import ScriptMessages, leave_orders
from ftlaunch.supervisor.trainings import Trainings
from tests.driving import events, losses
from tests.scripts.train import build


class Harness:
    def __init__(self, model, folder, monkeypatch):
        self.model = model
        self.out = folder / "out"
        self.run = RunFolder(folder / "run")
        self._monkeypatch = monkeypatch
        self.run.checkpoints.mkdir(parents=True)
        self.run.write_command_record(CommandRecord(command=["python"], working_directory="."))
        self._losses = defaultdict(LossWatch)
        monkeypatch.setattr(weights._Draws, "is_watching", True)  # The hook would outlast the test.

    def attempt(self, *words, change=lambda trainer: None, stop_at=None, is_restart=False, **settings):
        """Returns the trained weights; None if the script was ended."""
        config = load_config(words)
        self.link = Path(tempfile.mkdtemp(dir=self.out.parent))
        leave_orders(self.run, config, self.link, nodes=1)
        trainings = Trainings(self.run)
        assert list(trainings.find_checkpoints()) == []
        self.script = ScriptMessages(self.run, config, self.link, trainings, self._losses, is_restart=is_restart)
        self._monkeypatch.setenv("FTLAUNCH_ATTACH", str(self.link))
        self._monkeypatch.setenv("FTLAUNCH_HEARTBEATS", str(self.link))
        library = SimpleNamespace(Trainer=type("Trainer", (Trainer,), {}))
        transformers_trainer.attach(library)
        change(trainer := build(self.model, self.out, library.Trainer, **settings))
        trainer.add_callback(stopping_at(stop_at, self.link))
        is_over = threading.Event()

        def supervise():
            while not is_over.wait(0.01):
                self.script.read()

        supervisor = threading.Thread(target=supervise)
        supervisor.start()
        try:
            trainer.train()
        except SystemExit:
            return None
        finally:
            is_over.set()
            supervisor.join()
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
@pytest.mark.release(but_first=1)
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
    assert checkpoints.saved_steps(harness.run.checkpoints) == [14, 12]


class Shuffling(torch.utils.data.Dataset):
    """Draws from a generator of its own, and from Python's."""

    def __init__(self, rows):
        self.rows, self.dice = rows, random.Random(0)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, place):
        return self.rows[(place + self.dice.randrange(2) + random.randrange(2)) % len(self.rows)]


def test_the_checks_draw_nothing_and_a_data_set_that_draws_resumes_exactly(harness):
    def change(trainer):
        trainer.train_dataset = Shuffling(trainer.train_dataset)

    for step in (1, 5, 8):
        harness.attempt(stop_at=step, change=change)
    assert_same(harness.attempt(change=change), alone(harness, change))


def as_stream(first_token):
    def change(trainer):
        trainer.train_dataset[2]["input_ids"][0] = first_token
        trainer.train_dataset = Dataset.from_list(trainer.train_dataset).to_iterable_dataset()

    return change


def test_a_stream_resumes_exactly_and_another_is_refused(harness):
    for step in (3, 8):
        harness.attempt(stop_at=step, change=as_stream(5))
    assert harness.attempt(change=as_stream(6)) is None
    assert "the stream gives other rows" in harness.script.refusal.evidence
    assert_same(harness.attempt(change=as_stream(5)), alone(harness, as_stream(5)))


def test_a_script_that_resumes_inexactly_is_told(harness):
    calls = iter(range(1, 100))

    def change(trainer):
        trainer.model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits * next(calls))

    harness.attempt("checkpoint.every_steps=2", change=change, stop_at=3)
    checkpoints.remove(harness.run.checkpoints, 3)
    harness.attempt(change=change, stop_at=3, is_restart=True)
    assert "does not resume exactly" in harness.remarks()


def test_a_smaller_micro_batch_keeps_the_global_batch(harness):
    harness.attempt(stop_at=7, dropout=0)
    harness.script.trainings.update(1, micro_batch_size=3)
    harness.attempt(stop_at=8, dropout=0)
    assert harness.script.micro_batch_size == 2
    weights = harness.attempt(dropout=0)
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
        "it had 14 steps, and now has 3": {"max_steps": 3},
        "config.attention_dropout was 0.1, is now 0": {"dropout": 0},
        "the model has changed": {"change": lambda trainer: trainer.model.model.norm.weight.data[3].add_(1e-3)},
        "the global batch was 4, is now 2": {"per_device_train_batch_size": 2},
    }.items():
        assert harness.attempt("run.checks=warn", **changes) is None
        assert message in harness.script.refusal.evidence
    assert harness.attempt(max_steps=15, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    assert len(events(harness.run.path, "step")) == 15


def test_what_cannot_be_promised_is_said_at_the_start(harness, monkeypatch):
    harness.attempt(ignore_data_skip=True, max_steps=1)
    assert "may not end with the very same weights: ignore_data_skip" in harness.remarks()
    monkeypatch.setattr(transformers_trainer, "OLDEST", "99")
    assert harness.attempt(max_steps=1)
    assert "is older than 99" in harness.remarks()


@pytest.mark.parametrize("kind", [list, Dataset.from_list, torch.utils.data.dataset.StackDataset])
def test_one_changed_row_outside_the_sample_changes_the_identity(monkeypatch, kind):
    monkeypatch.setattr(rows, "MOST_TABLE_ROWS", 10)
    monkeypatch.setattr(rows, "MOST_OTHER_ROWS", 10)
    table = [{"input_ids": [n, n + 1], "turns": [{"text": str(n)}]} for n in range(100)]
    before = rows.scan(kind(table), None).identity("the data")
    for change in ({"input_ids": [33]}, {"turns": [{"text": "other"}]}):
        changed = [row | change if n == 33 else row for n, row in enumerate(table)]
        assert rows.scan(kind(changed), None).identity("the data") != before


def test_a_tables_identity_does_not_depend_on_its_chunks():
    table = Dataset.from_list([{"input_ids": [n] * (n % 3), "text": str(n)} for n in range(2500)])
    chunked = table.map(lambda batch: batch, batched=True, batch_size=7)
    assert rows.scan(chunked, None).whole_digest == rows.scan(table, None).whole_digest


def test_a_head_that_is_drawn_without_a_seed_is_no_other_model(tiny, monkeypatch):
    def digests():
        model = transformers.AutoModelForSequenceClassification.from_pretrained(tiny())
        model.resize_token_embeddings(model.config.vocab_size + 2, mean_resizing=False)
        return weights.weight_digests(model, 1)

    torch.manual_seed(0)
    assert digests() != digests()
    monkeypatch.setattr(weights._Draws, "were_unseeded", True)
    assert digests() == digests()


def with_the_end_token_as_padding(trainer):
    tokenizer = trainer.data_collator.tokenizer
    tokenizer.pad_token = tokenizer.eos_token
    trainer.data_collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer.train_dataset = [{"input_ids": row["input_ids"]} for row in trainer.train_dataset]
    trainer.args.eval_strategy = "no"


def without_end_tokens(trainer):
    trainer.train_dataset = [{name: ids[:-1] for name, ids in row.items()} for row in trainer.train_dataset]


@pytest.mark.parametrize(
    ("change", "why"), [(with_the_end_token_as_padding, "also the pad token"), (without_end_tokens, "rows have none")]
)
def test_labels_without_an_end_token_are_a_warning(harness, change, why):
    assert harness.attempt(change=change, max_steps=1)
    (warning,) = events(harness.run.path, "warning")
    assert warning["code"] == "never_stops" and why in warning["message"]


def test_a_ruined_model_is_a_failure_unless_checks_only_warn(harness):
    assert harness.attempt(learning_rate=1.0, lr_scheduler_type="constant", max_steps=6)
    assert harness.script.ruin.cause == "diverged"
    assert harness.attempt("run.checks=warn", learning_rate=1.0, lr_scheduler_type="constant", max_steps=6)
    assert not harness.script.ruin and "ended ruined" in harness.remarks()


def test_a_checkpoint_of_0_2_0_resumes(harness):
    """It has the Trainer's files alone, and its record knows one training."""
    harness.attempt(stop_at=7)
    root = harness.run.checkpoints
    staging = checkpoints.folder_of(root, 7).rename(checkpoints.staging_dir(root, 7))
    shutil.rmtree(staging / "ftlaunch")
    files = [file for file in staging.iterdir() if file.name not in (checkpoints.MANIFEST, checkpoints.STATE)]
    checkpoints.commit(root, 7, {"step": 7}, {file.name: checkpoints.seal(file)[file.name] for file in files})
    (training,) = harness.run.command_record().trainings
    identity = {name: training.identity[name] for name in ("learning_rate", "the data", "the model")}
    record = {"format": 1, "command": ["python"], "working_directory": ".", "can_resume": True, "total_steps": 14}
    write_json(harness.run.path / "command.json", record | {"identity": identity, "micro_batch_size": 0})
    assert harness.attempt(learning_rate=0.1) is None
    assert_same(harness.attempt(), alone(harness))
    assert len(events(harness.run.path, "step")) == 14


class Payload:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.mark.parametrize("reader", ["torch", "pickle"])
@pytest.mark.release(but_first=1)
def test_a_checkpoint_that_may_come_from_a_mirror_runs_no_code(harness, tmp_path, reader):
    """DeepSpeed and torch's sharded checkpoints ask for whole pickles, as this Trainer does."""
    file = tmp_path / "state.bin"
    proof = tmp_path / "has-run"
    torch.save(Payload(proof), file) if reader == "torch" else file.write_bytes(pickle.dumps(Payload(proof)))

    def load(*_):
        with file.open("rb") as stream:
            torch.load(stream, weights_only=False) if reader == "torch" else pickle.load(stream)

    def change(trainer):
        trainer._load_scaler = load

    harness.attempt(stop_at=1)
    with pytest.raises(pickle.UnpicklingError):
        harness.attempt("checkpoint.mirror=elsewhere", change=change)
    assert not proof.exists()
    harness.attempt(change=change, stop_at=2)
    assert proof.exists()


def test_a_real_sharded_checkpoint_loads_as_weights(tmp_path):
    import torch.distributed.checkpoint as sharded

    sharded.save({"weight": torch.ones(3), "step": 5}, checkpoint_id=tmp_path)
    loaded = {"weight": torch.zeros(3), "step": 0}
    with only_weights():
        sharded.load(loaded, checkpoint_id=tmp_path)
    assert loaded["weight"].sum() == 3 and loaded["step"] == 5


def test_creeping_memory_asks_the_script_to_save_and_stop(harness):
    harness.attempt(max_steps=1)
    with (harness.link / "messages.jsonl").open("a") as file:
        for step in range(2, 12):
            memory = {"held": step * 2**30, "peak": step * 2**30, "limit": 16 * 2**30}
            print(
                json.dumps({"time": 0, "event": "step", "training": 1, "step": step, "seconds": 1, "memory": memory}),
                file=file,
            )
    harness.script.read()
    assert [each["cause"] for each in events(harness.run.path, "refresh")] == ["out_of_memory"]
    assert (harness.link / "stop").exists()
