"""One trial of `train.lr=auto`: a short run with a schedule of its own, scored on rows that it has not seen.

Each trial has a fresh worker, so it begins with the very weights and optimizer that the run will.
"""

import math
import statistics
from dataclasses import replace

from ftlaunch.data.batches import steps_per_epoch
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.findings import refuse
from ftlaunch.planning.lr_search import MOST_SCORED_ROWS, Search, Trial, choose_rate, next_rate, trial_steps
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.job import ExitReason
from ftlaunch.run.lr_search import FILE, read_search, write_search
from ftlaunch.training.context import Context
from ftlaunch.training.step_runner import StepRunner

FAR_BEHIND = 1.5
"""A trial is ended once its recent losses are this many times those of the best one, and above its own first."""
RECENT_STEPS = 3


def settle_rate(context: Context) -> Search | None:
    """Sets `context.lr` for this attempt. Returns the search if the attempt is to be its next trial."""
    config = context.config
    if config.train.lr != "auto" or context.job.is_trial:
        return None
    search = context.all_gather(read_search(context.run) if context.rank == 0 else None)[0]
    if search and search.chosen:
        context.lr = search.chosen
        return None
    if context.job.from_step:
        raise context.run.missing(FILE)
    search = search or Search(trial_steps(config, len(context.train_rows), context.record.total_steps))
    context.lr = next_rate(config, search) or context.lr
    return search


def run_trial(runner: StepRunner, search: Search) -> ExitReason:
    """Trains and scores one trial, and stores it. After the last one it also stores the choice."""
    context = runner.context
    losses: list[float] = []
    loss = None
    try:
        for step in range(1, search.steps + 1):
            if any(context.all_gather(context.job.stop_file.exists())):
                return "stopped"
            losses.append(runner.step(step).values["loss"])
            if _is_far_behind(losses, search.best):
                break
        else:
            context.heartbeat.beat(Phase.EVALUATING)
            loss = runner.evaluate_rows(context.train_rows, _unseen_rows(context, search.steps))["loss"]
    except NonFiniteError:
        if not losses:
            raise  # No update has been made, so the rate is not to blame.
    _record(context, search, Trial(context.lr, loss if loss is not None and math.isfinite(loss) else None, losses))
    return "refresh"


def _is_far_behind(losses: list[float], best: Trial | None) -> bool:
    """Says whether a trial has made the model worse. One that only learns slowly is scored, to shape the curve."""
    if not best or len(losses) <= RECENT_STEPS:
        return False
    recent = statistics.fmean(losses[-RECENT_STEPS:])
    of_best = statistics.fmean(best.step_losses[: len(losses)][-RECENT_STEPS:])
    return recent > max(FAR_BEHIND * of_best, losses[0])


def _unseen_rows(context: Context, steps: int) -> list[int]:
    """Returns the training rows of the steps that follow a trial. The held-out rows take no part in the choice."""
    examples = len(context.train_rows)
    last = min(2 * steps, steps_per_epoch(context.config, examples))
    rows: list[int] = []
    for step in range(steps + 1, last + 1):
        rows += context.rows_of_step(step)
    return rows[:MOST_SCORED_ROWS]


def _record(context: Context, search: Search, trial: Trial) -> None:
    search = replace(search, trials=[*search.trials, trial])
    total_steps = context.record.total_steps
    is_over = next_rate(context.config, search) is None
    if is_over and not search.best:
        message = f"every trial diverged, down to a learning rate of {trial.lr:.2g}"
        raise refuse("diverged", message, "look at the rows with `ftlaunch data`, and try train.precision=fp32")
    if is_over:
        search = replace(search, chosen=choose_rate(search, total_steps))
    if context.rank == 0:
        write_search(context.run, search)

    if trial.loss is None:
        outcome = f"was ended after {len(trial.step_losses)} steps, far behind"
    else:
        outcome = f"ends at a loss of {trial.loss:.4g} after {search.steps} steps"
    context.event("note", code="lr_search", message=f"the trial of lr {trial.lr:.2g} {outcome}", trial_lr=trial.lr)
    if search.chosen:
        message = f"the learning rate for {total_steps:,} steps is {search.chosen:g}"
        context.event("note", code="lr_search", message=message, lr=search.chosen)
    context.all_gather(None)  # No rank leaves before the trial is stored.
