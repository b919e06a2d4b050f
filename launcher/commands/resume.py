"""Continues a run from its stored config. Execution settings may change, and the run may be made longer."""

from dataclasses import replace

from ftlaunch.commands.options import Parser
from ftlaunch.launch.main import launch
from ftlaunch.launch.slurm_job import on_all_nodes
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("run", metavar="RUN")
    parser.add_overrides()
    arguments = parser.parse(argv)
    run = RunFolder.open(arguments.run)
    config = run.config(arguments.overrides)
    config = replace(config, run=replace(config.run, dir=str(run.path)))
    return on_all_nodes(["resume", *argv], lambda: launch(config))
