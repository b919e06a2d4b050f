"""Reads a model's shape from its `config.json`, by building it on the meta device: no weights, no memory."""

import inspect
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedModel,
)

from ftlaunch.common.serialization import read_json
from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.model.experts import fused_experts
from ftlaunch.model.layers import NOT_TEXT, linear_layers, lora_targets
from ftlaunch.model.partial import frozen_weights, saved_modules, saved_parameters, vision_targets
from ftlaunch.model.rope_scaling import scale_rope
from ftlaunch.model.score_models import HEAD, head_of
from ftlaunch.model.shape import ModelShape, VisionShape
from ftlaunch.model.sites import sites_of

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


def model_class(model_config: Any, with_score_head: bool = False) -> Any:
    if with_score_head:
        return AutoModelForSequenceClassification
    if model_config.is_encoder_decoder:
        return AutoModelForSeq2SeqLM
    is_multimodal = model_config.get_text_config() is not model_config
    # Decoders that also take audio are filed under sequence-to-sequence.
    others = (AutoModelForImageTextToText, AutoModelForSeq2SeqLM) if is_multimodal else ()
    return next((auto for auto in others if type(model_config) in auto._model_mapping), AutoModelForCausalLM)


def model_config_for(config: Config, folder: str) -> Any:
    """Reads a model's config, and changes it as the run's settings ask."""
    model_config = read_model_config(folder, config.model.trust_remote_code)
    scale_rope(model_config, config.model.rope_scaling)
    return model_config


def empty_model(model_config: Any, trust_remote_code: bool, with_score_head: bool = False) -> Any:
    if with_score_head and not model_config.is_encoder_decoder:
        return _empty_score_model(model_config, trust_remote_code)
    names = model_config.architectures or []
    fix = "name a decoder (Llama, Qwen, GPT-2) or an encoder-decoder (T5)"
    if any(name.endswith(("ForMaskedLM", "Classification", "ForQuestionAnswering")) for name in names):
        raise refuse("model", f"{names[0]} does not generate text", fix)
    try:
        with torch.device("meta"):
            model = model_class(model_config).from_config(model_config, trust_remote_code=trust_remote_code)
    except Exception as problem:
        reason = str(problem).strip().partition("\n")[0] or type(problem).__name__
        raise refuse("model", f"cannot build a {model_config.model_type} text model: {reason}", fix) from None
    if not hasattr(model.get_output_embeddings(), "weight"):
        raise refuse("model", f"{type(model).__name__} has no output head for text", fix)
    return model


def _empty_score_model(model_config: Any, trust_remote_code: bool) -> Any:
    model_config.num_labels = 1
    model = None
    with suppress(ValueError), torch.device("meta"):
        model = AutoModelForSequenceClassification.from_config(model_config, trust_remote_code=trust_remote_code)
    if not isinstance(getattr(model, HEAD, None), torch.nn.Linear):
        message = f"transformers has no head that scores a sequence with a {model_config.model_type} decoder"
        raise refuse("model", message, "name another decoder, such as Llama, Qwen, Gemma or GPT-2")
    return model


def empty_model_for(config: Config, folder: str) -> Any:
    return empty_model(model_config_for(config, folder), config.model.trust_remote_code, config.task_spec.gives_scores)


