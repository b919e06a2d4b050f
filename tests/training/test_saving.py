import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from ftlaunch.backends.sbatch import batch_script, check_signal
from ftlaunch.common.files import checksum
from ftlaunch.model import tensor_files
from ftlaunch.planning.planner import make_plan
from ftlaunch.planning.saving import save_seconds
from ftlaunch.processes.heartbeat import Beat, Phase, Watchdog
from ftlaunch.run.clock import Clock
from tests.driving import assert_same_weights, events, finish, ftlaunch, started, train, wait_for_step
from tests.field import inputs, plan_for

SLOW_DISK = f"trainer={Path(__file__).parent / 'slow_disk.py'}:SlowDiskRecipe"
FULL = ("recipe=sft_full", "data.max_length=512")


def overtaken(run):
    """The checkpoints that became whole after a later step."""
    step, found = 0, []
    for event in events(run):
        step = event["step"] if event["event"] == "step" else step
        found += [event["step"]] if event["event"] == "checkpoint" and event["step"] < step else []
    return found


def assert_resumes_to_the_same_weights(run, step):
    again = shutil.copytree(run, run.with_name("again"), ignore=shutil.ignore_patterns("model", "step-00000[45]"))
    ftlaunch("resume", again)
    assert events(again, "attempt")[-1]["from_step"] == step
    assert_same_weights(again, run)


@pytest.mark.parametrize("copied", [False, True])
def test_files_written_in_pieces_are_plain_safetensors(tmp_path, monkeypatch, copied):
    monkeypatch.setattr(tensor_files, "PIECE_BYTES", 16)
    table, flushes = torch.arange(7, dtype=torch.uint8), []
    tensors = {"table": table, "shared": table, "step": torch.tensor(3.0), "no rows": torch.ones(0, 4)}
    tensors |= {"é": torch.randn(5, 3).bfloat16(), "transposed": torch.randn(9, 4).T}
    given = tensor_files.host_copy(tensors) if copied else tensors
    assert tensor_files.write_file(tmp_path / "ours", given, lambda: flushes.append(1)) == checksum(tmp_path / "ours")
    assert len(flushes) > 9
    torch.testing.assert_close(load_file(tmp_path / "ours"), tensors, rtol=0, atol=0)

    save_file({name: each.contiguous().clone() for name, each in tensors.items()}, tmp_path / "theirs", {"a": "b"})
    tensor_files.stored_tensors(tmp_path / "theirs")["transposed"].read_into(rows := torch.empty(2, 9), first_row=1)
    assert torch.equal(rows, tensors["transposed"][1:3])


@pytest.mark.release
def test_background_saves_survive_a_crash_in_mid_write_and_a_stop(job, on_cpu, tmp_path):
    run = tmp_path / "run"
    words = [*job, SLOW_DISK, "checkpoint.every_steps=3", f"run.dir={run}"]
    ftlaunch(*words, "recovery.drill=crash_in_save@6")
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 3]
    assert [event["step"] for event in events(run, "checkpoint")] == [3, 6, 9, 10]
    assert overtaken(run) == [3, 6, 9]
    assert_same_weights(run, on_cpu)

    with started(*words, "train.max_steps=100000") as process:
        wait_for_step(run, 13, process)
        process.send_signal(signal.SIGTERM)
        finish(process, expect=75)
    assert events(run, "end")[-1]["step"] == events(run, "step")[-1]["step"]


@pytest.mark.release
def test_ranks_write_their_shards_in_the_background(job, tmp_path):
    words = [*job, "recipe=sft_full", "strategy=fsdp", "hardware.processes=2", "train.max_steps=5", SLOW_DISK]
    run = train(tmp_path / "run", *words, "checkpoint.every_steps=2", "checkpoint.keep=3", "data.eval_size=0")
    assert overtaken(run) == [2, 4]
    assert_resumes_to_the_same_weights(run, 2)


@pytest.mark.gpu
def test_a_gpu_goes_on_while_its_copy_is_written(gpu_job, tmp_path):
    run = train(tmp_path / "run", *gpu_job, "recipe=sft_full", "hardware.processes=1", "train.max_steps=5", SLOW_DISK)
    assert overtaken(run) == [3]
    assert_resumes_to_the_same_weights(run, 3)


@given(st.floats(0.01, 500))
def test_the_clock_saves_early_and_at_least_every_half_hour(cost):
    clock, now, saves = Clock(0), 0, []
    while now < 100_000:
        now += 10
        if clock.is_due(now):
            assert now - (saves[-1] + cost if saves else 0) <= (1810.01 if saves else 30)
            saves.append(now)
            clock.note_save(now, now := now + cost)
    assert len(saves) > 40
    assert len(saves) * cost < max(0.02, cost / 1700) * now


@pytest.mark.parametrize(("written", "limit"), [(0, 300), (3000, 3300)])
def test_waiting_for_the_disk_is_a_hang_only_after_the_time_that_the_bytes_need(written, limit):
    watchdog, beats = Watchdog(None, now=0), [Beat(3, Phase.SAVING)]
    for beat in (Beat(1, Phase.TRAINING), Beat(2, Phase.TRAINING), *beats):
        watchdog.is_hung([beat], 0, 0)
    assert next(second for second in range(4000) if watchdog.is_hung(beats, written, second)) == limit + 1


@pytest.mark.parametrize(("host_gib", "has_room"), [(32, False), (64, True)])
def test_the_plan_saves_in_the_background_only_where_the_host_holds_a_copy(host_gib, has_room):
    given = inputs("8xa100", "qwen-3b", *FULL, "hardware.processes=1")
    plan, _ = make_plan(replace(given, machine=replace(given.machine, host_memory_gib=host_gib)))
    assert plan.background_saves == has_room
    assert any(reason.startswith("A checkpoint takes 37.97 GiB") for reason in plan.reasons)


def test_offloaded_shards_count_against_the_room_for_a_copy():
    assert plan_for("2x4090", "llama-7b", *FULL).background_saves
    assert not plan_for("2x4090", "llama-7b", *FULL, "hardware.host_memory_gib=150").background_saves


@pytest.mark.parametrize(
    ("words", "shards", "lead", "is_too_late"),
    [
        ((), 8, 180, False),
        (FULL, 1, 928, False),
        (FULL, 8, 221, False),
        ((*FULL, "slurm.signal_seconds=180"), 1, 180, True),
    ],
)
def test_slurm_warns_in_time_for_the_save_unless_told_otherwise(words, shards, lead, is_too_late):
    given = inputs("8xa100", "llama-7b", *words)
    seconds = save_seconds(given.config, given.shape, "fsdp", shards)
    assert f"--signal=USR1@{lead}\n" in batch_script(given.config, [], seconds)
    assert bool(list(check_signal(given.config.slurm, seconds))) == is_too_late
