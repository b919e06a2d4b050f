"""Runs a recipe's steps, each a pure function of its number.

A step reseeds, splits this rank's items into micro-batches, and divides their summed loss by the weight of the global
batch. So micro-batch size, strategy and number of processes may change between attempts without changing the run.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import set_seed

from ftlaunch.compute.rounded_adamw import RoundedAdamW
from ftlaunch.data.batches import seed_of, steps_per_epoch
from ftlaunch.data.store import Examples
from ftlaunch.failures.causes import CAUSES, NonFiniteError
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.loading import free_memory
from ftlaunch.planning.fallbacks import shrink
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.hooks import Gradient, MicroBatch, StepHook
from ftlaunch.training.lr_cuts import LrCuts
from ftlaunch.training.memory_savings import use_memory_savings
from ftlaunch.training.random_state import random_state
from ftlaunch.training.recipe import Item, Recipe, StepResult, Sums, spare_item

T = TypeVar("T")
EVAL_BATCH = 32
"""Held-out rows for each rank between two chances to save or stop."""


class StepRunner:
    """Owns micro-batches, gradient accumulation, retries after running out of memory, and the update."""

    def __init__(self, recipe: Recipe, hook_types: Sequence[type[StepHook]] = ()) -> None:
        self.recipe = recipe
        self.context = recipe.context
        self.trainer = recipe.trainer
        self.lr_cuts = LrCuts(self.context.run)
        self._use_plan(recipe.plan)
        if recipe.plan.weights == "bf16":
            self._round_updates()
        with self.context.heartbeat.waiting():  # DDP begins by broadcasting the weights.
            internals.prepare_trainer(self.trainer)
        self._notify_callbacks("on_train_begin")
        self.hooks = [kind(self) for kind in hook_types if kind.applies_to(recipe)]

    def step(self, step: int) -> StepResult:
        """Computes the gradient of a step's global batch, and updates the weights."""
        heartbeat = self.context.heartbeat
        heartbeat.step = step
        heartbeat.beat(Phase.WARMING_UP if step == self.context.job.from_step + 1 else Phase.TRAINING)
        self._notify_callbacks("on_step_begin")

        result, recompute = self._retry_on_oom(partial(self._accumulate_gradient, step))
        loss = result.values["loss"]
        if not math.isfinite(loss):
            raise NonFiniteError(f"the loss is {loss} at step {step}")
        gradient = Gradient(loss, internals.clip_gradients(self.trainer))
        scaler = self.trainer.accelerator.scaler
        if math.isfinite(gradient.norm):
            result.values["grad_norm"] = gradient.norm
        elif scaler is None or scaler.get_scale() < 1:
            raise NonFiniteError(f"the gradient's norm is {gradient.norm} at step {step}")

        for hook in self.hooks:
            hook.before_update(step, gradient, recompute)
        self._update(step)
        self._notify_callbacks("on_step_end")
        return result

    def evaluate_rows(
        self, examples: Examples, rows: Sequence[int], between_batches: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Returns means over these rows of a split: `loss`, and whatever the recipe adds to its `sums`."""
        context = self.context
        set_seed(seed_of(context.config.train.seed))
        self.trainer.model_wrapped.eval()
        totals = Sums()
        size = EVAL_BATCH * context.mesh.data_world
        for start in range(0, len(rows), size):
            between_batches()
            items = self.recipe.items(examples, context.local_rows(examples, rows[start : start + size]))
            totals.add(self._retry_on_oom(partial(self._forward_backward, self.trainer.model, items, step=None)))
        internals.reshard(self.trainer.model)
        return _means(totals)

    def check_weights(self) -> None:
        """Lets every guard check that the weights are not corrupt."""
        for hook in self.hooks:
            hook.check_weights()

    def _accumulate_gradient(self, step: int) -> tuple[StepResult, Callable[[], Gradient | None]]:
        """Computes the step's gradient. Also returns how to do that again, without sampling or asking rewards."""
        context = self.context
        recipe = self.recipe
        model = self.trainer.model_wrapped
        set_seed(seed_of(context.config.train.seed, step, context.mesh.data_rank))
        if recipe.scorer.dropout_seed is not None:
            recipe.scorer.dropout_seed = seed_of(context.config.train.seed, step)
        if not (model.training and recipe.scorer.model.training):
            model.train()
        self._allocate_gradients()
        recipe.step_result = StepResult()
        items = recipe.local_batch(step, context.rows_of_step(step))
        recompute = partial(self._recompute_gradient, step, items, recipe.plan, random_state(context))
        totals = self._forward_backward(model, items, step)
        return StepResult(int(totals["tokens"]), recipe.step_result.values | _means(totals)), recompute

    def _recompute_gradient(
        self, step: int, items: list[Item], first_plan: Plan, restore_random_state: Callable[[], None]
    ) -> Gradient | None:
        def replay() -> Sums:
            restore_random_state()
            self._allocate_gradients()
            return self._forward_backward(self.trainer.model_wrapped, items, step, is_replay=True)

        self.trainer.model.zero_grad()
        scaler = self.trainer.accelerator.scaler
        if scaler:
            scaler.update(scaler.get_scale())  # It forgets the first try's unscaling, and keeps its scale.
        loss = _means(self._retry_on_oom(replay))["loss"]
        gradient = Gradient(loss, internals.clip_gradients(self.trainer))
        return gradient if self.recipe.plan == first_plan else None

    def _update(self, step: int) -> None:
        trainer = self.trainer
        with self.lr_cuts.applied(trainer.optimizer, step):
            trainer.optimizer.step()
        if not trainer.accelerator.optimizer_step_was_skipped:  # In fp16, an overflow skips it and halves the scale.
            trainer.lr_scheduler.step()
        trainer.model.zero_grad()
        trainer.state.global_step = step
        trainer.state.epoch = step / steps_per_epoch(self.context.config, len(self.context.train_rows))

    def _allocate_gradients(self) -> None:
        """Allocates an adapter's small gradients together. Made during the backward pass, they would split the heap."""
        if self.context.plan.device == "cpu" and self.context.config.lora.enabled:
            for group in self.trainer.optimizer.param_groups:
                for weight in group["params"]:
                    weight.grad = torch.zeros_like(weight)

    def _forward_backward(self, model: Any, items: Sequence[Item], step: int | None, is_replay: bool = False) -> Sums:
        """Passes over this rank's items, and returns sums over all ranks. Without a `step`, it only evaluates."""
        context = self.context
        recipe = self.recipe
        micro_batches = recipe.micro_batches(items) if step else recipe.evaluation_batches(items)
        weight = sum(item.weight for item in items)
        lengths = [[item.tokens for item in micro_batch] for micro_batch in micro_batches]
        weights, lengths_by_rank = zip(*context.all_gather((weight, lengths)), strict=True)
        _require_same_shares(lengths_by_rank, context.plan.context_parallel)
        passes = context.mesh.forward_passes(list(map(len, lengths_by_rank)), has_backward=bool(step))

        sums = Sums(weight=weight, tokens=sum(item.tokens for item in items))
        total = torch.zeros((), device=context.device)
        for number in range(passes):
            # A rank with too few micro-batches runs a spare one, which counts for nothing.
            is_spare = number >= len(micro_batches)
            chosen = [spare_item(recipe, items)] if is_spare else micro_batches[number]
            recipe.sums = Sums() if is_spare else sums
            values = [item.value for item in chosen]
            context.heartbeat.micro_batch_size = len(values)
            context.heartbeat.beat()
            if step:
                micro_batch = MicroBatch(step, number, sum(item.tokens for item in chosen), is_replay)
                with context.mesh.accumulating(self.trainer, is_last=number == passes - 1):
                    # Ranks average their gradients, and the mean is over the global batch.
                    loss = self._train_on(model, values, micro_batch, is_spare, context.world / sum(weights))
            else:
                with torch.no_grad(), self.trainer.accelerator.autocast():
                    loss = recipe.evaluate(model, values)
            if not is_spare:
                total += loss.detach().to(context.device)
                sums = recipe.sums

        totals = Sums()
        by_rank = context.all_gather(_as_numbers({**sums, "loss": total}, context.device))
        for of_rank in context.mesh.of_each_share(by_rank):
            totals.add(of_rank)
        return totals

    def _train_on(
        self, model: Any, values: list[Any], micro_batch: MicroBatch, is_spare: bool, scale: float
    ) -> torch.Tensor:
        """Adds one micro-batch's gradient, times `scale`, and returns its summed loss."""
        accelerator = self.trainer.accelerator
        with accelerator.autocast(), ExitStack() as hooks:
            for hook in self.hooks:
                hooks.enter_context(hook.around_forward(micro_batch))
            loss = self.recipe.loss(model, values)
        if is_spare:
            loss = loss * 0
        for hook in self.hooks:
            loss = hook.before_backward(micro_batch, loss)
        accelerator.backward(loss * scale)
        return loss

    def _retry_on_oom(self, work: Callable[[], T]) -> T:
        """Does `work`, and again under a smaller plan if memory runs out.

        Several ranks cannot agree on that in the middle of a step, and leave it to a restart.
        """
        context = self.context
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as problem:
                diagnosis = diagnose_exception(problem)
                if context.world > 1 or CAUSES[diagnosis.cause].action != "shrink":
                    raise
                size = context.heartbeat.micro_batch_size
                smaller = shrink(context.planner_inputs, self.recipe.plan, size, diagnosis.cause)
                if not smaller:
                    raise
            # Outside the handler, whose traceback holds the activations.
            self.trainer.model.zero_grad()
            free_memory()
            plan, remark = smaller
            context.event(
                "failure",
                cause=diagnosis.cause,
                action="shrink",
                message=diagnosis.evidence,
                step=context.heartbeat.step,
                remark=remark,
                plan=asdict(plan),
            )
            self._use_plan(plan)

    def _notify_callbacks(self, event: str) -> None:
        trainer = self.trainer
        trainer.callback_handler.call_event(event, trainer.args, trainer.state, trainer.control)

    def _use_plan(self, plan: Plan) -> None:
        self.recipe.plan = plan
        use_memory_savings(self.recipe.scorer, plan)

    def _round_updates(self) -> None:
        """Gives the trainer an AdamW that loses no small update to bf16."""
        args = self.trainer.args
        options = {"lr": args.learning_rate, "betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        self.trainer.optimizer_cls_and_kwargs = RoundedAdamW, options | {"seed": args.seed}


def _require_same_shares(lengths_by_rank: Sequence[list[list[int]]], context_parallel: int) -> None:
    """Refuses a recipe that gives different examples to ranks which are to compute them together."""
    if any(own != lengths_by_rank[rank - rank % context_parallel] for rank, own in enumerate(lengths_by_rank)):
        message = "the recipe gives different examples to ranks that share them under parallel.context"
        raise refuse("config", message, "deal out the rows with `context.local_rows`, or set parallel.context=1")


def _as_numbers(sums: dict[str, Any], device: torch.device) -> dict[str, float]:
    """Reads all sums that are tensors at once, since each read waits for the device."""
    tensors = {name: value for name, value in sums.items() if isinstance(value, torch.Tensor)}
    values = torch.stack([value.detach().to(device, torch.float32).reshape(()) for value in tensors.values()])
    return sums | dict(zip(tensors, values.tolist(), strict=True))


def _means(totals: Sums) -> dict[str, float]:
    return {name: total / totals["weight"] for name, total in totals.items() if name not in ("weight", "tokens")}
