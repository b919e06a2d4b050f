import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

from ftlaunch.data.batches import rows_of_step, seed_of
from ftlaunch.data.store import Examples
from ftlaunch.run.folder import RunFolder
from tests.driving import (
    ROOT,
    assert_same_to_rounding,
    assert_same_weights,
    events,
    failures,
    ftlaunch,
    ftlaunch_json,
    losses,
    train,
    weights,
)


@pytest.fixture(scope="module")
def finished(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished") / "run", *job)


def plain_loop(run):
    """transformers' own loss on one padded batch, peft's own layers, and torch's AdamW."""
    config, examples = RunFolder(run).config(), Examples(run / "data", "train")
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    torch.manual_seed(seed_of(config.train.seed))
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], config.train.lr, weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, config.train.max_steps)
    for step in range(1, config.train.max_steps + 1):
        batch = [examples[row] for row in rows_of_step(config, len(examples), step)]
        width = max(len(each.input_ids) for each in batch)
        ids = torch.tensor([each.input_ids + [0] * (width - len(each.input_ids)) for each in batch])
        labels = torch.tensor([each.labels + [-100] * (width - len(each.labels)) for each in batch])
        loss = model(input_ids=ids, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        yield loss.item()


def test_losses_equal_a_plain_loop(finished):
    assert losses(finished) == pytest.approx(list(plain_loop(finished)), abs=2e-5)


@pytest.mark.parametrize(
    "how",
    [
        ["train.micro_batch_size=1"],
        ["train.micro_batch_size=3", "train.fast=false", "train.gradient_checkpointing=true"],
    ],
)
def test_how_a_step_is_computed_changes_nothing(finished, job, tmp_path, how):
    run = train(tmp_path / "run", *job, *how)
    assert losses(run) == pytest.approx(list(plain_loop(run)), abs=2e-5)
    assert_same_to_rounding(run, finished)


def test_the_run_folder_and_its_history(finished):
    assert {"config.yaml", "plan.json", "events.jsonl", "logs", "checkpoints", "model"} <= {
        p.name for p in finished.iterdir()
    }
    assert [event["event"] for event in events(finished)] == [
        "attempt",
        "eval",
        *["step"] * 10,
        "checkpoint",
        "eval",
        "end",
    ]
    before, after = events(finished, "eval")
    assert after["loss"] < before["loss"]
    assert sum(losses(finished, "tokens")[:4]) == Examples(finished / "data", "train").lengths.sum()


@pytest.mark.release
def test_plain_peft_gives_the_same_answer(finished):
    script = """
import sys
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer
model, tokenizer = AutoPeftModelForCausalLM.from_pretrained(sys.argv[1]), AutoTokenizer.from_pretrained(sys.argv[1])
messages = [{"role": "user", "content": "What is 1?"}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1]:]
assert "ftlaunch" not in sys.modules
print(__import__("json").dumps(tokenizer.decode(output, skip_special_tokens=True).strip()))
"""
    plain = subprocess.run(
        [sys.executable, "-c", script, finished / "model"], capture_output=True, text=True, check=True
    )
    ours = ftlaunch_json("generate", finished, "What is 1?", "--compare", "--max-new-tokens=8")
    assert ours["tuned"] == json.loads(plain.stdout) != ours["original"]


def test_a_real_allocation_failure_is_retried_in_place(finished, job, tmp_path):
    run = train(
        tmp_path / "run", *job, f"trainer={ROOT}/tests/own_code.py:GreedyRecipe", "recovery.drill=out_of_memory@7"
    )
    assert failures(run) == [("host_out_of_memory", "shrink")] * 2 + [("out_of_memory", "shrink")]
    assert len(events(run, "attempt")) == 1
    assert len(events(run, "step")) == 10
    plan = RunFolder(run).plan()
    assert (plan.micro_batch_size, plan.gradient_checkpointing) == (1, True)
    assert_same_to_rounding(run, finished)


def test_a_finished_run_is_never_overwritten(finished, job, tmp_path):
    run = train(tmp_path / "run", *job)
    assert_same_weights(run, finished)
    history, result = events(run), weights(run)
    assert "already" in ftlaunch(*job, f"run.dir={run}").stdout
    assert "train.lr was 0.003, is now 0.5" in ftlaunch(*job, f"run.dir={run}", "train.lr=0.5", expect=2).stderr
    assert events(run) == history

    ftlaunch("resume", run, "train.max_steps=12", "train.micro_batch_size=2")
    assert events(run, "attempt")[-1]["from_step"] == 10
    assert len(losses(run)) == 12
    (run / "model").rename(run / "longer")
    (run / "model-step-000010").rename(run / "model")
    torch.testing.assert_close(weights(run), result, rtol=0, atol=0)


@pytest.mark.release
def test_keep_best_and_early_stopping_survive_a_restart(job, tmp_path):
    options = [
        "train.max_steps=60",
        "train.lr=0.05",
        "train.eval_every=1",
        "train.keep_best=true",
        "train.patience=3",
        "checkpoint.keep=1",
        "checkpoint.every_steps=1",
    ]
    calm = train(tmp_path / "calm", *job, *options)
    scores = {event["step"]: event["loss"] for event in events(calm, "eval") if event["step"]}
    best, last = min(scores, key=scores.get), max(scores)
    assert last == best + 3 < 60
    run = train(tmp_path / "run", *job, *options, f"recovery.drill=cuda_fault@{last}")
    assert events(run, "end")[-1]["step"] == last
    assert_same_weights(run, calm)
    assert ftlaunch_json("eval", run)["tuned"]["loss"] == pytest.approx(scores[best], abs=1e-4)


def test_the_users_own_files_shadow_nothing(job, tmp_path):
    for name in ("launcher.py", "datasets.py", "configs/__init__.py", "recipes/__init__.py", "configs/config.yaml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    done = ftlaunch(*job, "train.max_steps=1", cwd=tmp_path)
    (run,) = (tmp_path / "runs").iterdir()
    assert f"ftlaunch generate runs/{run.name}" in done.stdout
    assert "\x1b" not in done.stdout
