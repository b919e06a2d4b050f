"""Calls and patches that reach below a public API of transformers, accelerate or peft.

`tests/training/test_internals.py` fails when an upgrade moves any of it.
"""

import importlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from ftlaunch.common.patching import do_nothing, replaced


def transformers_model(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "peft_config") else model


def import_bitsandbytes() -> None:
    """Imports it without the hub: on a CPU with bf16 it asks for a kernel, which stalls a node that is offline."""
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # 8-bit layers also warn about a cast at every call.
    with ExitStack() as stack:
        if find_spec("kernels"):
            stack.enter_context(replaced(importlib.import_module("kernels"), "get_kernel", _no_kernel))
        importlib.import_module("bitsandbytes")


def _no_kernel(*_arguments: Any, **_options: Any) -> None:
    raise ImportError


@contextmanager
def adapting(model: Any) -> Iterator[None]:
    """Keeps peft from importing bitsandbytes for an unquantized model, which takes seconds and 160 MB."""
    with ExitStack() as stack:
        if not getattr(model, "is_quantized", False):
            for module, name in product(("tuners.lora.model", "utils.quantization_utils"), ("bnb", "bnb_4bit")):
                owner = importlib.import_module(f"peft.{module}")
                stack.enter_context(replaced(owner, f"is_{name}_available", lambda: False))
        yield


def peft_can_adapt(model: Any, names: Iterable[str]) -> set[str]:
    """Returns the layers that peft agrees to adapt, and whose saved adapters it would load again.

    It refuses those that Mamba's kernels bypass. And on loading, it applies transformers' rules for renaming old
    checkpoints to the adapter too: where one matches a current name by accident, that adapter is dropped.
    """
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    settings = LoraConfig()
    keys = {}
    for name in names:
        with suppress(ValueError):
            _check_lora_target_modules_mamba(settings, model, name.rpartition(".")[2])
            keys[name] = f"base_model.model.{name}.lora_A.weight"
    saved = dict.fromkeys(keys.values(), torch.zeros(1, 1))
    loaded = convert_peft_adapter_state_dict_for_transformers(model, settings, saved, "default")
    return {name for name, key in keys.items() if key in loaded}


def sharding_on(device: str) -> AbstractContextManager[Any]:
    """Keeps shards on the CPU where the plan wants that. transformers takes the accelerator of torch's build."""
    return replaced(torch._C, "_get_accelerator", lambda *_: torch.device("cpu")) if device == "cpu" else nullcontext()


def move_shards_to_host(model: Any) -> None:
    """Moves FSDP's shards, but not the buffers. transformers sets the offload policy, yet loads onto the GPU."""
    model._apply(lambda tensor: tensor.cpu() if isinstance(tensor, DTensor) else tensor)


def reshard(model: Any) -> None:
    """Shards the weights that FSDP leaves gathered after a forward pass with no backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def gathered(model: Any) -> Iterator[None]:
    """Gives a model under FSDP its whole weights, and takes FSDP's hooks off, so that its passes need no other rank."""
    sharded: list[Any] = [module for module in model.modules() if isinstance(module, FSDPModule)]
    with ExitStack() as stack:
        stack.callback(reshard, model)
        for module in sharded:
            module.unshard()
            state = module._get_fsdp_state()
            for name, hook in (
                ("_forward_pre_hooks", state._pre_forward_hook_handle),
                ("_forward_hooks", state._post_forward_hook_handle),
            ):
                own = {each.id for each in getattr(hook, "handles", [hook])}  # A group of modules has several.
                others = OrderedDict((key, each) for key, each in getattr(module, name).items() if key not in own)
                stack.enter_context(replaced(module, name, others))
        yield


def gathered_modules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Like `modules()`. Under FSDP, each has its whole weights while it is visited, and every rank must visit all."""
    if isinstance(module, FSDPModule):
        module.unshard()
    yield module
    for child in module.children():
        yield from gathered_modules(child)
    if isinstance(module, FSDPModule):
        module.reshard()


def is_plain_linear(layer: Any) -> bool:
    """Also true of the subclass that FSDP makes, and false where accelerate has replaced the layer's `forward`."""
    return layer is not None and getattr(layer.forward, "__func__", None) is torch.nn.Linear.forward


def dequantizer(layer: Any) -> Callable[[], torch.Tensor] | None:
    """For a layer of bitsandbytes, a function that unpacks its weight."""
    if type(layer).__name__ in ("Linear4bit", "ShardedLinear4bit"):
        from bitsandbytes.functional import dequantize_4bit

        return lambda: dequantize_4bit(
            layer.weight.data.view(torch.uint8), layer.quant_state or layer.weight.quant_state
        )
    if type(layer).__name__ == "Linear8bitLt":  # Its first call moves the scales from the weight to its state.
        scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
        return lambda: layer.weight.data * (scales[:, None] / 127)
    return None


