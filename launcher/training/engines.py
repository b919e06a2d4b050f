"""What samples during training: the built-in generator on the model itself, or vLLM on a copy of its weights."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

from ftlaunch.failures.causes import GraphCaptureError, Interrupted
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.engine_link import link_of
from ftlaunch.generation.generator import Session
from ftlaunch.generation.slots import Speedups
from ftlaunch.generation.vllm import Server, VllmGenerator
from ftlaunch.generation.vllm_api import Weights
from ftlaunch.planning.memory import generation_batch
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.context import Context
from ftlaunch.training.engine_weights import write_weights
from ftlaunch.training.recipe import Recipe

STUCK_SECONDS = 120


class Engine(Protocol):
    def update(self) -> None:
        """Takes the model's present weights. Every rank must call it, before its sessions."""

    def session(self, sequences: int) -> AbstractContextManager[Session]:
        """Opens a session, in which this rank will generate about so many sequences."""


def engine_of(recipe: Recipe) -> Engine:
    return VllmEngine(recipe) if recipe.plan.engine else OwnEngine(recipe)


class OwnEngine:
    """Generates with the model that is being trained, in its precision, and in batches that fit the plan."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        context = self._context = recipe.context
        is_whole = context.mesh.rank_can_act_alone or recipe.plan.gathers_to_generate
        speedups = Speedups(
            lean_layers=is_whole and context.config.train.fast,
            may_move_weights=context.mesh.rank_can_act_alone,
            cuda_graphs=is_whole and context.config.train.fast and recipe.plan.cuda_graphs,
            around_capture=self._capturing,
            on_fallback=lambda message: context.event("note", code="kernel", message=message),
        )
        record = context.record
        device = context.mesh.input_device(recipe.model)
        self._generator = BuiltInGenerator(
            recipe.model, record.shape, record.vocabulary, device=device, speedups=speedups
        )
        self._generator.reserved_length = context.planner_inputs.sizes.longest

    def update(self) -> None:
        """The model is the generator's own."""

    @contextmanager
    def session(self, sequences: int) -> Iterator[Session]:
        context = self._context
        recipe = self._recipe
        generator = self._generator
        context.heartbeat.micro_batch_size = 0
        generator.batch_size = generation_batch(max(1, sequences) * context.world, recipe.plan)
        with (
            generator.running(),
            recipe.trainer.accelerator.autocast(),
            context.mesh.uneven_passes(recipe.model, recipe.plan.gathers_to_generate),
            generator.session() as session,
        ):
            yield session

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        """Lets the supervisor see that a death, a hang or an error came of a capture. The next attempt makes none."""
        heartbeat = self._context.heartbeat
        phase = heartbeat.phase
        heartbeat.beat(Phase.CAPTURING)
        try:
            yield
        except RuntimeError as problem:
            raise GraphCaptureError(str(problem).splitlines()[0]) from problem
        heartbeat.beat(phase)


class VllmEngine:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        context = self._context = recipe.context
        assert recipe.plan.engine
        shape = replace(context.record.shape, max_positions=recipe.plan.engine.max_length)
        self._generator = VllmGenerator(_server(context), shape, context.record.vocabulary)
        self._step: int | None = None
        """Whose weights the engine has."""

    def update(self) -> None:
        context = self._context
        step = self._recipe.state.global_step
        if step == self._step:
            return
        version = context.all_gather(f"step-{step}-{uuid.uuid4().hex[:8]}")[0]
        if context.rank == 0:  # vLLM dies if an adapter that it knows of has lost its files, so the last one stays.
            for folder in sorted(context.run.engine.glob("step-*"), key=lambda each: each.stat().st_mtime)[:-1]:
                shutil.rmtree(folder)
        write_weights(context, self._recipe.model, context.run.engine / version)
        context.all_gather(None)
        self._generator.weights = Weights(context.run.engine / version, context.config.lora.enabled)
        self._step = step

    def session(self, sequences: int) -> AbstractContextManager[Session]:
        return self._generator.session()


def wait_for_engine(context: Context) -> None:
    """Returns once vLLM has started. It measures the free memory as it does, so nothing may be loaded meanwhile."""
    server = _server(context)
    while not server.current_url():
        context.heartbeat.beat()
        time.sleep(0.05)


def give_up_if_stopped(context: Context) -> None:
    """For pauses between tries. An evaluation goes on waiting: its step is saved, and other ranks could not follow."""
    if context.job.stop_file.exists() and context.heartbeat.phase != Phase.EVALUATING:
        raise Interrupted


def report_trouble(context: Context, code: str, message: str) -> None:
    """Adds a warning to the run's history, from whichever rank has met the trouble."""
    context.run.log_event("warning", code=code, message=message, step=context.heartbeat.step)


def _server(context: Context) -> Server:
    config = context.config
    job = context.job
    engine = context.plan.engine
    assert engine
    number = job.local_rank // engine.gpus if engine.is_shared else 0
    node = 0 if config.generation.url else job.rank // job.local_processes
    context.run.engine.mkdir(exist_ok=True)
    return Server(
        link=link_of(context.run.engine, node, number),
        url=config.generation.url,
        stuck_seconds=STUCK_SECONDS if config.recovery.hang_seconds == "auto" else config.recovery.hang_seconds,
        outage_seconds=config.grpo.outage_seconds,
        on_pause=partial(give_up_if_stopped, context),
        on_trouble=partial(report_trouble, context, "engine"),
    )
