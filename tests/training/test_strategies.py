import os
import signal

import pytest

from ftlaunch.run.folder import RunFolder
from tests.driving import (
    PACED,
    ROOT,
    assert_same_to_rounding,
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    losses,
    started,
    train,
    wait_for_step,
)

WATCHED = f"trainer={ROOT}/tests/own_code.py:WatchedRecipe"
FULL = ["recipe=sft_full", "train.lr=1e-4"]


@pytest.fixture(scope="module")
def single(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("single") / "run", *job)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.release(but_first=1)
def test_two_processes_equal_one(single, job, tmp_path, strategy):
    run = train(
        tmp_path / "run", *job, WATCHED, f"strategy={strategy}", "hardware.processes=2", "train.micro_batch_size=1"
    )
    assert len(events(run, "attempt")[0]["pids"]) == 2
    assert failures(run) == []
    assert_same_to_rounding(run, single)
    assert losses(run, "tokens") == losses(single, "tokens")
    assert events(run, "eval")[-1]["loss"] == pytest.approx(events(single, "eval")[-1]["loss"], abs=1e-4)
    last = events(run, "step")[-1]
    assert last["sharded"] == (RunFolder(run).record().shape.linear_parameters if strategy == "fsdp" else 0)
    assert last["held"] == pytest.approx(last["sharded"] / 2, rel=0.01)


@pytest.mark.parametrize(("strategy", "recipe"), [("ddp", ["lora.dropout=0.1"]), ("fsdp", FULL)])
@pytest.mark.release
def test_killing_one_rank_ends_bit_identical(job, tmp_path, strategy, recipe):
    words = [*job, *recipe, PACED, f"strategy={strategy}", "hardware.processes=2", "checkpoint.every_steps=3"]
    calm, run = train(tmp_path / "calm", *words), tmp_path / "run"
    with started(*words, f"run.dir={run}") as process:
        os.kill(wait_for_step(run, 7, process)[1], signal.SIGKILL)
        finish(process)
    assert failures(run) == [("crash", "retry")]
    assert events(run, "failure")[0]["rank"] == 1
    assert_same_weights(run, calm)


@pytest.mark.release
def test_a_checkpoint_resumes_on_another_number_of_processes(job, tmp_path):
    words = [*job, *FULL, "checkpoint.every_steps=1", "recovery.drill=precision@4,precision@7"]
    calm = train(tmp_path / "calm", *job, *FULL)
    run = train(tmp_path / "run", *words, "strategy=fsdp", "hardware.processes=2", expect=1)
    assert len(list((run / "checkpoints" / "step-000003").glob("*.safetensors"))) == 2
    ftlaunch("resume", run, "strategy=single", "hardware.processes=1", expect=1)
    ftlaunch("resume", run, "strategy=fsdp", "hardware.processes=2")
    assert [(len(event["pids"]), event["from_step"]) for event in events(run, "attempt")] == [(2, 0), (1, 3), (2, 6)]
    assert_same_to_rounding(run, calm)


@pytest.mark.release
def test_one_rank_out_of_memory_shrinks_them_all(single, job, tmp_path):
    run = train(tmp_path / "run", *job, "hardware.processes=2", "recovery.drill=out_of_memory@3,nonfinite@6")
    assert failures(run) == [("out_of_memory", "shrink"), ("nonfinite", "retry")]
    assert RunFolder(run).plan().micro_batch_size == 1
    assert_same_to_rounding(run, single)


@pytest.mark.parametrize("architecture", ["gpt2", "t5"])
@pytest.mark.release
def test_fsdp_shards_other_architectures_and_grows_a_vocabulary(job, tiny, tmp_path, architecture):
    model = tiny("gpt2", chat=False, pad=False) if architecture == "gpt2" else tiny("t5", chat=False)
    words = [*job, *FULL, WATCHED, f"model.name={model}", "train.max_steps=4", "tokenizer.add_tokens=[<new>]"]
    run = train(tmp_path / "run", *words, "strategy=fsdp", "hardware.processes=2")
    assert events(run, "step")[-1]["sharded"] > 0
    assert_same_to_rounding(run, train(tmp_path / "single", *words))
