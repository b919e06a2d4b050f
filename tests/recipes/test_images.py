"""Training on images, held against each model's own processor and plain forward pass."""

import json
import shutil
from functools import partial

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from ftlaunch.common.outputs import Output
from ftlaunch.data.images.processor import load_processor
from ftlaunch.data.store import Examples, images_of
from ftlaunch.generation.sequences import Unpadded
from ftlaunch.inference.models import TrainedRun
from ftlaunch.prediction.prediction import open_prediction
from ftlaunch.run.folder import RunFolder
from tests.driving import (
    assert_same_to_rounding,
    assert_same_weights,
    events,
    failures,
    ftlaunch,
    ftlaunch_json,
    losses,
    train,
    weights,
)
from tests.generation.helpers import generator_for
from tests.tiny_vision import VISION_MODELS, picture, picture_rows


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    return picture_rows(tmp_path_factory.mktemp("pictures"))


@pytest.fixture(scope="module")
def image_job(job, pictures, vision):
    sizes = ["data.eval_size=0", "train.batch_size=12", "train.max_steps=3", "checkpoint.every_steps=1"]
    return lambda architecture: [*job, f"model.name={vision(architecture)}", f"data.path={pictures}", *sizes]


def plain_inputs(folder, pictures, answer=lambda _row: ""):
    """Each row's inputs, all from the processor, and the number of its answer's tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for row in map(json.loads, pictures.read_text().splitlines()):
        images = [Image.open(pictures.parent / name) for name in row["images"]] or None
        first, *others = row["prompt"].split("<image>")
        content = [{"type": "image"}] * (len(row["images"]) - len(others)) + [{"type": "text", "text": first}]
        content += [part for text in others for part in ({"type": "image"}, {"type": "text", "text": text})]
        chat = [{"role": "user", "content": content}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        inputs = load_processor(folder).own(
            text=[prompt + answer(row)], images=images and [images], return_tensors="pt"
        )
        yield inputs, len(tokenizer.encode(answer(row)))


@torch.no_grad()
def plain_losses(model, folder, pictures, column="chosen"):
    """The summed loss of each row's answer, and its tokens."""
    found = []
    for inputs, learned in plain_inputs(folder, pictures, lambda row: f"{row[column]}<|im_end|>"):
        labels = inputs["input_ids"].clone()
        labels[:, :-learned] = -100
        found.append([model(**inputs, labels=labels).loss.item() * learned, learned])
    return torch.tensor(found, dtype=torch.float64).T


@pytest.mark.parametrize("architecture", VISION_MODELS)
@pytest.mark.release
def test_the_plain_loss_through_a_kill_and_under_ddp(image_job, vision, pictures, tmp_path, architecture):
    words = [*image_job(architecture), "train.micro_batch_size=5"]
    plain = train(tmp_path / "plain", *words)
    model = AutoModelForImageTextToText.from_pretrained(vision(architecture))
    sums, counts = plain_losses(model, vision(architecture), pictures)
    assert losses(plain)[0] == pytest.approx(float(sums.sum() / counts.sum()), abs=2e-6)
    prompt = Examples(plain / "data", "train")[2].input_ids
    with (generator := generator_for(model, [1])).running():
        assert len(images_of(prompt)) == 2 and type(generator.start([prompt], 4)) is Unpadded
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
@pytest.mark.release
def test_ranks_without_images_keep_in_step(image_job, tmp_path, architecture, words, strategy, trained):
    words = [*image_job(architecture), *words, "train.batch_size=2", "train.max_steps=6", "train.lr=1e-3"]
    plain = train(tmp_path / "plain", *words)
    for part in trained:
        assert any(part in name and value.any() for name, value in weights(plain).items())
    assert_same_to_rounding(train(tmp_path / "two", *words, "hardware.processes=2", f"strategy={strategy}"), plain)


