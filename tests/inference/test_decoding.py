"""The fast ways to answer, held against the plain ones."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationConfig

from ftlaunch.compute.sampling import Sampling
from ftlaunch.inference.answers import generate_ids
from ftlaunch.inference.decoding import Decoder
from ftlaunch.inference.labels import LabelSet
from ftlaunch.run.folder import RunFolder
from tests.driving import ROOT

PROMPTS = [[5, 6, 7, *range(20, 20 + length)] for length in (0, 9, 2, 2, 14)]


@pytest.fixture(scope="module", params=["llama", "gpt2", "gemma2", "lfm2", "t5"])
def decoder(request, tiny):
    kind = request.param
    options = {"t5": {}, "gemma2": {"sliding_window": 8}}.get(kind, {"initializer_range": 0.1})
    model = (AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM).from_pretrained(tiny(kind, **options))
    record = RunFolder(ROOT / "tests" / "run" / "format_1" / "run").record()
    shape = replace(record.shape, encoder_decoder=kind == "t5", packable=kind not in ("t5", "lfm2"))
    vocabulary = replace(record.vocabulary, end_ids=list(range(0, 512, 6)), suppressed_ids=[])
    found = Decoder(model, replace(record, shape=shape, vocabulary=vocabulary), batch_size=3)
    assert bool(found.longest_cached) == shape.packable
    return found


def test_batched_answers_are_those_of_transformers(decoder):
    plain = [generate_ids(decoder.model, decoder.record, [each], Sampling(max_new_tokens=8))[0] for each in PROMPTS]
    assert decoder.greedy(PROMPTS, 8, lambda _: None) == plain


@pytest.mark.parametrize("kind", ["bart", "roberta"])
@torch.no_grad()
def test_a_model_that_miscounts_padded_or_cached_positions_still_answers_as_it_trains(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    layers = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, **sizes, **layers, is_decoder=True, init_std=0.5, initializer_range=0.5)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.generation_config = GenerationConfig()
    record = RunFolder(ROOT / "tests" / "run" / "format_1" / "run").record()
    vocabulary = replace(record.vocabulary, end_ids=[127], suppressed_ids=[])
    record = replace(record, shape=replace(record.shape, packable=False), vocabulary=vocabulary)
    answers = generate_ids(model, record, PROMPTS, Sampling(max_new_tokens=4))
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False).logits
        assert logits[0, len(prompt) - 1 :].argmax(1).tolist() == answer


@torch.no_grad()
def probability(model, prompt, label, known):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), labels=torch.tensor([label])).logits[0]
    else:
        logits = model(torch.tensor([[*prompt, *label]])).logits[0, len(prompt) - 1 :]
    product = 1.0
    for at, token in enumerate(label):
        allowed = list({other[at] for other in known if other[:at] == label[:at]})
        product *= float(logits[at, allowed].softmax(0)[allowed.index(token)])
    return product


def test_the_chosen_label_is_the_likeliest_and_its_confidence_is_its_probability(decoder):
    known = {(40, 41, 0): "a", (40, 42, 0): "b", (43, 41, 50, 0): "c", (43, 41, 51, 52, 0): "d", (43, 41, 0): "e"}
    choices = LabelSet(known).choose(decoder, PROMPTS, lambda _: None)
    for prompt, (label, confidence) in zip(PROMPTS, choices, strict=True):
        shares = {name: probability(decoder.model, prompt, ids, known) for ids, name in known.items()}
        assert (label, confidence) == (max(shares, key=shares.get), pytest.approx(max(shares.values()), abs=2e-4))
