"""A bare `ftlaunch` in a batch script of several nodes starts itself on all of them."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable

from ftlaunch.cluster.placement import needs_srun
from ftlaunch.common.system import on_stop_signals

PER_TASK_VARIABLES = (
    *("SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU", "SLURM_CPUS_PER_GPU", "SLURM_TRES_PER_TASK"),
    *("SLURM_GPU_BIND", "SLURM_TRES_BIND"),
)
"""srun takes these for options, and would give each node the share of one of the script's tasks."""


def on_all_nodes(argv: list[str], launch: Callable[[], int]) -> int:
    """Calls `launch`; or, where this process is alone on a job's first node, runs `ftlaunch ARGV` through srun."""
    if not needs_srun():
        return launch()
    nodes = os.environ["SLURM_JOB_NUM_NODES"]
    # One supervisor per node takes all of its node's share, however many tasks the script asked for.
    cores = os.environ.get("SLURM_CPUS_ON_NODE")
    gpus = os.environ.get("SLURM_GPUS_ON_NODE")
    shape = [
        f"--nodes={nodes}",
        f"--ntasks={nodes}",
        "--ntasks-per-node=1",
        *([f"--cpus-per-task={cores}"] if cores else []),
        *([f"--gpus-per-node={gpus}", "--gpu-bind=none"] if gpus else []),
    ]
    environment = {name: value for name, value in os.environ.items() if name not in PER_TASK_VARIABLES}
    with subprocess.Popen(["srun", *shape, sys.executable, "-P", "-m", "ftlaunch", *argv], env=environment) as srun:
        # srun passes SIGUSR1 on to its tasks, but answers SIGTERM by killing them.
        on_stop_signals(lambda *_: srun.send_signal(signal.SIGUSR1))
        return srun.wait()
