"""Training a part of a model: weights that full training leaves frozen, and modules that LoRA trains whole."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import torch

from ftlaunch.config.schema import Config
from ftlaunch.findings import did_you_mean, refuse
from ftlaunch.model.layers import NOT_TEXT, is_inside, named_modules
from ftlaunch.model.score_models import HEAD, gives_scores

PROJECTOR = re.compile(r"(^|\.)(\w*(multi_modal|mm_proj|merger|embed_vision)\w*|connector)(\.|$)")
"""What maps a vision tower's output to the text's embeddings."""
REGULAR_EXPRESSION = re.compile(r"[\\^$|()+{]|^\.\*")
"""What no glob has."""


def frozen_weights(model: Any, config: Config) -> list[torch.nn.Parameter]:
    """The weights that full training leaves alone: `train.freeze`, and towers that `train.vision` does not ask for."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    names = [name for name in weights if NOT_TEXT.search(name) and not _is_asked_for(name, config)]
    for pattern in config.train.freeze:
        if not (found := [name for name in weights if _names_weight(pattern, name)]):
            parts = sorted({part for name in weights for part in name.split(".") if not part.isdecimal()})
            message = f"train.freeze names {pattern!r}, but this model's weights are like {list(weights)[2]}"
            raise refuse(
                "config", message, did_you_mean(pattern, parts, f"use parts of such names: {', '.join(parts)}")
            )
        names += found
    frozen = {id(weights[name]): weights[name] for name in names}
    if all(id(weight) in frozen for weight in weights.values()):
        raise refuse("config", "train.freeze leaves no weight to train", "narrow its patterns")
    return list(frozen.values())


def freeze(model: Any, config: Config) -> Any:
    for weight in frozen_weights(model, config):
        weight.requires_grad_(False)
    return model


def _is_asked_for(name: str, config: Config) -> bool:
    wanted = config.train.vision
    return "audio" not in name and (wanted == "all" or (wanted == "projector" and bool(PROJECTOR.search(name))))


def _names_weight(pattern: str, name: str) -> bool:
    """Whether the pattern covers whole parts of the name, so that `layers.1` is not `layers.10`."""
    if not REGULAR_EXPRESSION.search(pattern):
        return fnmatchcase(f".{name}.", f"*.{pattern}.*")
    with suppress(re.error):
        return bool(re.search(rf"(^|\.)(?:{pattern})(\.|$)", name))
    return False


def saved_modules(model: Any, config: Config) -> list[str]:
    """The modules that are trained whole beside an adapter. Of a tied embedding and head, both or neither."""
    if not config.lora.enabled:
        return []
    modules = dict(model.named_modules())
    names = named_modules(model, config.lora.modules_to_save) + [HEAD] * gives_scores(model)
    if config.train.vision != "frozen":
        weighted = (name for name, module in modules.items() if next(module.parameters(), None) is not None)
        callable_ones = (name for name in weighted if not isinstance(modules[name], torch.nn.ModuleList))
        names += [name for name in callable_ones if PROJECTOR.search(name) and "audio" not in name]
    if set(tied := tied_tables(model)) & set(names):
        names += tied
    return [name for name in dict.fromkeys(names) if not is_inside(name.rpartition(".")[0], names)]


def tied_tables(model: Any) -> list[str]:
    """The names of the embedding and the head, if they share their weight."""
    tables = embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or head.weight is not embedding.weight:
        return []
    return [name for name, module in model.named_modules() if any(module is table for table in tables)]


def saved_parameters(model: Any, config: Config) -> int:
    weights = (weight for name in saved_modules(model, config) for weight in model.get_submodule(name).parameters())
    return sum({id(weight): weight.numel() for weight in weights}.values())


def vision_targets(model: Any, config: Config) -> dict[str, Any]:
    """The vision tower's layers that get an adapter."""
    if config.train.vision != "all":
        return {}
    whole = saved_modules(model, config)
    layers = ((name, module) for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    of_tower = ((name, layer) for name, layer in layers if NOT_TEXT.search(name) and _is_asked_for(name, config))
    return {name: layer for name, layer in of_tower if not is_inside(name, whole)}


def keep_types_around(module: Any, dtype: torch.dtype) -> None:
    """Lets a module in fp32 work inside a 16-bit model, with or without autocast."""

    def cast(value: Any, wanted: torch.dtype) -> Any:
        return value.to(wanted) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    def before(_module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        is_autocast = bool(inputs) and torch.is_autocast_enabled(inputs[0].device.type)
        return inputs if is_autocast else tuple(cast(each, torch.float32) for each in inputs)

    module.register_forward_pre_hook(before)
    module.register_forward_hook(lambda _module, _inputs, output: cast(output, dtype))
