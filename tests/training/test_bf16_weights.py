"""Full training with bf16 weights, as a whole run."""

from dataclasses import replace

import torch

from ftlaunch.planning import planner
from ftlaunch.run.folder import RunFolder
from tests.driving import assert_same_weights, losses, weights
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
