"""Runs a recipe's steps, each a pure function of its number.

A step reseeds, splits this rank's items into micro-batches, and divides their summed loss by the weight of the global
batch. So micro-batch size, strategy and number of processes may change between attempts without changing the run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import set_seed

from ftlaunch.compute.passes import enable_checkpointing
from ftlaunch.data.batches import rows_of_step, seed_of
from ftlaunch.data.store import Examples
from ftlaunch.failures.causes import CAUSES, NonFiniteError
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.model import internals
from ftlaunch.model.loading import free_memory
from ftlaunch.planning.fallbacks import shrink
from ftlaunch.planning.memory import generation_batch
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.checksums import WeightCheck
from ftlaunch.training.faults import Faults
from ftlaunch.training.lr_cuts import LrCuts
from ftlaunch.training.random_state import random_state
from ftlaunch.training.recipe import Item, Recipe, StepResult, Sums, is_built_in, micro_batches_of, spare_item
from ftlaunch.training.replays import Reading, Replays, Witness
from ftlaunch.training.stragglers import StragglerWatch

T = TypeVar("T")
EVAL_BATCH = 32


class StepRunner:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.context, self.trainer = recipe, recipe.context, recipe.trainer
        self.faults, self.lr_cuts = Faults(self.context, self.trainer.model), LrCuts(self.context.run)
        self._use_plan(recipe.plan)
        with self.context.heartbeat.waiting():  # DDP begins by broadcasting the weights.
            internals.prepare_trainer(self.trainer)
        self._notify("on_train_begin")
        # For vLLM, trl merges the adapter into the frozen weights and out again.
        is_pure = is_built_in(recipe) and not getattr(self.trainer.args, "use_vllm", False)
        self.check_weights = WeightCheck(self.context, self.trainer, is_pure)
        self.replays = Replays(self.context, is_pure, self.check_weights)
        self._witness = Witness(self.context, self.trainer.model)
        self._stragglers = StragglerWatch(self.context, self.trainer)

    def step(self, step: int) -> StepResult:
        """Computes the gradient of a step's global batch, and updates the weights."""
        heartbeat = self.context.heartbeat
        heartbeat.step = step
        heartbeat.beat(Phase.WARMING_UP if step == self.context.job.from_step + 1 else Phase.TRAINING)
        self._notify("on_step_begin")
        result, replay = self._retry_on_oom(partial(self._first_try, step))
        if not math.isfinite(loss := result.values["loss"]):
            raise NonFiniteError(f"the loss is {loss} at step {step}")
        trainer, accelerator, reading = self.trainer, self.trainer.accelerator, self._clip(loss)
        if math.isfinite(reading.norm):
            result.values["grad_norm"] = reading.norm
        elif accelerator.scaler is None or accelerator.scaler.get_scale() < 1:
            raise NonFiniteError(f"the gradient's norm is {reading.norm} at step {step}")
        self.replays.check(step, reading, replay)
        with self.lr_cuts.applied(trainer.optimizer, step):
            trainer.optimizer.step()
        if not accelerator.optimizer_step_was_skipped:  # In fp16, an overflow skips the step and halves the scale.
            trainer.lr_scheduler.step()
        trainer.model.zero_grad()
        trainer.state.global_step, trainer.state.epoch = step, step / trainer.state.max_steps
        self._notify("on_step_end")
        self._stragglers.after_step(step)
        return result

    def evaluate(self, between_batches: Callable[[], None]) -> dict[str, float]:
        """Returns means over the held-out rows: `loss`, and whatever the recipe adds to its `sums`."""
        return self.evaluate_rows(self.context.eval_rows, range(len(self.context.eval_rows)), between_batches)

    def loss_now(self, step: int) -> float:
        """The loss that the present weights have on the rows of an earlier step."""
        examples = self.context.train_rows
        rows = rows_of_step(self.context.config, len(examples), step)
        return self.evaluate_rows(examples, rows, lambda: None)["loss"]

    def evaluate_rows(self, examples: Examples, rows: Sequence[int], between: Callable[[], None]) -> dict[str, float]:
        context, totals = self.context, Sums()
        set_seed(seed_of(context.config.train.seed))
        self.trainer.model_wrapped.eval()
        size = EVAL_BATCH * context.world
        for start in range(0, len(rows), size):
            between()
            items = self.recipe.items(examples, context.local_rows(examples, rows[start : start + size]))
            totals.add(self._retry_on_oom(partial(self._forward_backward, self.trainer.model, items, step=None)))
        internals.reshard(self.trainer.model)
        return _means(totals)

    def _first_try(self, step: int) -> tuple[StepResult, Callable[[], Reading | None]]:
        """Accumulates the step's gradient. Also returns how to do that again, without sampling or asking rewards."""
        context, recipe, model = self.context, self.recipe, self.trainer.model_wrapped
        set_seed(seed_of(context.config.train.seed, step, context.rank))
        if recipe.scorer.dropout_seed is not None:
            recipe.scorer.dropout_seed = seed_of(context.config.train.seed, step)
        if not (model.training and recipe.scorer.model.training):
            model.train()
        self._allocate_gradients()
        recipe.step_result = StepResult()
        items = recipe.local_batch(step, rows_of_step(context.config, len(context.train_rows), step))
        replay = partial(self._replay, step, items, recipe.plan, random_state(context))
        totals = self._forward_backward(model, items, step)
        return StepResult(int(totals["tokens"]), recipe.step_result.values | _means(totals)), replay

    def _replay(self, step: int, items: list[Item], plan: Plan, restore_random: Callable[[], None]) -> Reading | None:
        def work() -> Sums:
            restore_random()
            self._allocate_gradients()
            return self._forward_backward(self.trainer.model_wrapped, items, step, is_replay=True)

        self.trainer.model.zero_grad()
        if scaler := self.trainer.accelerator.scaler:
            scaler.update(scaler.get_scale())  # It forgets the first try's unscaling, and keeps its scale.
        reading = self._clip(_means(self._retry_on_oom(work))["loss"])
        return reading if self.recipe.plan == plan else None

    def _allocate_gradients(self) -> None:
        """Made during the backward pass, an adapter's small gradients would land all over the heap and split it."""
        if self.context.plan.device == "cpu" and self.context.config.lora.enabled:
            for group in self.trainer.optimizer.param_groups:
                for weight in group["params"]:
                    weight.grad = torch.zeros_like(weight)

    def _clip(self, loss: float) -> Reading:
        return Reading(loss, internals.clip_gradients(self.trainer), self._witness.take())

    def _forward_backward(self, model: Any, items: Sequence[Item], step: int | None, is_replay: bool = False) -> Sums:
        """Passes over this rank's items, and returns sums over all ranks. Without a `step`, it only evaluates."""
        context, recipe, accelerator = self.context, self.recipe, self.trainer.accelerator
        micro_batches = self._micro_batches(items, is_training=bool(step))
        weight = sum(item.weight for item in items)
        weights, counts = zip(*context.all_gather((weight, len(micro_batches))), strict=True)
        # DDP needs every rank in a step's last pass, and FSDP in every pass. One with too few runs a spare.
        passes = max(counts) if recipe.plan.strategy == "fsdp" else max(len(micro_batches), 1 if step else 0)
        spare = [spare_item(recipe, items)]
        sums = Sums(weight=weight, tokens=sum(item.tokens for item in items))
        total = torch.zeros((), device=context.device)
        for number in range(passes):
            is_real = number < len(micro_batches)
            chosen, recipe.sums = (micro_batches[number], sums) if is_real else (spare, Sums())
            values = [item.value for item in chosen]
            context.heartbeat.micro_batch_size = len(values)
            context.heartbeat.beat()
            with internals.gradient_sync(self.trainer, model, number == passes - 1), torch.set_grad_enabled(bool(step)):
                with accelerator.autocast(), self._stragglers.timing(sum(item.tokens for item in chosen)):
                    loss = (recipe.loss if step else recipe.evaluate)(model, values) * is_real
                if step:
                    loss = self.faults.in_backward(step, loss, is_first=number == 0 and not is_replay)
                    self._witness.add(loss)
                    # Ranks average their gradients, and the mean is over the global batch.
                    accelerator.backward(loss * (context.world / sum(weights)))
            total += loss.detach().to(context.device)
            sums = recipe.sums if is_real else sums
        totals = Sums()
        for each in context.all_gather(_as_numbers({**sums, "loss": total}, context.device)):
            totals.add(each)
        return totals

    def _micro_batches(self, items: Sequence[Item], is_training: bool) -> list[Sequence[Item]]:
        plan = self.recipe.plan
        if self.context.config.task_spec.generates and not is_training:
            size = generation_batch(EVAL_BATCH * plan.processes, plan)
            return [items[start : start + size] for start in range(0, len(items), size)]
        return micro_batches_of(self.recipe, items)

    def _retry_on_oom(self, work: Callable[[], T]) -> T:
        """Does `work` again under a smaller plan. Several ranks cannot agree on that, and leave it to a restart."""
        context = self.context
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as problem:
                found, size = diagnose_exception(problem), context.heartbeat.micro_batch_size
                can_shrink = context.world == 1 and CAUSES[found.cause].action == "shrink"
                if not (smaller := can_shrink and shrink(context.planner_inputs, self.recipe.plan, size, found.cause)):
                    raise
            # Outside the handler, whose traceback holds the activations.
            self.trainer.model.zero_grad()
            free_memory()
            plan, remark = smaller
            fields = {"message": found.evidence, "step": context.heartbeat.step, "remark": remark, "plan": asdict(plan)}
            context.event("failure", cause=found.cause, action="shrink", **fields)
            self._use_plan(plan)

    def _notify(self, event: str) -> None:
        self.trainer.callback_handler.call_event(event, self.trainer.args, self.trainer.state, self.trainer.control)

    def _use_plan(self, plan: Plan) -> None:
        self.recipe.plan = plan
        if plan.gradient_checkpointing:
            enable_checkpointing(self.recipe.scorer.model, plan.activation_offload)


def _as_numbers(sums: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Reads all that are tensors at once: each read waits for the device."""
    tensors = {name: value for name, value in sums.items() if isinstance(value, torch.Tensor)}
    values = torch.stack([value.detach().to(device, torch.float32).reshape(()) for value in tensors.values()])
    return sums | dict(zip(tensors, values.tolist(), strict=True))


def _means(totals: Sums) -> dict[str, float]:
    return {name: total / totals["weight"] for name, total in totals.items() if name not in ("weight", "tokens")}
