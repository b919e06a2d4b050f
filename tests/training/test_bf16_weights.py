"""Full training in bf16, as a whole run."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from ftlaunch.compute.scoring import padded_batch
from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Examples
from ftlaunch.planning import planner
from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_weights, losses, train, weights
from tests.in_process import MACHINE, train_here


def test_a_run_that_began_in_bf16_goes_on_so_to_the_bit_where_fp32_would_fit(job, tmp_path, monkeypatch):
    words = [*job, "recipe=sft_full", "train.precision=bf16", "train.lr=1e-4", "data.eval_size=0"]
    words += ["train.schedule=constant", "train.warmup=0"]
    train_here(tmp_path / "calm", *words, "train.max_steps=2", "train.weights=bf16")
    with monkeypatch.context() as on_small_machine:
        on_small_machine.setattr(planner, "fits", lambda plan: plan.weights == "bf16")
        train_here(tmp_path / "run", *words, "train.max_steps=1", machine=replace(MACHINE, host_memory_gib=8))
    run = train_here(tmp_path / "run", *words, "train.max_steps=2")
    assert RunFolder(run).plan().weights == "bf16" and len(losses(run)) == 2
    assert {weight.dtype for weight in weights(run).values()} == {torch.bfloat16}
    assert_same_weights(run, tmp_path / "calm")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp32_weights_that_compute_in_bf16_learn_as_under_torchs_own_autocast(job, tiny, tmp_path, device):
    """A 16-bit copy of any weight that outlived an update would leave the losses behind."""
    words = [*job, "recipe=sft_full", "train.precision=bf16", "train.weights=fp32", "train.max_steps=6"]
    words += ["train.schedule=constant", "train.warmup=0", "hardware.processes=1"]
    run = RunFolder(train(tmp_path / "run", *words, f"hardware.device={'cpu' if device == 'cpu' else 'auto'}"))

    model = AutoModelForCausalLM.from_pretrained(tiny()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=run.config().train.lr, weight_decay=0)
    examples = Examples(run.data, "train")
    plain = []
    for step in range(1, 7):
        rows = [examples[row] for row in rows_of_step(run.config(), len(examples), step)]
        batch = padded_batch([row.input_ids for row in rows], [row.labels for row in rows], device)
        with torch.autocast(device, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        plain.append(loss.item())
    assert plain[-1] < plain[0] - 0.5
    assert losses(run.path) == pytest.approx(plain, abs=0.02)  # Stale projections would be off by 0.18.
