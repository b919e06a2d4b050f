"""Context parallelism and hybrid sharding, on real processes over gloo, against one process."""

import json
import os
import shutil
import signal
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM

from ftlaunch.run.folder import RunFolder
from tests.driving import (
    ROOT,
    assert_same_to_rounding,
    assert_same_weights,
    events,
    failures,
    finish,
    ftlaunch,
    losses,
    started,
    train,
    wait_for_step,
    weights,
)
from tests.tiny import tiny_model

OWN = f"trainer={ROOT}/tests/training/own_layouts.py"
FULL = ("recipe=sft_full", "train.lr=1e-4")
DROPOUT = ("lora.dropout=0.1",)
QLORA = ("recipe=sft_qlora",)
DPO = ("recipe=dpo", "train.lr=1e-3")


def layout(strategy, processes, context=1, replicas=1):
    sizes = {"hardware.processes": processes, "parallel.context": context, "parallel.replicas": replicas}
    return (f"strategy={strategy}", *(f"{key}={value}" for key, value in sizes.items()))


def named(value):
    return "-".join(str(word).rpartition("=")[2] for word in value) if isinstance(value, tuple) else None


LAYOUTS = [
    (layout("ddp", 2, context=2), DROPOUT),
    (layout("fsdp", 2, context=2), FULL),
    (layout("ddp", 4, context=2), FULL),
    (layout("ddp", 4, context=4), QLORA),  # More ranks than key heads.
    (layout("fsdp", 4, context=2), QLORA),
    (layout("fsdp", 4, context=4), DPO),
    (layout("fsdp", 4, replicas=2), FULL),
    (layout("fsdp", 4, replicas=2), QLORA),
    (layout("fsdp", 4, context=2, replicas=2), (*DPO, "lora.enabled=false", "train.lr=1e-4")),
]


@pytest.fixture(scope="module")
def trained(job, tmp_path_factory):
    """`trained(*words)` is the undisturbed run of `job` with these words, made once."""
    return cache(lambda *words: train(tmp_path_factory.mktemp("calm") / "run", *job, *words))


def assert_learns_as_one_process(run, single):
    assert failures(run) == []
    assert_same_to_rounding(run, single)
    assert losses(run, "tokens") == losses(single, "tokens")
    assert losses(run, "grad_norm") == pytest.approx(losses(single, "grad_norm"), rel=1e-3, abs=1e-5)
    assert events(run, "eval")[-1]["loss"] == pytest.approx(events(single, "eval")[-1]["loss"], abs=1e-4)


@pytest.mark.parametrize(("ranks", "recipe"), LAYOUTS, ids=named)
@pytest.mark.release(but_first=1)
def test_each_layout_equals_one_process(trained, ranks, recipe):
    assert_learns_as_one_process(trained(*recipe, *ranks, "train.micro_batch_size=1"), trained(*recipe))


@pytest.mark.release
def test_eight_ranks_share_an_example(trained, tiny):
    words = (*FULL, f"model.name={tiny(num_attention_heads=8)}", "train.max_steps=2")
    assert_learns_as_one_process(trained(*words, *layout("fsdp", 8, context=8)), trained(*words))


@pytest.mark.parametrize(("ranks", "recipe"), LAYOUTS, ids=named)
@pytest.mark.release
def test_each_layout_survives_a_kill_to_the_bit(trained, job, tmp_path, ranks, recipe):
    words = [*recipe, *ranks, "train.micro_batch_size=1"]
    run = tmp_path / "run"
    with started(*job, *words, "checkpoint.every_steps=2", f"run.dir={run}") as process:
        os.kill(wait_for_step(run, 5, process)[-1], signal.SIGKILL)
        finish(process)
    assert failures(run) == [("crash", "retry")]
    assert events(run, "attempt")[-1]["from_step"] > 0
    assert_same_weights(run, trained(*words))


@pytest.mark.parametrize("recipe", [FULL, QLORA], ids=named)
@pytest.mark.release
def test_a_run_resumes_under_each_other_layout(trained, job, tmp_path, recipe):
    others = [layout("ddp", 2, context=2), layout("fsdp", 4, context=4), layout("single", 1)]
    last = layout("fsdp", 4, context=2, replicas=2)
    drills = "recovery.drill=precision@3,precision@5,precision@7,precision@9"
    words = [*job, *recipe, "checkpoint.every_steps=1", drills]
    run = train(tmp_path / "run", *words, *layout("fsdp", 4, replicas=2), expect=1)
    for ranks in others:
        ftlaunch("resume", run, *ranks, expect=1)
    ftlaunch("resume", run, *last)
    attempts = [(len(event["pids"]), event["from_step"]) for event in events(run, "attempt")]
    assert attempts == [(4, 0), (2, 2), (4, 4), (1, 6), (4, 8)]
    assert RunFolder(run).plan().layout == ("fsdp", 4, 2, 2)
    assert_same_to_rounding(run, trained(*recipe))


