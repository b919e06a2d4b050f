"""Joins an adapter with the one that was merged in before it, so that the result needs only the first base model.

Two updates B1 A1 + B2 A2 are one of both ranks together: [B1 B2] times A1 over A2.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS

EARLIER = "earlier-adapter"
"""In `base/`: a copy of the adapter that is merged into it."""
LAST_STAGE = "last-stage"
"""In a joined result: what this run alone has trained, on `base/`."""
TOKENS = "trainable_token_indices"
MAY_DIFFER = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "target_modules", TOKENS),
    *("base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping"),
}
FACTORS = (".lora_A.weight", ".lora_B.weight")


def stack(earlier: Path, later: Path, target: Path, base: str, revision: str | None) -> bool:
    """Writes the joined adapter, for the model `base`. Returns False, and writes nothing, if the two make none."""
    configs = [read_json(folder / ADAPTER_CONFIG) for folder in (earlier, later)]
    adapters = [load_file(folder / ADAPTER_WEIGHTS) for folder in (earlier, later)]
    others = [{key: value for key, value in each.items() if not key.endswith(FACTORS)} for each in adapters]
    if not _add_up(configs, others):
        return False
    layers = sorted({key.removesuffix(FACTORS[0]) for each in adapters for key in each if key.endswith(FACTORS[0])})
    joined = others[0] | others[1]
    for layer in layers:
        down, up = (next(each[layer + end] for each in adapters if layer + end in each) for end in FACTORS)
        downs = []
        ups = []
        for config, adapter in zip(configs, adapters, strict=True):
            # Where only one of them adapts a layer, zeros keep the rank the same everywhere.
            downs.append(adapter.get(layer + FACTORS[0], torch.zeros(config["r"], down.shape[1])).float())
            ups.append(adapter.get(layer + FACTORS[1], torch.zeros(up.shape[0], config["r"])).float() * _scale(config))
        joined |= {layer + FACTORS[0]: torch.cat(downs), layer + FACTORS[1]: torch.cat(ups, dim=1)}
    rank = sum(config["r"] for config in configs)
    own = {
        "r": rank,
        "lora_alpha": rank,
        "use_rslora": False,
        "target_modules": [layer.removeprefix("base_model.model.") for layer in layers],
        TOKENS: configs[1].get(TOKENS) or configs[0].get(TOKENS),
        "base_model_name_or_path": base,
        "revision": revision,
    }
    save_file(joined, target / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    write_json(target / ADAPTER_CONFIG, configs[1] | own)
    return True


def _scale(config: dict[str, Any]) -> float:
    return float(config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]))


def _add_up(configs: list[dict[str, Any]], others: list[dict[str, torch.Tensor]]) -> bool:
    """Whether both are plain LoRA. Rows of tokens are stored whole, so the later ones must replace all earlier ones."""
    first, second = configs
    is_alike = all(first[key] == second[key] for key in (first.keys() & second.keys()) - MAY_DIFFER)
    is_plain = not any("lora_" in key for each in others for key in each) and not second.get("target_parameters")
    return is_alike and is_plain and (not all(others) or first.get(TOKENS) == second.get(TOKENS))
