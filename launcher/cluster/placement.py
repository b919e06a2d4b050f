"""Where this process stands among those that torchrun, accelerate, srun, mpirun or Kubernetes started."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from ftlaunch.cluster.foreign_launchers import foreign_place, is_under_mpirun
from ftlaunch.findings import refuse

# below Linux's ephemeral range
FIRST_PORT = 15000
PORTS = 15000
STEP_STRIDE = 4099  # keeps a job's steps away from the ports of the jobs that were queued beside it


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Every process that a launcher starts becomes a supervisor."""

    index: int = 0
    size: int = 1
    local_index: int = 0
    local_size: int = 1
    adopted: bool = False
    """The launcher started one process for each rank, so this one supervises exactly one worker."""
    address: str = "127.0.0.1"
    port: int = 0
    job: str | None = None
    """Names the SLURM job through its requeues, for the default run folder."""
    is_restart: bool = False
    """torchrun has started its ranks again, after one of them died."""
    is_in_job: bool = False
    """This is a pod of a Kubernetes Job, which replaces it or not by its exit status."""

    @property
    def is_ended_soon(self) -> bool:
        """Whether a launcher or a scheduler kills this process soon after it has asked it to stop."""
        return bool(self.job) or self.adopted or self.size > 1

    @property
    def nodes(self) -> int:
        return self.size // self.local_size

    @property
    def node_name(self) -> str:
        return f"node {self.index // self.local_size} ({os.environ.get('SLURMD_NODENAME') or socket.gethostname()})"


def detect_placement(environment: Mapping[str, str] = os.environ) -> Placement:
    if {"RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"} <= environment.keys():
        return _under_torchrun(environment)
    # mpirun reaches a SLURM job's nodes through srun, so its processes have the variables of both.
    if "SLURM_JOB_ID" in environment and not is_under_mpirun(environment):
        placement = _under_slurm(environment)
        if placement.size > 1 or "RANK" not in environment:
            return placement
    place = foreign_place(environment)
    if not place:
        return Placement(job=_slurm_job(environment))
    is_in_job = "JOB_COMPLETION_INDEX" in environment
    return Placement(**asdict(place), adopted=place.local_size > 1, job=_slurm_job(environment), is_in_job=is_in_job)


def needs_srun(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether this is a bare `ftlaunch` in a batch script, which must reach the job's other nodes itself."""
    is_alone = "SLURM_JOB_ID" in environment and not _is_step(environment) and "RANK" not in environment
    return is_alone and not is_under_mpirun(environment) and int(environment.get("SLURM_JOB_NUM_NODES", 1)) > 1


def _is_step(environment: Mapping[str, str]) -> bool:
    # The batch script and salloc's shell have step ids too, at the very top of the range.
    return "SLURM_STEP_NUM_TASKS" in environment and 0 <= int(environment.get("SLURM_STEP_ID", -1)) < 2**31


def _slurm_job(environment: Mapping[str, str]) -> str | None:
    """Names the run after a batch job, but not after an interactive allocation, which runs many commands."""
    if "SLURM_JOB_ID" not in environment or "SLURM_PTY_PORT" in environment:
        return None
    return f"slurm-{environment['SLURM_JOB_ID']}"


def _under_torchrun(environment: Mapping[str, str]) -> Placement:
    size = int(environment["WORLD_SIZE"])
    return Placement(
        index=int(environment["RANK"]),
        size=size,
        local_index=int(environment["LOCAL_RANK"]),
        local_size=int(environment.get("LOCAL_WORLD_SIZE", size)),
        adopted=True,
        address=environment["MASTER_ADDR"],
        port=int(environment["MASTER_PORT"]),
        job=_slurm_job(environment),
        is_restart=environment.get("TORCHELASTIC_RESTART_COUNT", "0") != "0",
    )


def _under_slurm(environment: Mapping[str, str]) -> Placement:
    job = _slurm_job(environment)
    tasks = int(environment["SLURM_STEP_NUM_TASKS"]) if _is_step(environment) else 1
    if tasks == 1:
        return Placement(job=job)
    counts = _tasks_per_node(environment["SLURM_STEP_TASKS_PER_NODE"])
    per_node = counts[0]
    gpus = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    visible = [each for each in environment.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
    binds_gpus = any(name in environment for name in ("SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPU_BIND"))
    if 0 < len(visible) < per_node and (binds_gpus or len(visible) < gpus):
        message = "each task sees only its own GPU, and NCCL needs to see all of a node's to connect them"
        raise refuse("allocation", message, "leave srun out, or write `srun --gpu-bind=none`")
    if len(set(counts)) > 1 or (per_node > 1 and gpus and per_node != gpus):
        has = f", each with {gpus} GPU(s)" if gpus else ""
        lines = [f"--nodes={len(counts)}", "--ntasks-per-node=1", *([f"--gpus-per-node={gpus}"] if gpus else [])]
        message = f"this job has {environment['SLURM_STEP_TASKS_PER_NODE']} tasks on its nodes{has}"
        fix = "start one task per node, or one per GPU:" + "".join(f"\n    #SBATCH {line}" for line in lines)
        raise refuse("allocation", message, fix)
    number = int(environment["SLURM_JOB_ID"]) + STEP_STRIDE * int(environment["SLURM_STEP_ID"])
    return Placement(
        index=int(environment["SLURM_PROCID"]),
        size=tasks,
        local_index=int(environment["SLURM_LOCALID"]),
        local_size=per_node,
        adopted=per_node > 1,
        address=environment.get("MASTER_ADDR") or _address_of_first(environment["SLURM_STEP_NODELIST"]),
        port=int(environment.get("MASTER_PORT", FIRST_PORT + number % PORTS)),
        job=job,
    )


def _tasks_per_node(text: str) -> list[int]:
    """`2(x3),1` is two tasks on each of three nodes, and one on a fourth."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, times in groups for _ in range(int(times or 1))]


def _address_of_first(node_list: str) -> str:
    """`gpu[03-05,9],big1` starts with `gpu03`. A node's name need not be its address, so SLURM is asked."""
    name = re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]
    try:
        shown = subprocess.run(["scontrol", "show", "node", name], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return name
    address = re.search(r"NodeAddr=(\S+)", shown)
    return address[1] if address else name
