"""What follows when a command is launched in a folder that already holds its run."""

from ftlaunch.common.secrets import anonymous_words
from ftlaunch.common.terminal import duration, print_findings, say_labelled
from ftlaunch.findings import refuse, warning
from ftlaunch.launch.mirroring import Mirror
from ftlaunch.run import checkpoints
from ftlaunch.run.command_files import INPUTS, changed_files
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of
from ftlaunch.run.mirror_state import log_warning
from ftlaunch.supervisor.command import ASK_TO_RESTART, LITTLE_WORK_SECONDS


def is_to_be_run(run: RunFolder, words: list[str], mirror: Mirror, is_restart_asked: bool) -> bool:
    """Returns whether the command is to be run, or refuses a run that it cannot continue."""
    if not run.is_command():
        return True
    record = run.command_record()
    has_finished = history_of(run).ending == "finished"
    if anonymous_words(record.command) != anonymous_words(words) and (has_finished or mirror.has_brought_the_run):
        kind = "finished run" if has_finished else "run"
        raise refuse("run_changed", f"{run.path} holds the {kind} of another command", "choose another run.dir")
    changed = changed_files(record.files)
    if not has_finished:
        _check_restart(run, is_restart_asked)
        _warn_of_edits(run, [name for name in changed if name.endswith(INPUTS)])
        return True
    if changed:
        message = f"{run.path} holds a run that finished before {', '.join(changed[:3])} changed"
        raise refuse("run_changed", message, "choose another run.dir")
    if mirror.has_brought_the_run and record.can_resume:
        say_labelled("note", "the run had finished; the command runs again, without training, to write its own files")
        return True
    say_labelled("finished", "already, so nothing was changed; for a new run, choose another run.dir")
    return False


def _warn_of_edits(run: RunFolder, changed: list[str]) -> None:
    """An edit may mend a crash, so it is allowed. One that changes the data or the settings is refused later."""
    step = checkpoints.last_step(run.checkpoints)
    if changed and step:
        message = f"{', '.join(changed[:3])} changed after step {step}, and the steps up to there are not taken again"
        finding = warning("code_changed", message, "to train from the start, choose another run.dir")
        print_findings([finding])
        log_warning(run, finding)


def _check_restart(run: RunFolder, is_asked: bool) -> None:
    if run.command_record().can_resume:
        return
    message = f"the command is not known to resume, and has run for {duration(seconds := history_of(run).seconds)}"
    if not is_asked and seconds > LITTLE_WORK_SECONDS:
        raise refuse("run", f"{message}, which starting it again might lose", ASK_TO_RESTART)
    say_labelled("note", f"{message}; it starts over, unless it resumes by itself")
