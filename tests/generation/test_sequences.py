"""The fast ways to answer, held against the plain ones."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from ftlaunch.evaluation.labels import LabelSet
from ftlaunch.generation.generator import Sampling
from ftlaunch.generation.sequences import EncodedOnce, LeftPadded, SharedBeginning
from tests.generation.helpers import generator_for, tokens_of

PROMPTS = [[5, 6, 7, *range(20, 20 + length)] for length in (0, 9, 2, 2, 14)]
END_IDS = list(range(0, 512, 6))
FASTEST = {
    "llama": SharedBeginning,
    "gpt2": SharedBeginning,
    "gemma2": LeftPadded,
    "lfm2": LeftPadded,
    "t5": EncodedOnce,
}


@pytest.fixture(scope="module", params=FASTEST)
def generator(request, tiny):
    kind = request.param
    options = {"t5": {}, "gemma2": {"sliding_window": 8}}.get(kind, {"initializer_range": 0.1})
    model = (AutoModelForSeq2SeqLM if kind == "t5" else AutoModelForCausalLM).from_pretrained(tiny(kind, **options))
    found = generator_for(
        model, END_IDS, batch_size=3, encoder_decoder=kind == "t5", packable=kind not in ("t5", "lfm2")
    )
    with found.running():
        assert type(found.start(PROMPTS, 8)) is FASTEST[kind]
    return found


def test_batched_answers_are_those_of_transformers(generator):
    def plain(prompt):
        output = generator.model.generate(torch.tensor([prompt]), max_new_tokens=8, eos_token_id=END_IDS)
        return output[0, 1 if generator.shape.encoder_decoder else len(prompt) :].tolist()

    assert tokens_of(generator, PROMPTS, Sampling(max_new_tokens=8)) == list(map(plain, PROMPTS))


@pytest.mark.parametrize("kind", ["bart", "roberta", "rwkv"])
@torch.no_grad()
def test_a_model_that_miscounts_positions_or_ignores_the_cache_still_answers_as_it_trains(kind):
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    layers = {"decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, **sizes, **layers, is_decoder=True, init_std=0.5, initializer_range=0.5)
    model = AutoModelForCausalLM.from_config(config).eval()
    answers = tokens_of(generator_for(model, [127], packable=False), PROMPTS, Sampling(max_new_tokens=4))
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


def test_the_chosen_label_is_the_likeliest_and_its_confidence_is_its_probability(generator):
    known = {(40, 41, 0): "a", (40, 42, 0): "b", (43, 41, 50, 0): "c", (43, 41, 51, 52, 0): "d", (43, 41, 0): "e"}
    choices = LabelSet(known).choose(generator, PROMPTS, lambda _: None)
    for prompt, (label, confidence) in zip(PROMPTS, choices, strict=True):
        shares = {name: probability(generator.model, prompt, ids, known) for ids, name in known.items()}
        assert (label, confidence) == (max(shares, key=shares.get), pytest.approx(max(shares.values()), abs=2e-4))
