"""Real processes and real signals. Dropout is on, evaluations come in between, and step 5 begins the second epoch."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from tests.driving import (
    PACED,
    ROOT,
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    is_gone,
    started,
    train,
    wait_for,
    wait_for_step,
)


@pytest.fixture(scope="module")
def words(job):
    return [*job, PACED, "lora.dropout=0.1", "train.max_steps=14", "checkpoint.every_steps=3"]


@pytest.fixture(scope="module")
def calm(words, tmp_path_factory):
    """It has no evaluations in between, so those must change nothing either."""
    return train(tmp_path_factory.mktemp("calm") / "run", *words)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def command(words, run):
    return [*words, "train.eval_every=2", f"run.dir={run}"]


@pytest.fixture(scope="module")
def halted(words, tmp_path_factory):
    """Stopped by a `stop` cause in step 8, with the checkpoints of steps 3 and 6."""
    run = tmp_path_factory.mktemp("halted") / "run"
    return run, ftlaunch(
        *words, "train.eval_every=2", "recovery.drill=index_out_of_range@8", f"run.dir={run}", expect=1
    )


@pytest.mark.release
def test_a_killed_worker_whose_logs_were_deleted(calm, command, run):
    with started(*command) as process:
        (worker,) = wait_for_step(run, 7, process)
        shutil.rmtree(run / "logs")
        os.kill(worker, signal.SIGKILL)
        finish(process)
    assert failures(run) == [("crash", "retry")]
    assert events(run, "attempt")[1]["from_step"] >= 6
    assert_same_weights(run, calm)


@pytest.mark.release
def test_a_restart_with_every_fast_path_in_bf16(job, run, tmp_path):
    words = [*job, "train.precision=bf16", "checkpoint.every_steps=3"]
    assert_same_weights(train(run, *words, "recovery.drill=crash@8"), train(tmp_path / "calm", *words))
    assert events(run, "attempt")[1]["from_step"] == 6


def test_a_killed_supervisor_takes_its_workers_and_frees_the_folder(calm, command, run):
    with started(*command, "recovery.drill=hang@8") as process:
        (worker,) = wait_for_step(run, 7, process)
        assert "in use" in ftlaunch(*command, expect=2).stderr
        process.kill()
        wait_for(lambda: is_gone(worker))
    ftlaunch(*command)
    assert_same_weights(run, calm)


@pytest.mark.release
def test_a_supervisor_killed_in_mid_save(calm, command, run):
    with started(*command) as process:
        wait_for_step(run, 4, process)
        staging = run / "checkpoints" / ".writing-000009"
        staging.mkdir()
        # The worker blocks where it opens the manifest, with the tensors written and the folder not yet renamed.
        os.mkfifo(staging / f".manifest.json.{events(run, 'attempt')[0]['pids'][0]}")
        wait_for((staging / "state.json").exists, process)
        process.kill()
    ftlaunch(*command)
    assert events(run, "attempt")[1]["from_step"] == 6
    assert_same_weights(run, calm)


def test_a_stopped_worker_is_a_hang_and_leaves_its_stack(calm, command, run):
    with started(*command, "recovery.hang_seconds=4") as process:
        os.kill(wait_for_step(run, 7, process)[0], signal.SIGSTOP)
        finish(process)
    assert failures(run) == [("hang", "retry")]
    assert "most recent call first" in (run / "logs" / "attempt-1-rank-0.log").read_text()
    assert_same_weights(run, calm)


@pytest.mark.release
def test_each_stop_signal_saves_and_exits_75(calm, command, run):
    for step, number in zip((1, 4, 7, 10), (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP), strict=True):
        with started(*command) as process:
            wait_for_step(run, max([step, *(event["step"] + 1 for event in events(run, "end"))]), process)
            process.send_signal(number)
            finish(process, expect=75)
        end = events(run, "end")[-1]
        assert (end["status"], end["step"]) == ("stopped", events(run, "step")[-1]["step"])
    ftlaunch("resume", run)
    assert len(events(run, "step")) == 14
    assert_same_weights(run, calm)


@pytest.mark.release
def test_under_nohup_a_closed_terminal_does_not_end_the_run_and_the_supervisor_never_imports_torch(command, run):
    script = "import sys; from ftlaunch.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    with started(*command, "recovery.drill=cuda_fault@2", launcher=["nohup", sys.executable, "-c", script]) as process:
        wait_for_step(run, 2, process)
        process.send_signal(signal.SIGHUP)
        process.stdout.close()
        assert process.wait() == 0
    assert events(run, "end")[-1]["status"] == "finished"


def test_a_second_interrupt_stops_at_once(command, run):
    with started(*command, "recovery.drill=hang@5", "recovery.hang_seconds=1000") as process:
        (worker,) = wait_for_step(run, 4, process)
        wait_for(lambda: any((run / "logs").glob("drills/*")), process)
        wait_for(lambda: process.send_signal(signal.SIGINT) or events(run, "end"))
        finish(process, expect=75)
    assert is_gone(worker)
    assert events(run, "end")[-1]["step"] == 3


@pytest.mark.release
def test_faults_in_backward_in_saving_and_a_one_off_nan(calm, command, run):
    ftlaunch(*command, "recovery.drill=crash@2,cuda_fault@7,nonfinite@8,crash_in_save@9,unknown@11")
    assert [cause for cause, _ in failures(run)] == ["crash", "cuda_fault", "nonfinite", "crash", "unknown"]
    assert "SIGSEGV" in events(run, "failure")[0]["message"]
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 0, 6, 6, 6, 9]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000012", "step-000014"]
    assert_same_weights(run, calm)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-100], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
    ids=["truncated", "flipped"],
)
@pytest.mark.release(but_first=1)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(calm, halted, run, damage):
    shutil.copytree(halted[0], run)
    file = run / "checkpoints" / "step-000006" / "rank-00000.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    assert "step 6 is damaged" in ftlaunch("resume", run).stderr
    assert events(run, "attempt")[-1]["from_step"] == 3
    assert_same_weights(run, calm)


def test_a_stop_cause_makes_no_further_attempt(halted):
    run, done = halted
    assert failures(run) == [("index_out_of_range", "stop")]
    assert len(events(run, "attempt")) == 1
    assert events(run, "end")[-1]["status"] == "failed"
    for part in (
        "error: index_out_of_range in step 8",
        "evidence: RuntimeError: CUDA error: device-side",
        "fix: ",
        "rows.jsonl line",
    ):
        assert part in done.stderr


def test_changed_data_is_refused(halted, rows, run, tmp_path):
    shutil.copytree(halted[0], run)
    changed = tmp_path / "rows.jsonl"
    changed.write_text(rows.read_text().replace("What is 3 ", "What was 3 "))
    assert "the data has changed" in ftlaunch("resume", run, f"data.path={changed}", expect=2).stderr
    assert events(run) == events(halted[0])


def test_a_fault_that_repeats_shows_its_rows_and_gets_one_blocking_rerun(command, run):
    done = ftlaunch(*command, "recovery.drill=cuda_fault@2x9", expect=1)
    assert [action for _, action in failures(run)] == ["retry", "retry", "stop"]
    assert "CUDA_LAUNCH_BLOCKING=1" in done.stderr
    assert len(events(run, "failure")[1]["rows"]) == 4


def test_a_diverging_run_stops_and_saves_no_nan(job, run):
    from safetensors.torch import load_file

    done = ftlaunch(*job, "train.lr=1e30", "checkpoint.every_steps=1", f"run.dir={run}", expect=1)
    assert failures(run) == [("nonfinite", "retry"), ("nonfinite", "stop")]
    assert "learning rate" in done.stderr
    saved = [tensor for file in run.glob("checkpoints/*/*.safetensors") for tensor in load_file(file).values()]
    assert saved
    assert all(tensor.isfinite().all() for tensor in saved)


def test_a_nan_that_comes_back_raises_the_precision(job, run):
    ftlaunch(*job, "train.precision=bf16", "recovery.drill=nonfinite@3x2", f"run.dir={run}")
    assert [event["remark"] for event in events(run, "failure")] == ["", "now in fp32"]


@pytest.mark.release
def test_a_write_that_fails_loses_nothing_that_was_saved(calm, command, run):
    with started(*command) as process:
        resource.prlimit(wait_for_step(run, 4, process)[0], resource.RLIMIT_FSIZE, (100_000, 100_000))
        finish(process, expect=1)
    assert failures(run) == [("disk_full", "stop")]
    ftlaunch(*command)
    assert events(run, "attempt")[1]["from_step"] >= 3
    assert_same_weights(run, calm)


@pytest.mark.release
def test_a_really_full_disk(calm, words, tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    run, ballast = tmp_path / "run", tmp_path / "ballast"
    try:
        with started(*words, f"run.dir={run}") as process:
            wait_for_step(run, 4, process)
            subprocess.run(["dd", "if=/dev/zero", f"of={ballast}", "bs=4k"], capture_output=True)
            assert "disk_full" in finish(process, expect=1)
        assert events(run, "end")[-1]["status"] == "failed"
        assert "GiB free" in ftlaunch("resume", run, expect=2).stderr
        ballast.unlink()
        ftlaunch("resume", run)
        assert events(run, "attempt")[1]["from_step"] >= 3
        assert_same_weights(run, calm)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.release
def test_random_kills(tiny, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from random_kills import compare

    from tests.warm import Launch

    assert compare(tiny(), tmp_path, wanted=5, seed=0, start=Launch) == (5, True)
