"""Dropout whose masks follow from the seed and the tokens alone."""

import numpy as np
import pytest
import torch

from ftlaunch.compute import dropout
from ftlaunch.compute.checkpointing import enable_checkpointing
from ftlaunch.compute.passes import Pass, inside
from ftlaunch.compute.scoring import Scorer
from tests.compute.helpers import (
    LABELS,
    ROWS,
    adapted,
    assert_same,
    fast_loss,
    gradients,
    plain_loss,
    speed_up,
)


@pytest.mark.parametrize("settings", [[], ["model.quantization=4bit"]])
def test_dropout_depends_on_neither_the_kernels_nor_the_micro_batch(tiny, settings):
    model, shape = adapted(tiny(), settings=["lora.dropout=0.3", *settings])
    without = plain_loss(model)
    assert dropout.seed_dropout(model)
    plain = Scorer(model.get_base_model(), dropout_seed=7)
    expected = sum(fast_loss(model.train(), [row], [labels]) for row, labels in zip(ROWS, LABELS, strict=True))
    expected_gradients = gradients(model, expected)
    assert abs(expected - without) > 1e-3
    plain.model.forward = plain._forward
    scorer = speed_up(model.eval(), shape)
    scorer.dropout_seed = 7
    assert_same(model, fast_loss(model.train()), expected, expected_gradients)
    enable_checkpointing(model)
    scorer.tile_tokens = 4
    assert_same(model, fast_loss(model), expected, expected_gradients)
    scorer.dropout_seed = 8
    assert abs(fast_loss(model) - expected) > 1e-3


def test_masks_drop_their_share_and_are_unrelated_between_tokens_layers_and_steps():
    def masks(name, seed):
        offsets = {2000: torch.from_numpy(dropout.mask_offsets(np.full(2000, 5), seed))}
        with inside(Pass(mask_offsets=offsets)):
            return dropout.SeededDropout(0.1, name)(torch.ones(2000, 256))

    mask = masks("q_proj", 0)
    assert mask.mean().item() == pytest.approx(1, abs=0.005)
    assert ((mask == 0).float().mean(0) - 0.1).abs().max() < 0.03
    for other in (mask.roll(1, 0), mask.roll(1, 1), masks("k_proj", 0), masks("q_proj", 1)):
        assert torch.corrcoef(torch.stack([mask.flatten(), other.flatten()]))[0, 1].abs() < 0.015


def test_the_masks_of_stored_runs_stay_what_they_are():
    offsets = dropout.mask_offsets(np.array([5, 6, 7]), 1)
    with inside(Pass(mask_offsets={3: torch.from_numpy(offsets)})):
        mask = dropout.SeededDropout(0.5, "model.layers.0.mlp.up_proj")(torch.ones(3, 8))
    assert (offsets.tolist(), np.packbits(mask.bool()).tolist()) == ([19982, 48896, 4499], [33, 98, 245])
