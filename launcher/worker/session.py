"""One worker's attempt, top to bottom: connect, load, build the recipe, train, and write the result."""

import sys

from transformers import set_seed
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ftlaunch.common.system import keep_freed_memory
from ftlaunch.common.user_code import load_object
from ftlaunch.guards.registry import guard_types
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run.job import ExitReason, Job
from ftlaunch.training.arguments import common_arguments, shortened_schedule
from ftlaunch.training.context import Context
from ftlaunch.training.engines import wait_for_engine
from ftlaunch.training.loop import TrainingLoop
from ftlaunch.training.recipe import Recipe
from ftlaunch.training.step_runner import StepRunner
from ftlaunch.worker.inputs import note_changed_code
from ftlaunch.worker.loading import load_parts
from ftlaunch.worker.lr_trials import run_trial, settle_rate
from ftlaunch.worker.rehearsal import rehearse
from ftlaunch.worker.result import write_model
from ftlaunch.worker.samples import write_samples
from ftlaunch.worker.timing import time_the_run

# The first call, for whatever model, compiles a thousand patterns.
# Made here, in the standby, it serves the checks and every worker.
get_checkpoint_conversion_mapping("llama")
GUARDS = guard_types()


def run_session(job: Job, heartbeat: HeartbeatWriter) -> ExitReason:
    """Trains from the job's step until the run ends, is stopped, or wants a fresh worker."""
    context = Context(job, heartbeat)  # It connects to the other ranks.
    if job.plan.engine:
        wait_for_engine(context)
    search = settle_rate(context)
    recipe = build_recipe(context, search.steps if search else None)
    note_changed_code(context, recipe.code_checksums())
    if job.plan.device == "cpu":
        keep_freed_memory()  # The next step's activations then need no new pages.
    if job.plan.device == "cuda" and job.plan.memory.measured_gib is None:
        rehearse(recipe)  # It tries the largest micro-batches, and corrects `recipe.plan`.
    if search:
        return run_trial(StepRunner(recipe), search)
    if job.from_step == 0:
        write_samples(context, recipe.model, trained=False)

    runner = StepRunner(recipe, GUARDS)
    if job.is_trial:  # `plan --measure` wants only the times, and no result.
        time_the_run(runner)
        return "stopped"
    exit_reason = TrainingLoop(runner).run()
    if exit_reason == "finished":
        write_model(context, recipe.model)
        write_samples(context, recipe.model, trained=True)
        context.all_gather(None)  # No rank leaves before the result is whole.
    return exit_reason


def build_recipe(context: Context, trial_steps: int | None = None) -> Recipe:
    """Loads the model, and builds the config's recipe around it. A trial gets the run's schedule in fewer steps."""
    config = context.config
    sys.path.append(context.record.working_directory)  # for rewards and recipes named as modules
    total_steps = context.record.total_steps
    arguments = common_arguments(config, context.plan, context.lr, total_steps, str(context.job.scratch))
    if trial_steps:
        arguments |= shortened_schedule(arguments["warmup_steps"], total_steps, trial_steps)
    set_seed(config.train.seed)  # Users' code may draw when it is imported.
    parts, may_lack_gradients = load_parts(context)
    if may_lack_gradients:  # DDP would wait for the gradients of weights that a pass has not used.
        arguments["ddp_find_unused_parameters"] = True
    recipe_type: type[Recipe] = load_object(config.trainer, "recipe")
    return recipe_type.build(parts, arguments)
