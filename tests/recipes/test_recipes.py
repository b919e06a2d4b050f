import json
import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig

from ftlaunch.model.describe import model_class
from tests.driving import ROOT, assert_same_weights, events, failures, ftlaunch, ftlaunch_json, losses, train, weights

OWN = ROOT / "tests" / "own_code.py"
GRPO = [
    "recipe=grpo",
    f"grpo.rewards=[{OWN}:letters,{OWN}:from_messages]",
    "grpo.num_generations=2",
    "grpo.max_completion_length=8",
    "train.batch_size=8",
]
RECIPES = {
    "sft_lora": ["trainer_args.optim=adamw_8bit"],
    "sft_qlora": ["recipe=sft_qlora"],
    "sft_qlora_8bit": ["recipe=sft_qlora", "model.quantization=8bit"],
    "sft_full": ["recipe=sft_full"],
    "t5": [],
    "dpo": ["recipe=dpo"],
    "grpo": GRPO,
    "grpo_4bit_with_reference": [
        *GRPO,
        "model.quantization=4bit",
        "trainer_args.beta=0.1",
        "trainer_args.num_iterations=2",
    ],
}


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request, job, tiny, tmp_path_factory):
    """A recipe's overrides, and its undisturbed run."""
    model = tiny("t5", chat=False) if request.param == "t5" else tiny()
    words = [*job, *RECIPES[request.param], f"model.name={model}"]
    return words, train(tmp_path_factory.mktemp("calm") / "run", *words, "data.eval_size=4")


@pytest.mark.release(but_first=1)
def test_killed_in_the_second_epoch_it_ends_bit_identical_and_evaluations_change_no_gradient(recipe, tmp_path):
    words, calm = recipe
    run = train(tmp_path / "run", *words, "checkpoint.every_steps=3", "train.eval_every=2", "recovery.drill=crash@8")
    assert [event["from_step"] for event in events(run, "attempt")] == [0, 6]
    assert losses(run, "grad_norm") == losses(calm, "grad_norm")
    assert_same_weights(run, calm)
    # Both runs begin with an evaluation. Had it cut the gradients off, the lowest adapters would still be zero.
    assert all(value.any() for name, value in weights(calm).items() if "lora_B" in name)


@pytest.mark.release(but_first=1)
def test_it_runs_on_two_processes(recipe, tmp_path):
    words, calm = recipe
    run = train(tmp_path / "run", *words, "hardware.processes=2")
    assert failures(run) == []
    # 8-bit layers scale each batch of activations by itself.
    tolerance = 0.05 if "model.quantization=8bit" in words else 2e-3
    assert losses(run) == pytest.approx(losses(calm), abs=tolerance)
    assert losses(run, "grad_norm")[:2] == pytest.approx(losses(calm, "grad_norm")[:2], rel=tolerance)
    if "recipe=grpo" in words:  # Its loss is 0 in most steps, whatever the gradient.
        assert losses(run, "reward") == pytest.approx(losses(calm, "reward"))
        assert losses(run, "grad_norm") == pytest.approx(losses(calm, "grad_norm"), rel=0.01)
        assert min(losses(calm, "grad_norm")) > 0


@pytest.mark.parametrize("words", [["recipe=dpo"], [*GRPO, "trainer_args.beta=0.1"]], ids=["dpo", "grpo"])
@pytest.mark.release
def test_full_training_with_a_reference_model_under_fsdp(job, tmp_path, words):
    words = [*job, *words, "lora.enabled=false", "train.lr=1e-4", "train.max_steps=4"]
    single = train(tmp_path / "single", *words)
    sharded = train(tmp_path / "sharded", *words, "strategy=fsdp", "hardware.processes=2")
    assert losses(sharded) == pytest.approx(losses(single), abs=1e-4)
    assert losses(sharded, "grad_norm") == pytest.approx(losses(single, "grad_norm"), rel=1e-2)


