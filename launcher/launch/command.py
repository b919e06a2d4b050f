"""One launch of someone's own command: claim the folder, prove the hardware, supervise, and say how it went."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftlaunch.cluster.group import Group
from ftlaunch.cluster.placement import Placement
from ftlaunch.common.files import atomic_write
from ftlaunch.common.secrets import anonymous_words, concealed_words, lacks_a_secret, revealed
from ftlaunch.common.terminal import command_line, duration, print_findings, say_labelled
from ftlaunch.config.compose import config_to_yaml
from ftlaunch.config.keys import COMMAND_KEYS
from ftlaunch.config.schema import Config
from ftlaunch.findings import Exit, Finding, Refusal, error, has_errors, refuse
from ftlaunch.hardware.checks import PRELOAD, detect_hardware
from ftlaunch.launch.default_folder import in_run_folder
from ftlaunch.launch.setup import claimed
from ftlaunch.processes.children import Children
from ftlaunch.report.page import write_report
from ftlaunch.report.progress import Progress
from ftlaunch.run.command import CommandRecord
from ftlaunch.run.continuation import changes_between
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of
from ftlaunch.supervisor.command import ASK_TO_RESTART, LITTLE_WORK_SECONDS, Command, CommandSupervisor


def check_command(config: Config, words: list[str], folder: Path | None) -> Iterator[Finding]:
    """With a `folder`, it also looks for the program from there."""
    for key in changes_between(Config(), config):
        if not key.startswith(COMMAND_KEYS):
            yield error("config", f"{key} does nothing for a command of your own", "leave it out, or set it there")
    if not words:
        yield error("usage", "there is no command to run", "write it after --, as in `ftlaunch run -- python train.py`")
    elif folder and not shutil.which(folder / words[0] if os.sep in words[0] else words[0]):
        fix = f"write `python {words[0]}`" if words[0].endswith(".py") else "check its name, and PATH"
        yield error("usage", f"{words[0]} is not a program that can be run", fix)


def launch_command(config: Config, words: list[str], folder: Path, *, is_resume: bool = False) -> Exit:
    if findings := list(check_command(config, words, folder)):
        raise Refusal(*findings)
    return in_run_folder(config, partial(_launch, config, words, folder, is_resume), command=words)


def _launch(config: Config, words: list[str], folder: Path, is_resume: bool, run: RunFolder) -> Exit:
    with claimed(run, is_command=True):
        record = CommandRecord(command=concealed_words(words), working_directory=str(folder))
        if run.is_command():
            if _has_finished(run, words):
                say_labelled("finished", "already, so nothing was changed; for a new run, choose another run.dir")
                return Exit.DONE
            _check_restart(run, is_asked=is_resume or config.recovery.restart_command or not config.run.dir)
            record = replace(run.command_record(), command=record.command, working_directory=str(folder))
        command = Command(words, _prove_hardware(config))
        run.write_command_record(record)
        run.checkpoints.mkdir(exist_ok=True)
        atomic_write(run.config_file, config_to_yaml(config))
        say_labelled("run", str(run.path))
        progress = Progress(run, 0, visible=False)

        def show(event: Event) -> None:
            if event["event"] not in ("step", "eval"):  # The script prints its own.
                progress.show(event)

        with Children() as children:
            supervisor = CommandSupervisor(run, config, command, children, Group(Placement()), show)
            status = supervisor.supervise()
        _conclude(run, status)
        return Exit.REFUSED if supervisor.was_refused else status


def resume_command(run: RunFolder, config: Config) -> Exit:
    record = run.command_record()
    words = list(map(revealed, record.command))
    if any(map(lacks_a_secret, words)):
        fix = f"give the whole command again, after `{command_line('ftlaunch', 'run', f'run.dir={run.path}', '--')}`"
        raise refuse("access", "the command held a secret, which was not stored", fix)
    return launch_command(config, words, Path(record.working_directory), is_resume=True)


def _has_finished(run: RunFolder, words: list[str]) -> bool:
    if history_of(run).ending != "finished":
        return False
    if anonymous_words(run.command_record().command) != anonymous_words(words):
        raise refuse("run_changed", f"{run.path} holds the finished run of another command", "choose another run.dir")
    return True


def _check_restart(run: RunFolder, is_asked: bool) -> None:
    if run.command_record().can_resume:
        return
    message = f"the command is not known to resume, and has run for {duration(seconds := history_of(run).seconds)}"
    if not is_asked and seconds > LITTLE_WORK_SECONDS:
        raise refuse("run", f"{message}, which starting it again might lose", ASK_TO_RESTART)
    say_labelled("note", f"{message}; it starts over, unless it resumes by itself")


def _prove_hardware(config: Config) -> dict[str, str]:
    """Returns the variables that the command needs on this machine."""
    say_labelled("checking", "the machine")
    on_cpu = config.hardware.device == "cpu"
    with Children(PRELOAD) as children:
        machine, findings = detect_hardware(children, cpu_only=on_cpu)
    if has_errors(findings):
        raise Refusal(*findings)
    print_findings(findings)
    if on_cpu:
        return {"CUDA_VISIBLE_DEVICES": "-1"}
    return {"NCCL_P2P_DISABLE": "1"} if machine.peer_to_peer == "broken" else {}


def _conclude(run: RunFolder, status: Exit) -> None:
    with suppress(OSError):  # The disk may be full.
        write_report(run)
    history = history_of(run)
    if status == Exit.DONE:
        facts = [(f"{history.step:,} steps in " if history.step else "in ") + duration(history.seconds)]
        facts += [f"{len(history.failures)} failure(s) survived"] if history.failures else []
        facts += [f"warning: {each['message']}" for each in history.remarks if each.get("code") == "diverged"]
        say_labelled("finished", "; ".join(facts))
        say_labelled("report", str(run.path / "report.html"))
        return
    if status == Exit.STOPPED:
        say_labelled("stopped", f"with step {history.step} saved" if history.step else "with nothing saved by ftlaunch")
    say_labelled("continue", command_line("ftlaunch", "resume", run.path))
