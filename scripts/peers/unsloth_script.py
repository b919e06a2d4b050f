"""Unsloth as a peer, on a GPU. It takes the JSON file of `trl_script.py`. This script has never been run."""

import json
import sys
from pathlib import Path

from unsloth import FastLanguageModel  # isort: skip  # It patches transformers, and so comes first.
from datasets import load_dataset
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

job = json.loads(Path(sys.argv[1]).read_text())
model, tokenizer = FastLanguageModel.from_pretrained(
    job["model"], load_in_4bit=job["in_4_bits"], full_finetuning=not job["lora"]
)
if job["lora"]:
    model = FastLanguageModel.get_peft_model(model, **job["lora"], use_gradient_checkpointing=False)
trainer = Trainer(
    model=model,
    args=TrainingArguments(output_dir=job["out"], report_to=[], **job["arguments"]),
    train_dataset=load_dataset("json", data_files=job["data"], split="train"),
    data_collator=DataCollatorForSeq2Seq(tokenizer),
)
trainer.train()
trainer.save_model(job["out"])
