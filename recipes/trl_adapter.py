"""trl's losses, advantages and vLLM path, for the DPO and GRPO recipes. All use of trl's trainers is here.

It reaches below their public API: `tests/training/test_internals.py` fails when an upgrade moves any of it.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

import torch
import trl
from datasets import Dataset

from ftlaunch.model.internals import import_bitsandbytes
from ftlaunch.training.recipe import Parts

NO_COLLECTIVES: dict[str, Any] = dict.fromkeys(
    ("gather", "gather_for_metrics", "reduce", "pad_across_processes"), lambda value, *_, **__: value
)
Ids = list[list[int]]


def import_grpo_trainer() -> Any:
    import_bitsandbytes()  # Before trl's trainer does.
    return trl.GRPOTrainer


def create_trainer(kind: Any, parts: Parts, args: Any, **options: Any) -> Any:
    """Builds one of trl's trainers around the model, with the run's starting weights as its reference."""
    config = parts.context.config
    has_copy = config.task_spec.needs_reference(config.trainer_args) and not config.lora.enabled
    reference = parts.load_reference() if has_copy else None
    options |= {"model": parts.model, "args": args, "processing_class": parts.context.tokenizer}
    options["train_dataset"] = Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]})  # never read
    if isinstance(args, trl.DPOConfig):
        trainer = kind(ref_model=reference and reference.model, **options)
    else:
        with patch.object(args, "beta", 0.0):  # Otherwise it loads a reference model of its own.
            trainer = kind(**options)
        trainer.beta, trainer.current_gradient_accumulation_steps = args.beta, 1
        trainer.eos_token_ids = parts.context.record.vocabulary.end_ids
    trainer.ref_model = reference and reference.model
    # A new adapter starts at zero, so the reference is the model without it, and trl's frozen copy is needless.
    if "ref" in getattr(parts.model, "peft_config", {}):
        parts.model.delete_adapter("ref")
    for scorer in filter(None, (parts.scorer, reference)):
        scorer.temperature = getattr(args, "temperature", 1.0)
        scorer.install()  # in place of trl's head
    # Around its reference passes trl switches checkpointing off and on again, which loses the plan's offloading.
    for name in ("trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer"):
        if module := sys.modules.get(name):
            patch.object(module, "disable_gradient_checkpointing", lambda *_: nullcontext()).start()
    for weight in parts.model.parameters():
        if weight.requires_grad:  # trl casts a quantized model's adapter to bf16.
            weight.data = weight.data.float()
    return trainer


def compute_loss(trainer: Any, model: Any, batch: dict[str, Any], **options: Any) -> tuple[torch.Tensor, Any]:
    """Returns trl's loss and metrics of one micro-batch. Its collectives are off: ranks' micro-batches differ."""
    with patch.multiple(trainer.accelerator, **NO_COLLECTIVES):
        return trainer._compute_loss(model, batch, **options), _take_metrics(trainer)


def generate_and_score(
    trainer: Any, rows: list[Any], complete: Callable[[Ids], Ids], micro_batch_size: int
) -> tuple[dict[str, Any], dict[str, float]]:
    """Returns GRPO's batch of completions and advantages, and its metrics. `complete` samples, unless trl must."""
    hooks: dict[str, Any] = {"_tokenize_prompts": lambda _: ([row.prompt_ids for row in rows], None, {})}
    if not (trainer.args.use_vllm or trainer.args.generation_kwargs):
        hooks["_generate_single_turn"] = lambda prompts, *_, **__: (complete(prompts), None, None)
    # trl's own passes without gradients, for the reference and the old policy, go by this size.
    with patch.multiple(trainer, **hooks), patch.object(trainer.args, "per_device_train_batch_size", micro_batch_size):
        batch = trainer._generate_and_score_completions([{"prompt": "", "row": row} for row in rows])
    return dict(batch), _take_metrics(trainer)


def _take_metrics(trainer: Any) -> dict[str, float]:
    """Empties the lists that trl appends to until its next log, which never comes."""
    metrics = {name: values[-1] for mode in trainer._metrics.values() for name, values in mode.items() if values}
    for mode in trainer._metrics.values():
        mode.clear()
    return metrics
