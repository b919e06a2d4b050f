from pathlib import Path

import peft
import pytest
import torch
import transformers

from ftlaunch.config.schema import Config, TokenizerConfig
from ftlaunch.data.tokenizer import prepare_tokenizer
from ftlaunch.model.embeddings import apply_vocabulary, trainable_token_indices
from ftlaunch.model.shape import ModelShape
from tests.tiny import CHATML, tiny_model


def load(folder: Path, **settings):
    config = transformers.AutoConfig.from_pretrained(folder)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    model = auto_class.from_pretrained(folder)
    rows = model.get_input_embeddings().weight.shape[0]
    shape = ModelShape(model_type="", vocab_size=rows, max_positions=None, encoder_decoder=config.is_encoder_decoder)
    tokenizer, vocabulary, _ = prepare_tokenizer(Config(tokenizer=TokenizerConfig(**settings)), str(folder), shape)
    return model, tokenizer, vocabulary


def with_lora(model, ids):
    torch.manual_seed(0)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    tokens = trainable_token_indices(model, ids)
    config = peft.LoraConfig(target_modules="all-linear", task_type=task, trainable_token_indices=tokens)
    return peft.get_peft_model(model, config)


def untied_t5(folder: Path) -> Path:
    """As FLAN-T5 is: its config says that the head is tied, and its files have a head of their own."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_model(folder, "t5", vocab_size=528))
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0).clone())
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3", "t5"])
def test_growing_keeps_old_rows_and_ties_and_starts_new_rows_at_the_mean(tmp_path, architecture):
    model, _, vocabulary = load(tiny_model(tmp_path, architecture), add_tokens=["<sku>"])
    tables = lambda: [model.get_input_embeddings().weight, model.get_output_embeddings().weight]  # noqa: E731
    old, tied, random_state = [each.clone() for each in tables()], tables()[0] is tables()[1], torch.get_rng_state()

    assert apply_vocabulary(model, vocabulary) == [vocabulary.model_rows]

    assert (tables()[0] is tables()[1]) == tied
    for before, after in zip(old, tables(), strict=True):
        assert len(after) == 576 == model.config.get_text_config().vocab_size
        assert torch.equal(after[: len(before)], before)
        torch.testing.assert_close(after[len(before) :], before.mean(dim=0).expand(576 - len(before), -1))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3", "t5", "untied_t5"])
@pytest.mark.release(but_first=1)
def test_new_tokens_learn_under_lora_and_the_adapter_reloads(tmp_path, architecture):
    base = tmp_path / "base"
    base = untied_t5(base) if architecture == "untied_t5" else tiny_model(base, architecture, chat=False, pad=False)
    model, tokenizer, vocabulary = load(base, add_tokens=["<yes>", "<no>"])
    yes, no = tokenizer.convert_tokens_to_ids(["<yes>", "<no>"])
    seq2seq = model.config.is_encoder_decoder
    model = with_lora(model, apply_vocabulary(model, vocabulary))
    # The two tokens start out identical, as inputs and as outputs: only their own rows can tell them apart.
    prompts, answers = torch.tensor([[5], [6], [yes], [no]]), torch.tensor([[yes], [no], [no], [yes]])
    inputs = prompts if seq2seq else torch.cat([prompts, answers], dim=1)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
    for _ in range(60):
        model(input_ids=inputs, labels=answers if seq2seq else inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "out", save_embedding_layers=vocabulary.grows)
    tokenizer.save_pretrained(tmp_path / "out")

    auto_class = peft.AutoPeftModelForSeq2SeqLM if seq2seq else peft.AutoPeftModelForCausalLM
    reloaded = auto_class.from_pretrained(tmp_path / "out")
    for get in (lambda: model, lambda: reloaded, reloaded.merge_and_unload):
        generated = get().generate(input_ids=prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=1)
        assert generated[:, 1:].tolist() == answers.tolist()


def test_growing_keeps_a_head_that_the_config_wrongly_calls_tied(tmp_path):
    model, _, vocabulary = load(untied_t5(tmp_path), add_tokens=[f"<{number}>" for number in range(20)])
    inputs = {"input_ids": torch.tensor([[5, 6]]), "decoder_input_ids": torch.tensor([[7]])}
    before = model(**inputs).logits[..., :512]
    apply_vocabulary(model, vocabulary)
    assert model.lm_head.weight.shape[0] == 576
    assert model.encoder.embed_tokens.weight is model.decoder.embed_tokens.weight is model.shared.weight
    torch.testing.assert_close(model(**inputs).logits[..., :512], before)


def test_a_base_model_learns_to_stop_at_the_templates_end_token(tmp_path):
    tokens = ["<|im_start|>", "<|im_end|>"]
    model, tokenizer, vocabulary = load(tiny_model(tmp_path, chat=False), chat_template=CHATML, add_tokens=tokens)
    model = with_lora(model, apply_vocabulary(model, vocabulary))
    prompt, answer = tokenizer.encode("<|im_start|>assistant\n"), tokenizer.encode("yes<|im_end|>")
    inputs = torch.tensor([prompt + answer])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=0.01)
    for _ in range(40):
        model(input_ids=inputs, labels=inputs).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.generate(input_ids=torch.tensor([prompt]), max_new_tokens=20)[0].tolist() == prompt + answer


@pytest.mark.parametrize("damage", ["none", "zero", "twin"])
def test_template_tokens_are_trained_only_if_their_rows_look_untrained(tmp_path, damage):
    model, tokenizer, vocabulary = load(tiny_model(tmp_path))
    start = tokenizer.convert_tokens_to_ids("<|im_start|>")
    with torch.no_grad():
        if damage == "zero":
            model.get_input_embeddings().weight[start] = 0
        if damage == "twin":
            model.lm_head.weight[start] = model.lm_head.weight[tokenizer.pad_token_id]
    assert apply_vocabulary(model, vocabulary) == ([] if damage == "none" else [start])


def test_fillers_are_never_generated_even_after_saving(tmp_path):
    model, tokenizer, vocabulary = load(tiny_model(tmp_path / "base", "gpt2", chat=False, pad=False))
    assert apply_vocabulary(model, vocabulary) == []
    with torch.no_grad():
        model.lm_head.weight[vocabulary.model_rows :].normal_(std=10)
    model.save_pretrained(tmp_path / "out")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")

    assert reloaded.config.pad_token_id == reloaded.generation_config.pad_token_id == tokenizer.pad_token_id
    inputs = torch.tensor([[5, 6]])
    assert reloaded(inputs).logits[0, -1].argmax() >= vocabulary.model_rows
    assert reloaded.generate(inputs, max_new_tokens=8).max() < vocabulary.model_rows


@pytest.mark.parametrize("rows", [515, 640])
def test_a_saved_model_keeps_what_its_new_rows_learned(tmp_path, rows):
    model, _, vocabulary = load(tiny_model(tmp_path / "base", vocab_size=rows), add_tokens=["<sku>"])
    (new,) = apply_vocabulary(model, vocabulary)
    table = model.get_input_embeddings().weight
    assert len(table) == max(rows, 576)
    torch.testing.assert_close(table[new], table[:515].mean(dim=0))
    with torch.no_grad():
        table[new] = 7
    model.save_pretrained(tmp_path / "out")

    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    apply_vocabulary(reloaded, vocabulary)
    assert reloaded.get_input_embeddings().weight[new].eq(7).all()


def test_a_quantized_model_grows(tmp_path):
    _, _, vocabulary = load(tiny_model(tmp_path), add_tokens=["<sku>"])
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=quantization, device_map="cpu"
    )
    model = with_lora(model, apply_vocabulary(model, vocabulary)).train()
    assert model(input_ids=torch.tensor([[1, 515]])).logits.shape == (1, 2, 576)


def test_sharded_embeddings_are_left_alone(tmp_path):
    from torch.distributed.fsdp import fully_shard

    model, _, vocabulary = load(tiny_model(tmp_path / "base"))
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        assert apply_vocabulary(model, vocabulary) == []
        assert model.generation_config.eos_token_id == vocabulary.end_ids[0]
    finally:
        torch.distributed.destroy_process_group()
