"""Scripts as people write them: `matrix.py CASE MODEL [ARGUMENT]`. Each adds what it ends with to `results.txt`.

KILL_AT lists how many updates the command has made when its process is killed. `updates.txt` counts them.
"""

import collections
import hashlib
import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.optim.optimizer import register_optimizer_step_post_hook
from train import build, examples
from transformers import AutoTokenizer, EarlyStoppingCallback, Trainer, TrainerCallback, set_seed
from transformers.trainer_utils import get_last_checkpoint

DICE = random.Random(7)
LORA = {"target_modules": "all-linear", "lora_dropout": 0.1, "r": 2}
EVERY_SECOND_STEP = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


def count_update(*_):
    if os.getenv("RANK", "0") != "0":
        return
    with Path("updates.txt").open("a") as file:
        file.write(".")
    if str(Path("updates.txt").stat().st_size) in os.getenv("KILL_AT", "").split():
        os.kill(os.getpid(), signal.SIGKILL)


def report(name, model, *facts):
    weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()]
    digest = hashlib.md5(b"".join(each.float().cpu().numpy().tobytes() for each in weights)).hexdigest()
    if os.getenv("RANK", "0") == "0":
        with Path("results.txt").open("a") as file:
            print(name, digest, *facts, file=file)


def finish(name, trainer, **options):
    output = trainer.train(**options)
    logged = [line.get("loss", line.get("eval_loss")) for line in trainer.state.log_history]
    best = trainer.state.best_model_checkpoint
    report(name, trainer.model, output.global_step, output.training_loss, best, logged, torch.rand(1), DICE.random())


def with_foreign_held_out_rows(trainer):
    """Their loss rises from the start, so the best step is an early one."""
    trainer.eval_dataset = [{"input_ids": [n, n + 1, n + 2], "labels": [n, n + 1, n + 2]} for n in range(200, 204)]
    return trainer


def best_model(folder):
    settings = EVERY_SECOND_STEP | {"save_strategy": "best", "load_best_model_at_end": True, "save_total_limit": 1}
    trainer = with_foreign_held_out_rows(build(folder, "out", max_steps=8, **settings))
    finish("best", trainer)
    assert trainer.state.best_global_step < 8


class FailingInStepFour(TrainerCallback):
    def on_step_begin(self, _args, state, _control, **_):
        assert state.global_step < 3


def failing_under_a_progress_bar(folder):
    trainer = build(folder, "out", max_steps=6, disable_tqdm=False)
    trainer.add_callback(FailingInStepFour)
    try:
        trainer.train()
    finally:  # A real interpreter takes a while to end, and then draws the bar once more.
        time.sleep(0.3)
        trainer.pop_callback(transformers.ProgressCallback).training_bar.close()


def early_stopping(folder):
    trainer = with_foreign_held_out_rows(build(folder, "out", eval_on_start=True, max_steps=30, **EVERY_SECOND_STEP))
    trainer.add_callback(EarlyStoppingCallback(3))
    finish("early", trainer)
    assert trainer.state.global_step < 30


def own_saving_and_resuming(folder):
    Path("out").mkdir(exist_ok=True)
    last = get_last_checkpoint("out")
    trainer = build(last or folder, "out", save_strategy="steps", save_steps=3, logging_steps=3, max_steps=8)
    finish("own", trainer, resume_from_checkpoint=last)


class Impatient(TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, _args, state, control, **_):
        self.seen.append(state.global_step)
        control.should_training_stop |= len(self.seen) == 7


class Schedule:
    def __init__(self):
        self.recent = collections.deque(maxlen=3)


class Averaging(TrainerCallback):
    def __init__(self, trainer):
        self.average = torch.optim.swa_utils.AveragedModel(trainer.model)
        self.schedule = Schedule()
        self.collator = trainer.data_collator

    def on_step_end(self, _args, state, _control, model, **_):
        self.average.update_parameters(model)
        self.schedule.recent.append(state.global_step)
        if state.global_step == 2:
            model.model.layers[0].self_attn.attention_dropout = 0.3
        if state.global_step % 2 == 0:
            self.collator.shortest = sum(self.schedule.recent) % 5 + 4

    def on_train_end(self, *_, model, **__):
        model.load_state_dict(self.average.module.state_dict())


class Curriculum:
    def __init__(self, collator, growth):
        self.collator = collator
        self.growth = growth
        self.shortest = 4
        self.more = 0

    def __call__(self, rows):
        self.more += self.growth
        return self.collator([{name: each[-self.shortest - self.more :] for name, each in row.items()} for row in rows])


def state_in_callbacks_collators_and_modules(folder):
    for growth in (0, 1):
        trainer = build(folder, f"out{growth}", max_steps=6, eval_strategy="no")
        trainer.data_collator = Curriculum(trainer.data_collator, growth)
        trainer.add_callback(Averaging(trainer))
        finish(f"growth-{growth}", trainer)


def state_in_a_closure(folder):
    steps = []

    class Shrinking(TrainerCallback):
        def on_step_end(self, *_, **__):
            steps.append(1)

        def on_train_end(self, *_, model, **__):
            model.lm_head.weight.data *= len(steps) / 4

    trainer = build(folder, "first", max_steps=2)
    trainer.add_callback(Shrinking())
    finish("first", trainer)
    finish("second", build(folder, "second", max_steps=2))


def twice_on_one_trainer(folder):
    trainer = build(folder, "out", max_steps=4)
    finish("first", trainer)
    trainer.add_callback(Impatient())
    trainer.args.max_steps = 9
    finish("second", trainer)