@pytest.mark.parametrize(
    "architecture", ["qwen3", "mistral", "gemma2", "phi3", "gpt2", "mixtral", "lfm2", "gemma3", "t5"]
)
@pytest.mark.release(but_first=2)
def test_each_architecture_trains_and_reloads(job, tiny, tmp_path, architecture):
    folder = tiny(architecture)
    run = train(tmp_path / "run", *job, f"model.name={folder}", "train.max_steps=4")
    before, after = events(run, "eval")
    assert after["loss"] < before["loss"]
    assert not events(run, "note")
    assert not any("vision" in name for name in weights(run))
    base = model_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    ids = {"input_ids": torch.tensor([[5, 6, 7]]), "labels": torch.tensor([[5, 6, 7]])}
    original = base(**ids).logits
    assert not torch.allclose(PeftModel.from_pretrained(base, run / "model")(**ids).logits, original)


@pytest.mark.release
def test_dpo_starts_from_an_earlier_run_which_is_its_reference(job, tmp_path):
    first = train(
        tmp_path / "first", *job, "lora.use_dora=true", "lora.use_rslora=true", "tokenizer.add_tokens=[<new>]"
    )
    settings = json.loads((first / "model" / "adapter_config.json").read_text())
    assert settings["use_dora"] and settings["use_rslora"]
    second = train(tmp_path / "second", *job, "recipe=dpo", f"model.name={first / 'model'}")
    assert losses(second)[0] == pytest.approx(0.693147, abs=1e-5)
    scores = ftlaunch_json("eval", second)
    assert scores["original"]["loss"] == pytest.approx(events(first, "eval")[-1]["loss"], abs=1e-4)
    assert scores["tuned"]["reward_accuracy"] == events(second, "eval")[-1]["accuracy"] > 0.5


def test_each_bad_reward_is_named_before_any_weights_load(job, tmp_path):
    rewards = ",".join(f"{OWN}:{name}" for name in ("raises", "hangs", "too_few", "not_a_number", "letterz"))
    done = ftlaunch(
        *job,
        *GRPO,
        f"grpo.rewards=[{rewards},xml_cont]",
        "grpo.reward_seconds=2",
        f"run.dir={tmp_path / 'run'}",
        expect=2,
    )
    for text in (
        "raises raised KeyError",
        "hangs hangs",
        "returned 1 values for 9",
        "returned NaN",
        ":letters?",
        "mean xml_count",
    ):
        assert text in done.stderr
    assert not (tmp_path / "run").exists()


def test_grpo_warns_when_it_cannot_learn(job, tmp_path):
    run = tmp_path / "run"
    done = ftlaunch(
        *job,
        *GRPO,
        "grpo.rewards=[strict_format]",
        "grpo.max_completion_length=1",
        "train.max_steps=3",
        f"run.dir={run}",
    )
    assert "same reward" in done.stderr
    assert "cut off" in done.stderr
    assert events(run, "step")[0]["rewards/strict_format"] == 0
    assert len(json.loads((run / "logs" / "completions.jsonl").read_text())["completions"]) == 2


def test_code_from_a_models_repository_runs_only_when_trusted(job, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    (folder / "own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    words = [*job, f"model.name={folder}", "train.max_steps=2", f"run.dir={tmp_path / 'run'}"]
    assert "model.trust_remote_code=true" in ftlaunch(*words, expect=2).stderr
    assert not (tmp_path / "ran").exists()
    ftlaunch(*words, "model.trust_remote_code=true")
    assert (tmp_path / "ran").exists()


def test_a_reward_that_needs_a_gpu_is_refused_without_one_but_can_be_submitted(job, tmp_path):
    words = [*job, "recipe=grpo", "grpo.num_generations=2", f"grpo.rewards=[{ROOT}/tests/own_code.py:judged_on_a_gpu]"]
    assert "this run has no GPU" in ftlaunch("plan", *words, expect=2).stderr
    assert "tried when the run starts" in ftlaunch("submit", *words, "--dry-run", cwd=tmp_path).stderr
