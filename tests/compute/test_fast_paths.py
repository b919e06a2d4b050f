"""Each speed-up against the model's own plain forward pass, one example at a time."""

import copy
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import PhimoeConfig, RwkvConfig, RwkvForCausalLM

from ftlaunch.compute import block_attention, compiling, dropout, fused_head, fused_norms, packed_attention, packing
from ftlaunch.compute.fused_feed_forward import fuse_feed_forward
from ftlaunch.compute.fused_lora import fuse_lora
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.fused_rotary import fuse_rotary
from ftlaunch.compute.packing import Packing
from ftlaunch.compute.passes import Pass, enable_checkpointing, inside
from ftlaunch.compute.sampling import Sampling, sample
from ftlaunch.compute.scoring import Scorer, host_batch, padded_batch
from ftlaunch.compute.whole_model import use_blocks, use_compiling
from ftlaunch.config.compose import load_config
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import rows_of_step, split_by_budget
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.findings import Refusal
from ftlaunch.model.describe import describe_model
from ftlaunch.model.internals import transformers_model
from ftlaunch.model.loading import add_adapter, load_weights
from ftlaunch.model.partial import freeze
from ftlaunch.model.vocabulary import Vocabulary

CPU = torch.device("cpu")
DECODERS = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "phi3", "gpt2", "mixtral", "lfm2", "gemma3"]
ROWS = [
    [5, 6, 7, 8, 9, 10, 11, 12, 13, 14],
    [5, 6, 7, 20, 21],
    [30, 31, 32],
    [5, 6, 7, 20, 21],
    [5, 6, 7, 8, 40, 41, 42],
]
LABELS = [[-100, -100, *row[2:]] for row in ROWS]


def adapted(folder, dtype=torch.float32, settings=()):
    config = load_config(list(settings)) if settings else Config()
    shape = describe_model(config, str(folder))
    torch.manual_seed(0)
    attention = "sdpa" if shape.supports_sdpa else "eager"
    model = load_weights(str(folder), config, dtype, config.model.quantization, attn_implementation=attention)
    model = (add_adapter(model, config, []) if config.lora.enabled else freeze(model, config)).eval()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
        elif "norm" in name:
            weight.data += 0.2 * torch.randn_like(weight)
    return model, shape


def gradients(model, loss):
    return torch.autograd.grad(loss, [weight for weight in model.parameters() if weight.requires_grad])


def plain_loss(model):
    return sum(
        model(input_ids=torch.tensor([row]), labels=torch.tensor([labels])).loss * (len(row) - 2)
        for row, labels in zip(ROWS, LABELS, strict=True)
    )


def speed_up(model, shape):
    scorer = Scorer(transformers_model(model))
    assert set(fuse_lora(scorer)) == ({True} if scorer.model is not model and shape.model_type != "gpt2" else set())
    is_gated = shape.model_type.startswith(("llama", "qwen", "mistral", "gemma"))
    assert set(fuse_feed_forward(scorer)) == ({True} if is_gated else set())
    assert set(fuse_norms(scorer)) == (set() if shape.model_type in ("gpt2", "t5") else {True})
    assert bool(fuse_rotary(scorer)) == (shape.model_type not in ("gpt2", "t5"))
    scorer.try_fused_head()
    if shape.packable and shape.supports_sdpa:
        assert use_blocks(scorer) == [True] and scorer.try_packing() and scorer.try_trimming() is not False
    return scorer


def fast_loss(model, rows=ROWS, labels=LABELS):
    return -model(**host_batch(rows, labels), fused_lm_head=True).log_probs.sum()


