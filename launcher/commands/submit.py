"""Checks the config and the data, fetches the weights, and submits the run to SLURM.

With `-- COMMAND` at the end, it submits `ftlaunch run` for a command of your own.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftlaunch.backends.backend import Backend
from ftlaunch.backends.slurm import Slurm
from ftlaunch.commands.options import Parser, config_from, split_command
from ftlaunch.common.files import atomic_write
from ftlaunch.common.secrets import concealed_words, redacted
from ftlaunch.common.terminal import command_line, print_findings, printable, say_labelled, say_waiting
from ftlaunch.config.overrides import split_override
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.findings import Exit, Refusal, error, has_errors
from ftlaunch.integrations.mirror.location import with_checked_mirror
from ftlaunch.launch import inspection
from ftlaunch.launch.command import check_command
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.launch.setup import claimed
from ftlaunch.launch.sweep import members_of
from ftlaunch.planning.saving import save_seconds
from ftlaunch.run import continuation
from ftlaunch.run.folder import RunFolder

NOT_FOR_THE_JOB = re.compile(r"slurm(\..*)?|run\.dir|hardware\.profile")


def main(argv: list[str]) -> int:
    parser = Parser("submit", __doc__)
    parser.add_config()
    parser.add_argument("--dry-run", action="store_true", help="print the batch script; fetch and submit nothing")
    parser.add_argument("--multirun", "-m", action="store_true", help="one job for each combination")
    own, command = split_command(argv)
    arguments = parser.parse(own)
    if not arguments.dry_run:
        Slurm.require_client()
    if "--" in argv:
        _submit_command(arguments, command)
        return Exit.DONE
    jobs = [arguments.overrides]
    if arguments.multirun:
        jobs = [member.overrides for member in members_of(arguments.overrides, partial(config_from, arguments))]
    refused = 0
    for overrides in jobs:
        try:
            _submit(arguments, overrides)
        except Refusal as refusal:
            print_findings(refusal.findings)
            refused += 1
    return Exit.REFUSED if refused else Exit.DONE


def _submit(arguments: argparse.Namespace, overrides: Sequence[str]) -> None:
    config = with_checked_mirror(with_absolute_paths(config_from(arguments, overrides)))
    backend = Slurm(config)
    findings = backend.check()
    if findings:
        raise Refusal(*findings)
    say_waiting("checking the model and the data")
    with inspection.standby_for(config) as children:
        checked = inspection.Inspector(children, config).finish(None)
        if has_errors(checked.findings) or not (checked.model and checked.shape):
            raise Refusal(*checked.findings)
        strategy: str = config.strategy
        ranks = backend.nodes * max(1, backend.gpus_per_node)
        if config.hardware.profile:
            machine, findings = inspection.examine_machine(children, config)
            machine = replace(machine, nodes=backend.nodes)
            plan, _ = inspection.plan_after([], inspection.planner_inputs(config, machine, checked, findings))
            strategy = plan.strategy
            ranks = plan.processes
        saving = save_seconds(config, checked.shape, strategy, ranks)
        print_findings([*checked.findings, *backend.check_stopping(saving)])
        if not arguments.dry_run:
            children.run(inspection.FETCH(config, checked.model))

    words = _words_for_the_job(arguments, overrides)
    if checked.model.revision and not checked.model.adapter:  # With a commit, the job need not ask the hub.
        words.append(f"model.revision={checked.model.revision}")

    def queue(run: RunFolder) -> None:
        if run.exists():
            continuation.check_settings(run, config)
            if checked.data and not config.run.dir:  # Here a new folder can still be chosen; in the job it cannot.
                continuation.check_data(run, config, checked.data)
        _queue(backend, run, [*words, f"run.dir={run.path}"], arguments.dry_run, save_seconds=saving)

    in_run_folder(config, queue, is_quiet=arguments.dry_run)


def _submit_command(arguments: argparse.Namespace, command: list[str]) -> None:
    config = with_checked_mirror(config_from(arguments))
    backend = Slurm(config)
    findings = [*backend.check(), *check_command(config, command, None if backend.has_own_environment else Path.cwd())]
    if arguments.multirun:
        findings.append(error("slurm", "a command of your own is submitted as one job", "leave out --multirun"))
    if findings:
        raise Refusal(*findings)
    words = ["run", *_words_for_the_job(arguments, arguments.overrides)]

    def queue(run: RunFolder) -> None:
        _queue(backend, run, [*words, f"run.dir={run.path}", "--", *command], arguments.dry_run, is_command=True)

    in_run_folder(config, queue, command=command, is_quiet=arguments.dry_run)


def _words_for_the_job(arguments: argparse.Namespace, overrides: Sequence[str]) -> list[str]:
    words = [word for word in overrides if not NOT_FOR_THE_JOB.fullmatch(split_override(word)[0])]
    flags = (("--config-dir", arguments.config_dir), ("--config-name", arguments.config_name))
    return words + [f"{flag}={value}" for flag, value in flags if value]


def _queue(
    backend: Backend,
    run: RunFolder,
    words: list[str],
    dry_run: bool,
    *,
    save_seconds: float = 0,
    is_command: bool = False,
) -> None:
    """Submits a job that runs `ftlaunch WORDS`, and keeps a copy of it without the secrets."""
    job = backend.render(words, save_seconds)
    # Once a word is quoted, its secret may no longer be recognized.
    shareable = redacted(backend.render(concealed_words(words), save_seconds))
    if dry_run:
        sys.stdout.write(printable(shareable))
        return
    file = run.path / backend.job_file
    with claimed(run, is_command=is_command):
        atomic_write(file, shareable)
    say_labelled("submitted", backend.submit(job, file if shareable == job else None))
    say_labelled("next", command_line("ftlaunch", "status", run.path))
