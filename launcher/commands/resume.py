"""Continues a run from its stored config. Execution settings may change, and the run may be made longer."""

from dataclasses import replace

from ftlaunch.backends.slurm_job import on_all_nodes
from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import print_findings
from ftlaunch.config.storing import lost_secrets
from ftlaunch.findings import warning
from ftlaunch.launch.command import resume_command
from ftlaunch.launch.main import launch
from ftlaunch.launch.mirroring import config_from_mirror
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_overrides()
    arguments = parser.parse(argv)
    if not (config := config_from_mirror(arguments.run, arguments.overrides)):
        run = RunFolder.open(arguments.run, or_command=True)
        config = run.config(arguments.overrides)
        config = replace(config, run=replace(config.run, dir=str(run.path)))
        if run.is_command():
            return resume_command(run, config)
    for key in (lost := lost_secrets(config)):
        message = f"the secret in {key} was not stored, so the run goes on without it"
        print_findings([warning("access", message, f"give {key} again, or set the variable that held the secret")])
    if "checkpoint.mirror" in lost:
        config = replace(config, checkpoint=replace(config.checkpoint, mirror=None))
    return on_all_nodes(["resume", *argv], lambda: launch(config, is_resume=True))
