"""DPO, GRPO and distillation against unmodified trl. Under plain SGD, equal updates are equal gradients."""

import json
from contextlib import nullcontext

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch.data.batches import rows_of_step, seed_of
from ftlaunch.data.store import IGNORE_INDEX, Examples
from ftlaunch.rl import stored
from ftlaunch.run.folder import RunFolder
from ftlaunch.training.engines import OwnEngine
from tests.driving import losses, weights
from tests.in_process import train_here
from tests.rl.own_rewards import by_ids
from tests.rl.test_episodes import OWN, Script, call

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
@pytest.mark.release(but_first=1)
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
        (True, {"loss_type": "bnpo", "entropy_coef": 0.1, "top_entropy_quantile": 0.5}),
        (True, {"entropy_coef": 0.1, "use_adaptive_entropy": True, "entropy_target": 9, "entropy_coef_delta": 0.2}),
        (False, {"beta": 0.5, "sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5}),
    ],
)
@pytest.mark.release(but_first=2)
def test_grpo(job, tmp_path, monkeypatch, adapter, options):
    """trl is given the completions that we sampled, and computes advantages, losses and updates by itself."""
    import trl

    words = ["recipe=grpo", f"grpo.rewards=[{OWN}:recorded]", "grpo.num_generations=2"]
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
        by_ids,
        args=trl.GRPOConfig(**their_arguments(run, {"beta": 0.0} | options), **sizes),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 2 * STEPS}),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
        rollout_func=replay,
    )
    assert_same_training(run, trainer)


class VariedScript(Script):
    def submit(self, request, sampling):
        self.turns = [call("look_up", word="tea" * (1 + request.seed % 3)), "It is" + " tea" * (request.seed % 7)]
        return super().submit(request, sampling)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
def test_grpo_with_tools(job, tmp_path, monkeypatch):
    """A script stands in for the sampler, since a tiny model calls no tool. trl is given the same episodes."""
    import trl

    batches = []
    monkeypatch.setattr(OwnEngine, "session", lambda *_: nullcontext(VariedScript([])))
    monkeypatch.setattr(stored, "write_batch", lambda _folder, _step, batch: batches.append(batch.episodes))
    words = ["recipe=grpo", f"grpo.tools=[{OWN}:look_up]", f"grpo.rewards=[{OWN}:by_tokens]", "grpo.num_generations=4"]
    run = ours(job, tmp_path / "run", {"beta": 0.1}, *words, "grpo.max_completion_length=300")
    assert all(each.turns == 2 and not all(each.is_sampled) for batch in batches for each in batch)

    def replay(_prompts, trainer):
        episodes = batches[trainer.state.global_step]
        return {
            "prompt_ids": [each.prompt_ids for each in episodes],
            "completion_ids": [each.tokens for each in episodes],
            "env_mask": [list(map(int, each.is_sampled)) for each in episodes],
            "logprobs": None,
        }

    sizes = {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 300}
    trainer = trl.GRPOTrainer(
        their_model(run.config()),
        lambda completion_ids, **_: [len(ids) / 10 for ids in completion_ids],
        args=trl.GRPOConfig(**their_arguments(run, {"beta": 0.1}), **sizes),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * STEPS}),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
        rollout_func=replay,
    )
    assert_same_training(run, trainer)


@pytest.mark.parametrize(("adapter", "beta", "temperature"), [(True, 1, 1), (False, 0, 2), (True, 0.3, 0.7)])
@pytest.mark.release(but_first=2)
def test_distillation(job, tiny, tmp_path, monkeypatch, adapter, beta, temperature):
    """trl's sampler is replaced by the answers that ours gave."""
    import trl

    from ftlaunch.recipes.distill import DistillRecipe

    batches = []
    local_batch = DistillRecipe.local_batch
    monkeypatch.setattr(DistillRecipe, "local_batch", lambda *call: batches.append(local_batch(*call)) or batches[-1])
    teacher = tiny(hidden_size=96, initializer_range=0.1)
    words = ["recipe=distill", f"distill.teacher={teacher}", "distill.on_policy=true", "distill.max_new_tokens=6"]
    words += [f"distill.beta={beta}", f"distill.temperature={temperature}", f"lora.enabled={adapter}"]
    run = ours(job, tmp_path / "run", {}, *words)

    options = {"beta": beta, "temperature": temperature, "per_device_train_batch_size": 4}
    trainer = trl.DistillationTrainer(
        their_model(run.config()),
        AutoModelForCausalLM.from_pretrained(teacher),
        args=trl.DistillationConfig(**their_arguments(run, options), max_completion_length=6),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 4 * STEPS}),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
    )

    def examples():
        return [item.value for item in batches[trainer.state.global_step]]

    def prompts(rows, tokenize=trainer._tokenize_prompts):
        return [each.input_ids[: each.labels.count(IGNORE_INDEX)] for each in examples()], *tokenize(rows)[1:]

    def answers(*_, **__):
        return [each.labels[each.labels.count(IGNORE_INDEX) :] for each in examples()]

    monkeypatch.setattr(trainer, "_tokenize_prompts", prompts)
    monkeypatch.setattr(trainer, "_generate_single_turn", answers)
    assert_same_training(run, trainer)


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.release
def test_grpo_that_samples_for_several_steps_at_once(job, tmp_path, monkeypatch):
    """trl deals a batch's episodes to its steps at random, so its shuffle is taken out."""
    import trl

    batches = []
    monkeypatch.setattr(stored, "write_batch", lambda _folder, _step, batch: batches.append(batch.episodes))
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)
    options = {"steps_per_generation": 2, "scale_rewards": "batch", "epsilon": 0.01}
    words = ["recipe=grpo", f"grpo.rewards=[{OWN}:by_ids]", "grpo.num_generations=2", "grpo.max_completion_length=8"]
    run = ours(job, tmp_path / "run", options, *words)
    assert list(map(len, batches)) == [8, 8]

    def replay(_prompts, trainer):
        episodes = batches[trainer.state.global_step // 2]
        ids = {
            "prompt_ids": [each.prompt_ids for each in episodes],
            "completion_ids": [each.tokens for each in episodes],
        }
        return ids | {"logprobs": None}

    sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8}
    trainer = trl.GRPOTrainer(
        their_model(run.config()),
        by_ids,
        args=trl.GRPOConfig(**their_arguments(run, options), **sizes),
        train_dataset=Dataset.from_dict({"prompt": ["a"] * 8}),
        processing_class=AutoTokenizer.from_pretrained(run.tokenizer),
        rollout_func=replay,
    )
    assert_same_training(run, trainer)
