"""`lora.modules_to_save` and `train.freeze`."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ftlaunch.config.schema import Config, LoraSettings, TrainConfig
from ftlaunch.findings import Refusal
from ftlaunch.model.describe import describe_model, empty_model_for
from ftlaunch.model.partial import freeze
from tests.driving import assert_same_to_rounding, assert_same_weights, ftlaunch, train, weights


@pytest.mark.parametrize(("architecture", "named"), [("llama", "lm_head"), ("gpt2", "wte")])
@pytest.mark.release
def test_tied_tables_stay_tied_through_a_restart_and_an_export(job, tiny, tmp_path, architecture, named):
    base = tiny(architecture, tie_word_embeddings=True)
    words = [*job, f"model.name={base}", f"lora.modules_to_save=[{named}]", "tokenizer.add_tokens=[Think]"]
    words += ["train.max_steps=4", "checkpoint.every_steps=2"]
    run = train(tmp_path / "run", *words)
    assert_same_weights(train(tmp_path / "killed", *words, "recovery.drill=crash@4"), run)
    ftlaunch("export", run, tmp_path / "merged", "--dtype", "fp32")

    original = AutoModelForCausalLM.from_pretrained(base).get_input_embeddings().weight
    adapted = AutoPeftModelForCausalLM.from_pretrained(run / "model")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    for model in (adapted, merged):
        assert model.get_input_embeddings().weight is model.get_output_embeddings().weight
        assert (model.get_input_embeddings().weight[: len(original)] != original).any(1).all()
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)


def test_whole_modules_train_in_a_16_bit_model(job, tmp_path):
    modules = "lora.modules_to_save=[embed_tokens,lm_head,input_layernorm,layers.1.mlp]"
    run = train(tmp_path / "run", *job, modules, "recipe=sft_qlora", "train.precision=bf16", "train.max_steps=2")
    assert {value.dtype for value in weights(run).values()} == {torch.float32}
    assert not any("layers.1.mlp" in name and "lora_" in name for name in weights(run))
    assert (run / "samples.json").exists()


@pytest.mark.release
def test_frozen_weights_stay_as_they_were(job, tiny, tmp_path):
    words = [*job, "recipe=sft_full", "train.freeze=[embed_tokens,layers.0]", "train.max_steps=3", "train.lr=1e-3"]
    run, before = train(tmp_path / "run", *words), load_file(tiny() / "model.safetensors")
    same = {name for name, value in weights(run).items() if torch.equal(value, before[name])}
    assert same == {name for name in before if "embed_tokens" in name or ".layers.0." in name}
    assert_same_to_rounding(train(tmp_path / "fsdp", *words, "strategy=fsdp", "hardware.processes=2"), run)


def full(*patterns):
    return Config(lora=LoraSettings(enabled=False), train=TrainConfig(freeze=list(patterns)))


@pytest.mark.parametrize(
    ("pattern", "layers"),
    [("layers.1", {1}), ("layers.1.*", {1}), ("layers.[0-2].mlp", {0, 1, 2}), (r"layers\.(3|11)", {3, 11})],
)
def test_a_pattern_names_whole_parts(tiny, pattern, layers):
    model = freeze(empty_model_for(Config(), str(tiny(num_hidden_layers=12))), full(pattern))
    assert {int(name.split(".")[2]) for name, each in model.named_parameters() if not each.requires_grad} == layers


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (full("embed_token"), "did you mean embed_tokens"),
        (full("*"), "narrow"),
        (Config(lora=LoraSettings(modules_to_save=["lm_heads"])), "did you mean lm_head"),
    ],
)
def test_a_name_that_misses_is_refused(tiny, config, words):
    with pytest.raises(Refusal) as refused:
        describe_model(config, str(tiny()))
    assert words in refused.value.findings[0].fix
