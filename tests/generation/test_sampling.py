"""Our sampler against transformers' `generate`."""

import pytest
import torch

from ftlaunch.config.schema import Config
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.model.loading import load_weights
from tests.compute.helpers import DECODERS, ROWS, adapted, speed_up
from tests.generation.helpers import generator_for, tokens_of


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize("architecture", DECODERS)
@pytest.mark.release(but_first=4)
def test_sampling_equals_generate_and_ignores_its_batch(tiny, architecture, penalty):
    model, shape = adapted(tiny(architecture))
    end_ids = list(range(3, shape.vocab_size, 7))
    options = {"eos_token_id": end_ids, "suppress_tokens": [4], "max_new_tokens": 9, "repetition_penalty": penalty}
    expected = [model.generate(input_ids=torch.tensor([row]), **options)[0, len(row) :].tolist() for row in ROWS]
    speed_up(model, shape)
    generator = generator_for(model, end_ids, [4], packable=shape.packable, supports_sdpa=shape.supports_sdpa)
    assert tokens_of(generator, ROWS, Sampling(max_new_tokens=9, repetition_penalty=penalty)) == expected
    random = Sampling(max_new_tokens=9, temperature=0.8, top_k=50, repetition_penalty=penalty)
    together = tokens_of(generator, ROWS, random)
    assert together == [tokens_of(generator, [row], random, [seed])[0] for seed, row in enumerate(ROWS)]
    assert together[1] != together[3]


def test_a_model_without_attention_samples_as_it_generates(tiny):
    model = load_weights(str(tiny("mamba", initializer_range=0.5)), Config(), torch.float32)
    options = {"max_new_tokens": 5, "eos_token_id": 1}
    expected = [model.generate(torch.tensor([row]), **options)[0, len(row) :].tolist() for row in ROWS[:2]]
    assert tokens_of(generator_for(model, [1], packable=False), ROWS[:2], Sampling(max_new_tokens=5)) == expected


def test_samples_follow_the_distribution_and_nan_is_named(tiny):
    model, _ = adapted(tiny())
    generator = generator_for(model, [1], batch_size=4000)
    drawn = tokens_of(generator, [[5, 6]] * 4000, Sampling(max_new_tokens=1, temperature=0.05))
    expected = (model(input_ids=torch.tensor([[5, 6]])).logits[0, -1] / 0.05).softmax(0)
    assert (torch.tensor(drawn).flatten().bincount(minlength=len(expected)) / 4000 - expected).abs().max() < 0.03
    model.get_output_embeddings().weight.data[3] = float("nan")
    with pytest.raises(NonFiniteError):
        tokens_of(generator, [[5]], Sampling(max_new_tokens=1))


def test_a_long_prompt_does_not_cut_its_neighbours_answers(tiny):
    model = load_weights(str(tiny("gpt2", n_positions=32)), Config(), torch.float32)
    generator = generator_for(model, [1], max_positions=32)
    prompts = [[5, 6], [7] * 30, [8, 9, 10]]
    sampling = Sampling(max_new_tokens=20)
    completions = generator.generate([Request(prompt) for prompt in prompts], sampling)
    assert [each.tokens for each in completions] == [tokens_of(generator, [prompt], sampling)[0] for prompt in prompts]
    assert [(len(each.tokens), each.has_ended) for each in completions] == [(20, False), (2, False), (20, False)]
