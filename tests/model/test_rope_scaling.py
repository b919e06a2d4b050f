"""`model.rope_scaling`, against transformers' own loading of a config that has it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, Phi3Config

from ftlaunch.config.compose import load_config
from ftlaunch.data.store import Examples
from ftlaunch.export.export import export
from ftlaunch.findings import Refusal
from ftlaunch.inference.given_models import folder_for
from ftlaunch.inference.models import TrainedRun
from ftlaunch.model.describe import describe_model
from ftlaunch.model.rope_scaling import scale_rope
from ftlaunch.run.folder import RunFolder
from tests.driving import events, losses
from tests.in_process import train_here

YARN = ["model.rope_scaling.rope_type=yarn", "model.rope_scaling.factor=8"]


@pytest.mark.parametrize("recipe", ["sft_lora", "sft_full"])
@pytest.mark.release
def test_longer_examples_are_learned_and_exported_with_their_scaling(job, tiny, tmp_path, recipe):
    model = tiny(max_position_embeddings=16, initializer_range=0.2)
    data = tmp_path / "row.jsonl"
    data.write_text(json.dumps({"prompt": "What is the answer? " * 8, "response": "There is nothing to say."}))
    words = [*job, f"model.name={model}", f"data.path={data}", "data.eval_size=0", "train.max_steps=2"]
    words += [f"recipe={recipe}", "data.max_length=128"]
    with pytest.raises(Refusal, match="more than the model's 16 positions") as refusal:
        train_here(tmp_path / "refused", *words)
    assert " ".join(YARN) in refusal.value.findings[0].fix

    run = RunFolder(train_here(tmp_path / "run", *words, *YARN))
    example = Examples(run.data, "train")[0]
    batch = {"input_ids": torch.tensor([example.input_ids]), "labels": torch.tensor([example.labels])}
    theirs = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "rope_theta": 10000.0}
    scaled, plain = (AutoModelForCausalLM.from_pretrained(model, **each) for each in ({"rope_parameters": theirs}, {}))
    assert losses(run.path)[0] == pytest.approx(scaled(**batch).loss.item(), abs=1e-4)
    assert losses(run.path)[0] != pytest.approx(plain(**batch).loss.item(), abs=1e-2)

    trained = TrainedRun.open(run, run.config())
    export(trained, tmp_path / "export", None, None, "")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert (exported.config.rope_parameters, exported.config.max_position_embeddings) == (theirs, 128)
    torch.testing.assert_close(exported(**batch).logits, trained.load("tuned")(**batch).logits, atol=1e-3, rtol=0)
    assert describe_model(load_config(YARN), str(tmp_path / "export")).max_positions == 128
    if recipe == "sft_lora":
        with pytest.raises(Refusal, match="was trained with scaled rotary positions"):
            train_here(tmp_path / "next", *words, f"model.name={run.model}")


def test_an_adapter_keeps_its_scaling_as_a_teacher_and_as_a_model_of_its_own(job, tiny, tmp_path):
    words = [*job, f"model.name={tiny(max_position_embeddings=16, initializer_range=0.2)}", *YARN, "train.max_steps=1"]
    first = RunFolder(train_here(tmp_path / "first", *words))
    assert "peft does not apply it" in (first.model / "README.md").read_text()
    copy = shutil.copytree(first.model, tmp_path / "elsewhere/adapter")
    assert folder_for(str(copy), []).record().shape.max_positions == 128
    export(TrainedRun.open(first, first.config()), tmp_path / "export", None, None, "")
    words += [f"model.name={tmp_path / 'export'}", "recipe=distill", f"distill.teacher={copy}"]
    assert events(train_here(tmp_path / "second", *words), "eval")[0]["loss"] == pytest.approx(0, abs=1e-5)


def test_a_scaling_that_the_model_could_not_be_saved_with_is_refused():
    with pytest.raises(Refusal, match="cannot take this"):
        scale_rope(Phi3Config(), {"rope_type": "yarn", "factor": 4})


def test_only_the_layers_of_full_attention_are_scaled(tiny):
    config = load_config(["model.rope_scaling={type: linear, factor: 2}"])
    assert describe_model(config, str(tiny("gemma3"))).max_positions == 4096


@pytest.mark.parametrize(
    ("architecture", "scaling", "said"),
    [
        ("gpt2", "{rope_type: yarn, factor: 2}", "has no rotary positions"),
        ("llama", "{rope_type: dynamic, factor: 2}", "not 'dynamic'"),
        ("llama", "{rope_type: yarn}", "needs factor"),
        ("llama", "{rope_type: yarn, factor: 2, beta: 3}", "has no beta"),
        ("llama", "{rope_type: linear, factor: two}", "takes a number"),
        ("llama", "{rope_type: linear, factor: 0.5}", "at least 1"),
    ],
)
def test_a_scaling_that_cannot_work_is_refused(tiny, architecture, scaling, said):
    with pytest.raises(Refusal, match=said):
        describe_model(load_config([f"model.rope_scaling={scaling}"]), str(tiny(architecture)))
