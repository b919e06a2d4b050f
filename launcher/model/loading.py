"""Loads weights, quantized or not, and attaches the adapter."""

import gc
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import BitsAndBytesConfig, Mxfp4Config

from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.describe import empty_model_for, model_class, model_config_for
from ftlaunch.model.embeddings import trainable_token_indices
from ftlaunch.model.experts import expert_weight_names, fit_expert_adapters, fused_experts, quantize_experts
from ftlaunch.model.layers import is_inside, linear_layers, lora_targets
from ftlaunch.model.partial import keep_types_around, saved_modules, tied_tables, vision_targets
from ftlaunch.model.score_models import HEAD, gives_scores
from ftlaunch.model.streaming import WeightAction, after_each_weight

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load_weights(
    folder: str,
    config: Config,
    dtype: torch.dtype | str,
    quantization: str = "none",
    *,
    pack_experts: bool = True,
    on_weight: WeightAction | None = None,
    **options: Any,
) -> Any:
    """`pack_experts` is about 4 bits, and `on_weight` gets each weight as soon as it is loaded and quantized."""
    trust = config.model.trust_remote_code
    with_score_head = config.task_spec.gives_scores
    model_config = model_config_for(config, folder)
    actions = []
    if dict(getattr(model_config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        options["quantization_config"] = Mxfp4Config(dequantize=True)  # Its kernels have no backward pass.
    if quantization != "none":
        internals.import_bitsandbytes()
        empty = empty_model_for(config, folder)
        whole = saved_modules(empty, config)
        if not getattr(model_config, "quantization_config", None):
            options["quantization_config"] = _quantization(quantization, dtype, empty, whole)
        if quantization == "4bit" and pack_experts and (experts := fused_experts(empty)):
            packed = {name for name in experts if not is_inside(name, whole)}
            actions.append(lambda model, name: quantize_experts(model, name) if name in packed else None)
            if isinstance(options.get("device_map"), str):
                options["max_memory"] = _room_for_packed_experts()
    if config.model.rope_scaling:
        model_config.num_labels = 1 if with_score_head else model_config.num_labels
        options["config"] = model_config
    elif with_score_head:
        options["num_labels"] = 1
    options["use_kernels"] = False  # transformers would fetch them, and swap layers at every `train()` and `eval()`.
    with after_each_weight([*actions, *filter(None, [on_weight])]):
        model, report = model_class(model_config, with_score_head).from_pretrained(
            folder, dtype=dtype, trust_remote_code=trust, output_loading_info=True, **options
        )
    if with_score_head and f"{HEAD}.weight" in report["missing_keys"]:
        report["missing_keys"].remove(f"{HEAD}.weight")
        torch.nn.init.zeros_(model.score.weight)  # The same on any rank or shard, and it prefers no answer.
    if missing := sorted(report["missing_keys"]):
        message = f"{len(missing)} weights of the model are not in its files ({missing[0]}, ...) and would be random"
        raise refuse("model", message, "download the model again, or name its text-generation checkpoint")
    if quantization != "none":
        _prepare_quantized(model, quantization)
    return model


def random_model(folder: str, config: Config) -> Any:
    """Builds the architecture in `folder` with newly drawn weights."""
    trust = config.model.trust_remote_code
    model_config = model_config_for(config, folder)
    vars(model_config).pop("quantization_config", None)
    return model_class(model_config).from_config(model_config, dtype=torch.float32, trust_remote_code=trust)


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _quantization(kind: str, dtype: torch.dtype | str, empty: Any, whole: list[str]) -> Any:
    quantized = {name for name, _ in linear_layers(empty) if not is_inside(name, whole)}
    others = [name for name, layer in empty.named_modules() if isinstance(layer, torch.nn.Linear)]
    return BitsAndBytesConfig(
        load_in_8bit=kind == "8bit",
        load_in_4bit=kind == "4bit",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[name for name in others if name not in quantized],
    )


def _room_for_packed_experts() -> dict[int, int]:
    """transformers spreads a model by the size of its experts as they are stored, which is four times too much."""
    return {index: 4 * torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())}


def quantized_layers(model: Any) -> list[Any]:
    return [
        layer
        for layer in model.modules()
        if getattr(layer, "quant_state", None) is not None
        or getattr(getattr(layer, "weight", None), "dtype", None) in (torch.uint8, torch.int8)
    ]


def _prepare_quantized(model: Any, kind: str) -> None:
    layers = quantized_layers(model)
    if not layers:
        raise refuse("model", f"model.quantization={kind} quantized none of this model's layers", "use recipe=sft_lora")
    for layer in layers:
        # Otherwise the first evaluation on an AVX512-BF16 CPU repacks the layer for good, and no gradient passes it.
        layer.support_avx512bf16_for_cpu = False


def add_adapter(model: Any, config: Config, token_ids: list[int], layers: Iterable[str] | None = None) -> Any:
    """Wraps the model in peft, with an adapter on `layers`: by default, all that the config names."""
    lora = config.lora
    targets = sorted(lora_targets(model, lora) | vision_targets(model, config) if layers is None else layers)
    experts = expert_weight_names(model)
    owners = {name.rpartition(".")[0] for name in experts}
    targets = [name for name in targets if not is_inside(name, owners)]  # A checkpoint lists those too.
    whole = saved_modules(model, config)
    dtype = model.get_input_embeddings().weight.dtype
    token_rows = {
        name: ids for name, ids in (trainable_token_indices(model, token_ids) or {}).items() if name not in whole
    }
    kind = "SEQ_CLS" if gives_scores(model) else "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    settings = LoraConfig(
        task_type=kind,
        r=lora.r,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        use_dora=lora.use_dora,
        use_rslora=lora.use_rslora,
        target_modules=targets,
        target_parameters=experts if lora.experts else None,
        trainable_token_indices=token_rows or None,
        modules_to_save=list(whole) or None,
        ensure_weight_tying=bool(set(tied_tables(model)) & set(whole)),
    )
    with internals.adapting(model):
        adapted = get_peft_model(model, settings)
    # peft drops a tied head from this list, and then would not know to tie it when the adapter is loaded.
    adapted.peft_config["default"].modules_to_save = list(whole) or None
    for name in whole if dtype != torch.float32 else ():
        keep_types_around(model.get_submodule(name).modules_to_save["default"], dtype)
    if experts:
        # peft shortens the names. When the adapter is loaded, it would take a bare `down_proj` for the experts' too.
        adapted.peft_config["default"].target_modules = set(targets)
    _fit_to_placement(adapted)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted


def load_adapter(model: Any, adapter: str | Path) -> Any:
    with internals.adapting(model):
        # peft would read it onto the first GPU, which may be someone else's.
        adapted = PeftModel.from_pretrained(model, str(adapter), torch_device="cpu")
    _fit_to_placement(adapted)
    return adapted


def _fit_to_placement(adapted: Any) -> None:
    internals.bring_inputs_to_token_rows(adapted)
    fit_expert_adapters(adapted)
