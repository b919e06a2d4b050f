"""Tiny random vision-language models with their real processors, and pictures for them."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from tests.tiny import tiny_tokenizer

VISION_MODELS = ["qwen2_5_vl", "gemma3", "llava", "idefics3"]
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}{% for part in message['content'] %}"
    "{{ 'MARK' if part['type'] == 'image' else part['text'] }}{% endfor %}{% endif %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 28, "patch_size": 7}
TOKENS = {
    "qwen2_5_vl": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "gemma3": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
    "llava": {"image_token": "<image>"},
    "idefics3": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"end_of_utterance_token": "<end_of_utterance>", "global_image_token": "<global-img>"},
}
MARKS = {"qwen2_5_vl": "<|vision_start|><|image_pad|><|vision_end|>", "gemma3": "<start_of_image>"}
PROCESSORS = {
    "qwen2_5_vl": ("Qwen2_5_VL", {}, "Qwen2VL", {"min_pixels": 784, "max_pixels": 4000, "patch_size": 7}),
    "gemma3": ("Gemma3", {"image_seq_length": 4}, "Gemma3", {"size": {"height": 28, "width": 28}}),
    "llava": (
        "Llava",
        {"patch_size": 7, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"},
        "CLIP",
        {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}},
    ),
    "idefics3": (
        "Idefics3",
        {"image_seq_len": 4},
        "Idefics3",
        {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}},
    ),
}


def tiny_vision_model(folder: Path, architecture: str) -> Path:
    tokenizer = tiny_tokenizer()
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=TOKENS[architecture])
    tokenizer.chat_template = TEMPLATE.replace("MARK", MARKS.get(architecture, "<image>"))
    tokenizer.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(_config(architecture, tokenizer))
        for weight in model.parameters():
            if weight.ndim == 2 and not weight.any():  # Gemma's projector starts at zero, which would hide the image.
                torch.nn.init.normal_(weight, std=0.02)
    model.save_pretrained(folder)
    processor, settings, for_images, image_settings = PROCESSORS[architecture]
    named = {"processor_class": f"{processor}Processor"}
    (folder / "processor_config.json").write_text(json.dumps(named | settings))
    image_settings = named | image_settings | {"image_processor_type": f"{for_images}ImageProcessor"}
    (folder / "preprocessor_config.json").write_text(json.dumps(image_settings))
    return folder


def _config(architecture, tokenizer):
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in TOKENS[architecture].items()}
    text = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048, "bos_token_id": None}
    text |= {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    if architecture == "qwen2_5_vl":
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10000.0}
        tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
        tower |= {"patch_size": 7, "window_size": 28, "fullatt_block_indexes": [1]}
        named = {f"{name}_id": index for name, index in ids.items()}
        return transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, **named)
    if architecture == "gemma3":
        text |= {"head_dim": 16, "query_pre_attn_scalar": 16, "layer_types": ["sliding_attention", "full_attention"]}
        named = {f"{name}_index": index for name, index in ids.items()}
        return transformers.Gemma3Config(text_config=text, vision_config=TOWER, mm_tokens_per_image=4, **named)
    text["model_type"] = "llama"
    if architecture == "llava":
        tower = TOWER | {"model_type": "clip_vision_model"}
        return transformers.LlavaConfig(text_config=text, vision_config=tower, image_token_index=ids["image_token"])
    return transformers.Idefics3Config(
        text_config=text, vision_config=TOWER, image_token_id=ids["image_token"], pad_token_id=tokenizer.pad_token_id
    )


def picture(seed: int, size=(40, 30)) -> Image.Image:
    return Image.fromarray(np.random.RandomState(seed).randint(256, size=(size[1], size[0], 3), dtype=np.uint8))


def picture_rows(folder: Path) -> Path:
    """12 rows that suit SFT and DPO. A third have no image, and a third have two of different sizes."""
    rows = []
    for number in range(12):
        names = [f"{number}-{place}.png" for place in range(number % 3)]
        for place, name in enumerate(names):
            picture(2 * number + place, (40, 30 + 31 * place)).save(folder / name)
        prompt = ["What is {}?", "What is in picture {}?", "Is <image> like <image> in row {}?"][number % 3]
        rows.append({"prompt": prompt.format(number), "chosen": f"It is {number}", "rejected": "No", "images": names})
    (path := folder / "pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
