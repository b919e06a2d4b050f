"""Supervises your own training command: `ftlaunch run [KEY=VALUE ...] -- python train.py ...`."""

from pathlib import Path

from ftlaunch.commands.options import Parser, config_from, split_command


def main(argv: list[str]) -> int:
    own, command = split_command(argv)
    parser = Parser("run", __doc__)
    parser.add_config()
    arguments = parser.parse(own)
    from ftlaunch.launch.command import launch_command  # --help should not wait for it.

    return launch_command(config_from(arguments), command, Path.cwd())
