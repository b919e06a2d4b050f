"""Each speed-up against the model's own plain forward pass, one example at a time."""

import copy
from types import SimpleNamespace

import pytest
import torch

from ftlaunch.compute import block_attention, compiling, fused_head, fused_norms, limits, packing
from ftlaunch.compute.checkpointing import enable_checkpointing
from ftlaunch.compute.fused_feed_forward import fuse_feed_forward
from ftlaunch.compute.fused_lora import fuse_lora
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.scoring import Scorer, padded_batch
from ftlaunch.compute.whole_model import use_compiling
from ftlaunch.config.schema import Config
from ftlaunch.model.loading import add_adapter, load_weights
from tests.compute.helpers import (
    CPU,
    DECODERS,
    LABELS,
    ROWS,
    adapted,
    assert_same,
    fast_loss,
    gradients,
    plain_loss,
    speed_up,
)


@pytest.mark.parametrize("how", ["blocks", "checkpointing", "side by side", "all weights"])
@pytest.mark.parametrize(
    ("architecture", "options"), [*((name, {}) for name in DECODERS), ("mistral", {"sliding_window": 3}), ("t5", {})]
)
def test_losses_and_gradients_equal_the_plain_path(tiny, monkeypatch, architecture, options, how):
    monkeypatch.setitem(limits.FUSED_HEAD_ELEMENTS, "cpu", 2000)  # several chunks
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
        scorer.tile_tokens = 4
    elif how == "side by side":
        scorer.attention = how
        enable_checkpointing(model.train(), keeps_attention=True)
    assert_same(model, fast_loss(model, labels=labels), expected, expected_gradients)


@pytest.mark.parametrize("kept_rows", [0, 1000])
def test_a_trained_head_with_any_loss_equals_the_plain_one(monkeypatch, kept_rows):
    monkeypatch.setitem(limits.FUSED_HEAD_ELEMENTS, "cpu", 100)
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
    scorer = speed_up(model.eval(), shape)
    for scorer.tile_tokens in (0, 4):
        assert_same(model, fast_loss(model), expected, expected_gradients)


@pytest.mark.release
def test_compiled_kernels_equal_the_plain_path(tiny, monkeypatch):
    """One function really goes through Inductor: each takes it several seconds."""
    monkeypatch.setattr(compiling, "_ALL", [fused_norms.normalized])
    monkeypatch.setattr(fused_norms.normalized, "run", fused_norms.normalized.eager)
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
    assert (sum(fuse_lora(scorer)), sum(fuse_feed_forward(scorer))) == (14 - 2, 0)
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
        layer.mlp.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    model(**padded_batch([[5, 6, 7, 8, 9]], [[-100, -100, -100, 8, 9]], CPU), fused_lm_head=True)
    assert widths == [4, 2]


def test_switching_between_training_and_evaluation_keeps_the_fused_layers(tiny):
    model, shape = adapted(tiny())
    speed_up(model, shape)
    norm = model.train().eval().train().get_base_model().model.norm
    assert "_RmsNorm" in norm(torch.ones(1, 64, requires_grad=True)).grad_fn.name()
