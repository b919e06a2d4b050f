"""Continuous batching, held against the plain forward pass."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer, LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ftlaunch.config.compose import load_config
from ftlaunch.findings import Refusal
from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.generation.grammars import json_grammar
from ftlaunch.generation.lean_layers import LeanAttention, LeanFeedForward
from ftlaunch.generation.slots import Speedups
from ftlaunch.model.loading import add_adapter, load_weights
from tests.compute.helpers import adapted
from tests.generation.helpers import generator_for, tokens_of

BEGINNING = list(range(40, 60))
PROMPTS = [[5], [*BEGINNING, 7], [*BEGINNING, 7], [*BEGINNING, 8, 9, 10], [6, 7, 8], list(range(100, 140)), [6, 7]]
RANDOM = Sampling(max_new_tokens=14, temperature=1.0)
END_IDS = range(3, 512, 23)


@torch.no_grad()
def plain_log_probs(model, prompt, tokens):
    logits = model(input_ids=torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(1)


def assert_as_plain(generator, atol=2e-5):
    completions = generator.generate([Request(prompt, seed) for seed, prompt in enumerate(PROMPTS)], RANDOM)
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        expected = plain_log_probs(generator.model, prompt, completion.tokens)
        assert completion.log_probs == pytest.approx(expected[range(len(expected)), completion.tokens], abs=atol)
    return completions


def lean_forms(generator):
    with generator.session() as session:
        session.submit(Request([5]), RANDOM)
        session.step()
        return [type(module.forward) for module in generator.model.modules()]


@pytest.mark.parametrize(
    ("architecture", "options", "settings", "lean_attention"),
    [
        ("llama", {}, [], 2),
        ("llama", {}, ["lora.enabled=false"], 2),
        ("llama", {}, ["lora.target_modules=[q_proj,v_proj]"], 2),
        ("llama", {}, ["lora.use_dora=true"], 0),
        ("llama", {}, ["model.quantization=4bit"], 2),
        ("qwen2", {}, [], 2),
        ("qwen3", {}, [], 2),
        ("mistral", {"sliding_window": 8}, [], 2),
        ("gemma3", {}, [], 2),
        ("phi3", {}, [], 0),
        ("gpt2", {}, [], 0),
        ("mixtral", {}, [], 2),
    ],
)
def test_slots_give_the_plain_passes_probabilities(tiny, architecture, options, settings, lean_attention):
    model, _ = adapted(tiny(architecture, **options), settings=settings)
    notes = []
    generator = generator_for(model, END_IDS, batch_size=3, speedups=Speedups(on_fallback=notes.append))
    completions = assert_as_plain(generator)
    assert generator.slots and notes == []
    assert lean_forms(generator).count(LeanAttention) == lean_attention
    assert architecture != "llama" or {each.has_ended for each in completions} == {True, False}
    alone = [tokens_of(generator, [prompt], RANDOM, [seed])[0] for seed, prompt in enumerate(PROMPTS)]
    assert [each.tokens for each in completions] == alone


def test_a_layer_that_differs_from_llamas_keeps_its_own_code(tiny):
    model, _ = adapted(tiny(), torch.bfloat16)
    layers = model.get_decoder().layers
    attend = layers[1].self_attn.forward

    def without_rotation(hidden_states, position_embeddings, **options):
        cos, sin = position_embeddings
        return attend(hidden_states, (torch.ones_like(cos), torch.zeros_like(sin)), **options)

    layers[1].self_attn.forward = without_rotation
    feed_forward = layers[0].mlp.forward
    layers[0].mlp.forward = lambda x: feed_forward(x.clamp(-7, 7))
    forms = lean_forms(generator_for(model, END_IDS))
    assert (forms.count(LeanAttention), forms.count(LeanFeedForward)) == (1, 1)
    assert layers[1].self_attn.forward is without_rotation


def test_a_model_whose_tokens_meet_outside_attention_falls_back_with_a_note(tiny):
    model, _ = adapted(tiny("lfm2", initializer_range=0.2))
    notes = []
    generator = generator_for(model, END_IDS, packable=True, speedups=Speedups(on_fallback=notes.append))
    assert_as_plain(generator)
    assert generator.slots is None
    assert "did not reproduce this model's plain result" in notes[0]


def test_trained_token_rows_and_new_weights_count(tiny):
    config = load_config([])
    model = add_adapter(load_weights(str(tiny()), config, torch.float32), config, [5, 7])
    generator = generator_for(model, END_IDS)
    before = assert_as_plain(generator)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    assert assert_as_plain(generator) != before


def test_a_small_update_is_not_lost_in_16_bits(tiny):
    """It moves each weight by far less than bf16 could store."""
    exact, _ = adapted(tiny(), torch.bfloat16)
    for name, weight in exact.named_parameters():
        if "lora_B" in name:
            weight.data *= 2e-3
    generator = generator_for(exact, [1], batch_size=400)
    requests = [Request([5 + number]) for number in range(400)]
    sampling = Sampling(max_new_tokens=1, top_log_probs=20)

    def gains(log_probs_of):
        with exact.disable_adapter():
            before = log_probs_of()
        return [
            {key: new[key] - old[key] for key in new.keys() & old}
            for new, old in zip(log_probs_of(), before, strict=True)
        ]

    found = gains(lambda: [each.top_log_probs[0] for each in generator.generate(requests, sampling)])
    exact.float()
    true = gains(lambda: [dict(enumerate(plain_log_probs(exact, each.prompt, [0])[0].tolist())) for each in requests])
    pairs = torch.tensor([(own[key], other[key]) for own, other in zip(found, true, strict=True) for key in own])
    assert pairs.prod(1).sum() / pairs[:, 1].square().sum() == pytest.approx(1, abs=0.3)


def test_prompts_and_earlier_turns_are_computed_once(tiny):
    model, _ = adapted(tiny())
    generator = generator_for(model, [1], batch_size=4)
    sampling = replace(RANDOM, max_new_tokens=3)
    generator.generate([Request([5])], sampling)
    read = []

    def finish(session, prompts):
        read.clear()
        answers = [session.submit(Request(prompt, seed), sampling) for seed, prompt in enumerate(prompts)]
        with model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel())):
            while session.step():
                pass
        return [answer.request.prompt + answer.completion.tokens for answer in answers]

    with generator.session() as session:
        turns = finish(session, [[*BEGINNING, 7]] * 3 + [[*BEGINNING, 8, 9]])
        assert sum(read) == len(BEGINNING) + 1 + 4 * 3
        second = [[*turn, 70, 71] for turn in reversed(turns)]
        found = finish(session, second)
        assert sum(read) == 4 * 2 + 4 * 3
    assert [each[-3:] for each in found] == tokens_of(generator, second, sampling)


def test_requests_with_their_own_settings_join_a_batch_that_is_under_way(tiny):
    model, _ = adapted(tiny(initializer_range=0.2))
    generator = generator_for(model, [1], batch_size=4)
    samplings = [
        replace(RANDOM, max_new_tokens=300),
        Sampling(max_new_tokens=9, repetition_penalty=1.5, top_log_probs=2),
        replace(RANDOM, top_k=3, frequency_penalty=1.0),
        replace(RANDOM, top_p=0.3, logit_bias={9: 3.0}),
        replace(RANDOM, min_p=0.2, temperature=0.5),
    ]
    answers = []
    with generator.session() as session:
        for seed, sampling in enumerate(samplings):
            answers.append(session.submit(Request(PROMPTS[seed], seed), sampling))
            session.step()
        abandoned = session.submit(Request([9]), RANDOM)
        abandoned.is_finished = True
        while session.step():
            pass
    assert abandoned.completion.tokens == []
    for answer in answers:
        assert answer.completion.tokens == generator.generate([answer.request], answer.sampling)[0].tokens
    best = plain_log_probs(model, PROMPTS[1], [0])[0].topk(2)
    assert answers[1].completion.top_log_probs[0] == pytest.approx(
        dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-5
    )


@pytest.mark.parametrize(
    ("cuts", "warpers"),
    [
        ({"top_k": 5}, [TopKLogitsWarper(5)]),
        ({"top_p": 0.3}, [TopPLogitsWarper(0.3)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"top_k": 12, "top_p": 0.6}, [TopKLogitsWarper(12), TopPLogitsWarper(0.6)]),
    ],
)
def test_cuts_leave_the_tokens_that_transformers_leaves(tiny, cuts, warpers):
    model, _ = adapted(tiny(initializer_range=0.2))
    drawn = tokens_of(generator_for(model, [1], batch_size=600), [[5]] * 600, replace(RANDOM, max_new_tokens=1, **cuts))
    left = LogitsProcessorList(warpers)(None, plain_log_probs(model, [5], [0]))[0].isfinite()
    assert {token for (token,) in drawn} == set(left.nonzero().flatten().tolist())


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_answers_keep_to_a_schema_and_end(tiny, architecture):
    model, shape = adapted(tiny(architecture))
    tokenizer = AutoTokenizer.from_pretrained(tiny(architecture))
    fields = {"team": {"enum": ["billing", "returns"]}, "urgency": {"type": "integer", "minimum": 1, "maximum": 5}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    generator = generator_for(model, [tokenizer.eos_token_id], tokenizer=tokenizer, packable=shape.packable)
    sampling = Sampling(max_new_tokens=200, temperature=1.0, grammar=json_grammar(schema))
    answers = [json.loads(tokenizer.decode(each[:-1])) for each in tokens_of(generator, PROMPTS, sampling)]
    assert {each["team"] for each in answers} == {"billing", "returns"}
    assert all(list(each) == ["team", "urgency"] and each["urgency"] in range(1, 6) for each in answers)


def test_a_schema_that_cannot_be_enforced_is_refused():
    with pytest.raises(Refusal, match="uniqueItems"):
        json_grammar({"type": "array", "uniqueItems": True})


def test_a_long_prompt_gets_fewer_slots_where_memory_is_short(tiny, monkeypatch):
    model, _ = adapted(tiny())
    generator = generator_for(model, [1], batch_size=8)
    prompts = [list(range(100, 300)), *PROMPTS]
    expected = tokens_of(generator, prompts, RANDOM)
    monkeypatch.setattr(generator.slots, "tokens_that_fit", lambda: 450)
    rows = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: rows.append(len(given[0])))
    assert tokens_of(generator, prompts, RANDOM) == expected
    assert rows[:3] == [1, 1, 1] and max(rows) == len(PROMPTS)