def assert_same(model, loss, expected, expected_gradients):
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradients(model, loss), expected_gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("how", ["blocks", "checkpointing", "side by side", "all weights"])
@pytest.mark.parametrize(
    ("architecture", "options"), [*((name, {}) for name in DECODERS), ("mistral", {"sliding_window": 3}), ("t5", {})]
)
def test_losses_and_gradients_equal_the_plain_path(tiny, monkeypatch, architecture, options, how):
    monkeypatch.setitem(fused_head.FUSED_HEAD_ELEMENTS, "cpu", 2000)  # several chunks
    monkeypatch.setattr(packing, "BLOCK_QUERIES", 4)
    monkeypatch.setattr(block_attention, "MOST_KEPT_KEYS", 6)
    model, shape = adapted(tiny(architecture, **options), settings=["recipe=sft_full"] * (how == "all weights"))
    labels = [row[2:] for row in ROWS] if shape.encoder_decoder else LABELS
    expected = sum(
        model(input_ids=torch.tensor([row]), labels=torch.tensor([own])).loss * (len(row) - 2)
        for row, own in zip(ROWS, labels, strict=True)
    )
    expected_gradients = gradients(model, expected)
    scorer = speed_up(model, shape)
    assert scorer.packed == (architecture not in ("gemma2", "lfm2", "t5"))
    assert scorer.fused_head == (architecture != "gemma2")
    if how == "checkpointing":
        enable_checkpointing(model.train())
    elif how == "side by side":
        scorer.attention = how
    assert_same(model, fast_loss(model, labels=labels), expected, expected_gradients)