def seeds_with_those_done_passed_over(folder):
    for seed in (1, 2):
        if not Path(f"done-{seed}").exists():
            DICE.seed(seed)
            finish(f"seed-{seed}", build(folder, "out", seed=seed, max_steps=4))
            Path(f"done-{seed}").touch()


def always_failing_after_training(folder):
    build(folder, f"out-{chr(97 + len(list(Path().glob('out-*'))))}", max_steps=2).train()
    os.kill(os.getpid(), signal.SIGKILL)


def stage(folder, out):
    trainer = build(folder, out, max_steps=4)
    finish(out, trainer)
    trainer.save_model(out)


def random_masks_and_grouped_lengths(folder):
    trainer = build(folder, "out", max_steps=9, train_sampling_strategy="group_by_length")
    pad = trainer.data_collator

    def collate(rows):
        batch = pad(rows)
        batch["input_ids"][torch.rand(batch["input_ids"].shape) < 0.2] = DICE.randrange(5, 50)
        return batch

    trainer.data_collator = collate
    finish("masks", trainer)


def grouped_lengths_in_workers(folder):
    settings = {"train_sampling_strategy": "group_by_length", "dataloader_persistent_workers": True}
    finish("workers", build(folder, "out", max_steps=12, dataloader_num_workers=1, **settings))


def model_init(folder):
    made = build(folder, "out", max_steps=8)
    options = {"train_dataset": made.train_dataset, "eval_dataset": made.eval_dataset}
    load = transformers.AutoModelForCausalLM.from_pretrained
    finish("init", Trainer(None, made.args, made.data_collator, model_init=lambda: load(folder), **options))


def adapter_in_bf16_and_trained_norms(folder):
    trainer = build(folder, "out", max_steps=8)
    model = get_peft_model(trainer.model, LoraConfig(**LORA)).bfloat16()
    model.base_model.model.model.norm.requires_grad_()
    options = {"train_dataset": trainer.train_dataset, "eval_dataset": trainer.eval_dataset}
    finish("adapter", Trainer(model, trainer.args, trainer.data_collator, **options))


def experts(folder):
    finish("experts", build(folder, "out", max_steps=8))


def trl_trainer(name, folder, rows, *more, **settings):
    import trl

    set_seed(0)
    settings |= {"max_steps": 8, "learning_rate": 3e-3, "report_to": [], "use_cpu": True, "bf16": False}
    args = getattr(trl, f"{name}Config")("out", per_device_train_batch_size=4, disable_tqdm=True, **settings)
    kind = getattr(trl, f"{name}Trainer")
    finish(name, kind(folder, *more, args=args, train_dataset=Dataset.from_list(rows), peft_config=LoraConfig(**LORA)))


def sft(folder):
    trl_trainer("SFT", folder, [{"prompt": f"What is {n}?", "completion": f" It is {n}."} for n in range(10)])


def dpo(folder):
    trl_trainer("DPO", folder, [{"prompt": f"What is {n}?", "chosen": f" {n}", "rejected": " No"} for n in range(10)])


def grpo(folder):
    def reward(completions, **_):
        return [sum(map(ord, text)) % 7 / 7 for text in completions]

    settings = {"num_generations": 2, "max_completion_length": 4, "num_iterations": 3}
    trl_trainer("GRPO", folder, [{"prompt": f"What is {n}?"} for n in range(4)], reward, **settings)


def sharded(folder, kind):
    from transformers.distributed import DistributedConfig

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    settings = {"learning_rate": 3e-3, "per_device_train_batch_size": 2, "save_strategy": "no", "report_to": []}
    args = transformers.TrainingArguments(
        "out", max_steps=5, use_cpu=True, eval_strategy="steps", eval_steps=2, **settings
    )
    options = {"distributed_config": DistributedConfig(fsdp_size=2)} if kind != "ddp" else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.1, **options)
    model = get_peft_model(model, LoraConfig(**LORA)) if kind == "lora" else model
    rows = {"train_dataset": examples(tokenizer, range(12)), "eval_dataset": examples(tokenizer, range(20, 24))}
    finish(kind, Trainer(model, args, transformers.DataCollatorForSeq2Seq(tokenizer), **rows))


def fsdp_setting(folder):
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    trainer = build(folder, "out", max_steps=5, per_device_train_batch_size=2, fsdp=True)
    finish("fsdp", trainer)
    assert trainer.is_fsdp_enabled


def lightning(folder, strategy="auto"):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self, folder):
            super().__init__()
            self.save_hyperparameters()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.1).train()

        def training_step(self, batch):
            loss = self.model(**batch).loss
            self.log("loss", loss, on_step=False, on_epoch=True, batch_size=3)
            return loss

        def validation_step(self, batch):
            self.log("val_loss", self.model(**batch).loss, batch_size=4)

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    L.seed_everything(0)
    made = build(folder, "out")
    loader = torch.utils.data.DataLoader(made.train_dataset, 3, shuffle=True, collate_fn=made.data_collator)
    held_out = torch.utils.data.DataLoader(made.eval_dataset, 4, collate_fn=made.data_collator)
    settings = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    settings |= {"strategy": strategy, "devices": 1 if strategy == "auto" else 2, "val_check_interval": 3}
    module = Module(Path(folder))
    for epochs in (3, 1):
        trainer = L.Trainer(max_epochs=epochs, accumulate_grad_batches=2, **settings)
        trainer.fit(module, loader, held_out)
        if trainer.is_global_zero:
            report(
                f"lightning-{epochs}",
                module,
                trainer.global_step,
                sorted(trainer.callback_metrics.items()),
                torch.rand(1),
            )


if __name__ == "__main__":
    register_optimizer_step_post_hook(count_update)
    globals()[sys.argv[1]](*sys.argv[2:])
