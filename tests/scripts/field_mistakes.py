"""Scripts that make the mistakes of the field reports: `field_mistakes.py MISTAKE MODEL OUT`."""

import sys

import torch
import transformers
from datasets import Dataset
from train import build, examples


def pad_token_beyond_the_embedding(folder, out):
    trainer = build(folder, out)
    trainer.data_collator.tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    trainer.train()


def data_split_twice(folder, out):
    trainer = build(folder, out, fp16=True)
    rows = Dataset.from_list(examples(trainer.data_collator.tokenizer, range(100)))
    trainer.train_dataset = rows.train_test_split(0.1, seed=1)["train"]
    trainer.eval_dataset = rows.train_test_split(0.1, seed=2)["test"]
    trainer.train()


def bf16_because_torch_calls_it_supported(folder, out):
    from trl import GRPOConfig, GRPOTrainer

    settings = GRPOConfig(out, bf16=torch.cuda.is_bf16_supported(), num_generations=2, report_to=[])
    settings.model_init_kwargs = {"use_kernels": False}
    rows = Dataset.from_dict({"prompt": ["What is 1 plus 1?"] * 8})
    GRPOTrainer(folder, lambda completions, **_: [0.0] * len(completions), settings, rows).train()


def first_checkpoint_at_step_500(folder, out):
    trainer = build(folder, out, fp16=True, save_strategy="steps", save_steps=500, max_steps=6)
    trainer.train()
    trainer.save_model(f"{out}/model")


def inputs_left_on_the_cpu(folder, _out):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False).cuda()
    model(torch.tensor([[5, 6]]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
