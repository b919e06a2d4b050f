"""The base of every recipe: its kind of data, its loss and its evaluation. docs/recipes.md describes the interface."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import Trainer, TrainingArguments

from ftlaunch.compute.scoring import Scorer
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import split_by_budget
from ftlaunch.data.store import Examples
from ftlaunch.findings import Finding
from ftlaunch.training.context import Context


class Sums(dict[str, Any]):
    """Named sums, each of which starts at 0. Those that are tensors are read together, once for each step."""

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


class Recipe:
    """Subclasses write `loss`. `args`, `model`, `state` and `optimizer` are those of `self.trainer`."""

    task: ClassVar[str | None] = None
    """The `task` whose examples it takes; None for any."""
    arguments_type: ClassVar[Any] = TrainingArguments
    trainer_class: ClassVar[Any] = Trainer
    """Supplies the optimizer, the schedule and mixed precision. Its own loop never runs."""

    def __init__(self, parts: Parts, arguments: dict[str, Any]) -> None:
        self.context, self.scorer = parts.context, parts.scorer
        self.plan = parts.context.plan
        self.sums, self.step_result = Sums(), StepResult()
        self.trainer = self.create_trainer(parts, arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "trainer"), name)

    def __init_subclass__(cls) -> None:
        # `share_of_step` is 0.1.0's name for `local_batch`. A recipe may define or call either.
        if method := vars(cls).get("local_batch") or vars(cls).get("share_of_step"):
            cls.local_batch = cls.share_of_step = method  # type: ignore[method-assign]

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        """Checks the settings and the data before any weights load. `data` opens with `Examples`."""
        return []

    @classmethod
    def build(cls, parts: Parts, arguments: dict[str, Any]) -> Self:
        """Makes the recipe, once in each worker. `arguments` are the values for `arguments_type`."""
        return cls(parts, arguments)

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        return self.trainer_class(model=parts.model, args=self.arguments_type(**arguments))

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        """Makes the items for these row numbers of a split. By default, each example counts once."""
        return [Item(examples[row], int(examples.lengths[row]), weight=1) for row in rows]

    def loss(self, model: Any, values: list[Any]) -> torch.Tensor:
        """Sums the loss over the `value`s of a micro-batch: not a mean. Add sums of other figures to `self.sums`."""
        raise NotImplementedError

    def evaluate(self, model: Any, values: list[Any]) -> torch.Tensor:
        """Like `loss`, for held-out items and without gradients."""
        return self.loss(model, values)

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        """Makes this rank's items of a step, whose global batch is `rows`."""
        return self.items(self.context.train_rows, self.context.local_rows(self.context.train_rows, rows))

    share_of_step = local_batch


def is_built_in(recipe: Recipe) -> bool:
    """Ours keep no state between steps, and users' may."""
    return type(recipe).__module__.startswith("ftlaunch.")


def micro_batches_of(recipe: Recipe, items: Sequence[Item]) -> list[Sequence[Item]]:
    plan, lengths, pads = recipe.plan, [item.tokens for item in items], recipe.scorer.attention != "varlen"
    split = split_by_budget(lengths, plan.micro_batch_size, plan.token_budget, plan.packing, pads)
    return [[items[position] for position in positions] for positions in split]


def spare_item(recipe: Recipe, items: Sequence[Item]) -> Item:
    """The cheapest item, for a pass that a rank makes only because the others need it in their collectives."""
    return min(items or recipe.items(recipe.context.train_rows, [0]), key=lambda item: item.tokens)
