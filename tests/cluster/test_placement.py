import json
import subprocess
import sys

import pytest

from ftlaunch.cluster.placement import detect_placement, needs_srun
from ftlaunch.cluster.sbatch import batch_script, check_slurm, time_limit_seconds
from ftlaunch.config.compose import load_config
from ftlaunch.findings import Refusal
from tests.driving import events, ftlaunch


def step(per_node="2(x2)", tasks=4, **more):
    variables = {
        "JOB_ID": 7,
        "STEP_ID": 0,
        "STEP_NUM_TASKS": tasks,
        "STEP_TASKS_PER_NODE": per_node,
        "PROCID": 3,
        "LOCALID": 1,
        **more,
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"MASTER_ADDR": "127.0.0.1"}


def test_one_task_per_gpu_is_adopted():
    place = detect_placement(step(GPUS_ON_NODE=2))
    assert (place.index, place.size, place.local_index, place.nodes, place.adopted, place.job) == (
        3,
        4,
        1,
        2,
        True,
        "slurm-7",
    )


@pytest.mark.parametrize("environment", [step(GPUS_PER_TASK=1, GPUS_ON_NODE=1), step(GPUS_ON_NODE=2)])
def test_tasks_that_are_bound_to_their_gpus_are_refused(environment):
    with pytest.raises(Refusal) as refusal:
        detect_placement(environment | {"CUDA_VISIBLE_DEVICES": "0"})
    assert "--gpu-bind=none" in refusal.value.findings[0].fix
    assert detect_placement(step(GPUS_PER_TASK=1, GPUS_ON_NODE=2) | {"CUDA_VISIBLE_DEVICES": "0,1"}).adopted


def test_two_jobs_on_one_node_get_different_ports():
    assert len({detect_placement(step(JOB_ID=number)).port for number in range(100, 600)}) == 500


@pytest.mark.parametrize("environment", [step(GPUS_ON_NODE=8), step("3,1")])
def test_a_contradictory_allocation_is_refused_with_the_lines_to_use(environment):
    with pytest.raises(Refusal) as refusal:
        detect_placement(environment)
    assert "#SBATCH --nodes=2\n    #SBATCH --ntasks-per-node=1" in refusal.value.findings[0].fix


def test_only_a_bare_command_on_several_nodes_needs_srun():
    assert needs_srun({"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2"})
    assert not needs_srun({"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"})
    assert not needs_srun(step(JOB_NUM_NODES=2))


@pytest.mark.parametrize(
    ("text", "seconds"), [("5", 300), ("5:30", 330), ("1:00:01", 3601), ("1-2", 93600), ("1-0:1", 86460), ("4h", None)]
)
def test_time_limits(text, seconds):
    assert time_limit_seconds(text) == seconds


def test_users_text_in_the_script_stays_text(tmp_path):
    words = ["data.prompt=Q: '{q}' $(touch hit) `touch hit` \"x\"\n#SBATCH --nodes=9", "run.dir=a b;touch hit"]
    srun = tmp_path / "srun"  # a stand-in that records its arguments
    srun.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv[-2:]))")
    srun.chmod(0o755)
    script = batch_script(load_config(["slurm.account=a b"]), words)
    assert "#SBATCH --account='a b'" in script
    done = subprocess.run(
        ["/bin/bash", "-c", script], env={"PATH": str(tmp_path)}, capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout) == words
    assert "line break" in next(check_slurm(load_config(["slurm.partition=a\ntouch hit"]).slurm)).message


def test_a_dry_run_prints_the_script_and_leaves_nothing(job, tmp_path):
    done = ftlaunch("submit", *job, "slurm=two_nodes", "slurm.time=1:00:00", "--dry-run", cwd=tmp_path)
    assert done.stdout.startswith("#!/bin/bash\n#SBATCH")
    assert "#SBATCH --gpus-per-node=8\n" in done.stdout
    assert list(tmp_path.iterdir()) == []


def test_one_failure_does_not_stop_a_sweep(job, tmp_path):
    done = ftlaunch(
        "--multirun",
        *job,
        "train.max_steps=3",
        "train.lr=1e30,-1,1e-3",
        "data.prompt=Be brief, {prompt}",
        "run.dir=sweep",
        cwd=tmp_path,
        expect=1,
    )
    assert [line.split()[2] for line in done.stdout.splitlines()[-3:]] == ["failed", "refused", "finished"]
    assert events(tmp_path / "sweep" / "2", "end")[0]["step"] == 3
