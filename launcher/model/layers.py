"""Which of a model's layers carry text, and which of those get an adapter."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ftlaunch.config.schema import LoraSettings
from ftlaunch.findings import did_you_mean, nearest, refuse
from ftlaunch.model.internals import peft_can_adapt
from ftlaunch.model.score_models import head_of

NOT_TEXT = re.compile(r"(^|\.)(\w*(vision|visual|audio|image|multi_modal|mm_proj)\w*|connector)(\.|$)")
ROUTER_NAMES = ("gate", "router", "shared_expert_gate")


def linear_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Yields the linear layers that text passes through, less the output head and the routers of experts."""
    head = head_of(model)
    for name, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        if is_linear and not NOT_TEXT.search(name) and name.rpartition(".")[2] not in ROUTER_NAMES:
            yield name, module


def named_layers(model: Any, lora: LoraSettings) -> dict[str, Any]:
    """Returns the layers that `lora.target_modules` names, less those that are trained whole."""
    whole = named_modules(model, lora.modules_to_save)
    return {name: layer for name, layer in _targeted(model, lora).items() if not is_inside(name, whole)}


def named_modules(model: Any, patterns: Iterable[str]) -> list[str]:
    """Returns the modules that `lora.modules_to_save` names."""
    names = [name for name, module in model.named_modules() if name and next(module.parameters(), None) is not None]
    found = []
    for pattern in patterns:
        if not (own := [name for name in names if _matches(pattern, name)]):
            known = [name for name in short_names(names) if not name.isdecimal()]
            message = f"lora.modules_to_save names {pattern!r}, but this model's modules are {', '.join(known)}"
            raise refuse("config", message, did_you_mean(pattern, known, "use these names"))
        found += own
    return found


def is_inside(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def _targeted(model: Any, lora: LoraSettings) -> dict[str, Any]:
    layers = dict(linear_layers(model))
    wanted = lora.target_modules
    if wanted in ("all-linear", ["all-linear"]):
        # A router may also be a module around its linear layer.
        return {name: layer for name, layer in layers.items() if set(name.split(".")).isdisjoint(ROUTER_NAMES)}
    named: dict[str, Any] = {}
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        found = {name: layer for name, layer in layers.items() if _matches(pattern, name)}
        if not found:
            meant = nearest(pattern, short_names(layers))
            message = (
                f"lora.target_modules names {pattern!r}, but this model's layers are {', '.join(short_names(layers))}"
            )
            raise refuse("config", message, f"did you mean {meant}?" if meant else "use these names, or all-linear")
        named |= found
    return named


def lora_targets(model: Any, lora: LoraSettings, adaptable: Collection[str] | None = None) -> dict[str, Any]:
    """Returns the named layers that an adapter works on.

    `adaptable` comes from a probe of the loaded model. Without it, every layer is taken to be in use.
    """
    named = named_layers(model, lora)
    usable = peft_can_adapt(model, (name for name in named if adaptable is None or name in adaptable))
    if not usable:
        message = f"an adapter would have no effect on any of these layers: {', '.join(short_names(named)) or 'none'}"
        raise refuse("model", message, "name others in lora.target_modules, or use recipe=sft_full")
    return {name: layer for name, layer in named.items() if name in usable}


def short_names(names: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in names})


def text_blocks(model: Any) -> list[str]:
    """The outermost modules that the model calls indivisible, less a tower's: a pass without images skips those."""
    names = [name for name, module in model.named_modules() if type(module).__name__ in (model._no_split_modules or ())]
    return [name for name in names if not NOT_TEXT.search(name) and not is_inside(name.rpartition(".")[0], names)]


def _matches(pattern: str, name: str) -> bool:
    try:
        return f".{name}".endswith(f".{pattern}") or bool(re.fullmatch(pattern, name))
    except re.error:
        return False
