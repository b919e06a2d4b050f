"""Tells a command that runs on several nodes where it stands, in the terms of the launchers that people use."""

from pathlib import Path

from ftlaunch.cluster.placement import Placement

TORCHRUN_STOPPING = {
    # SLURM warns every process of a job with SIGUSR1, of which torchrun would die before its workers had saved.
    "PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1",
    # By itself it kills them 30 s after a signal, which a large checkpoint outlasts.
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1800",
}


def node_variables(place: Placement, port: int) -> dict[str, str]:
    """Returns torchrun's options as variables, and what a bare `python train.py` needs to be one rank on each node."""
    meeting = {"MASTER_ADDR": place.address, "MASTER_PORT": port, "NNODES": place.size, "NODE_RANK": place.index}
    for_torchrun = {f"PET_{name}": value for name, value in meeting.items()}
    as_a_rank = {"RANK": place.index, "WORLD_SIZE": place.size, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    return {name: str(value) for name, value in (meeting | for_torchrun | as_a_rank).items()}


def node_command(words: list[str], place: Placement, port: int, gpus: int) -> list[str]:
    """Adds the node's place to `accelerate launch`, which reads it from no variable. Its own options still win."""
    if Path(words[0]).name != "accelerate" or words[1:2] != ["launch"]:
        return words
    options = {
        "num_machines": place.size,
        "num_processes": place.size * max(1, gpus),
        "machine_rank": place.index,
        "main_process_ip": place.address,
        "main_process_port": port,
    }
    return [*words[:2], *(f"--{name}={value}" for name, value in options.items()), *words[2:]]