def describe_model(config: Config, folder: str, model: Any = None) -> ModelShape:
    model = model or empty_model_for(config, folder)
    text = model.config if model.config.is_encoder_decoder else model.config.get_text_config()
    embedding = model.get_input_embeddings().weight
    head = head_of(model).weight
    hidden = _first(text, "hidden_size", "d_model") or embedding.shape[1]
    heads = _first(text, "num_attention_heads", "num_heads") or 1
    width = _first(text, "moe_intermediate_size", "intermediate_size", "d_ff", "n_inner", "ffn_dim") or 4 * hidden
    decoder_layers = _first(text, "num_decoder_layers", "decoder_layers") if model.config.is_encoder_decoder else 0
    targets = (lora_targets(model, config.lora) | vision_targets(model, config)).values() if config.lora.enabled else []
    experts = list(fused_experts(model).values())
    adapters = [sum(layer.weight.shape) for layer in targets]
    adapters += [len(each) * sum(each.shape[1:]) for each in experts if config.lora.enabled and config.lora.experts]
    names = [name for name, _ in model.named_parameters()]
    parts = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    stored = read_json(Path(folder) / "config.json")
    return ModelShape(
        model_type=model.config.model_type,
        vocab_size=embedding.shape[0],
        max_positions=None if "t5" in text.model_type else _first(text, "max_position_embeddings") or None,
        encoder_decoder=bool(model.config.is_encoder_decoder),
        hidden=hidden,
        intermediate=width * (_first(text, "num_experts_per_tok") or 1),
        gated=any(re.search(r"gate|wi_0|\.w3\.", name) for name in names),
        sites=sites_of(model, targets),
        layers=_first(text, "num_hidden_layers", "num_layers") + decoder_layers,
        heads=heads,
        kv_heads=_first(text, "num_key_value_heads") or heads,
        head_dim=_first(text, "head_dim", "d_kv") or hidden // heads,
        dropout=any(DROPOUT_KEY.search(key) and value for key, value in text.to_dict().items()),
        parameters=sum(weight.numel() for weight in model.parameters()),
        embedding_parameters=embedding.numel() + (0 if head is embedding else head.numel()),
        linear_parameters=sum(layer.weight.numel() for _, layer in linear_layers(model)),
        adapter_parameters=config.lora.r * sum(adapters) + saved_parameters(model, config),
        frozen_parameters=sum(weight.numel() for weight in frozen_weights(model, config)),
        expert_parameters=sum(each.numel() for each in experts),
        experts_per_token=_first(text, "num_experts_per_tok"),
        saves_head=any(model.get_submodule(name) is head_of(model) for name in saved_modules(model, config)),
        stored_bytes=2 if (stored.get("dtype") or stored.get("torch_dtype")) in ("bfloat16", "float16") else 4,
        is_random=config.model.random_weights,
        stored_quantization=_stored_quantization(stored.get("quantization_config") or {}),
        scaled_logits=any("logit" in key and isinstance(value, float) for key, value in text.to_dict().items()),
        # SDPA silently leaves out the soft cap on attention scores that Gemma 2 was trained with.
        supports_sdpa=all(part._supports_sdpa for part in parts) and not any(_settings(text, "attn_logit_softcapping")),
        supports_flash=all(part._supports_flash_attn for part in parts),
        packable=_is_packable(model, text) and not config.train.router_aux_loss_coef,
        vision=_vision_shape(model),
        takes_images=not model.config.is_encoder_decoder
        and "pixel_values" in inspect.signature(model.forward).parameters,
    )


def _vision_shape(model: Any) -> VisionShape:
    if (tower := getattr(model.config, "vision_config", None)) is None:
        return VisionShape()
    hidden = _first(tower, "embed_dim", "hidden_size")
    return VisionShape(
        layers=_first(tower, "depth", "num_hidden_layers"),
        hidden=hidden,
        intermediate=_first(tower, "intermediate_size") or 4 * hidden,
        patch_values=3 * (_first(tower, "patch_size") or 14) ** 2 * (_first(tower, "temporal_patch_size") or 1),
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
    if _first(text, "sliding_window"):
        swappable &= "sliding_window=" in inspect.getsource(sys.modules[type(model.get_decoder()).__module__])
    return swappable and only_attention and not has_convolution and not model.config.is_encoder_decoder


def _first(config: Any, *names: str) -> int:
    """Returns the first of these sizes that the config has. Where layers differ in it, the largest."""
    for name in names:
        if sizes := [value for value in _settings(config, name) if isinstance(value, int) and value > 0]:
            return max(sizes)
    return 0


def layer_configs(config: Any) -> list[Any]:
    """Returns each layer's config where the layers differ, and otherwise the one that they share."""
    return list(config.per_layer_config) if config.is_heterogeneous else [config]


def _settings(config: Any, name: str) -> list[Any]:
    values = [getattr(layer, name, None) for layer in layer_configs(config)]
    return [each for value in values for each in (value if isinstance(value, list) else [value])]
