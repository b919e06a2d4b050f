"""Training on images, held against each model's own processor and plain forward pass."""

import json
from functools import cache

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from ftlaunch.data.images.processor import load_processor
from tests.driving import assert_same_to_rounding, assert_same_weights, failures, losses, train, weights
from tests.tiny_vision import VISION_MODELS, picture_rows, tiny_vision_model


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return picture_rows(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    return cache(lambda architecture: tiny_vision_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="module")
def image_job(job, pictures, vision):
    sizes = ["data.eval_size=0", "train.batch_size=12", "train.max_steps=3", "checkpoint.every_steps=1"]
    return lambda architecture: [*job, f"model.name={vision(architecture)}", f"data.path={pictures}", *sizes]


def plain_loss(folder, pictures):
    """The mean over answers' tokens, one row at a time, with all inputs from the processor."""
    model, tokenizer = AutoModelForImageTextToText.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    total = count = 0
    for row in map(json.loads, pictures.read_text().splitlines()):
        images, (first, *others) = (
            [Image.open(pictures.parent / n) for n in row["images"]],
            row["prompt"].split("<image>"),
        )
        content = [{"type": "image"}] * (len(images) - len(others)) + [{"type": "text", "text": first}]
        content += [part for text in others for part in ({"type": "image"}, {"type": "text", "text": text})]
        chat = [{"role": "user", "content": content}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        answer = f"{row['chosen']}<|im_end|>"
        inputs = load_processor(folder).own(
            text=[prompt + answer], images=[images] if images else None, return_tensors="pt"
        )
        labels, learned = inputs["input_ids"].clone(), len(tokenizer.encode(answer))
        labels[:, :-learned] = -100
        with torch.no_grad():
            total, count = total + model(**inputs, labels=labels).loss.item() * learned, count + learned
    return total / count


@pytest.mark.parametrize("architecture", VISION_MODELS)
def test_the_plain_loss_through_a_kill_and_under_ddp(image_job, vision, pictures, tmp_path, architecture):
    words = [*image_job(architecture), "train.micro_batch_size=5"]
    plain = train(tmp_path / "plain", *words)
    assert losses(plain)[0] == pytest.approx(plain_loss(vision(architecture), pictures), abs=2e-6)
    assert not any("vis" in name for name in weights(plain))
    killed = train(tmp_path / "killed", *words, "recovery.drill=crash@3")
    assert len(failures(killed)) == 1
    assert_same_weights(killed, plain)
    assert_same_to_rounding(train(tmp_path / "ddp", *words, "hardware.processes=2", "train.micro_batch_size=1"), plain)


@pytest.mark.parametrize(
    ("architecture", "words", "strategy", "trained"),
    [
        ("qwen2_5_vl", ["train.vision=all"], "ddp", ("visual.blocks.0.attn.qkv.lora_B", "visual.merger.mlp.0.weight")),
        ("gemma3", ["recipe=dpo"], "fsdp", ("language_model.layers.0.mlp.up_proj.lora_B",)),
    ],
)
def test_ranks_without_images_keep_in_step(image_job, tmp_path, architecture, words, strategy, trained):
    words = [*image_job(architecture), *words, "train.batch_size=2", "train.max_steps=6", "train.lr=1e-3"]
    plain = train(tmp_path / "plain", *words)
    for part in trained:
        assert any(part in name and value.any() for name, value in weights(plain).items())
    assert_same_to_rounding(train(tmp_path / "two", *words, "hardware.processes=2", f"strategy={strategy}"), plain)
