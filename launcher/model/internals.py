"""Everything that reaches below a public API of transformers, accelerate, peft or trl.

`tests/training/test_internals.py` fails when an upgrade moves any of it.
"""

import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from itertools import product
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

COLLECTIVES = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")


def transformers_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def import_bitsandbytes() -> None:
    """On a CPU with bf16, its import asks the hub for an inference kernel, which stalls a node that is offline."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # 8-bit layers also warn about a cast at every call.
    with patch("kernels.get_kernel", side_effect=ImportError) if find_spec("kernels") else nullcontext():
        importlib.import_module("bitsandbytes")


@contextmanager
def adapting(model: Any) -> Iterator[None]:
    """peft imports bitsandbytes to see whether a layer is quantized, which takes seconds and 160 MB."""
    with ExitStack() as stack:
        if not getattr(model, "is_quantized", False):
            for module, name in product(("tuners.lora.model", "utils.quantization_utils"), ("bnb", "bnb_4bit")):
                stack.enter_context(patch(f"peft.{module}.is_{name}_available", lambda: False))
        yield


def sharding_on(device: str) -> AbstractContextManager[Any]:
    """transformers shards onto the accelerator that torch was built for, even where the plan uses the CPU."""
    return patch("torch._C._get_accelerator", lambda *_: torch.device("cpu")) if device == "cpu" else nullcontext()


def move_shards_to_host(model: Any) -> None:
    """transformers sets FSDP's offload policy, but loads the shards onto the GPU. Buffers have to stay there."""
    model._apply(lambda tensor: tensor.cpu() if isinstance(tensor, DTensor) else tensor)


def reshard(model: Any) -> None:
    """After a forward pass with no backward pass, FSDP leaves some weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def gradient_sync(trainer: Any, model: Any, enabled: bool) -> AbstractContextManager[Any]:
    """Ranks average their gradients in a step's last pass only. FSDP's shards are always reduced, to stay small."""
    trainer.accelerator.sync_gradients = enabled
    is_ddp = isinstance(model, torch.nn.parallel.DistributedDataParallel)
    return model.no_sync() if is_ddp and not enabled else nullcontext()


def no_data_parallel(trainer: Any) -> None:
    """Where `device_map` has put a whole model on one of several GPUs, the Trainer would copy it to the others."""
    trainer.args._n_gpu = min(1, trainer.args.n_gpu)


def bring_inputs_to_token_rows(model: Any) -> None:
    """peft's layer for trainable tokens computes by itself, past the hook that moves inputs to its GPU."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer  # The probes import this module, and need no peft.

    def move(layer: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return inputs[0].to(layer.get_base_layer().weight.device)

    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.register_forward_pre_hook(move)


def plain_optimizer(trainer: Any) -> torch.optim.Optimizer:
    optimizer: torch.optim.Optimizer = trainer.optimizer.optimizer
    return optimizer


def take_trl_metrics(trainer: Any) -> dict[str, float]:
    """trl appends to these until its next log, which never comes."""
    metrics = {name: values[-1] for mode in trainer._metrics.values() for name, values in mode.items() if values}
    for mode in trainer._metrics.values():
        mode.clear()
    return metrics


def trl_loss(trainer: Any, *arguments: Any, **options: Any) -> torch.Tensor:
    """trl's loss of one micro-batch, without the collectives of its metrics: ranks' micro-batches differ."""
    with _without_collectives(trainer.accelerator):
        loss: torch.Tensor = trainer._compute_loss(*arguments, **options)
    return loss


@contextmanager
def _without_collectives(accelerator: Any) -> Iterator[None]:
    for name in COLLECTIVES:
        setattr(accelerator, name, lambda value, *_, **__: value)
    try:
        yield
    finally:
        for name in COLLECTIVES:
            delattr(accelerator, name)


def use_reference(trainer: Any, reference: Any) -> None:
    """A new adapter starts at zero, so the reference is the model without it, and trl's frozen copy is needless."""
    if "ref" in getattr(trainer.model, "peft_config", {}):
        trainer.model.delete_adapter("ref")
    trainer.ref_model = reference
    # Around its reference passes trl switches checkpointing off and on again, which loses the plan's offloading.
    for name in ("trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer"):
        if module := sys.modules.get(name):
            vars(module)["disable_gradient_checkpointing"] = lambda *_: nullcontext()
    for weight in trainer.model.parameters():
        if weight.requires_grad:  # trl casts a quantized model's adapter to bf16.
            weight.data = weight.data.float()


class GrpoHooks:
    """Where `GRPOTrainer` tokenizes and generates, it asks the recipe."""

    prompt_ids: list[list[int]]
    complete: Callable[[list[list[int]]], list[list[int]]]
    args: Any

    def generate_and_score(self, inputs: list[dict[str, Any]], prompt_ids: list[list[int]]) -> dict[str, Any]:
        self.prompt_ids = prompt_ids
        return dict(self._generate_and_score_completions(inputs))  # type: ignore[attr-defined]

    def _tokenize_prompts(self, _prompts: list[Any]) -> tuple[list[list[int]], None, dict[str, Any]]:
        return self.prompt_ids, None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *others: Any, **options: Any) -> Any:
        args = self.args
        if args.use_vllm or args.generation_kwargs:
            return super()._generate_single_turn(prompt_ids, *others, **options)  # type: ignore[misc]
        return self.complete(prompt_ids), None, None
