"""What a packed token sees, and the checks that rule packing out."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import PhimoeConfig

from ftlaunch.compute import block_attention, packed_attention
from ftlaunch.compute.attention_calls import attention_calls
from ftlaunch.compute.packing import Packing
from ftlaunch.compute.scoring import Scorer, padded_batch
from ftlaunch.compute.whole_model import use_blocks
from ftlaunch.config.schema import Config
from ftlaunch.model.describe import describe_model
from tests.compute.helpers import CPU, LABELS, ROWS, adapted, speed_up


def test_attention_with_a_wrong_gradient_is_not_used(tiny, monkeypatch):
    def wrong(query, *others):
        return block_attention.block_attention(2 * query - query.detach(), *others)

    monkeypatch.setattr(packed_attention, "block_attention", wrong)
    scorer = Scorer(adapted(tiny())[0].get_base_model())
    assert (use_blocks(scorer), scorer.attention) == ([False], "side by side")


def test_the_check_itself_catches_a_hybrid_whose_examples_would_meet(tiny):
    scorer = Scorer(adapted(tiny("lfm2"))[0].get_base_model())
    assert not scorer.try_packing(CPU)


@pytest.mark.parametrize(("moved", "packs"), [(slice(-1, None), True), (slice(-4, None), False)])
def test_in_bf16_one_token_that_rounding_throws_off_does_not_rule_packing_out(tiny, moved, packs):
    scorer = Scorer(adapted(tiny(), torch.bfloat16)[0].get_base_model())

    def disturb(_head, _inputs, logits):
        logits[0, moved, 0] += 10 * scorer.packed

    scorer.model.get_output_embeddings().register_forward_hook(disturb)
    assert scorer.try_packing(CPU) == packs


def test_a_window_that_only_the_mask_applies_rules_packing_out(tmp_path):
    PhimoeConfig(sliding_window=4, num_hidden_layers=1).save_pretrained(tmp_path)
    assert not describe_model(Config(), str(tmp_path)).packable


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_packing_holds_each_distinct_beginning_once(rows):
    packed = Packing([np.array(row) for row in rows], CPU)
    assert len(packed.tokens) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, places in zip(rows, packed.places, strict=True):
        assert (packed.tokens[places].tolist(), packed.positions[places].tolist()) == (row, list(range(len(row))))
    gather, scatter = packed.side_by_side
    assert gather.flatten()[scatter].tolist() == list(range(len(packed.tokens)))
    (spans,) = packed.spans(4)
    keys = list(range(len(packed.tokens))) if packed.key_places is None else packed.key_places.tolist()
    assert spans.query_edges[-1] == len(packed.tokens)
    for queries, seen in zip(pairwise(spans.query_edges), pairwise(spans.key_edges), strict=True):
        assert keys[slice(*seen)] in [places.tolist() for places in packed.places]
        assert keys[slice(*seen)][queries[0] - queries[1] :] == list(range(*queries))


def test_a_gpu_gathers_no_keys_for_one_shared_token_and_no_place_often():
    rows = [np.array([1, *range(start, start + length)]) for start, length in enumerate([400] + [30] * 12, start=2)]
    assert Packing(rows, CPU, "varlen").key_places is None
    assert len(Packing(rows, CPU, "blocks").tokens) == sum(map(len, rows)) - 12
    gather, _ = Packing(rows, CPU).side_by_side
    assert gather.flatten().bincount().max() <= 1 + math.ceil(gather.numel() / sum(map(len, rows)))


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([100] * 10 + [8000] + [100] * 20, [[100] * 10, [8000], [100] * 20]),
        ([4000] * 4, [[4000] * 4]),
        ([600] + [20] * 30, [[600] + [20] * 30]),
        ([40000, 50], [[16384], [16384], [7232], [50]]),
    ],
)
def test_a_long_example_among_short_ones_gets_its_own_call_of_attention(lengths, expected):
    assert [call.queries for call in attention_calls(lengths, lengths, 132 / 32)] == expected


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=200), min_size=1, max_size=6), st.integers(0, 9))
def test_a_packed_token_sees_its_own_past_and_nothing_else(rows, window):
    packed = Packing([np.array(row) for row in rows], CPU)
    seen = [block.keys[mask == 0].tolist() for block in packed.blocks(window) for mask in block.mask[:, 0]]
    assert len(seen) == len(packed.tokens)
    for row, places in zip(rows, map(list, packed.places), strict=True):
        for end in range(len(row)):
            assert seen[places[end]] == places[: end + 1][-window:]


def test_a_packed_row_gets_no_mask_for_its_sliding_window(tiny):
    model, shape = adapted(tiny("mistral", sliding_window=3))
    speed_up(model, shape)
    masks, attention = [], model.get_base_model().model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True)
    model(**padded_batch(ROWS, LABELS, CPU), fused_lm_head=True)
    model(input_ids=torch.tensor(ROWS[:1]))
    assert [mask is None for mask in masks] == [True, False]
