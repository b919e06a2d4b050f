"""Against a real two-node SLURM. `make test-slurm` runs these inside `scripts/slurm_cluster.sh`."""

import os
import re
import shlex
import subprocess
import sys
import time

import psutil
import pytest

from tests.driving import (
    FTLAUNCH,
    PACED,
    ROOT,
    assert_same_to_rounding,
    assert_same_weights,
    events,
    failures,
    ftlaunch,
    train,
    wait_for,
    wait_for_step,
)

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(
        "INSIDE_TEST_CLUSTER" not in os.environ, reason="needs the cluster that `make test-slurm` starts"
    ),
]


def slurm(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def wait_until_queue_is_empty():
    wait_for(lambda: time.sleep(0.5) or not slurm("squeue", "--noheader"))


def submit(folder, *words):
    return re.findall(r"job (\d+)", ftlaunch("submit", *words, "slurm.gpus=0", "slurm.cpus=1", cwd=folder).stdout)


@pytest.fixture(scope="module")
def calm(job, tmp_path_factory):
    return train(tmp_path_factory.mktemp("calm") / "run", *job, "hardware.processes=2")


def test_a_two_node_job_finishes(calm, job, tmp_path):
    run = tmp_path / "it's a $(run)"
    submit(tmp_path, *job, "slurm.nodes=2", f"run.dir={run}", "recovery.drill=cuda_fault@5")
    wait_until_queue_is_empty()
    assert failures(run) == [("cuda_fault", "retry")], next(tmp_path.glob("*.out")).read_text()
    assert_same_weights(run, calm)


@pytest.mark.parametrize(
    ("shape", "start"), [("--nodes=2", ""), ("--nodes=1 --ntasks-per-node=2", "srun")], ids=["bare", "task per rank"]
)
def test_a_batch_script_of_ones_own(calm, job, tmp_path, shape, start):
    script = f"#!/bin/bash\n#SBATCH {shape}\n{start} {shlex.join([*FTLAUNCH, *job])}\n"
    number = slurm("sbatch", "--parsable", input=script, cwd=tmp_path).strip()
    wait_until_queue_is_empty()
    (run,) = tmp_path.glob(f"runs/sft_lora-slurm-{number}-*")
    assert events(run, "end"), (tmp_path / f"slurm-{number}.out").read_text()
    assert_same_weights(run, calm)


def test_a_command_of_ones_own_is_queued(tmp_path):
    words = ["slurm.gpus=0", "slurm.cpus=1", "run.dir=run", "--", "printenv", "SLURM_JOB_ID"]
    (number,) = re.findall(r"job (\d+)", ftlaunch("submit", *words, cwd=tmp_path).stdout)
    wait_until_queue_is_empty()
    assert (tmp_path / "run" / "logs" / "attempt-1.log").read_text() == f"{number}\n"
    assert events(tmp_path / "run", "end")[0]["status"] == "finished"


def test_a_script_on_two_nodes_survives_a_kill_and_the_warning_of_its_time_limit(tiny, tmp_path, monkeypatch):
    script = [ROOT / "tests" / "scripts" / "train.py", tiny()]
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    subprocess.run([*torchrun, "--standalone", "--nproc-per-node=2", *script, tmp_path / "calm"], check=True)
    monkeypatch.setenv("PACE", "0.5")
    run = tmp_path / "run"
    words = ["slurm.gpus=0", "slurm.cpus=1", "slurm.nodes=2", f"run.dir={run}", "checkpoint.every_steps=2"]
    done = ftlaunch("submit", *words, "--", *torchrun, *script, tmp_path / "out", cwd=tmp_path)
    (keeper,) = wait_for_step(run, 3)
    psutil.Process(keeper).children(recursive=True)[-1].kill()
    wait_for_step(run, 7)
    (number,) = re.findall(r"job (\d+)", done.stdout)
    slurm("scancel", "--signal=USR1", number)
    wait_for(lambda: events(run, "end"))
    assert events(run, "end")[0]["step"] == events(run, "step")[-1]["step"]
    wait_for(lambda: slurm("squeue", "--noheader", "--format=%T").strip() == "PENDING")
    wait_until_queue_is_empty()
    assert [each["status"] for each in events(run, "end")] == ["stopped", "finished"]
    assert failures(run) == [("crash", "retry")]
    assert_same_weights(tmp_path / "out", tmp_path / "calm")


def test_a_sweep_in_a_batch_script_uses_every_node(job, tmp_path):
    output = run_script(tmp_path, "--nodes=2", "", ["--multirun", *job, "train.lr=1e-3,2e-3"])
    assert output.count("ddp on cpu x 2") == 2, output
    assert [events(tmp_path / "run" / name, "end")[0]["status"] for name in "01"] == ["finished"] * 2


def test_a_contradictory_allocation_is_refused(job, tmp_path):
    done = ftlaunch(*job, launcher=["srun", "--nodes=2", "--ntasks=3", *FTLAUNCH], expect=2, cwd=tmp_path)
    assert "#SBATCH --ntasks-per-node=1" in done.stderr


def test_a_job_at_its_time_limit_requeues_itself(job, tmp_path):
    # SLURM looks at time limits twice a minute, and may warn up to a minute early. The run outlasts the first warning.
    words, run = [*job, "lora.dropout=0.1", "train.max_steps=330"], tmp_path / "run"
    submit(tmp_path, *words, PACED, "slurm.time=2", "slurm.signal_seconds=60", f"run.dir={run}")
    calm = train(tmp_path / "calm", *words)
    wait_for(lambda: time.sleep(0.5) or len(events(run, "end")) > 1 or not slurm("squeue", "--noheader"))
    wait_until_queue_is_empty()
    statuses = [event["status"] for event in events(run, "end")]
    assert (statuses[0], statuses[-1]) == ("stopped", "finished")
    assert_same_weights(run, calm)


def test_scancel_leaves_no_process_and_no_job(job, tmp_path):
    run = tmp_path / "run"
    (number,) = submit(tmp_path, *job, PACED, "train.max_steps=5000", "slurm.nodes=2", f"run.dir={run}")
    wait_for_step(run, 3)
    slurm("scancel", number)
    wait_until_queue_is_empty()
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", number)
    commands = (" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
    assert [command for command in commands if "-m ftlaunch" in command and "tests.warm" not in command] == []


def test_a_sweep_is_queued(job, tmp_path):
    assert len(submit(tmp_path, "--multirun", *job, "train.lr=1e-3,2e-3", "run.dir=sweep")) == 2
    wait_until_queue_is_empty()
    assert [events(tmp_path / "sweep" / name, "step")[0]["lr"] for name in "01"] == [1e-3, 2e-3]


BOUND = "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1"


def run_script(folder, shape, start, words):
    script = f"#!/bin/bash\n#SBATCH {shape}\n{start} {shlex.join([*FTLAUNCH, *words, 'run.dir=run'])}\n"
    subprocess.run(["sbatch", "--wait", "--output=output"], input=script, text=True, cwd=folder, check=False)
    return (folder / "output").read_text()


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("shape", "start"),
    [(BOUND, ""), (BOUND, "srun --gpu-bind=none"), ("--nodes=2 --gpus=4 --ntasks-per-gpu=1", "")],
    ids=["bare", "unbound", "bare, with a task for each GPU"],
)
def test_every_allocated_gpu_trains(gpu_job, on_cpu, tmp_path, shape, start):
    words = [*gpu_job, "train.precision=fp32", "recovery.drill=cuda_fault@5"]
    output = run_script(tmp_path, shape, start, words)
    assert "ddp on cuda x 4" in output
    assert failures(tmp_path / "run") == [("cuda_fault", "retry")]
    assert_same_to_rounding(tmp_path / "run", on_cpu)


@pytest.mark.simulator
def test_tasks_that_are_bound_to_their_gpus_are_refused(gpu_job, tmp_path):
    assert "--gpu-bind=none" in run_script(tmp_path, BOUND, "srun", gpu_job)
    assert not (tmp_path / "run").exists()


@pytest.mark.simulator
def test_a_submitted_job_uses_only_the_gpus_that_it_was_given(gpu_job, on_cpu, tmp_path):
    words = [*gpu_job, "train.precision=fp32", "slurm.nodes=2", "slurm.gpus=1", "slurm.cpus=1", "run.dir=run"]
    ftlaunch("submit", *words, cwd=tmp_path)
    wait_until_queue_is_empty()
    assert "ddp on cuda x 2" in next(tmp_path.glob("*.out")).read_text()
    assert_same_to_rounding(tmp_path / "run", on_cpu)
