"""Tiny models with and without the speed-ups, and rows to compare them on."""

import torch

from ftlaunch.compute.fused_experts import fuse_experts
from ftlaunch.compute.fused_feed_forward import fuse_feed_forward
from ftlaunch.compute.fused_lora import fuse_lora
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.fused_rotary import fuse_rotary
from ftlaunch.compute.scoring import Scorer, host_batch
from ftlaunch.compute.shared_inputs import share_inputs
from ftlaunch.compute.whole_model import use_blocks
from ftlaunch.config.compose import load_config
from ftlaunch.config.schema import Config
from ftlaunch.model.describe import describe_model
from ftlaunch.model.internals import transformers_model
from ftlaunch.model.loading import add_adapter, load_weights
from ftlaunch.model.partial import freeze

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
    if "attention_inputs" in shape.sites:
        assert set(share_inputs(scorer)) == {True}
    assert set(fuse_experts(scorer)) == ({True} if shape.model_type == "mixtral" else set())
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
