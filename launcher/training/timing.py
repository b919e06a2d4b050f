"""For `plan --measure`: times a few of the run's own steps, an evaluation and the samples, and keeps nothing."""

import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from ftlaunch.data.batches import rows_of_step, steps_per_generation
from ftlaunch.planning.forecast import Times
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.result import write_samples
from ftlaunch.training.step_runner import StepRunner

FEWEST_STEPS, MOST_STEPS, ENOUGH_SECONDS = 2, 30, 15
EVALUATED_ROWS = 16


def time_the_run(runner: StepRunner) -> None:
    """Leaves a `timing` event. Its `start` is only what the first step took beyond a usual one."""
    context, config, rows = runner.context, runner.context.config, runner.context.train_rows

    def share_of(step: int) -> float:
        """A step's work, in steps of typical examples. Sampling takes as long after any prompt."""
        if config.task_spec.generates:
            return 1
        return float(rows.lengths[rows_of_step(config, len(rows), step)].sum()) / usual_tokens

    steps_per_epoch = -(-len(rows) // config.rows_per_step)
    usual_tokens = float(rows.lengths.sum()) / steps_per_epoch
    began, first = time.time(), _timed(partial(runner.step, 1))
    step, seconds, work = 1, 0.0, 0.0
    while step < min(1 + MOST_STEPS, context.record.total_steps):
        step += 1
        seconds, work = seconds + _timed(partial(runner.step, step)), work + share_of(step)
        has_enough = step > FEWEST_STEPS and seconds > ENOUGH_SECONDS and (step - 1) % steps_per_generation(config) == 0
        if context.all_gather(has_enough)[0]:
            break
    usual = seconds / work if work else first / share_of(1)
    times = Times(
        start=max(0, first - usual * share_of(1)),
        step=usual,
        evaluation=_evaluation_seconds(runner),
        samples=_timed(partial(write_samples, context, runner.recipe.model, trained=True)),
    )
    context.event("timing", **asdict(times), began=began)


def _evaluation_seconds(runner: StepRunner) -> float:
    examples = runner.context.eval_rows
    if not len(examples):
        return 0
    runner.context.heartbeat.beat(Phase.EVALUATING)
    some = list(range(0, len(examples), max(1, len(examples) // (EVALUATED_ROWS * runner.context.world))))
    seconds = _timed(partial(runner.evaluate_rows, examples, some, lambda: None))
    return seconds * float(examples.lengths.sum() / examples.lengths[some].sum())


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
