"""In the last layer, a token without a label is needed only for its keys and values."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

TOKEN_WISE = ("self_attn.q_proj", "self_attn.o_proj", "mlp")


@contextmanager
def only_at(model: Any, places: Tensor, tokens: int) -> Iterator[None]:
    """Runs the token-wise parts of the last layer on these places of a packed row, with zeros elsewhere."""
    layers = getattr(model.get_decoder(), "layers", None)
    parts = dict(layers[-1].named_modules()) if layers else {}
    rows = places.unique()

    def select(_module: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0].index_select(1, rows.to(arguments[0].device))

    def spread(_module: Any, _arguments: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, tokens, output.shape[-1]).index_copy(1, rows.to(output.device), output)

    with ExitStack() as hooks:
        # Checkpointing would run the layer again after these hooks are gone.
        if "mlp.down_proj" in parts and len(rows) and not (model.training and model.is_activation_checkpointing):
            for module in filter(None, map(parts.get, TOKEN_WISE)):
                hooks.enter_context(module.register_forward_pre_hook(select))
                hooks.enter_context(module.register_forward_hook(spread))
        yield