@pytest.mark.parametrize("kept_rows", [0, 1000])
def test_a_trained_head_with_any_loss_equals_the_plain_one(monkeypatch, kept_rows):
    monkeypatch.setitem(fused_head.FUSED_HEAD_ELEMENTS, "cpu", 100)
    monkeypatch.setattr(fused_head, "kept_head_rows", lambda _: kept_rows)
    torch.manual_seed(0)
    head, hidden, targets = torch.nn.Linear(8, 37), torch.randn(9, 8, requires_grad=True), torch.arange(0, 45, 5) % 37
    found = fused_head.head_log_probs(hidden, head.weight, head.bias, targets, 0.7)
    wanted = (head(hidden) / 0.7).log_softmax(1)[range(9), targets]
    results = [torch.autograd.grad(each.square().sum(), (hidden, *head.parameters())) for each in (found, wanted)]
    torch.testing.assert_close((found, results[0]), (wanted, results[1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_quantized_layers_equal_the_plain_path(tiny, bits):
    model, shape = adapted(tiny("qwen2"), settings=[f"model.quantization={bits}"])
    expected = plain_loss(model.train())  # In training on a CPU, bitsandbytes does not round a layer's input.
    expected_gradients = gradients(model, expected)
    speed_up(model.eval(), shape)
    assert_same(model, fast_loss(model), expected, expected_gradients)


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


def test_compiled_kernels_equal_the_plain_path(tiny, monkeypatch):
    """One function really goes through Inductor: each takes it several seconds."""
    monkeypatch.setattr(compiling, "_ALL", [fused_norms._normalized])
    monkeypatch.setattr(fused_norms._normalized, "run", fused_norms._normalized.eager)
    model, shape = adapted(tiny())
    expected = plain_loss(model)
    expected_gradients = gradients(model, expected)
    assert use_compiling(speed_up(model, shape)) == [True]
    with torch.profiler.profile() as profile:
        loss = fast_loss(model)
    assert "aten::linalg_vector_norm" not in {event.name for event in profile.events()}
    assert_same(model, loss, expected, expected_gradients)


@pytest.mark.parametrize("compiled", [lambda x: x + 1, lambda _: 1 / 0], ids=["wrong", "failing"])
def test_a_compiler_that_is_wrong_or_fails_is_not_used(monkeypatch, compiled):
    monkeypatch.setattr(compiling, "_ALL", [])
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    double = compiling.Compilable(lambda x: 2 * x)
    assert compiling.compile_kernels(lambda: double(torch.arange(4.0))) == [False]
    assert double(torch.tensor(3.0)) == 6


def test_attention_with_a_wrong_gradient_is_not_used(tiny, monkeypatch):
    def wrong(query, *others):
        return block_attention.block_attention(2 * query - query.detach(), *others)

    monkeypatch.setattr(packed_attention, "block_attention", wrong)
    scorer = Scorer(adapted(tiny())[0].get_base_model())
    assert (use_blocks(scorer), scorer.attention) == ([False], "side by side")


def test_bf16_keeps_fp32_gradients_close_to_the_plain_path(tiny):
    model, shape = adapted(tiny(), torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        expected = plain_loss(model)
        speed_up(model, shape)
        loss = -model(**padded_batch(ROWS, LABELS, CPU), fused_lm_head=True).log_probs.sum()
    found, wanted = (torch.cat([each.flatten() for each in gradients(model, value)]) for value in (loss, expected))
    assert found.dtype == torch.float32
    assert (found - wanted).norm() < 0.03 * wanted.norm()


def test_in_bf16_a_small_adapter_is_not_rounded_away(tiny):
    model, _ = adapted(tiny(), torch.bfloat16)
    fuse_lora(Scorer(model.get_base_model()))
    layer, x = model.get_base_model().model.layers[0].mlp.up_proj, torch.randn(4096, 64).bfloat16()
    layer.lora_B["default"].weight.data *= 2e-4
    exact = layer.scaling["default"] * layer.lora_B["default"](layer.lora_A["default"](x.float()))
    effect = layer(x).float() - x.float() @ layer.base_layer.weight.float().T
    assert ((effect * exact).sum() / exact.square().sum()).item() == pytest.approx(1, abs=0.1)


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


def test_temperature_and_left_padding(tiny):
    model, shape = adapted(tiny())
    expected = (model(input_ids=torch.tensor([[5, 6, 7]])).logits[0, 1] / 0.7).log_softmax(0)[7]
    expected_gradients = gradients(model, expected)
    speed_up(model, shape).temperature = 0.7
    batch = {
        "input_ids": [[0, 5, 6, 7, 0]],
        "attention_mask": [[0, 1, 1, 1, 0]],
        "labels": [[-100, -100, -100, 7, -100]],
    }
    found = model(**{name: torch.tensor(value) for name, value in batch.items()}, fused_lm_head=True).log_probs[0, 2]
    torch.testing.assert_close((found, gradients(model, found)), (expected, expected_gradients), rtol=1e-3, atol=1e-5)


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1, max_size=6))
def test_packing_holds_each_distinct_beginning_once(rows):
    packed = Packing([np.array(row) for row in rows], CPU)
    assert len(packed.tokens) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
    for row, places in zip(rows, packed.places, strict=True):
        assert (packed.tokens[places].tolist(), packed.positions[places].tolist()) == (row, list(range(len(row))))
    gather, scatter = packed.side_by_side
    assert gather.flatten()[scatter].tolist() == list(range(len(packed.tokens)))
    spans = packed.spans
    keys = list(range(len(packed.tokens))) if spans.keys is None else spans.keys.tolist()
    assert spans.query_edges[-1] == len(packed.tokens)
    for queries, seen in zip(pairwise(spans.query_edges), pairwise(spans.key_edges), strict=True):
        assert keys[slice(*seen)] in [places.tolist() for places in packed.places]
        assert keys[slice(*seen)][queries[0] - queries[1] :] == list(range(*queries))


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=200), min_size=1, max_size=6), st.integers(0, 9))
def test_a_packed_token_sees_its_own_past_and_nothing_else(rows, window):
    packed = Packing([np.array(row) for row in rows], CPU)
    seen = [block.keys[mask == 0].tolist() for block in packed.blocks(window) for mask in block.mask[:, 0]]
    assert len(seen) == len(packed.tokens)
    for row, places in zip(rows, map(list, packed.places), strict=True):
        for end in range(len(row)):
            assert seen[places[end]] == places[: end + 1][-window:]


