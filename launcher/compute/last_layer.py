"""In the last layer, a token without a label is needed only for its keys and values."""

from typing import Any

from torch import Tensor

from ftlaunch.compute.passes import current_pass
from ftlaunch.model.sites import last_layer_parts

TOKEN_WISE = ("self_attn.q_proj", "self_attn.o_proj", "mlp")


def trim_last_layer(model: Any) -> bool:
    """Makes its token-wise parts compute a pass's `needed` places, with zeros elsewhere. False for other layouts."""
    if not (parts := last_layer_parts(model)):
        return False
    for module in filter(None, map(parts.get, TOKEN_WISE)):
        module.register_forward_pre_hook(_select)
        module.register_forward_hook(_spread)
    return True


def _select(_module: Any, arguments: tuple[Tensor, ...]) -> Tensor | None:
    if not (now := current_pass.get()) or now.needed is None:
        return None
    return arguments[0].index_select(1, now.needed.to(arguments[0].device))


def _spread(_module: Any, _arguments: Any, output: Tensor) -> Tensor | None:
    if not (now := current_pass.get()) or now.needed is None:
        return None
    return output.new_zeros(1, now.tokens, output.shape[-1]).index_copy(1, now.needed.to(output.device), output)