@pytest.mark.release
def test_ranks_hold_their_share_of_tokens_and_of_weights(trained):
    words = [*FULL, f"{OWN}:WatchedRecipe", "train.max_steps=2"]
    run = trained(*words, *layout("fsdp", 4, context=4, replicas=2))
    alone = losses(trained(*words), "embedded")
    assert losses(run, "embedded") == [-(-tokens // 4) + 1 for tokens in alone]
    assert losses(run, "held") == pytest.approx([0.5, 0.5], rel=0.01)
    sizes = [file.stat().st_size for file in (run / "checkpoints" / "step-000002").glob("*.safetensors")]
    assert len(sizes) == 4 and max(sizes) < 1.3 * min(sizes)  # The replicas divide the writing.


@pytest.mark.parametrize(
    "words",
    [
        ("recipe=kto",),
        ("recipe=orpo",),
        ("recipe=reward",),
        ("train.gradient_checkpointing=true", "trainer_args.label_smoothing_factor=0.1"),
        ("tokenizer.add_tokens=[Think.]", "data.train_on=all"),
    ],
    ids=named,
)
@pytest.mark.release
def test_other_losses_are_shared_too(trained, words):
    words = (*words, "train.max_steps=4", "train.lr=1e-3")
    assert_learns_as_one_process(trained(*words, *layout("ddp", 2, context=2)), trained(*words))


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [8.0] * 8, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("gpt2", {}),
        ("mixtral", {}),
        ("gemma3", {"sliding_window": 8}),
        # Its frequencies change where a row has more than 24 positions, which the first rank's part has not.
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 24, "initializer_range": 0.2}),
    ],
)
@pytest.mark.release
def test_other_architectures_are_shared_too(trained, tmp_path, architecture, sizes):
    model = tiny_model(tmp_path / "model", architecture, **sizes)
    words = (f"model.name={model}", "train.max_steps=3", "train.micro_batch_size=1")
    assert_learns_as_one_process(trained(*words, *layout("ddp", 2, context=2)), trained(*words))


OWN_POSITIONS = """
from transformers import LlamaForCausalLM


class CountingFromZero(LlamaForCausalLM):
    def forward(self, position_ids=None, **inputs):
        position_ids = None if position_ids is None else position_ids - position_ids[:, :1]
        return super().forward(position_ids=position_ids, **inputs)
"""


@pytest.fixture
def unshareable(job, tiny, tmp_path):
    """The words for a model that packs, but takes each rank's part of a row for the beginning of an example."""
    model = shutil.copytree(tiny(initializer_range=0.2), tmp_path / "model")
    (model / "own.py").write_text(OWN_POSITIONS)
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "own.CountingFromZero"}
    (model / "config.json").write_text(json.dumps(config))
    return [*job, f"model.name={model}", "model.trust_remote_code=true", "train.max_steps=3"]


@pytest.mark.release
def test_where_the_plan_chose_to_share_such_a_model_each_rank_computes_it_whole(unshareable, tmp_path):
    run = train(tmp_path / "run", *unshareable, "hardware.processes=2", "recovery.drill=precision@1", expect=1)
    RunFolder(run).write_plan(replace(RunFolder(run).plan(), context_parallel=2), [])  # As it would on GPUs.
    ftlaunch("resume", run)
    assert "context_parallel" in [each["code"] for each in events(run, "warning")]
    assert_same_to_rounding(run, train(tmp_path / "single", *unshareable))


@pytest.mark.release
def test_the_probe_refuses_to_share_a_model_whose_scores_it_would_change(unshareable, tmp_path):
    run = tmp_path / "run"
    done = ftlaunch(*unshareable, *layout("ddp", 2, context=2), f"run.dir={run}", expect=1)
    assert "gives other scores when ranks share an example" in done.stderr and "parallel.context=1" in done.stderr
    assert not [note for note in events(run, "note") if "packed examples" in note["message"]]
    assert events(run, "step") == []


@pytest.mark.release
def test_a_recipe_that_deals_out_rows_by_itself_is_refused(job, tmp_path):
    words = [*job, f"{OWN}:OwnDealingRecipe", *layout("ddp", 2, context=2), f"run.dir={tmp_path / 'run'}"]
    assert "context.local_rows" in ftlaunch(*words, expect=1).stderr


@pytest.mark.release
def test_replicas_whose_shards_differ_are_found(job, tmp_path):
    words = [*job, *FULL, f"{OWN}:DriftingReplicaRecipe", "train.max_steps=2", "recovery.max_restarts=0"]
    run = train(tmp_path / "run", *words, *layout("fsdp", 4, replicas=2), expect=1)
    assert "copies of model.layers.0.mlp.up_proj.weight differ" in events(run, "failure")[0]["message"]


@pytest.mark.release
def test_an_adapter_beside_fsdp_is_averaged_where_ranks_trim_their_last_layer_differently(trained, tmp_path):
    """One rank's tokens nearly all have labels, so its backward pass finishes the adapters in another order."""
    rows = [{"prompt": "Hi", "response": "word " * 150}, {"prompt": "word " * 100, "response": "Hi"}]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    words = (f"data.path={data}", "data.eval_size=0", "train.batch_size=2", "train.max_steps=3")
    assert_same_to_rounding(trained(*words, *layout("fsdp", 2)), trained(*words))


@pytest.mark.parametrize(("architecture", "options"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {})])
@pytest.mark.release
def test_a_large_result_is_gathered_and_written_one_file_at_a_time(trained, tiny, architecture, options):
    words = (*FULL, f"model.name={tiny(architecture, **options)}", "train.max_steps=1", "data.eval_size=0")
    run = trained(*words, f"{OWN}:SmallFilesRecipe", *layout("fsdp", 2))
    assert len(list((run / "model").glob("*.safetensors"))) >= 3
    assert weights(run).keys() == weights(trained(*words)).keys()
    model, report = AutoModelForCausalLM.from_pretrained(run / "model", output_loading_info=True)
    assert not any(report.values())
    whole = AutoModelForCausalLM.from_pretrained(trained(*words) / "model")
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=5e-4)
    ftlaunch("generate", run, "Hello", "--max-new-tokens=2")
