"""Trains in the test's own process, for tests of numbers. Signals, restarts and ranks need `driving.train`."""

import pkgutil
import tempfile
from pathlib import Path

import torch

from ftlaunch.config.compose import load_config
from ftlaunch.hardware.machine import Machine, TorchBuild
from ftlaunch.launch import preflight
from ftlaunch.launch.setup import set_up
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.job import Job
from ftlaunch.worker.session import run_session

MACHINE = Machine(os="linux", host_memory_gib=16, torch=TorchBuild(version=torch.__version__))


class InThisProcess:
    """Stands in for the supervisor's children."""

    def run(self, call):
        return pkgutil.resolve_name(call.task.function)(*call.arguments)


def train_here(folder, *words, machine=MACHINE):
    """Does what `ftlaunch WORDS` does in its children, and returns the folder."""
    run = RunFolder(folder)
    config = load_config([*words, f"run.dir={run.path}"])
    with tempfile.TemporaryDirectory() as scratch:
        inspection = preflight.inspect(config, Path(scratch) / "tokenizer", run if run.exists() else None)
        run.path.mkdir(exist_ok=True)
        _, plan, _ = set_up(run, config, InThisProcess(), machine, inspection, inspection.findings, None)
        step = checkpoints.last_step(run.checkpoints)
        weights = inspection.model.folder
        job = Job(run=run, config=config, plan=plan, from_step=step, weights=weights, scratch=Path(scratch))
        run_session(job, HeartbeatWriter(job.heartbeat_file))
    return folder