def blocks(model: Any) -> list[Any]:
    """The modules that the model calls indivisible: its layers."""
    names = transformers_model(model)._no_split_modules or ()
    return [module for module in model.modules() if any(kind.__name__ in names for kind in type(module).__mro__)]


def checkpoint_layers_with(model: Any, checkpoint: Callable[..., Any]) -> None:
    """Turns on gradient checkpointing, with this function in place of torch's `checkpoint`."""
    model.activation_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # Only reentrant checkpoints need a gradient for the embeddings.
    for module in model.modules():
        if hasattr(module, "_gradient_checkpointing_func"):
            module._gradient_checkpointing_func = checkpoint


def run_as_layer(layer: Any, forward: Callable[[torch.Tensor], Any], states: torch.Tensor) -> Any:
    """Runs a function in place of a layer's `forward`, under the layer's gradient checkpoint if it has one."""
    if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
        return layer._gradient_checkpointing_func(forward, states)
    return forward(states)


def autocast_experts() -> None:
    """Makes a mixture's grouped products follow autocast. transformers computes them in their weights' type."""
    from transformers.integrations import moe

    def in_autocast_type(own: Callable[..., Any], rows: torch.Tensor, weight: torch.Tensor, offs: Any) -> Any:
        device = weight.device.type
        is_cast = weight.dtype == torch.float32 and torch.is_autocast_enabled(device)
        return own(rows, weight.to(torch.get_autocast_dtype(device)) if is_cast else weight, offs=offs)

    if not isinstance(moe._grouped_mm, partial):
        moe._grouped_mm = partial(in_autocast_type, moe._grouped_mm)


def grouped_product(rows: torch.Tensor, matrices: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Multiplies each group of rows by its own matrix. transformers knows which GPUs have a kernel for that."""
    from transformers.integrations import moe

    product: torch.Tensor = moe._grouped_mm(rows, matrices, offs=ends)
    return product


def experts_implementation(experts: Any) -> str:
    """Returns the name of the function that computes these experts."""
    return str(experts.config._experts_implementation)


def use_experts_implementation(experts: Any, name: str) -> None:
    """Names that function for all experts of the model. The public way takes only transformers' own names."""
    experts.config._experts_implementation_internal = name


def is_being_checkpointed() -> bool:
    """Whether gradient checkpointing, or anything else, decides what this part of the pass keeps."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def write_stamp(weight: torch.Tensor) -> tuple[int, int]:
    """Changes when torch writes to a weight or replaces its memory, but not when something writes through `.data`."""
    own = weight._local_tensor if isinstance(weight, DTensor) else weight
    return own.data_ptr(), own._version


def without_averaging(trainer: Any) -> AbstractContextManager[Any]:
    """Turns off the hooks with which the Trainer averages an adapter's gradients beside FSDP, each as it comes."""
    return replaced(trainer.accelerator.gradient_state, "sync_gradients", False)


def prepare_trainer(trainer: Any) -> None:
    """Does what `Trainer.train` does before its loop: kernels, NEFTune, optimizer, schedule, mixed precision, DDP."""
    # Where `device_map` has put a whole model on one of several GPUs, the Trainer would copy it to the others.
    trainer.args._n_gpu = min(1, trainer.args.n_gpu)
    trainer.state.max_steps = trainer.args.max_steps
    trainer.state.epoch = 0
    with replaced(trainer, "_inner_training_loop", do_nothing):
        trainer.train()
    trainer._prepare_for_training(trainer.args.max_steps, None, None)


def clip_gradients(trainer: Any) -> float:
    """Unscales and clips the gradients. Returns their norm before clipping, which is the same on every rank."""
    model = trainer.model_wrapped
    norm = trainer._get_grad_norm(model, trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None)
    return float(norm.full_tensor() if isinstance(norm, DTensor) else norm)


def bring_inputs_to_token_rows(model: Any) -> None:
    """Moves inputs to the GPU of peft's layer for trainable tokens, which computes past accelerate's hook."""
    from peft.tuners.trainable_tokens import TrainableTokensLayer  # The probes import this module, and need no peft.

    def move(layer: Any, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return inputs[0].to(layer.get_base_layer().weight.device)

    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.register_forward_pre_hook(move)


def fp32_modules(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns for the weights that transformers keeps in fp32 when it loads this model in `dtype`."""
    return [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
