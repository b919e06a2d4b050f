"""DPO and GRPO against unmodified trl. Under plain SGD without clipping, equal updates are equal gradients."""

import json

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch.data.batches import rows_of_step, seed_of
from ftlaunch.data.store import IGNORE_INDEX, Examples
from ftlaunch.run.folder import RunFolder
from tests.driving import OWN_CODE, losses, weights
from tests.in_process import train_here

STEPS, LR = 3, 0.1
SGD = {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "constant"}


def ours(job, run, options, *words):
    options = [f"trainer_args.{name}={value}" for name, value in (SGD | options).items()]
    sizes = [f"train.max_steps={STEPS}", f"train.lr={LR}", "train.micro_batch_size=3", "data.eval_size=0"]
    return RunFolder(train_here(run, *job, *options, *sizes, *words))


def their_arguments(run, options):
    common = {"output_dir": str(run.path / "trl"), "use_cpu": True, "bf16": False, "activation_checkpointing": False}
    return common | SGD | options | {"learning_rate": LR, "max_steps": STEPS, "logging_steps": 1, "report_to": []}


def their_model(config):
    model = AutoModelForCausalLM.from_pretrained(config.model.name)
    torch.manual_seed(seed_of(config.train.seed))
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return get_peft_model(model, adapter) if config.lora.enabled else model


def assert_same_training(run, trainer):
    def current():
        is_adapter = run.config().lora.enabled
        state = get_peft_model_state_dict(trainer.model) if is_adapter else trainer.model.state_dict()
        return torch.cat([state[name].flatten() for name in sorted(weights(run.path))])

    start = current()
    trainer.train()
    steps = trainer.state.log_history[:STEPS]
    norms = [step["grad_norm"] for step in steps]
    assert min(norms) > 0.01
    assert losses(run.path, "grad_norm") == pytest.approx(norms, rel=1e-3)
    assert losses(run.path) == pytest.approx([step["loss"] for step in steps], abs=1e-3)
    result = torch.cat([value.flatten() for _, value in sorted(weights(run.path).items())])
    assert (result - current()).norm() < 1e-3 * (start - current()).norm()


@pytest.mark.parametrize(
    ("adapter", "options"),
    [(True, {}), (False, {"loss_type": "ipo", "beta": 0.5}), (True, {"use_weighting": True, "beta": 5})],
)
def test_dpo(job, tmp_path, adapter, options):
    import trl

    run = ours(job, tmp_path / "run", options, "recipe=dpo", f"lora.enabled={adapter}")
    config, examples, rows = run.config(), Examples(run.data, "train"), []
    for pair in (examples[row] for step in range(STEPS) for row in rows_of_step(config, len(examples), step + 1)):
        prompt = pair.labels.count(IGNORE_INDEX)
        answers = {"chosen_ids": pair.input_ids[prompt:], "rejected_ids": pair.rejected_ids[prompt:]}
        rows.append({"prompt_ids": pair.input_ids[:prompt], **answers})
    arguments = trl.DPOConfig(
        **their_arguments(run, options), per_device_train_batch_size=4, train_sampling_strategy="sequential"
    )
    texts = Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]})
    tokenizer = AutoTokenizer.from_pretrained(run.tokenizer)
    trainer = trl.DPOTrainer(their_model(config), args=arguments, train_dataset=texts, processing_class=tokenizer)
    trainer.train_dataset = Dataset.from_list(rows)
    assert_same_training(run, trainer)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize(
    ("adapter", "options"),
    [
        (True, {}),
        (False, {"loss_type": "grpo", "beta": 0.1}),
        (True, {"loss_type": "dr_grpo", "temperature": 0.7, "beta": 0.1, "scale_rewards": "batch"}),
    ],
)
def test_grpo(job, tmp_path, monkeypatch, adapter, options):
    """trl is given the completions that we sampled, and computes advantages, losses and updates by itself."""
    import trl

    words = ["recipe=grpo", f"grpo.rewards=[{OWN_CODE}:recorded]", "grpo.num_generations=2"]
    words += ["grpo.max_completion_length=8", f"lora.enabled={adapter}"]
    monkeypatch.setenv("COMPLETIONS", str(tmp_path / "sampled"))
    run = ours(job, tmp_path / "run", options, *words)
    scored = [json.loads(line) for line in (tmp_path / "sampled").read_text().splitlines()]
    sampled = [completions for completions in scored if len(completions) == 4][-STEPS:]  # The others are evaluations.
    config, examples = run.config(), Examples(run.data, "train")

    def replay(_prompts, trainer):
        step = trainer.state.global_step
        prompts = [examples.row(row).prompt_ids for row in rows_of_step(config, len(examples), step + 1) for _ in "12"]
        return {"prompt_ids": prompts, "completion_ids": sampled[step], "logprobs": None}

    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8}
    trainer = trl.GRPOTrainer(
        their_model(config),
        lambda completion_ids, **_: [sum(ids) / 1000 for ids in completion_ids],
        args=trl.GRPOConfig(**their_arguments(run, {"beta": 0.0} | options), **sizes),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 2 * STEPS}),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
        rollout_func=replay,
    )
    assert_same_training(run, trainer)
