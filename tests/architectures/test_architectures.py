"""A few types from `make test-architectures`, each of which once failed in a way of its own."""

import pytest

from ftlaunch.config.schema import Config
from ftlaunch.findings import Refusal
from ftlaunch.run.folder import RunFolder
from ftlaunch.worker import loading
from tests.architectures.shrinking import save_tiny_model
from tests.architectures.trial import try_model
from tests.driving import events, failures, train, weights
from tests.in_process import train_here

JAMBA = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "use_mamba_kernels": False}
DDP = ["strategy=ddp", "hardware.processes=2"]


@pytest.mark.parametrize(
    ("family", "model_type"),
    [
        ("causal", "falcon_h1"),
        ("causal", "gemma4_text"),
        ("causal", "inkling2_text"),
        ("causal", "falcon_mamba"),
        ("seq2seq", "blenderbot"),
    ],
)
@pytest.mark.release(but_first=3)
def test_it_trains_as_the_plain_model_does(tmp_path, family, model_type):
    save_tiny_model(tmp_path / "model", family, model_type)
    try_model(tmp_path / "model", tmp_path)


@pytest.mark.release
def test_under_ddp_a_layer_that_is_never_called_gets_no_adapter(job, tiny, tmp_path):
    run = train(tmp_path / "run", *job, f"model.name={tiny('jamba', **JAMBA)}", "train.max_steps=2", *DDP)
    assert failures(run) == []
    assert any("x_proj" in name for name in weights(run)) and not any("dt_proj" in name for name in weights(run))
    assert any(event["message"].endswith("would not work: dt_proj") for event in events(run, "note"))


@pytest.mark.release
def test_a_run_that_began_with_such_an_adapter_keeps_it_and_resumes_under_ddp(job, tiny, tmp_path, monkeypatch):
    words, run = [*job, f"model.name={tiny('jamba', **JAMBA)}"], RunFolder(tmp_path / "run")
    monkeypatch.setattr(loading, "_new_targets", lambda _, model, __: list(loading.named_layers(model, Config().lora)))
    train_here(run.path, *words, "train.max_steps=1")
    train(run.path, *words, "train.max_steps=3", *DDP)
    assert failures(run.path) == [] and events(run.path, "attempt")[-1]["from_step"] == 1
    assert any("dt_proj" in name for name in weights(run.path))


@pytest.mark.parametrize("is_early", [True, False])
def test_a_model_that_sees_the_future_is_refused(job, tiny, tmp_path, is_early):
    """RoBERTa's unmasked SDPA shows before a run exists. Megatron-BERT attends by itself, which takes its weights."""
    run, model = RunFolder(tmp_path / "run"), tiny("roberta" if is_early else "megatron-bert")
    with pytest.raises(Refusal, match="attention is not causal"):
        train_here(run.path, *job, f"model.name={model}")
    assert run.exists() != is_early and events(run.path, "step") == []
