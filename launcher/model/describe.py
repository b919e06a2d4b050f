"""Reads a model's shape from its `config.json`, by building it on the meta device: no weights, no memory."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM
from transformers.pytorch_utils import Conv1D

from ftlaunch.common.serialization import read_json
from ftlaunch.config.schema import Config, LoraSettings
from ftlaunch.findings import nearest, refuse
from ftlaunch.model.shape import ModelShape

NOT_TEXT = re.compile(r"(^|\.)(\w*(vision|visual|audio|image|multi_modal|mm_proj)\w*|connector)(\.|$)")
ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
DROPOUT_KEY = re.compile(r"(dropout|dropout_rate|pdrop)$")


def read_model_config(folder: str, trust_remote_code: bool) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as problem:
        if "trust_remote_code" in str(problem):
            fix = "read that code, and if you trust it, add model.trust_remote_code=true"
            raise refuse("remote_code", "this model needs code from its own repository to run", fix) from None
        message = f"cannot read {Path(folder) / 'config.json'}: {str(problem).splitlines()[0]}"
        raise refuse("model", message, "name a transformers model; a very new one needs a newer transformers") from None


def model_class(model_config: Any) -> Any:
    if model_config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_multimodal = model_config.get_text_config() is not model_config
    in_library = type(model_config) in AutoModelForImageTextToText._model_mapping
    return AutoModelForImageTextToText if is_multimodal and in_library else AutoModelForCausalLM


def empty_model(folder: str, trust_remote_code: bool) -> Any:
    model_config = read_model_config(folder, trust_remote_code)
    names = model_config.architectures or []
    fix = "name a decoder (Llama, Qwen, GPT-2) or an encoder-decoder (T5)"
    if any(name.endswith(("ForMaskedLM", "Classification", "ForQuestionAnswering")) for name in names):
        raise refuse("model", f"{names[0]} does not generate text", fix)
    try:
        with torch.device("meta"):
            return model_class(model_config).from_config(model_config, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as problem:
        reason = str(problem).strip().splitlines()[0]
        raise refuse("model", f"cannot build a {model_config.model_type} text model: {reason}", fix) from None


def linear_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """The linear layers that text passes through, less the output head and the routers of experts."""
    head = model.get_output_embeddings()
    for name, module in model.named_modules():
        is_linear = isinstance(module, torch.nn.Linear | Conv1D) and module is not head
        if is_linear and not NOT_TEXT.search(name) and name.rpartition(".")[2] not in ROUTER_NAMES:
            yield name, module


def lora_targets(model: Any, lora: LoraSettings) -> dict[str, Any]:
    layers = dict(linear_layers(model))
    wanted = lora.target_modules
    if wanted in ("all-linear", ["all-linear"]):
        return layers
    targets: dict[str, Any] = {}
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        found = {name: layer for name, layer in layers.items() if _matches(pattern, name)}
        if not found:
            real = sorted({name.rpartition(".")[2] for name in layers})
            meant = nearest(pattern, real)
            message = f"lora.target_modules names {pattern!r}, but this model's layers are {', '.join(real)}"
            raise refuse("config", message, f"did you mean {meant}?" if meant else "use these names, or all-linear")
        targets |= found
    return targets


def _matches(pattern: str, name: str) -> bool:
    try:
        return f".{name}".endswith(f".{pattern}") or bool(re.fullmatch(pattern, name))
    except re.error:
        return False


def fused_expert_parameters(model: Any) -> int:
    return sum(weight.numel() for name, weight in model.named_parameters() if "expert" in name and weight.ndim == 3)


def describe_model(config: Config, folder: str, model: Any = None) -> ModelShape:
    model = model or empty_model(folder, config.model.trust_remote_code)
    text = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    hidden = _first(text, "hidden_size", "d_model") or embedding.shape[1]
    heads = _first(text, "num_attention_heads", "num_heads") or 1
    width = _first(text, "moe_intermediate_size", "intermediate_size", "d_ff", "n_inner", "ffn_dim") or 4 * hidden
    decoder_layers = _first(text, "num_decoder_layers", "decoder_layers") if model.config.is_encoder_decoder else 0
    targets = lora_targets(model, config.lora).values() if config.lora.enabled else []
    names = [name for name, _ in model.named_parameters()]
    stored = read_json(Path(folder) / "config.json")
    return ModelShape(
        model_type=model.config.model_type,
        vocab_size=embedding.shape[0],
        max_positions=None if "t5" in text.model_type else _first(text, "max_position_embeddings") or None,
        encoder_decoder=bool(model.config.is_encoder_decoder),
        hidden=hidden,
        intermediate=width * (_first(text, "num_experts_per_tok") or 1),
        gated=any(re.search(r"gate|wi_0|\.w3\.", name) for name in names),
        separate_gate=any(".mlp.gate_proj." in name for name in names) and not fused_expert_parameters(model),
        layers=_first(text, "num_hidden_layers", "num_layers") + decoder_layers,
        heads=heads,
        kv_heads=_first(text, "num_key_value_heads") or heads,
        head_dim=_first(text, "head_dim", "d_kv") or hidden // heads,
        dropout=any(DROPOUT_KEY.search(key) and value for key, value in text.to_dict().items()),
        parameters=sum(weight.numel() for weight in model.parameters()),
        embedding_parameters=embedding.numel() + (0 if head is embedding else head.numel()),
        linear_parameters=sum(layer.weight.numel() for _, layer in linear_layers(model)),
        adapter_parameters=sum(config.lora.r * sum(layer.weight.shape) for layer in targets),
        stored_bytes=2 if (stored.get("dtype") or stored.get("torch_dtype")) in ("bfloat16", "float16") else 4,
        stored_quantization=_stored_quantization(stored.get("quantization_config") or {}),
        scaled_logits=any("logit" in key and isinstance(value, float) for key, value in text.to_dict().items()),
        # SDPA silently leaves out the soft cap on attention scores that Gemma 2 was trained with.
        supports_sdpa=bool(model._supports_sdpa) and not getattr(text, "attn_logit_softcapping", None),
        supports_flash=bool(model._supports_flash_attn),
        packable=_is_packable(model, text),
    )


def _stored_quantization(settings: dict[str, Any]) -> str:
    bits = next((kind for kind in ("4bit", "8bit") if settings.get(f"load_in_{kind}")), None)
    return bits or str(settings.get("quant_method", "none"))


def _is_packable(model: Any, text: Any) -> bool:
    only_attention = set(getattr(text, "layer_types", None) or []) <= {"full_attention", "sliding_attention"}
    has_convolution = any(
        isinstance(module, torch.nn.Conv1d) and not NOT_TEXT.search(name) for name, module in model.named_modules()
    )
    swappable = bool(getattr(model, "_supports_attention_backend", False))
    # Some models apply their sliding window through the mask alone, which packing replaces.
    if getattr(text, "sliding_window", None):
        swappable &= "sliding_window=" in inspect.getsource(sys.modules[type(model.get_decoder()).__module__])
    return swappable and only_attention and not has_convolution and not model.config.is_encoder_decoder


def _first(config: Any, *names: str) -> int:
    for name in names:
        value = getattr(config, name, None)
        if isinstance(value, list) and value:
            value = max(value)
        if isinstance(value, int) and value > 0:
            return value
    return 0
