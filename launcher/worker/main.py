"""A worker process, from its job to its exit."""

import logging
import os
import time

from ftlaunch.common.system import on_stop_signals, serve_stack_requests
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run.job import RANK_VARIABLES, ExitReason, Job

# What launchers leave in the environment would make torch and accelerate overrule the plan.
LAUNCHER_PREFIXES = ("ACCELERATE_", "TORCHELASTIC_", "FSDP_", "PMI_", "OMPI_COMM_", "MV2_COMM_", "MPI_LOCAL")


def train(job: Job) -> ExitReason:
    """Sets up this process's signals, logging and environment, waits for the supervisor's go, and trains."""
    serve_stack_requests(job.stacks_file)
    # SLURM signals every process of a job, so a worker takes these as its supervisor does.
    on_stop_signals(lambda *_: job.stop_file.touch())
    heartbeat = HeartbeatWriter(job.heartbeat_file)
    heartbeat.beat()
    _set_rank_variables(job)
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s", level=logging.WARNING, force=True)
    logging.getLogger("ftlaunch").setLevel(logging.INFO)
    while not job.go_file.exists():
        time.sleep(0.005)

    from ftlaunch.worker.session import run_session  # After the environment is set, for a worker started afresh.

    return run_session(job, heartbeat)


def _set_rank_variables(job: Job) -> None:
    """Replaces a launcher's variables with those of this job."""
    for name in list(os.environ):
        if name.startswith(LAUNCHER_PREFIXES) or name in RANK_VARIABLES:
            del os.environ[name]
    os.environ["OMP_NUM_THREADS"] = str(job.plan.threads)
    if job.plan.processes > 1:
        values = (job.rank, job.plan.processes, job.local_rank, job.local_processes, job.address, job.port)
        os.environ.update(zip(RANK_VARIABLES, map(str, values), strict=True))
