import json
import subprocess
import sys

import pytest

from ftlaunch.backends.sbatch import batch_script, check_slurm, time_limit_seconds
from ftlaunch.cluster.placement import detect_placement, needs_srun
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


MEETING = {"MASTER_ADDR": "job-0", "MASTER_PORT": "23456"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{name}": value for name, value in {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items()
}


def placed(variables):
    return detect_placement({name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"RANK": 1, "WORLD_SIZE": 2}, (1, 2, 0, 2, False)),
        ({"RANK": 1, "WORLD_SIZE": 16, "PET_NNODES": 2, "PET_NODE_RANK": 1}, (1, 2, 0, 2, False)),
        ({"JOB_COMPLETION_INDEX": 2, "NNODES": 3}, (2, 3, 0, 3, False)),
        (OPEN_MPI, (3, 4, 1, 2, True)),
        (OPEN_MPI | step("1(x2)", tasks=2, PROCID=1, LOCALID=0) | MEETING, (3, 4, 1, 2, True)),
        ({"PMI_RANK": 2, "PMI_SIZE": 4, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": 2}, (2, 4, 0, 2, True)),
        ({"PMIX_RANK": 1, "WORLD_SIZE": 2}, (1, 2, 0, 2, False)),
        (step() | {"PMI_RANK": 3, "PMI_SIZE": 4, "WORLD_SIZE": 4} | MEETING, (3, 4, 1, 2, True)),
    ],
    ids=["Kubeflow", "8 GPUs a pod", "Indexed Job", "Open MPI", "mpirun in SLURM", "MPICH", "PMIx", "srun with PMI"],
)
def test_other_launchers_give_a_place_in_the_job(variables, expected):
    place = placed(MEETING | variables)
    assert (place.index, place.size, place.local_index, place.nodes, place.adopted) == expected
    assert (place.address, place.port) == ("job-0", 23456)


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({"RANK": 0, "WORLD_SIZE": 2}, "MASTER_ADDR"),
        (OPEN_MPI, "MASTER_ADDR"),
        (OPEN_MPI | MEETING | {"OMPI_COMM_WORLD_RANK": 2}, "--map-by"),
        ({"PMIX_RANK": 0}, "WORLD_SIZE"),
        ({"JOB_COMPLETION_INDEX": 0}, "WORLD_SIZE=1"),
        ({"PET_NNODES": "2:4", "PET_RDZV_ENDPOINT": "job-0:23456"}, "torchrun -m ftlaunch"),
    ],
)
def test_one_of_several_that_cannot_find_the_others_is_refused(variables, fix):
    with pytest.raises(Refusal) as refusal:
        placed(variables)
    assert fix in refusal.value.findings[0].fix


@pytest.mark.parametrize(
    "variables",
    [{"JOB_COMPLETION_INDEX": 3, "WORLD_SIZE": 1}, {"RANK": -1}, {"RANK": 0}, {"PET_NNODES": 1, "PET_NODE_RANK": 0}],
)
def test_a_job_of_one_is_alone(variables):
    assert placed(variables).size == 1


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


@pytest.mark.release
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
