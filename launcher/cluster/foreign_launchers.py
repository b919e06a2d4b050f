"""Reads a process's place in its job from the variables of MPI and of Kubernetes' operators."""

from collections.abc import Mapping
from dataclasses import dataclass

from ftlaunch.findings import refuse

TORCH_PORT = 29500
UNSET = ("", "-1")
USE_TORCHRUN = "start it with `torchrun --nnodes NODES --nproc-per-node 1 ... -m ftlaunch`"
IF_INDEPENDENT = "if each process is meant to train a run of its own, set WORLD_SIZE=1"


@dataclass(frozen=True)
class Convention:
    """The variables in which one kind of launcher gives a process its place."""

    index: str
    sizes: tuple[str, ...]
    local_index: str = ""
    """Unset where the launcher starts one process on each node."""
    local_size: str = ""
    is_proof: bool = True
    """Whether the index alone shows that there may be other processes."""


@dataclass(frozen=True, kw_only=True)
class Place:
    index: int
    size: int
    local_index: int
    local_size: int
    address: str
    port: int


NODE_COUNTS = ("PET_NNODES", "NNODES", "NUM_NODES", "WORLD_SIZE")
MPI = (
    Convention(
        "OMPI_COMM_WORLD_RANK", ("OMPI_COMM_WORLD_SIZE",), "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    Convention(
        "MV2_COMM_WORLD_RANK", ("MV2_COMM_WORLD_SIZE",), "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"
    ),
    Convention("PMI_RANK", ("PMI_SIZE",), "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    Convention("PMI_ID", ("PMI_SIZE", "WORLD_SIZE"), "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
CONVENTIONS = (
    *MPI,
    # Kubeflow counts a node's processes into WORLD_SIZE, so the counts of nodes come first.
    Convention("PET_NODE_RANK", NODE_COUNTS),
    Convention("RANK", ("PET_NNODES", "WORLD_SIZE"), "LOCAL_RANK", "LOCAL_WORLD_SIZE", is_proof=False),
    Convention("NODE_RANK", NODE_COUNTS, is_proof=False),
    Convention("PMIX_RANK", ("PMIX_SIZE", "WORLD_SIZE"), "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    Convention("JOB_COMPLETION_INDEX", NODE_COUNTS),
)


def is_under_mpirun(environment: Mapping[str, str]) -> bool:
    """Whether mpirun started this process. srun imitates some of its variables, but not the local rank."""
    return any(each.index in environment and each.local_index in environment for each in MPI)


def foreign_place(environment: Mapping[str, str]) -> Place | None:
    """Returns None for a process that is alone. One that has others, but no way to find them, is refused."""
    if environment.get("WORLD_SIZE") == "1":
        return None
    for convention in (each for each in CONVENTIONS if environment.get(each.index, "") not in UNSET):
        index = _number(environment, convention.index)
        size_name = next((name for name in convention.sizes if name in environment), None)
        if size_name:
            return _place(environment, convention, index, size_name)
        if convention.is_proof or index > 0:
            message = f"{convention.index}={index} makes this process part of a job, but nothing gives the job's size"
            fix = f"set WORLD_SIZE to the number of processes and MASTER_ADDR to the first one's host; {IF_INDEPENDENT}"
            raise refuse("allocation", message, fix)
    if environment.get("PET_NNODES", "1") not in ("1", "1:1"):
        message = f"PET_NNODES={environment['PET_NNODES']} describes a job whose nodes get their ranks from torchrun"
        raise refuse("allocation", message, "start it with `torchrun -m ftlaunch`, which reads these variables")
    return None


def _place(environment: Mapping[str, str], convention: Convention, index: int, size_name: str) -> Place | None:
    size = _number(environment, size_name)
    if index >= size:
        message = f"{convention.index}={index} is no place in a job of {size_name}={size}"
        raise refuse("allocation", message, "count the processes from 0")
    if size == 1:
        return None
    local_size = _number(environment, convention.local_size, 1)
    local_index = _number(environment, convention.local_index, 0)
    if size % local_size or index % local_size != local_index:
        message = f"process {index} of {size} is number {local_index} of {local_size} on its node"
        fix = "start one process on each node, or the same number on each with consecutive ranks (--map-by ppr:N:node)"
        raise refuse("allocation", message, fix)
    address = environment.get("PET_MASTER_ADDR") or environment.get("MASTER_ADDR")
    if not address and local_size < size:
        message = f"this process is one of {size} ({size_name}), but nothing says where to meet the others"
        fix = f"give every process MASTER_ADDR, the first one's host, or {USE_TORCHRUN}; {IF_INDEPENDENT}"
        raise refuse("allocation", message, fix)
    return Place(
        index=index,
        size=size,
        local_index=local_index,
        local_size=local_size,
        address=address or "127.0.0.1",
        port=_number(environment, "PET_MASTER_PORT", _number(environment, "MASTER_PORT", TORCH_PORT)),
    )


def _number(environment: Mapping[str, str], name: str, default: int = 0) -> int:
    value = environment.get(name, str(default))
    if not value.isdecimal():
        raise refuse("allocation", f"{name}={value} is not a whole number", f"correct it, or {USE_TORCHRUN}")
    return int(value)
