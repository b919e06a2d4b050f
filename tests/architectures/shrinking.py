"""A tiny model of any type that transformers has, made by shrinking the type's default config."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from tests.architectures.special_settings import SPECIAL_SETTINGS
from tests.tiny import tiny_tokenizer

FAMILIES = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
}
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
LAYER_COUNT = re.compile(r"((num|n)_(\w+_)?)?(layers?|blocks)|(\w+_)?(en|de)coder_layers|depth|conf_num_hidden_layers")
MOST_LAYERS, MOST_PARAMETERS = 8, 30_000_000
# The first pattern that matches a setting's whole name gives its largest value.
LIMITS = {
    r"(qk_rope_head_dim|rotary_dim|qk_nope_head_dim)": 8,
    r"\w*(head_dim|d_head|headdim|dim_head|d_kv|kv_channels|head_size)|query_pre_attn_scalar": 16,
    r"\w*(key_value_heads|kv_heads|kv_n_heads|query_groups)": 4,
    r"index_n_heads": 32,  # With few, many keys score exactly 0, and which of those are chosen is arbitrary.
    r"\w*(heads|n_head)": 4,
    r"\w*(experts_per_tok|experts_per_token|moe_k|moe_topk|moe_top_k)": 2,
    r"n_group|n_groups|topk_group|num_expert_group|o_groups": 1,
    r"\w*(experts|expert_num)": 4,
    r"\w*(_rank|lowrank|state_size|d_state|hidden_size_per_layer_input)": 16,
    r"(mamba_)?chunk_size": 16,
    r"\w*(intermediate_size|intermediate_size_mlp|ffn_dim|ffn_hidden_size|d_ff|dff|dim_ff|d_inner|mlp_dim)": 96,
    r"\w*(hidden_size|hidden_dim|d_model|n_embd|emb_dim|embed_dim|embedding_dim|embedding_size|lru_width)": 64,
    r"\w*(proj_dim|output_dim|input_dim|d_ssm|out_dim|in_dim|adapter_input_size)|hidden_size_global": 64,
    r"sliding_window|sliding_window_size|attention_chunk_size|attention_window_size|index_topk": 16,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"num_filters": 2,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 512,
}
VOCABULARIES = re.compile(r"((decoder|src|tgt|unpadded)_)?vocab_size(_per_layer_input)?")
DROPOUTS = re.compile(r"\w*(dropout|pdrop|layerdrop|jitter_noise)\w*")


def model_types() -> list[tuple[str, str]]:
    """BART and its relatives are in both families, as two different models."""
    return [(family, name) for family, (_, names) in FAMILIES.items() for name in names]


def save_tiny_model(folder: Path, family: str, model_type: str) -> None:
    """Saves it with a tokenizer. Raises where transformers cannot build the type here."""
    auto_class = FAMILIES[family][0]
    default = transformers.AutoConfig.for_model(model_type, **SPECIAL_SETTINGS.get(model_type, {}))
    tokenizer = tiny_tokenizer(encoder_decoder=family == "seq2seq" and default.is_encoder_decoder)
    if model_type in WITH_IMAGES and default.get_text_config() is not default:
        auto_class = transformers.AutoModelForImageTextToText  # as such models are published, with their towers
    config = type(default)(**_shrunk(default, SPECIAL_SETTINGS.get(model_type, {}), tokenizer, family))
    if config.is_encoder_decoder:  # Published models have these, though not every default config does.
        config.decoder_start_token_id, config.pad_token_id = 1, tokenizer.pad_token_id
    with torch.device("meta"):
        size = auto_class.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{size:,} parameters are left after shrinking")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    for weight in model.parameters():  # Some blocks start switched off, as no trained model's are.
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _shrunk(config: Any, special: dict[str, Any], tokenizer: Any, family: str) -> dict[str, Any]:
    """The arguments for a small config like this one. What it derives from its other settings is left to it."""
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    stored = vars(config) | {alias: vars(config).get(name) for alias, name in config.attribute_map.items()}
    values = {name: stored[name] for name in declared if name in stored}
    depth = next((values[name] for name in values if LAYER_COUNT.fullmatch(name) and values[name]), 0)
    per_layer = {name: each for name, each in values.items() if isinstance(each, list | tuple) and len(each) == depth}
    kinds = [str([each[layer] for each in per_layer.values()]) for layer in range(depth)]
    layers = min(MOST_LAYERS, max([2, *(kinds.index(kind) + 1 for kind in kinds)]))
    tokens = {"pad": tokenizer.pad_token_id, "eos": tokenizer.eos_token_id, "bos": 1, "decoder_start": 1}
    settings: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            own = _shrunk(value, special.get(name, {}), tokenizer, family)
            settings[name] = own | {"model_type": value.model_type}
        elif name in special:
            continue
        elif name.endswith(("token_id", "token_index")):
            kind = name.removesuffix("_token_id").removeprefix("forced_")
            if kind in tokens or isinstance(value, int):
                settings[name] = tokens.get(kind, 2)
        elif VOCABULARIES.fullmatch(name) and value:
            settings[name] = len(tokenizer)
        elif name == "max_position_embeddings" and value and value > 0:
            settings[name] = 2048
        elif name == "is_decoder" and family == "causal":
            settings[name] = True
        elif declared[name] is None:
            continue
        elif name in per_layer:
            settings[name] = value[:layers]
        elif DROPOUTS.fullmatch(name) and isinstance(value, float):
            settings[name] = 0.0
        elif type(value) is int and LAYER_COUNT.fullmatch(name):
            settings[name] = min(value, layers)
        elif type(value) is int:
            settings[name] = min(value, next((most for key, most in LIMITS.items() if re.fullmatch(key, name)), value))
    if 1 < (values.get("num_key_value_heads") or 0) < values.get("num_attention_heads", 0):
        settings["num_key_value_heads"] = 2
    return special | settings
