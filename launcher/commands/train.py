"""Checks, plans and trains. The same command again continues an unfinished run."""

import argparse
import importlib.metadata
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ftlaunch.commands import COMMANDS
from ftlaunch.commands.options import Parser, config_from
from ftlaunch.common.terminal import say
from ftlaunch.config.keys import all_keys, default_of, spelled
from ftlaunch.findings import Exit

if TYPE_CHECKING:
    from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("", __doc__, help=False)
    parser.add_config()
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.add_argument("--cfg", "-c", choices=["job", "all"], help="print the config and stop")
    # `--cfg` always resolves; Hydra's users add this by habit.
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--multirun", "-m", action="store_true", help="a run for each combination of listed values")
    arguments = parser.parse(argv)
    if arguments.version:
        say(f"ftlaunch {importlib.metadata.version('ftlaunch')}")
    elif arguments.help:
        sys.stdout.write(_help())
    elif arguments.cfg:
        from ftlaunch.config.compose import config_to_yaml
        from ftlaunch.config.storing import without_secrets

        sys.stdout.write(config_to_yaml(without_secrets(config_from(arguments))))
    else:
        return _train(arguments, argv)
    return Exit.DONE


def _train(arguments: argparse.Namespace, argv: list[str]) -> int:
    from ftlaunch.backends.slurm_job import on_all_nodes
    from ftlaunch.launch.main import launch  # --help should not wait for these.
    from ftlaunch.launch.sweep import run_sweep

    if arguments.multirun:
        return on_all_nodes(argv, partial(run_sweep, arguments.overrides, partial(config_from, arguments)))
    return on_all_nodes(argv, partial(launch, config_from(arguments), _original_run(arguments)))


def _original_run(arguments: argparse.Namespace) -> "RunFolder | None":
    """Finds the run whose stored `config.yaml` the command names, if it names one."""
    from ftlaunch.run.folder import RunFolder

    file = Path(arguments.config_dir or "") / (arguments.config_name or "config")
    run = RunFolder(file.parent)
    is_named = arguments.config_dir or arguments.config_name
    return run if is_named and file.stem == run.config_file.stem and run.exists() else None


def _help() -> str:
    commands = "".join(f"  {name:<11} {purpose}\n" for name, purpose in COMMANDS.items())
    keys = "".join(
        f"  {f'{key}={spelled(default_of(field))}':<36} {field.metadata['doc']}\n" for key, field in all_keys().items()
    )
    return f"""usage: ftlaunch [COMMAND] [FILE.yaml] [KEY=VALUE ...]

  ftlaunch recipe=sft_lora
  ftlaunch data.path=train.csv data.prompt="Q: {{question}}" data.response=answer run.dir=runs/mine
  ftlaunch mine.yaml train.lr=1e-4

commands (each has its own --help):
{commands}
flags:
  --config-dir DIR --config-name NAME  FILE.yaml in Hydra's spelling; the folder may hold groups too
  --cfg job                            print the config and stop
  --multirun                           a run for each combination, as in train.lr=1e-4,3e-4
  --version

keys, with their defaults:
{keys}"""
