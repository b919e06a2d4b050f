"""A script as people write them: no checkpoints, no resuming, dropout, and an evaluation now and then."""

import os
import sys
import time

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)


class Paced(TrainerCallback):
    def on_step_end(self, *_, **__):
        time.sleep(float(os.getenv("PACE", "0")))


def examples(tokenizer, numbers):
    rows = []
    for n in numbers:
        prompt = tokenizer.encode(f"What is {n} plus {n % 5}?" + " Think." * (n % 4))
        answer = [*tokenizer.encode(f" It is {n + n % 5}", add_special_tokens=False), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def build(folder, out, kind=Trainer, dropout=0.1, **settings):
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    defaults = {"max_steps": 14, "per_device_train_batch_size": 4, "learning_rate": 3e-3, "report_to": []}
    defaults |= {"save_strategy": "no", "eval_strategy": "epoch", "disable_tqdm": True}
    return kind(
        model=AutoModelForCausalLM.from_pretrained(folder, attention_dropout=dropout, use_kernels=False),
        args=TrainingArguments(str(out), **defaults | {"use_cpu": not torch.cuda.is_available()} | settings),
        train_dataset=examples(tokenizer, range(20)),
        eval_dataset=examples(tokenizer, range(20, 24)),
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        callbacks=[Paced],
    )


if __name__ == "__main__":
    trainer = build(*sys.argv[1:3])
    trainer.train()
    trainer.save_model(f"{sys.argv[2]}/model")
