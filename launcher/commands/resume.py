"""Continues a run from its stored config. Execution settings may change, and the run may be made longer."""

from dataclasses import replace

from ftlaunch.commands.options import Parser
from ftlaunch.launch.slurm_job import launch_in_job
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_overrides()
    arguments = parser.parse(argv)
    run = RunFolder.open(arguments.run)
    config = run.config(arguments.overrides)
    return launch_in_job(replace(config, run=replace(config.run, dir=str(run.path))), ["resume", *argv])
