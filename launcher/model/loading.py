"""Loads weights, quantized or not, and attaches the adapter."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig

from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.describe import empty_model, model_class, read_model_config
from ftlaunch.model.embeddings import trainable_token_indices
from ftlaunch.model.layers import NOT_TEXT, fused_expert_parameters, linear_layers, lora_targets

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_weights(
    folder: str, config: Config, dtype: torch.dtype | str, quantization: str = "none", **options: Any
) -> Any:
    trust = config.model.trust_remote_code
    model_config = read_model_config(folder, trust)
    if quantization != "none":
        internals.import_bitsandbytes()
        if not getattr(model_config, "quantization_config", None):
            options["quantization_config"] = _quantization(quantization, dtype, empty_model(folder, trust))
    # Otherwise transformers fetches kernels from the hub, and swaps layers at every `train()` and `eval()`.
    model, report = model_class(model_config).from_pretrained(
        folder, dtype=dtype, trust_remote_code=trust, output_loading_info=True, use_kernels=False, **options
    )
    if missing := sorted(report["missing_keys"]):
        message = f"{len(missing)} weights of the model are not in its files ({missing[0]}, ...) and would be random"
        raise refuse("model", message, "download the model again, or name its text-generation checkpoint")
    if quantization != "none":
        _prepare_quantized(model, quantization)
    return model


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _quantization(kind: str, dtype: torch.dtype | str, empty: Any) -> Any:
    quantized = dict(linear_layers(empty))
    others = [name for name, layer in empty.named_modules() if isinstance(layer, torch.nn.Linear)]
    return BitsAndBytesConfig(
        load_in_8bit=kind == "8bit",
        load_in_4bit=kind == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in others if name not in quantized],
    )


def quantized_layers(model: Any) -> list[Any]:
    return [
        layer
        for layer in model.modules()
        if getattr(getattr(layer, "weight", None), "dtype", None) in (torch.uint8, torch.int8)
    ]


def _prepare_quantized(model: Any, kind: str) -> None:
    layers = quantized_layers(model)
    if not layers:
        raise refuse("model", f"model.quantization={kind} quantized none of this model's layers", "use recipe=sft_lora")
    for layer in layers:
        # Otherwise the first evaluation on an AVX512-BF16 CPU repacks the layer for good, and no gradient passes it.
        layer.support_avx512bf16_for_cpu = False


def freeze_all_but_text(model: Any) -> Any:
    """Freezes vision and audio towers, for full training: they get no gradient from text."""
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and not NOT_TEXT.search(name))
    return model


def add_adapter(model: Any, config: Config, token_ids: list[int], layers: Iterable[str] | None = None) -> Any:
    """Wraps the model in peft, with an adapter on `layers`: by default, all that the config names."""
    lora = config.lora
    targets = sorted(lora_targets(model, lora) if layers is None else layers)
    settings = LoraConfig(
        task_type="SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM",
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.use_dora,
        use_rslora=lora.use_rslora,
        target_modules=targets,
        trainable_token_indices=trainable_token_indices(model, token_ids),
    )
    with internals.adapting(model):
        adapted = get_peft_model(model, settings)
    if fused_expert_parameters(model):
        # peft shortens the names. When the adapter is loaded, it would take a bare `down_proj` for the experts' too.
        adapted.peft_config["default"].target_modules = set(targets)
    internals.bring_inputs_to_token_rows(adapted)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted
