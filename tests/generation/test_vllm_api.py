"""The contract that ftlaunch relies on, which the stand-in and a real vLLM must both keep."""

import subprocess
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from ftlaunch.common.system import free_port, kill_tree
from ftlaunch.config.compose import load_config
from ftlaunch.findings import Refusal
from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.generation.vllm_api import Unavailable, VllmApi, Weights
from ftlaunch.planning.plan import EnginePlan
from ftlaunch.supervisor.vllm_command import vllm_command, vllm_environment
from ftlaunch.training.engine_weights import write_adapter
from tests.driving import wait_for
from tests.generation.vllm_server import COMMAND, WIDE_HEADS

PROMPT = [5, 300, 7, 301, 9]
VOCABULARY = SimpleNamespace(end_ids=[0], suppressed_ids=[], new_ids=[300, 301], template_ids=[])
SAMPLING = Sampling(max_new_tokens=12, temperature=0.7)


@contextmanager
def serving(folder, log, *words):
    config = load_config(["recipe=grpo", *words])
    config = replace(config, generation=replace(config.generation, vllm_command=COMMAND))
    plan = SimpleNamespace(precision="fp32", engine=EnginePlan(max_length=64, cache_gib=0.1))
    port = free_port()
    command = vllm_command(config, plan, VOCABULARY, str(folder), port)
    variables = vllm_environment(config, plan, [], is_rocm=False)
    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as server:
        try:
            api = VllmApi(f"http://127.0.0.1:{port}")
            wait_for(lambda: api.is_healthy() or server.poll() is not None)
            assert server.poll() is None, log.read_text()
            yield api
        finally:
            kill_tree(server.pid)


@pytest.fixture(scope="module")
def folder(tiny):
    return tiny(**WIDE_HEADS)


@pytest.fixture(scope="module")
def api(folder, tmp_path_factory):
    with serving(folder, tmp_path_factory.mktemp("vllm") / "log") as api:
        yield api


def trained(folder, place, **settings):
    """Returns a model with a random adapter, and that adapter as vLLM is given it."""
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(folder), LoraConfig(r=4, target_modules="all-linear", **settings)
    )
    torch.manual_seed(len(place.name))
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight.normal_(std=0.05)
        write_adapter(model, place)
    return model, Weights(place, is_adapter=True)


def assert_sampled_from(model, completion):
    with torch.no_grad():
        log_probs = model(torch.tensor([PROMPT + completion.tokens])).logits[0, len(PROMPT) - 1 :].log_softmax(-1)
    assert completion.log_probs == pytest.approx(
        [float(log_probs[place, token]) for place, token in enumerate(completion.tokens)], abs=2e-5
    )


def test_each_adapter_serves_with_its_trained_rows_and_replaces_the_last(api, folder, tmp_path):
    rows = {"trainable_token_indices": {"embed_tokens": [300, 301], "lm_head": [300, 301]}, "use_rslora": True}
    first, weights = trained(folder, tmp_path / "first")
    api.load(weights, 60)
    assert_sampled_from(first, api.complete(weights, Request(PROMPT, 1), SAMPLING, VOCABULARY))
    second, newer = trained(folder, tmp_path / "second", **rows)
    api.load(newer, 60)
    towards_a_row = replace(SAMPLING, logit_bias={300: 5})
    completion = api.complete(newer, Request(PROMPT, 1), towards_a_row, VOCABULARY)
    assert 300 in completion.tokens
    assert_sampled_from(second, completion)
    with pytest.raises(Unavailable, match="404"):
        api.complete(weights, Request(PROMPT, 1), SAMPLING, VOCABULARY)


def test_a_request_follows_its_seed_its_end_tokens_and_its_limit(api, folder, tmp_path):
    _, weights = trained(folder, tmp_path / "seeds")
    api.load(weights, 60)
    before = api.tokens_done()
    first, same, other = (api.complete(weights, Request(PROMPT, seed), SAMPLING, VOCABULARY) for seed in (3, 3, 4))
    assert first.tokens == same.tokens != other.tokens
    assert len(first.tokens) == 12 and not first.has_ended
    assert api.tokens_done() > before
    ending = SimpleNamespace(end_ids=[first.tokens[2]], suppressed_ids=[])
    ended = api.complete(weights, Request(PROMPT, 3), SAMPLING, ending)
    assert ended.tokens == first.tokens[:3] and ended.has_ended
    assert api.models()[0]["max_model_len"] == 64
    with pytest.raises(Refusal, match="400"):
        api.complete(weights, Request(PROMPT * 13), SAMPLING, VOCABULARY)


def test_full_weights_replace_the_served_ones_and_their_cached_prompts(folder, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with serving(folder, tmp_path / "log", "lora.enabled=false") as api:
        for name in ("first", "second"):
            with torch.no_grad():
                for weight in model.parameters():
                    weight.mul_(1.5)
            model.save_pretrained(tmp_path / name)
            weights = Weights(tmp_path / name, is_adapter=False)
            api.load(weights, 60)
            assert_sampled_from(model, api.complete(weights, Request(PROMPT, 1), SAMPLING, VOCABULARY))
