"""Lets one of trl's trainers compute its loss on our micro-batches, for the DPO and GRPO recipes.

This reaches below trl's public API: `tests/training/test_internals.py` fails when an upgrade moves any of it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from datasets import Dataset

from ftlaunch.common.patching import do_nothing, replaced
from ftlaunch.training.recipe import Parts


class _WithoutCollectives:
    """An accelerator that gathers and reduces nothing. Ranks differ in their micro-batches, and so would hang."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if name in ("gather", "gather_for_metrics", "reduce", "pad_across_processes"):
            return lambda value, *_, **__: value
        return getattr(self._accelerator, name)


@contextmanager
def _without_reference_adapter(model: Any) -> Iterator[None]:
    """Keeps trl from making a frozen copy of the adapter, named "ref". The reference is the model without it.

    Each weight that trl wants to copy is copied onto itself.
    """
    find = model.get_parameter

    def own_weight(name: str) -> Any:
        return find(re.sub(r"\.ref\b", ".default", name))

    with replaced(model, "add_adapter", do_nothing), replaced(model, "get_parameter", own_weight):
        yield


class LossOnly:
    """Comes before a trainer of trl among a class's bases. Of that trainer, only the loss is used."""

    accelerator: Any
    _metrics: dict[str, dict[str, list[float]]]

    def __init__(self, parts: Parts, args: Any) -> None:
        config = parts.context.config
        has_copy = config.task_spec.needs_reference(config.trainer_args) and not config.lora.enabled
        reference = parts.load_reference() if has_copy else None
        with _without_reference_adapter(parts.model):
            self._initialize(
                reference and reference.model,
                model=parts.model,
                args=args,
                processing_class=parts.context.tokenizer,
                train_dataset=Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]}),  # never read
            )
        self.ref_model = reference and reference.model
        for scorer in filter(None, (parts.scorer, reference)):
            scorer.temperature = getattr(args, "temperature", 1.0)
            scorer.install()  # in place of trl's head
        for weight in parts.model.parameters():
            if weight.requires_grad:  # trl casts a quantized model's adapter to bf16.
                weight.data = weight.data.float()

    @classmethod
    def around(cls, trainer_class: type) -> Any:
        """Returns this class, with whatever a user's subclass of trl's trainer overrides."""
        if issubclass(trainer_class, cls):
            return trainer_class
        return type(trainer_class.__name__, (cls, trainer_class), {})

    def loss_and_metrics(self, model: Any, batch: dict[str, Any]) -> tuple[torch.Tensor, dict[str, float]]:
        """Returns trl's loss and metrics of one micro-batch."""
        with replaced(self, "accelerator", _WithoutCollectives(self.accelerator)):
            loss = self._loss(model, batch)
        metrics: dict[str, float] = {}
        for of_mode in self._metrics.values():  # trl appends to these until its next log, which never comes.
            metrics |= {name: values[-1] for name, values in of_mode.items() if values}
            of_mode.clear()
        return loss, metrics

    def _initialize(self, reference: Any, **options: Any) -> None:
        """Calls the constructor of trl's trainer, such that it loads no reference model of its own."""
        raise NotImplementedError

    def _loss(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        raise NotImplementedError
