"""LoftQ: an adapter that starts as the best low-rank correction of what quantization has lost."""

from typing import Any

from peft import replace_lora_weights_loftq
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError

from ftlaunch.findings import refuse


def start_with_loftq(adapted: Any, folder: str) -> None:
    """Sets the adapter of each 4-bit layer from the unquantized weights in `folder`."""
    try:
        replace_lora_weights_loftq(adapted, folder)
    except (OSError, KeyError, SafetensorError) as problem:
        message = f"lora.init=loftq cannot find each layer's weights in the model's safetensors files: {problem}"
        raise refuse("model", message, "leave lora.init out") from None
    for layer in adapted.modules():
        if isinstance(layer, LoraLayer) and hasattr(layer.weight, "quant_state"):
            down = layer.lora_A["default"].weight
            up = layer.lora_B["default"].weight
            down.data = down.data.to(layer.weight.device).contiguous()
            # peft leaves out that the adapter's product is scaled.
            up.data = (up.data.to(layer.weight.device) / layer.scaling["default"]).contiguous()
