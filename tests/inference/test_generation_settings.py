"""The base model's own generation settings reach neither our answers nor the saved result."""

import json
import shutil

import pytest
import torch
import transformers

from ftlaunch.data.store import Examples
from ftlaunch.export.export import export
from ftlaunch.generation.generator import Sampling
from ftlaunch.inference.models import TrainedRun
from ftlaunch.run.folder import RunFolder
from ftlaunch.serving.chat import Chat
from tests.generation.helpers import tokens_of
from tests.in_process import train_here
from tests.tiny import tiny_tokenizer

OWN_SETTINGS = {"min_length": 30, "no_repeat_ngram_size": 1, "num_beams": 3, "repetition_penalty": 5.0}
PROMPT = "Is box 3 here?"


def add_settings(model, **settings):
    file = model / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings | {"_from_model_config": False}))


def save_summarizer(folder):
    tokenizer = tiny_tokenizer(encoder_decoder=True)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
    config = transformers.BartConfig(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **{"vocab_size": len(tokenizer), "d_model": 64, "init_std": 0.1, "dropout": 0.0, "eos_token_id": 0},
        **{"bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id, "decoder_start_token_id": 0},
    )
    torch.manual_seed(0)
    transformers.BartForConditionalGeneration(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("labels_have_it", [True, False])
@pytest.mark.release
def test_a_summarizer_answers_as_it_was_taught(tmp_path, capsys, labels_have_it):
    """The forced first token is `!`. The labels of 0.1.0 lack such a token, and later ones start with it."""
    model, run, data = tmp_path / "model", RunFolder(tmp_path / "run"), tmp_path / "rows.jsonl"
    label = "!" * labels_have_it + "yes"
    data.write_text("".join(json.dumps({"prompt": f"Is box {n} here?", "completion": label}) + "\n" for n in range(12)))
    start = save_summarizer(model).convert_tokens_to_ids("!")
    add_settings(model, **OWN_SETTINGS)
    words = [f"model.name={model}", f"data.path={data}", "data.eval_size=2", "recipe=sft_full", "train.lr=1e-2"]
    train_here(run.path, *words, "train.max_steps=1")
    add_settings(model, forced_bos_token_id=start)
    train_here(run.path, *words, "train.max_steps=20")
    assert (Examples(run.data, "train")[0].labels[0] == start) == labels_have_it

    assert {sample["tuned"] for sample in json.loads(run.samples_file.read_text())} == {"yes"}
    add_settings(run.model, **OWN_SETTINGS, forced_bos_token_id=start)  # as 0.1.0 saved them
    trained = TrainedRun.open(run, run.config())
    capsys.readouterr()
    Chat(trained, Sampling(max_new_tokens=9), compare=False, seed=0).stream([PROMPT])
    assert capsys.readouterr().out == "yes\n"
    export(trained, tmp_path / "merged", "fp32", None, "")
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "merged")
    output = plain.generate(**trained.tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=9)[0]
    assert trained.tokenizer.decode(output[1:]) == label + "<|endoftext|>"


def test_a_decoder_takes_its_likeliest_tokens_and_its_result_holds_only_tokens(job, tiny, tmp_path):
    model, run = shutil.copytree(tiny(), tmp_path / "model"), RunFolder(tmp_path / "run")
    reference, prompt = transformers.AutoModelForCausalLM.from_pretrained(model), [5, 6, 7]
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=9)[0, 3:].tolist()
    add_settings(model, **OWN_SETTINGS, do_sample=True, bad_words_ids=[expected[:1]], forced_eos_token_id=9)
    train_here(run.path, *job, f"model.name={model}", "train.max_steps=1")
    trained = TrainedRun.open(run, run.config())
    assert tokens_of(trained.generator("tuned", trained.load("original")), [prompt], Sampling(max_new_tokens=9)) == [
        expected
    ]
    saved = json.loads((run.model / "generation_config.json").read_text())
    assert saved.keys() == {"eos_token_id", "pad_token_id", "transformers_version"}
