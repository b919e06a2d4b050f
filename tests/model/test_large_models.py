"""What large models need: 4-bit experts, their adapters and balance, and frozen weights in shards."""

import math

import pytest
import torch
from peft import PeftModel
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from ftlaunch.compute.scoring import padded_batch
from ftlaunch.config.schema import Config, LoraSettings
from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Examples
from ftlaunch.model.loading import add_adapter, load_weights
from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_to_rounding, events, ftlaunch, losses, train, weights
from tests.in_process import train_here

FSDP = ["strategy=fsdp", "hardware.processes=2"]


def test_each_expert_is_quantized_before_the_next_weight_loads(tiny):
    unpacked = []

    def count_unpacked(model, _name):
        unpacked.append(sum(each.ndim == 3 and not each.is_meta for each in model.parameters()))

    model = load_weights(str(tiny("mixtral")), Config(), torch.float32, "4bit", on_weight=count_unpacked)
    assert set(unpacked) == {0}
    experts, plain = (
        each.model.layers[1].mlp.experts for each in (model, load_weights(str(tiny("mixtral")), Config(), "auto"))
    )
    assert sum(each.nbytes for each in experts.parameters()) * 8 == sum(each.nbytes for each in plain.parameters())
    assert 0 < (experts.down_proj - plain.down_proj).norm() < 0.1 * plain.down_proj.norm()


@pytest.mark.parametrize(("quantization", "adapted"), [("4bit", False), ("4bit", True), ("none", True)])
def test_a_pass_keeps_no_copy_of_the_experts(tiny, quantization, adapted):
    config = Config(lora=LoraSettings(experts=adapted))
    model = add_adapter(load_weights(str(tiny("mixtral")), config, torch.float32, quantization), config, [])
    copies, experts = [], model.base_model.model.model.layers[1].mlp.experts
    inner = experts.get_base_layer() if adapted else experts
    inner.act_fn.register_forward_hook(lambda *_: copies.append(StorageWeakRef(inner.gate_up_proj.untyped_storage())))
    loss = model(input_ids=(ids := torch.tensor([[5, 6, 7]])), labels=ids).loss
    assert copies and all(each.expired() for each in copies)
    loss.backward()
    assert all(weight.grad.any() for name, weight in model.named_parameters() if "lora_B" in name)


@pytest.mark.release
def test_adapted_experts_give_what_peft_gives(job, tiny, tmp_path):
    run = train(tmp_path / "run", *job, f"model.name={tiny('mixtral')}", "lora.experts=true", "train.max_steps=4")
    assert (
        sum("experts" in name and "lora_B" in name and bool(value.any()) for name, value in weights(run).items()) == 4
    )
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny("mixtral")), run / "model")
    held_out = Examples(run / "data", "eval")
    batch = padded_batch(*zip(*((held_out[n].input_ids, held_out[n].labels) for n in range(4)), strict=True), "cpu")
    assert events(run, "eval")[-1]["loss"] == pytest.approx(model(**batch).loss.item(), abs=1e-5)
    ftlaunch("export", run, tmp_path / "merged")


@pytest.mark.release
def test_the_load_balancing_loss_is_that_of_the_whole_batch(job, tiny, tmp_path):
    sgd = ["trainer_args.optim=sgd", "trainer_args.max_grad_norm=0", "train.lr=1", "train.max_steps=1"]
    words = [*job, *sgd, f"model.name={tiny('mixtral')}", "recipe=sft_full", "train.router_aux_loss_coef=0.5"]
    run = train(tmp_path / "run", *words, "train.micro_batch_size=1", "hardware.processes=2", "train.batch_size=5")
    examples = Examples(run / "data", "train")
    chosen = [examples[row] for row in rows_of_step(RunFolder(run).config(), len(examples), 1)]
    batch = padded_batch([each.input_ids[:-1] for each in chosen], [each.labels[1:] for each in chosen], "cpu")
    model = AutoModelForCausalLM.from_pretrained(tiny("mixtral"), router_aux_loss_coef=0.5)
    output = model(**batch, shift_labels=batch["labels"], output_router_logits=True)
    output.loss.backward()
    assert losses(run, "aux_loss") == pytest.approx([output.aux_loss.item()], abs=1e-5)
    assert losses(run) == pytest.approx([output.loss.item()], abs=1e-5)
    for name, weight in AutoModelForCausalLM.from_pretrained(run / "model").named_parameters():
        before = model.get_parameter(name)
        torch.testing.assert_close(weight, before - before.grad, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("architecture", "words"),
    [("llama", ["tokenizer.add_tokens=[Think]", "lora.modules_to_save=[norm]"]), ("mixtral", ["lora.experts=true"])],
)
@pytest.mark.release
def test_sharded_qlora_equals_one_process(job, tiny, tmp_path, architecture, words):
    words = [*job, f"model.name={tiny(architecture)}", "recipe=sft_qlora", *words]
    words += ["train.max_steps=5", "train.lr=1e-3", "checkpoint.every_steps=2"]
    plain, sharded = train(tmp_path / "plain", *words), train(tmp_path / "sharded", *words, *FSDP)
    assert_same_to_rounding(sharded, plain)
    assert architecture != "llama" or any("trainable_tokens_delta" in name for name in weights(sharded))

    ftlaunch(*words, *FSDP, "recovery.drill=crash@2,disk_full@4", f"run.dir={tmp_path / 'moved'}", expect=1)
    moved = train(tmp_path / "moved", *words, "strategy=fsdp", "hardware.processes=3")
    assert events(moved, "attempt")[-1]["from_step"] == 2
    assert_same_to_rounding(moved, plain)


def test_dpo_trains_an_adapter_on_quantized_experts(job, tiny, tmp_path):
    words = ["recipe=dpo", f"model.name={tiny('mixtral')}", "model.quantization=4bit", "lora.experts=true"]
    first, last = losses(train_here(tmp_path / "run", *job, *words, "train.max_steps=2"))
    assert first == pytest.approx(math.log(2)) and last != first
