"""How someone's command is started on one node."""

import os
from dataclasses import dataclass
from pathlib import Path

from ftlaunch import attach
from ftlaunch.cluster.command_nodes import TORCHRUN_STOPPING, node_command, node_variables
from ftlaunch.cluster.placement import Placement
from ftlaunch.processes.keeper import KEEP
from ftlaunch.processes.task import Call


@dataclass(frozen=True)
class Command:
    words: list[str]
    folder: Path
    environment: dict[str, str]
    """What the hardware's checks have added."""
    gpus: int


@dataclass(frozen=True)
class Start:
    """What the leader decides for an attempt."""

    attempt: int
    link: Path
    port: int


def keeper_call(command: Command, start: Start, place: Placement, heartbeats: Path, launch_blocking: bool) -> Call[int]:
    """Returns the call that runs the command, with the variables that attach ftlaunch and place it among the nodes."""
    paths = [str(Path(attach.__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {"PYTHONUNBUFFERED": "1"} | TORCHRUN_STOPPING | dict(os.environ)
    environment |= command.environment
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    environment["FTLAUNCH_ATTACH"] = str(start.link)
    environment["FTLAUNCH_HEARTBEATS"] = str(heartbeats)
    if launch_blocking:
        environment["CUDA_LAUNCH_BLOCKING"] = "1"
    if place.size == 1:
        return KEEP(command.words, command.folder, environment)
    words = node_command(command.words, place, start.port, command.gpus)
    return KEEP(words, command.folder, environment | node_variables(place, start.port))
