"""The base of every recipe: a transformers `Trainer` whose step is a pure function of the step's number.

The Trainer sees one flat epoch of empty items. `training_step` fetches the step's rows, reseeds, splits this rank's
share into micro-batches, and divides their summed loss by the weight of the global batch. So micro-batch size,
strategy and number of processes may change between attempts without changing the run.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from ftlaunch.compute.scoring import Scorer
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import rows_of_step, seed_of, split_by_budget
from ftlaunch.data.store import Examples
from ftlaunch.failures.causes import CAUSES, NonFiniteError
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.findings import Finding
from ftlaunch.model import internals
from ftlaunch.model.loading import free_memory
from ftlaunch.planning.fallbacks import shrink
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.context import Context
from ftlaunch.training.faults import Faults

T = TypeVar("T")
EVAL_BATCH = 32


class Sums(dict[str, float]):
    """Named sums, each of which starts at 0."""

    def __missing__(self, _name: str) -> float:
        return 0.0

    def add(self, others: Mapping[str, float]) -> None:
        for name, value in others.items():
            self[name] += value


@dataclass(frozen=True)
class Item:
    """One example, ready for `Recipe.loss`."""

    value: Any
    tokens: int
    weight: float
    """What it counts for in the mean: its label tokens for SFT, 1 for a preference pair."""


@dataclass(frozen=True)
class Parts:
    """What a recipe is built from."""

    context: Context
    model: Any
    scorer: Scorer
    load_reference: Callable[[], Scorer]
    """Loads a frozen copy of the starting weights, for recipes that need one and have no adapter to switch off."""


@dataclass
class StepResult:
    """Means over the global batch, for the `step` event."""

    tokens: int = 0
    values: dict[str, float] = field(default_factory=dict)


class Recipe(Trainer):  # type: ignore[misc]
    """Subclasses write `items` and `loss`; see docs/recipes.md."""

    arguments_type: ClassVar[Any] = TrainingArguments
    context: Context
    scorer: Scorer

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        """Runs before any weights load. `data` opens with `Examples`."""
        return []

    @classmethod
    def build(cls, parts: Parts, arguments: dict[str, Any]) -> Self:
        return cls(model=parts.model, args=cls.arguments_type(**arguments))

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        """The items for some rows of the data."""
        raise NotImplementedError

    def loss(self, model: Any, values: list[Any]) -> torch.Tensor:
        """The loss of a micro-batch, summed: not a mean. Add sums of other figures to `self.sums`."""
        raise NotImplementedError

    def share_of_step(self, step: int, rows: list[int]) -> list[Item]:
        """This rank's items. They are dealt out by length, so that ranks finish together."""
        return self._share(self.context.train_rows, rows)

    def attach(self, parts: Parts) -> None:
        self.context, self.scorer = parts.context, parts.scorer
        self.faults = Faults(self.context)
        self.sums = Sums()
        self.step_result = StepResult()
        self.scorer.install()
        internals.no_data_parallel(self)
        # DDP begins by broadcasting the weights.
        self.accelerator.prepare = self.context.heartbeat.waiting()(self.accelerator.prepare)
        self._apply_plan()

    def get_train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(range(self.args.max_steps), collate_fn=lambda _: {})  # type: ignore[arg-type]

    def floating_point_ops(self, _inputs: Any) -> int:
        return 0

    def training_step(self, model: Any, _inputs: Any, _count: Any = None) -> torch.Tensor:
        context, step = self.context, self.state.global_step + 1
        context.heartbeat.step = step
        context.heartbeat.beat(Phase.WARMING_UP if step == context.job.from_step + 1 else Phase.TRAINING)
        rows = rows_of_step(context.config, len(context.train_rows), step)

        def try_step() -> None:
            torch.manual_seed(seed_of(context.config.train.seed, step, context.rank))
            if not (model.training and self.scorer.model.training):
                model.train()
            self._place_gradients()
            self.step_result = StepResult()
            totals = self._pass_over(model, self.share_of_step(step, rows), learn_at=step)
            self.step_result.tokens = int(totals.pop("tokens"))
            weight = totals.pop("weight")
            self.step_result.values |= {name: total / weight for name, total in totals.items()}

        self.shrinking(try_step)
        if not math.isfinite(loss := self.step_result.values["loss"]):
            raise NonFiniteError(f"the loss is {loss} at step {step}")
        return torch.tensor(loss, device=self.args.device)

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """The Trainer's last call before the update; every rank has the same norm."""
        norm = super()._get_grad_norm(model, grad_norm)
        value = float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        scaler = self.accelerator.scaler
        if math.isfinite(value):
            self.step_result.values["grad_norm"] = value
        elif scaler is None or scaler.get_scale() < 1:  # In fp16, an overflow only skips the step and halves the scale.
            raise NonFiniteError(f"the gradient's norm is {value} at step {self.context.heartbeat.step}")
        return norm

    def held_out(self, between_batches: Callable[[], None]) -> dict[str, float]:
        """Means over the held-out rows: `loss`, and whatever `loss` adds to `self.sums`."""
        examples, totals = self.context.eval_rows, Sums()
        size = EVAL_BATCH * self.context.world
        for start in range(0, len(examples), size):
            between_batches()
            items = self._share(examples, list(range(start, min(start + size, len(examples)))))
            totals.add(self.shrinking(lambda: self._pass_over(self.model, items)))  # noqa: B023
        return {name: total / totals["weight"] for name, total in totals.items() if name not in ("weight", "tokens")}

    def shrinking(self, work: Callable[[], T]) -> T:
        """A single process meets running out of memory by doing `work` again under a smaller plan."""
        context = self.context
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as problem:
                found = diagnose_exception(problem)
                can_shrink = context.world == 1 and CAUSES[found.cause].action == "shrink"
                if not (
                    fallback := can_shrink
                    and shrink(context.planner_inputs, context.plan, context.heartbeat.micro_batch_size)
                ):
                    raise
            # Outside the handler, whose traceback holds the activations.
            self.model.zero_grad()
            free_memory()
            context.plan = fallback[0]
            context.run.write_plan(context.plan)
            fields = {"message": found.evidence, "step": context.heartbeat.step, "remark": fallback[1]}
            context.event("failure", cause=found.cause, action="shrink", **fields)
            self._apply_plan()

    def _apply_plan(self) -> None:
        if self.context.plan.gradient_checkpointing:
            offload = self.context.plan.activation_offload
            self.scorer.model.activation_checkpointing_enable({"use_reentrant": False}, offload=offload)

    def _place_gradients(self) -> None:
        """Made during the backward pass, an adapter's small gradients would land all over the heap and split it."""
        if self.context.plan.device == "cpu" and self.context.config.lora.enabled:
            for group in self.optimizer.param_groups:
                for weight in group["params"]:
                    weight.grad = torch.zeros_like(weight)

    def _share(self, examples: Examples, rows: list[int]) -> list[Item]:
        by_length = sorted(rows, key=lambda row: -examples.lengths[row])
        return self.items(examples, by_length[self.context.rank :: self.context.world])

    def _pass_over(self, model: Any, items: Sequence[Item], learn_at: int = 0) -> Sums:
        """Forward, and backward when learning, over this rank's items. Returns sums over all ranks."""
        context, plan = self.context, self.context.plan
        split = split_by_budget([item.tokens for item in items], plan.micro_batch_size, plan.token_budget, plan.packing)
        weights, counts = zip(*context.gather((sum(item.weight for item in items), len(split))), strict=True)
        # DDP needs every rank in a step's last pass, and FSDP in every pass. One with too few runs a spare.
        passes = max(counts) if plan.strategy == "fsdp" else max(len(split), 1 if learn_at else 0)
        spare = [min(items or self.items(context.train_rows, [0]), key=lambda item: item.tokens)]
        self.sums = Sums(weight=weights[context.rank], tokens=sum(item.tokens for item in items))
        total = torch.zeros((), device=context.device)
        for number in range(passes):
            is_real, sums_before = number < len(split), Sums(self.sums)
            part = [items[position] for position in split[number]] if is_real else spare
            context.heartbeat.micro_batch_size = len(part)
            context.heartbeat.beat()
            with internals.gradient_sync(self, model, number == passes - 1), torch.set_grad_enabled(bool(learn_at)):
                with self.accelerator.autocast():
                    loss = self.loss(model, [item.value for item in part]) * is_real
                if learn_at:
                    loss = self.faults.in_backward(learn_at, loss) if number == 0 else loss
                    # Ranks average their gradients, and the mean is over the global batch.
                    self.accelerator.backward(loss * (context.world / sum(weights)))
            total += loss.detach().to(context.device)
            self.sums = self.sums if is_real else sums_before
        totals = Sums()
        for sums in context.gather({**self.sums, "loss": total.item()}):
            totals.add(sums)
        return totals
