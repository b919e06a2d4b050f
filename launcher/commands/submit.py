"""Checks the config and the data, and submits the run to SLURM or to Kubernetes.

With `-- COMMAND` at the end, it submits `ftlaunch run` for a command of your own.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath

from ftlaunch.backends.backend import Backend, Job
from ftlaunch.backends.kubernetes import Kubernetes
from ftlaunch.backends.slurm import Slurm
from ftlaunch.commands.options import Parser, config_from, split_command
from ftlaunch.common.files import atomic_write
from ftlaunch.common.terminal import command_line, print_findings, printable, say_labelled, say_waiting
from ftlaunch.config.overrides import split_override
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.config.schema import Config
from ftlaunch.findings import Exit, Refusal, error, has_errors, note, refuse
from ftlaunch.hardware.profile import on_nodes
from ftlaunch.integrations.mirror.location import with_checked_mirror
from ftlaunch.launch import inspection
from ftlaunch.launch.command import check_command
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.launch.setup import claimed
from ftlaunch.launch.sweep import members_of
from ftlaunch.planning.saving import save_seconds
from ftlaunch.run import continuation
from ftlaunch.run.folder import RunFolder

BACKENDS: dict[str, type[Backend]] = {"slurm": Slurm, "kubernetes": Kubernetes}
NOT_FOR_THE_JOB = re.compile(r"(slurm|kubernetes)(\..*)?|run\.dir|hardware\.profile")


def main(argv: list[str]) -> int:
    parser = Parser("submit", __doc__)
    parser.add_config()
    parser.add_argument("--to", choices=BACKENDS, default="slurm", help="the scheduler")
    parser.add_argument("--dry-run", action="store_true", help="print the batch script or the manifests, and stop")
    parser.add_argument("--multirun", "-m", action="store_true", help="one job for each combination")
    own, command = split_command(argv)
    arguments = parser.parse(own)
    if not arguments.dry_run:
        BACKENDS[arguments.to].require_client()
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
    backend = _backend(arguments, config_from(arguments, overrides))
    config = with_checked_mirror(with_absolute_paths(backend.config))
    job = _job(arguments, overrides)
    data = None
    if unseen := backend.unseen_inputs():
        message = f"{unseen[0]} is not on this machine, so the model and the data are checked when the job starts"
        print_findings([note(arguments.to, message)])
        job = replace(job, save_seconds=None)
    else:
        checked, saving = _check(backend, config, fetch=not (arguments.dry_run or backend.own_run_folder))
        data = checked.data
        job = replace(job, save_seconds=saving)
        # With a commit, the job need not ask the hub.
        if checked.model and checked.model.revision and not checked.model.adapter:
            job = replace(job, pinned=[f"model.revision={checked.model.revision}"])

    def queue(run: RunFolder) -> None:
        if run.exists():
            continuation.check_settings(run, config)
            if data and not config.run.dir:  # Here a new folder can still be chosen; in the job it cannot.
                continuation.check_data(run, config, data)
        _queue(backend, job, run.path, arguments.dry_run)

    if backend.own_run_folder:
        _queue(backend, job, backend.own_run_folder, arguments.dry_run)
    else:
        in_run_folder(config, queue, is_quiet=arguments.dry_run)


def _check(backend: Backend, config: Config, *, fetch: bool) -> tuple[inspection.Inspection, float]:
    """Checks the model and the data. Also returns how long a checkpoint may take."""
    say_waiting("checking the model and the data")
    with inspection.standby_for(config) as children:
        checked = inspection.Inspector(children, config).finish(None)
        if has_errors(checked.findings) or not (checked.model and checked.shape):
            raise Refusal(*checked.findings)
        strategy: str = config.strategy
        ranks = backend.nodes * max(1, backend.gpus_per_node)
        if config.hardware.profile:
            machine, findings = inspection.examine_machine(children, config)
            machine = on_nodes(machine, backend.nodes)
            plan, _ = inspection.plan_after([], inspection.planner_inputs(config, machine, checked, findings))
            strategy = plan.strategy
            ranks = plan.processes
        saving = save_seconds(config, checked.shape, strategy, ranks)
        print_findings([*checked.findings, *backend.check_stopping(saving)])
        if fetch:
            children.run(inspection.FETCH(config, checked.model))
    return checked, saving


def _submit_command(arguments: argparse.Namespace, command: list[str]) -> None:
    backend = _backend(arguments, config_from(arguments), command)
    config = with_checked_mirror(backend.config)
    findings = list(check_command(config, command, None if backend.has_own_environment else Path.cwd()))
    if arguments.multirun:
        findings.append(error(arguments.to, "a command of your own is submitted as one job", "leave out --multirun"))
    if findings:
        raise Refusal(*findings)
    job = replace(_job(arguments, arguments.overrides), command=command, save_seconds=None)

    def queue(run: RunFolder) -> None:
        _queue(backend, job, run.path, arguments.dry_run)

    if backend.own_run_folder:
        _queue(backend, job, backend.own_run_folder, arguments.dry_run)
    else:
        in_run_folder(config, queue, command=command, is_quiet=arguments.dry_run)


def _backend(arguments: argparse.Namespace, config: Config, command: Sequence[str] = ()) -> Backend:
    """Returns the scheduler, once its settings have passed."""
    for word in arguments.overrides:
        section = split_override(word)[0].partition(".")[0]
        if section in BACKENDS and section != arguments.to:
            raise refuse("usage", f"{word} does nothing for a job on {arguments.to}", f"add --to {section}")
    backend = BACKENDS[arguments.to](config, command)
    findings = backend.check()
    if has_errors(findings):
        raise Refusal(*findings)
    print_findings(findings)
    return backend


def _job(arguments: argparse.Namespace, overrides: Sequence[str]) -> Job:
    flags = (("--config-dir", arguments.config_dir), ("--config-name", arguments.config_name))
    return Job(
        settings=[word for word in overrides if not NOT_FOR_THE_JOB.fullmatch(split_override(word)[0])],
        config_flags=[f"{flag}={value}" for flag, value in flags if value],
    )


def _queue(backend: Backend, job: Job, folder: PurePath, dry_run: bool) -> None:
    """Submits the job. A run folder on this machine keeps a copy of it without the secrets."""
    job = replace(job, pinned=[*job.pinned, f"run.dir={folder}"])
    shareable = backend.render_for_reading(job)
    if dry_run:
        sys.stdout.write(printable(shareable))
        return
    text = backend.render(job)
    if backend.own_run_folder:
        say_labelled("submitted", backend.submit(text, None))
        say_labelled("run", f"{folder}, as the job sees it")
        return
    run = RunFolder(Path(folder))
    file = run.path / backend.job_file
    with claimed(run, is_command=bool(job.command)):
        atomic_write(file, shareable)
    say_labelled("submitted", backend.submit(text, file if shareable == text else None))
    say_labelled("next", command_line("ftlaunch", "status", run.path))
