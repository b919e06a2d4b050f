"""One launch of someone's own command: claim the folder, prove the hardware, supervise, and say how it went."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftlaunch.cluster.group import Group, NodeLost
from ftlaunch.cluster.placement import Placement, detect_placement
from ftlaunch.common.files import atomic_write
from ftlaunch.common.secrets import concealed_words, lacks_a_secret, revealed
from ftlaunch.common.terminal import command_line, duration, print_findings, say_labelled
from ftlaunch.config.compose import config_to_yaml
from ftlaunch.config.keys import COMMAND_KEYS
from ftlaunch.config.schema import Config
from ftlaunch.config.storing import without_secrets
from ftlaunch.findings import Exit, Finding, Refusal, error, has_errors, refuse
from ftlaunch.hardware.checks import PRELOAD, detect_hardware
from ftlaunch.hardware.machine import Machine
from ftlaunch.integrations.mirror.location import with_checked_mirror
from ftlaunch.integrations.notifying import notifying
from ftlaunch.launch.command_again import is_to_be_run
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.launch.mirroring import Mirror
from ftlaunch.launch.nodes import join
from ftlaunch.launch.setup import claimed
from ftlaunch.processes.children import Children
from ftlaunch.report.live import kept_current
from ftlaunch.report.page import write_report
from ftlaunch.report.progress import Progress
from ftlaunch.report.status import command_warnings
from ftlaunch.run import checkpoints
from ftlaunch.run.command import COMMAND_RECIPE, CommandRecord
from ftlaunch.run.command_files import fingerprints, named_files
from ftlaunch.run.continuation import changes_between
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of
from ftlaunch.supervisor.command import CommandSupervisor
from ftlaunch.supervisor.command_start import Command
from ftlaunch.supervisor.progress_lines import check_pattern


def check_command(config: Config, words: list[str], folder: Path | None) -> Iterator[Finding]:
    """With a `folder`, it also looks for the program from there."""
    for key in changes_between(Config(), config):
        if not key.startswith(COMMAND_KEYS):
            yield error("config", f"{key} does nothing for a command of your own", "leave it out, or set it there")
    if config.run.progress is not None:
        yield from check_pattern(config.run.progress)
    if not words:
        yield error("usage", "there is no command to run", "write it after --, as in `ftlaunch run -- python train.py`")
    elif folder and not shutil.which(folder / words[0] if os.sep in words[0] else words[0]):
        fix = f"write `python {words[0]}`" if words[0].endswith(".py") else "check its name, and PATH"
        yield error("usage", f"{words[0]} is not a program that can be run", fix)


def launch_command(config: Config, words: list[str], folder: Path, *, is_resume: bool = False) -> Exit:
    """Runs or continues a command. On several nodes, each runs this, and the first writes and prints."""
    if findings := list(check_command(config, words, folder)):
        raise Refusal(*findings)
    config = with_checked_mirror(config)
    placement = _placement()
    try:
        with closing(join(placement, config)) as group:
            start = partial(_launch, config, words, folder, is_resume, group)
            try:
                return in_run_folder(config, start, command=words, group=group)
            except Refusal as refusal:
                if group.size == 1:
                    raise
                if group.is_leader:  # Before the group closes: srun may kill the rest when one task exits.
                    print_findings(refusal.findings)
                return Exit.REFUSED
    except NodeLost as lost:
        print_findings([error("communication", str(lost), lost.fix)])
        return Exit.NODE_LOST if placement.is_in_job else Exit.REFUSED


def _placement() -> Placement:
    """A command has one supervisor on each node. Any other arrangement is its own business."""
    try:
        place = detect_placement()
    except Refusal:
        return Placement()
    return place if place.size > 1 and place.local_size == 1 else Placement()


def _launch(config: Config, words: list[str], folder: Path, is_resume: bool, group: Group, run: RunFolder) -> Exit:
    with ExitStack() as stack:
        children = stack.enter_context(Children())
        stack.enter_context(notifying(children, run, config if group.is_leader else None))
        mirror = Mirror(children, run, config.checkpoint.mirror if group.is_leader else None)

        def claim() -> None:
            stack.enter_context(claimed(run, is_command=True))
            mirror.catch_up(replace(config, recipe=COMMAND_RECIPE))

        is_restart_asked = is_resume or config.recovery.restart_command or not config.run.dir
        group.run_on_leader(type(None), claim)
        with mirror.checking():
            command = None
            if group.run_on_leader(bool, partial(is_to_be_run, run, words, mirror, is_restart_asked)):
                command = _prove_nodes(config, words, folder, group, run)
                group.run_on_leader(type(None), partial(_store, run, config, command))
        status = _supervise(run, config, command, children, group) if command else Exit.DONE
        mirror.finish(has_trained=bool(command), must_requeue=status == Exit.STOPPED and "SLURM_JOB_ID" in os.environ)
        if status == Exit.DONE:
            group.finish_together()
        return status


def _store(run: RunFolder, config: Config, command: Command) -> None:
    record = run.command_record() if run.is_command() else CommandRecord(command=[], working_directory="")
    files = record.files | fingerprints(named_files(command.words, command.folder))
    words = concealed_words(command.words)
    run.write_command_record(replace(record, command=words, working_directory=str(command.folder), files=files))
    run.checkpoints.mkdir(exist_ok=True)
    atomic_write(run.config_file, config_to_yaml(without_secrets(config)))
    say_labelled("run", str(run.path))


def _supervise(run: RunFolder, config: Config, command: Command, children: Children, group: Group) -> Exit:
    progress = Progress(run, 0, visible=False)

    def show(event: Event) -> None:
        """The script prints its own steps, and only a trainer resumes from a checkpoint of ours."""
        is_ours = event["event"] != "attempt" or checkpoints.last_step(run.checkpoints)
        if event["event"] not in ("step", "eval") and is_ours:
            progress.show(event)

    supervisor = CommandSupervisor(run, config, command, children, group, show)
    with kept_current(run) if group.is_leader else nullcontext():
        status = supervisor.supervise()
    refusal = supervisor.refusal
    if refusal and refusal.cause == "run_changed" and group.size == 1 and not supervisor.has_restarted:
        is_own_choice = config.run.dir or config.checkpoint.mirror
        if not is_own_choice:  # As for a recipe, a new run then begins.
            raise refuse(refusal.cause, refusal.evidence, refusal.fix)
    if group.is_leader:
        _conclude(run, config, status)
    return Exit.REFUSED if refusal else status


def resume_command(run: RunFolder, config: Config) -> Exit:
    record = run.command_record()
    words = list(map(revealed, record.command))
    if any(map(lacks_a_secret, words)):
        fix = f"give the whole command again, after `{command_line('ftlaunch', 'run', f'run.dir={run.path}', '--')}`"
        raise refuse("access", "the command held a secret, which was not stored", fix)
    return launch_command(config, words, Path(record.working_directory), is_resume=True)


def _prove_nodes(config: Config, words: list[str], folder: Path, group: Group, run: RunFolder) -> Command:
    """Proves each node's hardware, and returns the command with the variables that it needs there."""
    if group.is_leader:
        say_labelled("checking", "the machine" if group.size == 1 else f"{group.size} nodes")
    on_cpu = config.hardware.device == "cpu"

    def prove() -> Machine:
        name = group.placement.node_name
        if not (run.path / ".lock").exists():
            fix = "set run.dir to a folder on a file system that all nodes share"
            raise refuse("node_mismatch", f"{name} does not share the run folder {run.path}", fix)
        with Children(PRELOAD) as children:
            machine, findings = detect_hardware(children, cpu_only=on_cpu)
        if group.size > 1:
            findings = [replace(each, message=f"{name}: {each.message}") for each in findings]
        if has_errors(findings):
            raise Refusal(*findings)
        print_findings(findings)
        return machine

    machines = group.run_collectively(Machine, prove, here=True)
    environment = {}
    if on_cpu:
        environment["CUDA_VISIBLE_DEVICES"] = "-1"
    elif any(machine.peer_to_peer == "broken" for machine in machines):
        environment["NCCL_P2P_DISABLE"] = "1"
    return Command(words, folder, environment, gpus=min(len(machine.gpus) for machine in machines))


def _conclude(run: RunFolder, config: Config, status: Exit) -> None:
    with suppress(OSError):  # The disk may be full.
        write_report(run)
    history = history_of(run)
    if status == Exit.DONE:
        if not config.checkpoint.mirror:  # Only after a lost disk would the earlier trainings' ends be of use.
            for step in checkpoints.saved_steps(run.checkpoints)[config.checkpoint.keep :]:
                checkpoints.remove(run.checkpoints, step)
        facts = [(f"{history.step:,} steps in " if history.step else "in ") + duration(history.seconds)]
        facts += [f"{len(history.failures)} failure(s) survived"] if history.failures else []
        facts += [f"warning: {each.message}" for each in command_warnings(history)]
        say_labelled("finished", "; ".join(facts))
        say_labelled("report", str(run.path / "report.html"))
        return
    if status == Exit.STOPPED:
        step = checkpoints.last_step(run.checkpoints)
        say_labelled("stopped", f"with step {step} saved" if step else "with nothing saved by ftlaunch")
    say_labelled("continue", command_line("ftlaunch", "resume", run.path))
