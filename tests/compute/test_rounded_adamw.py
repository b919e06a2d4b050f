"""AdamW in bf16, against torch's in fp32."""

import copy

import pytest
import torch

from ftlaunch.compute import rounded_adamw
from ftlaunch.compute.rounded_adamw import RoundedAdamW

SETTINGS = {"lr": 2e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}


def trained(make_optimizer, dtype, steps):
    """Returns how far the weights have moved, and the second moment. Each update is a sixth of a step of bf16."""
    dice = torch.Generator().manual_seed(0)
    start = (0.02 + 0.01 * torch.rand(64, 300, generator=dice)).bfloat16().T
    trend = torch.randn(start.shape, generator=dice)
    weight = torch.nn.Parameter(start.to(dtype).clone())
    optimizer = make_optimizer([weight], **SETTINGS)
    for step in range(steps):
        weight.grad = ((trend + 0.3 * torch.randn(start.shape, generator=dice)) / (1 + step // 20)).bfloat16().to(dtype)
        optimizer.step()
    return weight.detach().float() - start.float(), optimizer.state[weight]["exp_avg_sq"].float()


def rounded(weights, seed=0, **settings):
    return RoundedAdamW(weights, seed=seed, **settings)


def test_in_fp32_it_is_torchs_adamw():
    found, wanted = (trained(each, torch.float32, 5) for each in (rounded, torch.optim.AdamW))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-8)


def test_updates_that_rounding_to_the_nearest_would_drop_are_kept_on_average(monkeypatch):
    monkeypatch.setattr(rounded_adamw, "UPDATE_CHUNK", 8000)
    wanted, wanted_square = trained(torch.optim.AdamW, torch.float32, 100)
    found, square = trained(rounded, torch.bfloat16, 100)
    nearest, _ = trained(torch.optim.AdamW, torch.bfloat16, 100)
    kept, kept_by_nearest = (((each * wanted).sum() / wanted.square().sum()).item() for each in (found, nearest))
    assert kept == pytest.approx(1, abs=0.01) and kept_by_nearest < 0.1
    assert (square / wanted_square).mean().item() == pytest.approx(1, abs=0.003)


def test_the_seed_and_the_step_decide_the_bits():
    def after_a_step(seed, state=None, start=1.0):
        weight = torch.nn.Parameter(torch.ones(1000, dtype=torch.bfloat16) * start)
        optimizer = rounded([weight], seed, **SETTINGS | {"lr": 1e-3})
        if state:
            optimizer.load_state_dict(copy.deepcopy(state))
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        return weight.detach(), optimizer.state_dict()

    first, state = after_a_step(0)
    assert torch.equal(first, after_a_step(0)[0])
    assert not torch.equal(first, after_a_step(1)[0])
    assert 0.15 < (first != after_a_step(0, state)[0]).float().mean() < 0.6  # as for draws that are unrelated
