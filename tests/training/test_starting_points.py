"""The settings that imported jobs need of the worker: what a run starts from, and how it weighs and paces its steps."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GptOssConfig

from ftlaunch.config.compose import load_config
from ftlaunch.data.store import Examples
from ftlaunch.model.loading import add_adapter, load_weights
from ftlaunch.model.loftq import start_with_loftq
from tests.driving import events, losses, train, weights
from tests.tiny import tiny_tokenizer

ONE_PLAIN_STEP = ["recipe=sft_full", "train.max_steps=1", "train.batch_size=17", "data.eval_size=0", "train.lr=1"]
ONE_PLAIN_STEP += ["train.optimizer=sgd", "train.warmup=0", "trainer_args.max_grad_norm=0"]


@pytest.mark.parametrize("kind", ["dft", "eaft"])
def test_weighted_tokens_give_the_papers_gradient_and_the_plain_loss(job, tiny, tmp_path, kind):
    run = train(tmp_path / "run", *job, *ONE_PLAIN_STEP, f"train.token_weights={kind}")
    model = AutoModelForCausalLM.from_pretrained(tiny())
    plain = []
    weighted = []
    for example in map(Examples(run / "data", "train").__getitem__, range(17)):
        labels = torch.tensor(example.labels[1:])
        logits = model(torch.tensor([example.input_ids])).logits[0, :-1][labels >= 0]
        plain.append(torch.nn.functional.cross_entropy(logits, labels[labels >= 0], reduction="none"))
        entropy = torch.distributions.Categorical(logits=logits.topk(20).values).entropy()
        weighted.append(plain[-1] * (torch.exp(-plain[-1]) if kind == "dft" else entropy / 3).detach())
    torch.cat(weighted).mean().backward()
    name, weight = next(each for each in model.named_parameters() if "down_proj" in each[0])
    torch.testing.assert_close(weight - weights(run)[name], weight.grad, rtol=1e-3, atol=1e-7)
    assert losses(run) == pytest.approx([torch.cat(plain).mean().item()], abs=1e-4)


def test_random_weights_another_tokenizer_and_fractions_of_the_run(job, tiny, tmp_path):
    bare = shutil.copytree(tiny(), tmp_path / "bare", ignore=shutil.ignore_patterns("token*", "chat*"))
    words = [f"model.name={bare}", f"tokenizer.name={tiny()}", "model.random_weights=true", "recipe=sft_full"]
    words += ["train.eval_every=0.25", "train.warmup=0.5", "train.max_warmup=2", "train.lr=1e-6", "train.seed=1"]
    run = train(tmp_path / "run", *job, *words)
    assert [event["step"] for event in events(run, "eval")] == [0, 3, 6, 9, 10]
    assert losses(run, "lr")[:3] == pytest.approx([0, 5e-7, 1e-6])
    name = "model.layers.0.mlp.up_proj.weight"
    assert (weights(run)[name] - load_file(bare / "model.safetensors")[name]).abs().mean() > 0.01
    assert AutoTokenizer.from_pretrained(run / "model").get_vocab() == tiny_tokenizer().get_vocab()


def test_loftq_brings_the_quantized_model_closer_to_the_whole_one(tiny):
    config = load_config(["recipe=sft_qlora", "lora.r=32", "lora.alpha=128", "lora.init=loftq"])
    ids = torch.arange(40)[None]
    whole = load_weights(str(tiny()), config, torch.float32)(ids).logits
    model = add_adapter(load_weights(str(tiny()), config, torch.float32, "4bit"), config, [])
    before = (model(ids).logits - whole).norm()
    start_with_loftq(model, str(tiny()))
    assert (model(ids).logits - whole).norm() < before / 2


def stored_in_mxfp4(folder):
    """Saves a tiny gpt-oss in the layout of the real one. Returns the values of its first layer's `down_proj`."""
    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
    AutoModelForCausalLM.from_config(GptOssConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.down_proj", "experts.gate_up_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        # Each byte holds the codes of 1 and -0.5, and each block of 32 is scaled by 2 to the power of -6.
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x92, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 127 - 6, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return torch.tensor([1 / 64, -1 / 128]).repeat(32)[None, :, None].expand(4, 64, 64)


def test_weights_in_mxfp4_are_trained_as_plain_ones(job, tmp_path):
    values = stored_in_mxfp4(tmp_path / "model")
    words = [f"model.name={tmp_path / 'model'}", "recipe=sft_full", "train.max_steps=2", "train.lr=1e-5"]
    run = train(tmp_path / "run", *job, *words)
    trained = AutoModelForCausalLM.from_pretrained(run / "model").model.layers[0].mlp.experts.down_proj
    assert 0 < (trained - values).abs().max() < 1e-4
