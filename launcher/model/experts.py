"""A mixture's fused experts: bare weights with one matrix for each expert, which transformers does not quantize."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from ftlaunch.model.internals import is_being_checkpointed
from ftlaunch.model.layers import NOT_TEXT
from ftlaunch.model.streaming import mark_loaded


def fused_experts(model: Any) -> dict[str, torch.nn.Parameter]:
    """By name. It finds them only before they are quantized."""
    weights = ((name, weight) for name, weight in model.named_parameters() if weight.ndim == 3)
    return {name: weight for name, weight in weights if "expert" in name and not NOT_TEXT.search(name)}


def expert_weight_names(model: Any) -> list[str]:
    """Their names, quantized or not."""
    packed = (name for name, module in model.named_modules() if isinstance(module, Unpacking))
    return [*fused_experts(model), *(name.replace(".parametrizations.", ".").removesuffix(".0") for name in packed)]


class Unpacking(torch.nn.Module):
    """The parametrization that gives a 4-bit weight its values whenever the experts read it."""

    def __init__(self, quant_state: Any) -> None:
        super().__init__()
        self.quant_state = quant_state
        self.factors: tuple[torch.Tensor, torch.Tensor, float] | None = None
        """An adapter's two matrices for each expert and its scale, while it is at work."""

    def placeholder(self) -> torch.Tensor:
        """Has the weight's shape, type and device, and takes no memory."""
        state = self.quant_state
        return torch.zeros((), dtype=state.dtype, device=state.absmax.device).expand(state.shape)

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        from bitsandbytes.functional import dequantize_4bit

        if isinstance(packed, DTensor):  # Between FSDP's passes, peft asks only for its shape and type.
            return self.placeholder()
        values: torch.Tensor = dequantize_4bit(packed.view(torch.uint8), self.quant_state)
        if self.factors:
            left, right, scale = self.factors
            values.baddbmm_(left, right, alpha=scale)
        return values


def quantize_experts(model: Any, name: str) -> None:
    """Stores this weight in NF4, with double quantization as the linear layers have."""
    from bitsandbytes.functional import quantize_4bit

    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    packed, state = quantize_4bit(getattr(module, leaf).data, compress_statistics=True, quant_type="nf4")
    if not parametrize.is_parametrized(module):  # Some read the weight once for each expert.
        module.forward = partial(_recomputed, parametrize.cached()(module.forward))
    setattr(module, leaf, torch.nn.Parameter(packed, requires_grad=False))
    parametrize.register_parametrization(module, leaf, Unpacking(state), unsafe=True)
    mark_loaded(module)
    mark_loaded(module.parametrizations[leaf])


def _recomputed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Runs experts whose weights are made for each pass. Kept for the backward pass, those would add up to a model."""
    if torch.is_grad_enabled() and not is_being_checkpointed():
        return checkpoint(forward, *arguments, use_reentrant=False, **options)
    return forward(*arguments, **options)


def fit_expert_adapters(model: Any) -> None:
    """On 4-bit experts, peft's own way is a second parametrization, which it then fails to remove."""
    for wrapper in model.modules():
        if type(wrapper).__name__ == "ParamWrapper":
            wrapper.forward = partial(_recomputed, wrapper.forward)
            experts = wrapper.get_base_layer()
            name = wrapper.parameter_name
            if parametrize.is_parametrized(experts, name):
                unpacking = experts.parametrizations[name][0]
                wrapper.get_param = unpacking.placeholder
                wrapper._activate_lora = partial(_with_factors, wrapper, unpacking)


@contextmanager
def _with_factors(wrapper: Any, unpacking: Unpacking, adapters: list[str]) -> Iterator[None]:
    unpacking.factors = wrapper.get_delta_factors(*adapters)
    try:
        yield
    finally:
        unpacking.factors = None
