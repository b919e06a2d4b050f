"""Our sampler against transformers' `generate`."""

import pytest
import torch
from transformers import RwkvConfig, RwkvForCausalLM

from ftlaunch.compute.sampling import Sampling, sample
from ftlaunch.config.schema import Config
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.findings import Refusal
from ftlaunch.model.loading import load_weights
from ftlaunch.model.vocabulary import Vocabulary
from tests.compute.helpers import CPU, DECODERS, ROWS, adapted, speed_up


@pytest.mark.parametrize("architecture", DECODERS)
def test_sampling_equals_generate_and_ignores_its_batch(tiny, architecture):
    model, shape = adapted(tiny(architecture))
    vocabulary = Vocabulary(
        model_rows=0, rows=0, pad_id=0, end_ids=list(range(3, shape.vocab_size, 7)), suppressed_ids=[4]
    )
    options = {"eos_token_id": vocabulary.end_ids, "suppress_tokens": [4], "max_new_tokens": 9, "do_sample": False}
    expected = [model.generate(input_ids=torch.tensor([row]), **options)[0, len(row) :].tolist() for row in ROWS]
    speed_up(model, shape)
    assert sample(model, ROWS, range(5), Sampling(max_new_tokens=9), vocabulary, CPU) == expected
    random = Sampling(max_new_tokens=9, temperature=0.8, top_k=50)
    together = sample(model, ROWS, range(5), random, vocabulary, CPU)
    assert together == [sample(model, [row], [seed], random, vocabulary, CPU)[0] for seed, row in enumerate(ROWS)]
    assert together[1] != together[3]


def test_a_model_without_attention_samples_as_it_generates(tiny):
    model = load_weights(str(tiny("mamba", initializer_range=0.5)), Config(), torch.float32)
    vocabulary = Vocabulary(model_rows=0, rows=0, pad_id=0, end_ids=[1])
    options = {"max_new_tokens": 5, "eos_token_id": 1}
    expected = [model.generate(torch.tensor([row]), **options)[0, len(row) :].tolist() for row in ROWS[:2]]
    assert sample(model, ROWS[:2], range(2), Sampling(max_new_tokens=5), vocabulary, CPU) == expected


def test_samples_follow_the_distribution_and_nan_is_named(tiny):
    model, _ = adapted(tiny())
    vocabulary = Vocabulary(model_rows=0, rows=0, pad_id=0, end_ids=[1])
    drawn = sample(model, [[5, 6]] * 4000, range(4000), Sampling(max_new_tokens=1, temperature=0.05), vocabulary, CPU)
    expected = (model(input_ids=torch.tensor([[5, 6]])).logits[0, -1] / 0.05).softmax(0)
    assert (torch.tensor(drawn).flatten().bincount(minlength=len(expected)) / 4000 - expected).abs().max() < 0.03
    model.get_output_embeddings().weight.data[3] = float("nan")
    with pytest.raises(NonFiniteError):
        sample(model, [[5]], [0], Sampling(max_new_tokens=1), vocabulary, CPU)


def test_sampling_refuses_a_model_that_ignores_its_cache():
    model = RwkvForCausalLM(RwkvConfig(vocab_size=32, hidden_size=16, num_hidden_layers=2)).eval()
    vocabulary = Vocabulary(model_rows=32, rows=32, pad_id=0, end_ids=[1])
    with pytest.raises(Refusal, match="ignores transformers' cache"):
        sample(model, [[5, 6]], [0], Sampling(max_new_tokens=3), vocabulary, torch.device("cpu"))
