"""The base of every recipe: its kind of data, its loss and its evaluation. docs/recipes.md has examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from transformers import Trainer, TrainingArguments

from ftlaunch.common.user_code import code_checksums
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
    """What `loss` gets for it."""
    tokens: int
    """Its length, by which micro-batches are sized."""
    weight: float
    """What it counts for in the mean: its label tokens for SFT, 1 for a preference pair."""


@dataclass(frozen=True)
class Parts:
    """What a recipe is built from."""

    context: Context
    model: Any
    """The model that is trained, inside peft's wrapper if it has an adapter."""
    scorer: Scorer
    """Answers the model's calls with `fused_lm_head=True`."""
    load_reference: Callable[[], Scorer]
    """Loads a frozen copy of the starting weights, for recipes that need one and have no adapter to switch off."""


@dataclass
class StepResult:
    """A step's figures, for its `step` event."""

    tokens: int = 0
    """In the global batch, without padding."""
    values: dict[str, float] = field(default_factory=dict)
    """`loss`, `grad_norm`, the means of the recipe's `sums`, and whatever the recipe or a guard adds."""


class StepAbandoned(Exception):
    """Every rank raises this from `local_batch` when the step cannot be taken. The step before it is then saved.

    With `findings`, the run fails. Without, it stops on request.
    """

    def __init__(self, findings: Sequence[Finding] = ()) -> None:
        self.findings = findings


class Recipe:
    """Says what is learned. A subclass must write `loss`; the step runner does the rest.

    A restart must not change the result. So keep no state between steps but in `state_dict`, and let no item's loss
    depend on the others in its micro-batch.

    Attributes:
        context: The run's settings, data and ranks.
        plan: The current plan.
        sums: Figures that `loss` and `evaluate` add up. Their means go into the `step` or `eval` event.
        step_result: Its `values` go into the `step` event as they are.
        trainer: Supplies the optimizer, the schedule and mixed precision. Its own loop never runs.
    """

    task: ClassVar[str | None] = None
    """The `task` whose examples it takes; None for any."""
    arguments_type: ClassVar[Any] = TrainingArguments
    """The class whose fields `trainer_args.*` may set."""
    trainer_class: ClassVar[Any] = Trainer
    is_pure: ClassVar[bool] = False
    """Declares that `loss` gives the same result each time, and that only the optimizer writes to the weights.

    The guards then blame the hardware for any difference, and the rehearsal may call `loss`. It is not inherited.
    """
    gradient_may_vanish: ClassVar[bool] = False
    """Whether a healthy step may have almost no gradient, as when all of GRPO's samples get the same reward."""

    def __init__(self, parts: Parts, arguments: dict[str, Any]) -> None:
        self.context = parts.context
        self.scorer = parts.scorer
        self.plan = parts.context.plan
        self.sums = Sums()
        self.step_result = StepResult()
        self.trainer = self.create_trainer(parts, arguments)

    def __init_subclass__(cls) -> None:
        cls.is_pure = vars(cls).get("is_pure", False)
        # The manual has both names for `local_batch`, so a recipe may define or call either.
        method = vars(cls).get("local_batch") or vars(cls).get("share_of_step")
        if method:
            cls.local_batch = cls.share_of_step = method  # type: ignore[method-assign]

    @property
    def args(self) -> Any:
        """The instance of `arguments_type`."""
        return self.trainer.args

    @property
    def model(self) -> Any:
        """The model that is trained, without DDP's wrapper."""
        return self.trainer.model

    @property
    def state(self) -> Any:
        """transformers' `TrainerState`. Its `global_step` counts the steps that are done."""
        return self.trainer.state

    @property
    def optimizer(self) -> Any:
        return self.trainer.optimizer

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        """Checks the settings and the data before any weights load. `Examples(data, "train")` opens the tokens."""
        return []

    @classmethod
    def build(cls, parts: Parts, arguments: dict[str, Any]) -> Self:
        """Makes the recipe, once in each worker. `arguments` are the values for `arguments_type`."""
        return cls(parts, arguments)

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        """Returns the `Trainer` that becomes `self.trainer`."""
        return self.trainer_class(model=parts.model, args=self.arguments_type(**arguments))

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        """Makes an item for each of these row numbers of a split. By default, each example counts once."""
        return [Item(examples[row], int(examples.lengths[row]), weight=1) for row in rows]

    def loss(self, model: Any, values: list[Any]) -> torch.Tensor:
        """Computes the loss of one micro-batch.

        Args:
            model: The model, inside DDP's wrapper if there is one. `model(**batch, fused_lm_head=True).log_probs`
                is (examples, positions), with 0 where there is no label.
            values: The `value` of each item in the micro-batch.

        Returns:
            A scalar: the sum over the values, not their mean. The runner divides by the weight of the global batch.
        """
        raise NotImplementedError

    def evaluate(self, model: Any, values: list[Any]) -> torch.Tensor:
        """Like `loss`, for held-out items and without gradients."""
        return self.loss(model, values)

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        """Makes this rank's items of a step, counted from 1. `rows` are the row numbers of the global batch."""
        examples = self.context.train_rows
        return self.items(examples, self.context.local_rows(examples, rows))

    share_of_step = local_batch

    def micro_batches(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        """Splits this rank's items into passes that fit the plan."""
        plan = self.plan
        lengths = [item.tokens for item in items]
        pads = self.scorer.attention != "varlen"
        split = split_by_budget(lengths, plan.micro_batch_size, plan.token_budget, plan.packing, pads)
        return [[items[position] for position in positions] for positions in split]

    def evaluation_batches(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        """Like `micro_batches`, for `evaluate`."""
        return self.micro_batches(items)

    def state_dict(self) -> dict[str, Any]:
        """Returns, as JSON, what the next step depends on besides the weights. Rank 0's goes into the checkpoint."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned."""

    def code_checksums(self) -> dict[str, str]:
        """Returns checksums of the user's files that decide what is learned."""
        return code_checksums([self.context.config.trainer])


def spare_item(recipe: Recipe, items: Sequence[Item]) -> Item:
    """Returns the cheapest item, for a pass that a rank makes only because the others need it in their collectives."""
    return min(items or recipe.items(recipe.context.train_rows, [0]), key=lambda item: item.tokens)
