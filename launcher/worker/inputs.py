"""Checks, in every attempt, that tokens, starting weights and users' code are still those of the run."""

from dataclasses import replace

from ftlaunch.common.serialization import write_json
from ftlaunch.common.user_code import changed_files
from ftlaunch.model.source import ModelFiles
from ftlaunch.run.history import stored
from ftlaunch.run.integrity import own_base, require_whole_tokens, same_model
from ftlaunch.training.context import Context


def starting_weights(context: Context) -> ModelFiles:
    """The files to load on this node. Refuses if they, or the tokens, have changed under the run."""
    run = context.run
    record = context.record
    if context.rank == 0:
        require_whole_tokens(run)
    if base := own_base(run):
        return ModelFiles.local(base)
    return same_model(replace(record.model, folder=context.job.weights), record.identity, run.path)


def note_changed_code(context: Context, now: dict[str, str]) -> None:
    """Stores the checksums of the user's code.

    A reward or a recipe may be mended between attempts, but the history and the result then say so.
    """
    file = context.run.code_file
    step = context.job.from_step
    if context.rank != 0:
        return
    before = stored(file)
    if step and (changed := changed_files(before, now)):
        message = f"the code in {changed} changed after step {step}, so later steps may learn something else"
        context.event("warning", code="code_changed", message=message, step=step)
    if now != before:
        write_json(file, now)
