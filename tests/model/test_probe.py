"""What a short pass tells of a model. `make test-architectures` does this for every type."""

import pytest
import torch
from peft import PeftModel

from ftlaunch.config.schema import Config, LoraSettings
from ftlaunch.findings import Refusal
from ftlaunch.model.describe import describe_model, empty_model, read_model_config
from ftlaunch.model.internals import adapting
from ftlaunch.model.layers import lora_targets, named_layers, short_names
from ftlaunch.model.loading import add_adapter, load_weights
from ftlaunch.model.probe import attends_both_ways, probe_model
from tests.architectures.shrinking import save_tiny_model

CPU = torch.device("cpu")


@pytest.fixture
def shrunk(tmp_path):
    def load(model_type, family="causal"):
        save_tiny_model(tmp_path / "model", family, model_type)
        return load_weights(str(tmp_path / "model"), Config(), torch.float32)

    return load


def loaded(folder, dtype=torch.float32, **options):
    return load_weights(str(folder), Config(), dtype, **options)


def left_out(model, adaptable):
    return short_names(named_layers(model, LoraSettings()).keys() - lora_targets(model, LoraSettings(), adaptable))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("architecture", "options", "sees_future"),
    [
        ("llama", {}, False),
        ("mixtral", {}, False),
        ("t5", {"dropout_rate": 0.1}, False),
        ("roberta", {"is_decoder": True}, False),
        ("roberta", {}, True),
    ],
)
def test_only_a_model_that_sees_the_future_is_found_to(tiny, architecture, options, sees_future, dtype):
    assert probe_model(loaded(tiny(architecture, **options), dtype), CPU).sees_future == sees_future


def test_one_layer_that_looks_one_token_ahead_is_found(tiny):
    model = loaded(tiny(), torch.bfloat16)
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: output + 0.1 * output.roll(-1, 1))
    assert probe_model(model, CPU).sees_future


def test_a_model_that_knows_how_many_tokens_follow_is_found(tiny):
    model = loaded(tiny())
    model.model.norm.register_forward_hook(lambda _, __, output: output + 0.01 * output.shape[1])
    assert probe_model(model, CPU).sees_future


def test_unmasked_attention_shows_without_weights(tiny):
    folders = [tiny("roberta"), tiny("roberta", is_decoder=True), tiny(), tiny("t5"), tiny("mistral", sliding_window=3)]
    assert [attends_both_ways(empty_model(read_model_config(str(each), False), False)) for each in folders] == [
        True,
        False,
        False,
        False,
        False,
    ]


def test_a_probe_leaves_no_trace(tiny):
    model = loaded(tiny("gpt2", resid_pdrop=0.5))
    model.register_buffer("passes", torch.zeros(()))
    model.register_forward_hook(lambda module, *_: module.passes.add_(1) and None)
    before, random_state = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    probe = probe_model(model, CPU)
    assert not (probe.unreached or probe.skips_layers or model.training)
    assert all(weight.grad is None for weight in model.parameters())
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, random_state), rtol=0, atol=0)


def test_a_layer_that_training_bypasses_or_detaches_gets_no_adapter(tiny):
    model = loaded(tiny())
    mlp = model.model.layers[0].mlp
    own = mlp.forward
    mlp.forward = lambda x: (
        (mlp.up_proj(x) * mlp.gate_proj(x).detach()) @ mlp.down_proj.weight.T if mlp.training else own(x)
    )
    probe = probe_model(model, CPU)
    assert left_out(model, probe.adaptable) == ["down_proj", "gate_proj"]
    assert probe.unreached == {"model.layers.0.mlp.gate_proj.weight"}
    with pytest.raises(Refusal, match="no effect on any of these layers: down_proj"):
        lora_targets(model, LoraSettings(target_modules="layers.0.mlp.down_proj"), probe.adaptable)


def test_experts_that_got_no_token_and_layers_that_may_drop_keep_their_adapters(shrunk):
    model = shrunk("nllb-moe", "seq2seq")
    model.model.decoder.layerdrop = 1.0
    probe = probe_model(model, CPU)
    assert probe.skips_layers and model.model.decoder.layerdrop == 1.0
    assert left_out(model, probe.adaptable) == []


def test_a_quantized_model_is_probed_too_and_refused_if_it_rounds_its_activations(tiny):
    model = loaded(tiny(), torch.bfloat16, quantization="4bit", device_map={"": "cpu"})
    probe = probe_model(model, CPU)
    assert not probe.sees_future and len(probe.adaptable) == 14
    model.model.layers[1].mlp.down_proj.register_forward_pre_hook(lambda layer, x: x[0].to(layer.weight.dtype))
    with pytest.raises(Refusal, match=r"rounds the inputs of model\.layers\.1") as refusal:
        probe_model(model, CPU)
    assert "model.quantization=none" in refusal.value.findings[0].fix


def test_a_model_that_cannot_run_on_text_is_refused_but_a_lack_of_memory_is_not(tiny):
    def failing(problem):
        def forward(*_, **__):
            raise problem

        model = loaded(tiny())
        model.model.forward = forward
        return model

    with pytest.raises(Refusal, match="plain text: ValueError: input_features are needed"):
        probe_model(failing(ValueError("input_features are needed")), CPU)
    with pytest.raises(torch.OutOfMemoryError):
        probe_model(failing(torch.OutOfMemoryError("CUDA out of memory.")), CPU)


@pytest.mark.parametrize(
    ("model_type", "without"),
    [("mamba2", ["out_proj"]), ("laguna", ["down_proj", "gate_proj", "up_proj"]), ("afmoe", [])],
)
def test_peft_loads_exactly_the_adapter_that_was_saved(shrunk, tmp_path, model_type, without):
    """`without` changes when an upgrade moves or mends what `peft_can_adapt` asks."""
    model = shrunk(model_type)
    assert left_out(model, None) == without
    adapted = add_adapter(model, Config(), [])
    for weight in adapted.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight)
    adapted.save_pretrained(tmp_path / "adapter")
    with adapting(base := loaded(tmp_path / "model")):
        again = PeftModel.from_pretrained(base, str(tmp_path / "adapter"))
    torch.testing.assert_close(again.state_dict(), adapted.state_dict(), rtol=0, atol=0)


def test_a_model_whose_layers_differ_in_size_is_described_by_the_largest(shrunk, tmp_path):
    sizes = {layer.head_dim for layer in shrunk("gemma4_text").config.per_layer_config}
    assert len(sizes) > 1 and describe_model(Config(), str(tmp_path / "model")).head_dim == max(sizes)
