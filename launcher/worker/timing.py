"""For `plan --measure`: times a few of the run's own steps, an evaluation and the samples, and keeps nothing."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial

from ftlaunch.planning.forecast import Times
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.step_runner import StepRunner
from ftlaunch.worker.samples import write_samples

FEWEST_STEPS = 2
MOST_STEPS = 30
ENOUGH_SECONDS = 15
EVALUATED_ROWS = 16


def time_the_run(runner: StepRunner) -> None:
    """Leaves a `timing` event. Its `start` is only what the first step took beyond a usual one."""
    context = runner.context
    config = context.config
    lengths = context.train_rows.lengths
    generated = config.workload.generated_tokens
    usual_tokens = (lengths.sum() + generated * len(lengths)) / math.ceil(len(lengths) / config.rows_per_batch)

    def share_of(step: int) -> float:
        """Returns a step's work, in steps of typical examples."""
        return float((lengths[context.rows_of_step(step)] + generated).sum()) / usual_tokens

    began = time.time()
    first = _timed(partial(runner.step, 1))
    seconds = 0.0
    work = 0.0
    for step in range(2, 1 + min(1 + MOST_STEPS, context.record.total_steps)):
        seconds += _timed(partial(runner.step, step))
        work += share_of(step)
        has_whole_batches = (step - 1) % config.workload.steps_per_batch == 0
        has_enough = step > FEWEST_STEPS and seconds > ENOUGH_SECONDS and has_whole_batches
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
    some = list(range(0, len(examples), max(1, len(examples) // (EVALUATED_ROWS * runner.context.mesh.data_world))))
    seconds = _timed(partial(runner.evaluate_rows, examples, some))
    return seconds * float(examples.lengths.sum() / examples.lengths[some].sum())


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