def test_a_norm_that_computes_something_else_is_left_alone():
    class CentredRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return super().forward(x - x.mean(-1, keepdim=True))

    class DetachedRMSNorm(torch.nn.RMSNorm):
        def forward(self, x):
            return x * (x.detach().square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight

    norms = torch.nn.ModuleList(kind(8, 1e-6) for kind in (CentredRMSNorm, DetachedRMSNorm, torch.nn.RMSNorm))
    assert fuse_norms(SimpleNamespace(model=norms)) == [False, False, True]


def test_a_lora_layer_that_computes_something_else_is_left_alone(tiny):
    model = add_adapter(load_weights(str(tiny()), Config(), torch.float32), Config(), [])
    first, second = (layer.mlp for layer in model.get_base_model().model.layers)
    first.down_proj.lora_B["default"].register_forward_hook(lambda _, __, output: 2 * output)  # while B is still zero
    second.up_proj.base_layer.register_full_backward_hook(lambda _, to_input, __: (2 * to_input[0],))
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    scorer = Scorer(model.get_base_model())
    assert (sum(fuse_lora(scorer)), sum(fuse_feed_forward(scorer))) == (14 - 2, 1)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, random_state), rtol=0, atol=0)


def test_a_feed_forward_block_that_computes_something_else_is_left_alone(tiny):
    model, _ = adapted(tiny())
    fuse_lora(scorer := Scorer(model.get_base_model()))
    block = model.get_base_model().model.layers[0].mlp
    block.forward = lambda x: block.down_proj(block.act_fn(block.gate_proj(x).clamp(max=7)) * block.up_proj(x))
    assert fuse_feed_forward(scorer) == [False, True]


def test_the_last_layer_runs_on_label_tokens_alone(tiny):
    model, shape = adapted(tiny())
    speed_up(model, shape)
    widths = []
    for layer in model.get_base_model().model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    model(**padded_batch([[5, 6, 7, 8, 9]], [[-100, -100, -100, 8, 9]], CPU), fused_lm_head=True)
    assert widths == [4, 2]


def test_switching_between_training_and_evaluation_keeps_the_fused_layers(tiny):
    model, shape = adapted(tiny())
    speed_up(model, shape)
    norm = model.train().eval().train().get_base_model().model.norm
    assert "_RmsNorm" in norm(torch.ones(1, 64, requires_grad=True)).grad_fn.name()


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
    run_collectively = sample(model, ROWS, range(5), random, vocabulary, CPU)
    assert run_collectively == [
        sample(model, [row], [seed], random, vocabulary, CPU)[0] for seed, row in enumerate(ROWS)
    ]
    assert run_collectively[1] != run_collectively[3]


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


@given(st.lists(st.integers(1, 99), max_size=20), st.integers(1, 5), st.integers(1, 200), st.booleans())
def test_micro_batches_hold_every_example_once_within_their_limits(lengths, most, budget, packed):
    parts = split_by_budget(lengths, most, budget, packed)
    assert sorted(position for part in parts for position in part) == list(range(len(lengths)))
    assert all(
        len(part) == 1 or (len(part) <= most and sum(lengths[each] for each in part) <= budget) for part in parts
    )


@given(st.integers(1, 30), st.integers(1, 9))
def test_each_epoch_has_every_row_once(examples, batch):
    config, steps = load_config([f"train.batch_size={batch}"]), -(-examples // batch)
    for epoch in (0, 1):
        rows = [row for step in range(steps) for row in rows_of_step(config, examples, epoch * steps + step + 1)]
        assert sorted(rows) == list(range(examples))


def test_a_packed_row_gets_no_mask_for_its_sliding_window(tiny):
    model, shape = adapted(tiny("mistral", sliding_window=3))
    speed_up(model, shape)
    masks, attention = [], model.get_base_model().model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, __, named: masks.append(named["attention_mask"]), with_kwargs=True)
    model(**padded_batch(ROWS, LABELS, CPU), fused_lm_head=True)
    model(input_ids=torch.tensor(ROWS[:1]))
    assert [mask is None for mask in masks] == [True, False]


def test_sampling_refuses_a_model_that_ignores_its_cache():
    model = RwkvForCausalLM(RwkvConfig(vocab_size=32, hidden_size=16, num_hidden_layers=2)).eval()
    vocabulary = Vocabulary(model_rows=32, rows=32, pad_id=0, end_ids=[1])
    with pytest.raises(Refusal, match="ignores transformers' cache"):
        sample(model, [[5, 6]], [0], Sampling(max_new_tokens=3), vocabulary, torch.device("cpu"))
