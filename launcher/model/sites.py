"""The places in a model that a kernel can take over.

The checks look for them in the model without weights, and the worker in the loaded one. So a plan lists only kernels
that have a place.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ftlaunch.model.layers import NOT_TEXT
from ftlaunch.model.shape import Site

ROTARY_FUNCTION = "apply_rotary_pos_emb"
GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def sites_of(model: Any, adapted: Iterable[Any]) -> list[Site]:
    """Returns the kinds of place that a model has. `adapted` are the layers that get an adapter."""
    modules = [module for name, module in model.named_modules() if not NOT_TEXT.search(name)]
    head = model.get_output_embeddings()
    adapted = set(adapted)
    found: dict[Site, Any] = {
        "head": type(head) is torch.nn.Linear,
        "adapters": any(type(layer) is torch.nn.Linear for layer in adapted),
        "feed_forward": any(map(is_gated_block, modules)),
        "adapted_feed_forward": any(
            is_gated_block(each) and {each.gate_proj, each.up_proj, each.down_proj} <= adapted for each in modules
        ),
        "attention_inputs": not model.config.is_encoder_decoder and any(map(attention_projections, modules)),
        "experts": any(map(is_gated_experts, modules)),
        "residuals": not model.config.is_encoder_decoder and any(map(is_plain_layer, modules)),
        "norms": any(map(is_rms_norm, modules)),
        "rotary": _rotates_halves(model),
        "last_layer": last_layer_parts(model),
    }
    return [site for site, is_there in found.items() if is_there]


def is_gated_block(module: Any) -> bool:
    """Says whether this is a feed-forward block with the parts of Llama's."""
    return {name for name, _ in module.named_children()} == GATED_PARTS


def is_gated_experts(module: Any) -> bool:
    """Says whether these are fused experts in the layout of Mixtral's."""
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    is_usual = getattr(module, "has_gate", False) and not any(getattr(module, name, False) for name in unusual)
    return bool(is_usual) and isinstance(getattr(module, "act_fn", None), torch.nn.Module)


def attention_projections(module: Any) -> list[Any]:
    """Returns a module's layers for queries, keys and values; none unless it has all three."""
    parts = dict(module.named_children())
    names = ("q_proj", "k_proj", "v_proj")
    is_whole_layer = hasattr(module, "gradient_checkpointing")
    return [parts[name] for name in names] if parts.keys() >= set(names) and not is_whole_layer else []


def is_plain_layer(module: Any) -> bool:
    """Says whether this is a layer with the parts of Llama's: attention and a feed-forward block, each after a norm."""
    parts = dict(module.named_children())
    norms = {"input_layernorm", "post_attention_layernorm"}
    has_parts = parts.keys() == {"self_attn", "mlp", *norms} and hasattr(module, "gradient_checkpointing")
    return has_parts and all(is_rms_norm(parts[name]) for name in norms)


def is_rms_norm(module: Any) -> bool:
    """Says whether a module calls itself an RMS norm, and has a gain and an epsilon."""
    if not type(module).__name__.endswith("RMSNorm") or len(inspect.signature(module.forward).parameters) != 1:
        return False
    weight = getattr(module, "weight", None)  # One that is only a buffer may be a placeholder, of any size.
    return isinstance(weight, torch.nn.Parameter) and weight.ndim == 1 and epsilon_of(module) is not None


def epsilon_of(norm: Any) -> Any:
    """Returns a norm's epsilon, under either of its usual names; None if it has none."""
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def last_layer_parts(model: Any) -> dict[str, Any]:
    """Returns the modules of the decoder's last layer by name, if that ends in a dense feed-forward block."""
    layers = getattr(model.get_decoder(), "layers", None)
    parts = dict(layers[-1].named_modules()) if layers else {}
    return parts if "mlp.down_proj" in parts else {}


def rotary_module(model: Any) -> Any:
    """Returns the Python module in which the decoder's attention looks up its rotary function."""
    return sys.modules[type(model.get_decoder()).__module__]


def _rotates_halves(model: Any) -> bool:
    """Says whether the rotary function pairs each head's first half with its second, over the head's whole width."""
    rotate: Callable[..., Any] | None = getattr(rotary_module(model), ROTARY_FUNCTION, None)
    parameters = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if rotate is None or parameters.get("partial_rotary_factor", 1) < 1:
        return False
    x = torch.arange(1.0, 5.0, device="cpu").expand(1, 1, 1, 4)
    cos = torch.zeros(1, 1, 4, device="cpu")
    try:
        query, _ = rotate(x, x, cos, cos + 1)
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return bool(query.flatten().tolist() == [-3, -4, 1, 2])
