"""An export keeps the tuning. The truth here is plain transformers and peft, in fp32."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ftlaunch.data.store import Examples
from ftlaunch.export import export
from ftlaunch.inference.models import TrainedRun
from ftlaunch.model import merging
from ftlaunch.model.rounding import round_stochastically
from ftlaunch.run.folder import RunFolder
from tests.driving import ftlaunch, train


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_an_update_on_average_and_repeats(dtype):
    base = torch.randn(200_000, generator=torch.Generator().manual_seed(0)).to(dtype)
    update = base.float().abs() * torch.finfo(dtype).eps / 16
    rounded = round_stochastically(base.float() + update, dtype, "a")
    assert torch.equal((base.float() + update).to(dtype), base)
    assert float((rounded.float() - base.float()).sum() / update.sum()) == pytest.approx(1, abs=0.03)
    assert torch.equal(round_stochastically(base.float() + update, dtype, "a"), rounded)
    assert torch.equal(round_stochastically(base.float(), dtype, "a"), base)


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    """Stored in bf16, as published models are. It is wide enough for rounding to average out."""
    folder = shutil.copytree(tiny(hidden_size=256, initializer_range=0.05), tmp_path_factory.mktemp("bf16") / "base")
    AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def gentle(job, base):
    return [*job, f"model.name={base}", "recipe=dpo", "train.precision=bf16", "train.max_steps=6", "data.eval_size=0"]


@pytest.fixture(scope="module")
def adapter_run(gentle, tmp_path_factory):
    return train(tmp_path_factory.mktemp("dpo") / "run", *gentle, "train.lr=2e-5")


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


@torch.no_grad()
def margin(model, run):
    """How much likelier the chosen answers are than the rejected ones."""

    def log_prob(ids, labels):
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        return -float(loss) * sum(label >= 0 for label in labels)

    examples = Examples(run / "data", "train")
    pairs = [examples[number] for number in range(len(examples))]
    return sum(log_prob(p.input_ids, p.labels) - log_prob(p.rejected_ids, p.rejected_labels) for p in pairs)


def share_kept(run, base, tuned, folder):
    before = margin(load(base), run)
    return (margin(load(folder), run) - before) / (margin(tuned, run) - before)


def test_a_bf16_export_keeps_the_gain_of_a_gentle_adapter(adapter_run, base, tmp_path):
    done = ftlaunch("export", adapter_run, tmp_path / "merged")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    tuned = PeftModel.from_pretrained(load(base), adapter_run / "model")
    assert share_kept(adapter_run, base, tuned, tmp_path / "merged") == pytest.approx(1, abs=0.05)
    assert "of the tuning" in done.stdout and "warning" not in done.stderr


@pytest.mark.release
def test_the_check_sees_what_rounding_to_the_nearest_loses(adapter_run, base, tmp_path, monkeypatch):
    monkeypatch.setattr(merging, "round_stochastically", lambda weight, dtype, _name: weight.to(dtype))
    trained = TrainedRun.open(RunFolder(adapter_run), RunFolder(adapter_run).config())
    asked = export.export(trained, tmp_path / "asked", "bf16", None, "")
    tuned = PeftModel.from_pretrained(load(base), adapter_run / "model")
    truth = share_kept(adapter_run, base, tuned, tmp_path / "asked")
    assert truth < 0.6 and asked.verdict.kept == pytest.approx(truth, abs=0.1)
    assert [each.level for each in asked.findings] == ["warning"]

    by_default = export.export(trained, tmp_path / "default", None, None, "")
    assert "is in fp32" in by_default.findings[0].message
    assert share_kept(adapter_run, base, tuned, tmp_path / "default") == pytest.approx(1, abs=0.01)


@pytest.mark.release
def test_a_bf16_export_keeps_the_gain_of_gentle_full_training(gentle, base, tmp_path):
    run = train(tmp_path / "run", *gentle, "lora.enabled=false", "train.lr=2e-6")
    ftlaunch("export", run, tmp_path / "merged")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    assert share_kept(run, base, load(run / "model"), tmp_path / "merged") == pytest.approx(1, abs=0.05)


@pytest.mark.release
def test_a_second_stage_in_bf16_starts_from_the_first_one_s_tuning(adapter_run, gentle, base, tmp_path):
    second = train(tmp_path / "run", *gentle, f"model.name={adapter_run / 'model'}", "train.max_steps=1")
    tuned = PeftModel.from_pretrained(load(base), adapter_run / "model")
    assert share_kept(adapter_run, base, tuned, second / "base") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
@torch.no_grad()
@pytest.mark.release
def test_a_qlora_export_is_the_model_as_it_was_trained(job, tiny, tmp_path, bits):
    run = train(tmp_path / "run", *job, "recipe=sft_qlora", f"model.quantization={bits}", "train.max_steps=3")
    ftlaunch("export", run, tmp_path / "merged")
    tokens = torch.tensor([Examples(run / "data", "train")[0].input_ids])
    as_trained = TrainedRun.open(RunFolder(run), RunFolder(run).config()).load("tuned")(tokens).logits
    # In 8 bits the activations are quantized too, which no weights can stand for.
    tolerance = 1e-4 if bits == "4bit" else 0.1 * float(as_trained.std())
    torch.testing.assert_close(load(tmp_path / "merged")(tokens).logits, as_trained, rtol=0, atol=tolerance)
    if bits == "4bit":
        ftlaunch("export", run, tmp_path / "original", "--original-weights")
        unquantized = PeftModel.from_pretrained(load(tiny()), run / "model")(tokens).logits
        torch.testing.assert_close(load(tmp_path / "original")(tokens).logits, unquantized, rtol=0, atol=1e-4)
        assert (unquantized - as_trained).abs().max() > 0.01
