"""One worker's attempt, top to bottom: connect, load, build the recipe, train, and write the result."""

import sys

from transformers import set_seed
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from ftlaunch.common.system import keep_freed_memory
from ftlaunch.common.user_code import load_object
from ftlaunch.processes.heartbeat import HeartbeatWriter, Phase
from ftlaunch.run.job import ExitReason, Job
from ftlaunch.training.arguments import common_arguments
from ftlaunch.training.context import Context
from ftlaunch.training.distributed import connect, host_group, set_up_device
from ftlaunch.training.loading import load_parts
from ftlaunch.training.loop import TrainingLoop
from ftlaunch.training.recipe import Recipe
from ftlaunch.training.rehearsal import rehearse
from ftlaunch.training.result import write_model, write_samples
from ftlaunch.training.step_runner import StepRunner
from ftlaunch.training.timing import time_the_run

# The first call compiles a thousand patterns. Made here, in the standby, it serves the checks and every worker.
get_checkpoint_conversion_mapping("llama")


def run_session(job: Job, heartbeat: HeartbeatWriter) -> ExitReason:
    context = Context(job, heartbeat, set_up_device(job.plan, job.local_rank))
    if context.world > 1:
        heartbeat.beat(Phase.CONNECTING)  # The watchdog gives this phase little time.
        connect(job.plan, context.device)
        context.host_group = host_group(job.plan, context.device)
        heartbeat.beat(Phase.LOADING)
    sys.path.append(context.record.working_directory)  # for rewards and recipes named as modules
    arguments = common_arguments(job.config, job.plan, context.record.total_steps, str(job.scratch))
    set_seed(job.config.train.seed)  # Users' code may draw when it is imported.
    parts, skips_weights = load_parts(context)
    if skips_weights:  # DDP would wait for their gradients.
        arguments["ddp_find_unused_parameters"] = True
    recipe: Recipe = load_object(job.config.trainer, "recipe").build(parts, arguments)
    if job.plan.device == "cpu":
        keep_freed_memory()
    if job.plan.device == "cuda" and job.plan.memory.measured_gib is None:
        rehearse(recipe)
    if job.from_step == 0:
        write_samples(context, recipe.model, trained=False)
    if job.is_trial:
        time_the_run(StepRunner(recipe))
        return "stopped"
    exit_reason = TrainingLoop(StepRunner(recipe)).run()
    if exit_reason == "finished":
        write_model(context, recipe.model)
        write_samples(context, recipe.model, trained=True)
        context.all_gather(None)
    return exit_reason
