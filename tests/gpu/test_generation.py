"""The generator on a GPU: its CUDA graphs, and what they leave for the host to do."""

from dataclasses import replace

import pytest
import torch

from ftlaunch.generation.generator import Request, Sampling
from ftlaunch.generation.slots import Speedups
from ftlaunch.run.folder import RunFolder
from tests.compute.helpers import adapted
from tests.driving import events, train
from tests.generation.helpers import generator_for
from tests.simulator.machines import Fault

pytestmark = pytest.mark.gpu
SAMPLING = Sampling(max_new_tokens=20, temperature=1.0)
REQUESTS = [Request([5, 6, *range(20, 20 + seed)], seed) for seed in range(6)]


def on_gpu(folder, dtype=torch.float32, end_ids=(1,), **speedups):
    model, shape = adapted(folder, dtype)
    options = {"experts_per_token": shape.experts_per_token, "speedups": Speedups(**speedups)}
    return generator_for(model.cuda(), end_ids, batch_size=4, **options)


@pytest.mark.parametrize("sampling", [SAMPLING, replace(SAMPLING, top_p=0.8, repetition_penalty=1.3, top_log_probs=1)])
def test_graphs_give_the_tokens_of_plain_steps(tiny, sampling):
    notes = []
    end_ids = range(3, 512, 11)
    found = on_gpu(tiny(), end_ids=end_ids, on_fallback=notes.append).generate(REQUESTS, sampling)
    plain = on_gpu(tiny(), end_ids=end_ids, cuda_graphs=False, lean_layers=False).generate(REQUESTS, sampling)
    assert notes == []
    assert [each.tokens for each in found] == [each.tokens for each in plain]
    assert [each.log_probs for each in found] == [pytest.approx(each.log_probs, abs=1e-4) for each in plain]


def test_a_model_that_waits_for_the_device_is_not_captured(tiny):
    notes = []
    generator = on_gpu(tiny(), on_fallback=notes.append)
    generator.model.get_output_embeddings().register_forward_hook(lambda *call: call[2].sum().item() and None)
    assert len(generator.generate(REQUESTS[:1], SAMPLING)[0].tokens) == 20
    assert notes == ["this model's decoding step cannot be a CUDA graph, so it generates more slowly"]


def host_work_for_a_token(generator):
    """Counts on the simulator, as the difference between a longer and a shorter answer."""
    from simulated_graphs import counts

    totals = []
    for tokens in (8, 8, 24):
        counts.clear()
        generator.generate(REQUESTS[:4], replace(SAMPLING, max_new_tokens=tokens))
        totals.append(counts.copy())
    return [(totals[2][name] - totals[1][name]) / 16 for name in ("launches", "waits")]


@pytest.mark.simulator
def test_a_token_costs_the_host_few_launches_whatever_the_depth(tiny):
    shallow, deep = (tiny(num_hidden_layers=layers) for layers in (1, 3))
    launches, waits = host_work_for_a_token(on_gpu(deep, torch.bfloat16))
    assert launches <= 5 and waits <= 0.25
    assert host_work_for_a_token(on_gpu(shallow, torch.bfloat16)) == [launches, waits]
    one, three = (host_work_for_a_token(on_gpu(each, torch.bfloat16, cuda_graphs=False))[0] for each in (shallow, deep))
    print(f"{launches} launches and {waits} waits for a token; without graphs, {(three - one) / 2} for a layer")
    assert (three - one) / 2 <= 25


@pytest.mark.simulator
@pytest.mark.release
def test_a_failed_capture_costs_one_restart(gpu_job, simulated, tmp_path):
    words = ["recipe=grpo", "grpo.rewards=[length]", "grpo.num_generations=2", "grpo.max_completion_length=12"]
    machine = simulated("h100", fault=Fault("launch_failure", "cudaStreamEndCapture"))
    run = train(tmp_path / "run", *gpu_job, *words, "train.max_steps=2", "data.eval_size=0", variables=machine)
    assert len(events(run, "attempt")) == 2 and not RunFolder(run).plan().cuda_graphs
