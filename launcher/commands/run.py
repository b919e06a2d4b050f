"""Supervises your own training command: `ftlaunch run [KEY=VALUE ...] -- python train.py ...`."""

from pathlib import Path

from ftlaunch.commands import CONFIG_ENDINGS
from ftlaunch.commands.options import Parser, config_from, split_command
from ftlaunch.common.terminal import command_line
from ftlaunch.config.keys import COMMAND_KEYS
from ftlaunch.findings import refuse


def main(argv: list[str]) -> int:
    own, command = split_command(argv)
    if not command and own and not (own[0].startswith("-") or "=" in own[0] or own[0].endswith(CONFIG_ENDINGS)):
        fix = f"write `{command_line('ftlaunch', 'run', '--', *own)}`"
        raise refuse("usage", "a command of your own goes after --", fix)
    parser = Parser("run", __doc__)
    parser.add_config(", ".join(key + "*" * key.endswith(".") for key in COMMAND_KEYS))
    arguments = parser.parse(own)
    from ftlaunch.launch.command import launch_command  # --help should not wait for it.

    return launch_command(config_from(arguments), command, Path.cwd())