@pytest.mark.release
def test_dpo_sees_the_images_and_its_result_is_used(image_job, vision, pictures, tmp_path):
    folder, words = vision("qwen2_5_vl"), ["recipe=dpo", f"data.eval_path={pictures}", "data.eval_size=12"]
    run = train(tmp_path / "run", *image_job("qwen2_5_vl"), *words, "train.max_steps=1")

    def preferences(model):
        return plain_losses(model, folder, pictures, "rejected")[0] - plain_losses(model, folder, pictures)[0]

    before = preferences(model := AutoModelForImageTextToText.from_pretrained(folder))
    gains = preferences(model := PeftModel.from_pretrained(model, run / "model")) - before
    assert events(run, "eval")[-1]["margin"] == pytest.approx(0.1 * gains.mean().item(), abs=1e-6)

    tokenizer, expected = AutoTokenizer.from_pretrained(folder), []
    for inputs, _ in plain_inputs(folder, pictures):
        ids = model.generate(**inputs, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(ids).strip())
    images = ["--image", "2-0.png", "--image", "2-1.png", "--max-new-tokens=3"]
    asked = ftlaunch_json("generate", run, "Is <image> like <image> in row 2?", *images, cwd=pictures.parent)
    assert asked["tuned"] == expected[2]
    ftlaunch("predict", run, pictures, "-o", tmp_path / "out.jsonl", "eval.max_new_tokens=3")
    assert [json.loads(line)["prediction"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == expected

    sums, counts = plain_losses(model, folder, pictures)
    scores = ftlaunch_json("eval", run, "eval.max_new_tokens=1")
    assert scores["tuned"]["loss"] == pytest.approx(float(sums.sum() / counts.sum()), abs=2e-6)
    assert (run / "report.html").read_text().count('src="data:image/webp;base64,') >= 12
    ftlaunch("export", run, tmp_path / "merged")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(plain_losses(merged, tmp_path / "merged", pictures)[0], sums, rtol=0, atol=1e-4)


@pytest.mark.release
def test_one_question_for_all_and_an_image_that_changes(job, vision, tmp_path):
    for number in range(4):
        picture(number).save(tmp_path / f"{number}.png")
    (tmp_path / "rows.csv").write_text("image,label\n0.png,a\n1.png,b\n2.png,a\n3.png,b\n")
    words = [f"model.name={vision('llava')}", f"data.path={tmp_path / 'rows.csv'}", "data.prompt=Which is it?"]
    run = train(tmp_path / "run", *job, *words, "data.eval_size=0", "train.max_steps=1")
    asked = ftlaunch_json("generate", run, "--image", tmp_path / "0.png", "--max-new-tokens=1")
    assert asked["prompt"] == "Which is it?"
    undisturbed = shutil.copytree(run, tmp_path / "undisturbed")
    ftlaunch("resume", undisturbed, "train.max_steps=2")
    picture(9).save(tmp_path / "2.png")
    again = [*job, *words, "data.eval_size=0", "train.max_steps=2", f"run.dir={run}"]
    assert "data" in ftlaunch(*again, expect=2).stderr
    assert "the data's files have changed" in ftlaunch("resume", run, "train.max_steps=2").stderr
    assert losses(run) == losses(undisturbed)


@pytest.mark.release
def test_predict_answers_no_row_without_its_image_and_none_from_an_image_that_was_replaced(image_job, tmp_path):
    for number in range(2):
        Image.new("RGB", (16, 16), "red").save(tmp_path / f"{number}.png")
    source = tmp_path / "rows.csv"
    source.write_text("prompt,image,answer\nWhat?,0.png,red\nAnd this?,1.png,also red\n")
    run = RunFolder(train(tmp_path / "run", *image_job("llava"), f"data.path={source}", "train.max_steps=1"))
    source.write_text("prompt,image\nWhat?,0.png\nAnd this?,\n")
    trained = TrainedRun.open(run, run.config(["eval.max_new_tokens=1"]))
    opened = partial(open_prediction, trained, str(source), (), Output(tmp_path / "out.json"), free=True)
    with opened() as prediction:
        prediction._answer_the_rest()
    with opened() as prediction:
        assert prediction.journal.done == 2
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "0.png")
    with opened() as prediction:
        assert prediction.journal.done == 0
        assert any("line 3 has no image" in each.message for each in prediction.run())
    assert [row["prediction"] is None for row in json.loads((tmp_path / "out.json").read_text())] == [False, True]
