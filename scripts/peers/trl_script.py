"""trl as a peer: one plain script, driven by a JSON file. It imports no ftlaunch.

The file has `model`, `data` (JSON lines), `out`, `lora`, `in_4_bits`, `trainer`, its `arguments`, and `resume`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import trl
from datasets import load_dataset
from peft import LoraConfig
from transformers import BitsAndBytesConfig, set_seed
from transformers.trainer_utils import get_last_checkpoint


def length(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [min(len(text), 50) / max(len(text), 50) for text in (each[0]["content"] for each in completions)]


def main(job: dict[str, Any]) -> None:
    out = Path(job["out"])
    is_grpo = job["trainer"] == "GRPO"
    out.mkdir(exist_ok=True)
    set_seed(0)
    if job["in_4_bits"]:
        loading = job["arguments"]["model_init_kwargs"]
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": loading["dtype"]}
        loading["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True, **options)
    trainer = getattr(trl, f"{job['trainer']}Trainer")(
        model=job["model"],
        args=getattr(trl, f"{job['trainer']}Config")(output_dir=str(out), report_to=[], **job["arguments"]),
        train_dataset=load_dataset("json", data_files=job["data"], split="train"),
        peft_config=job["lora"] and LoraConfig(**job["lora"], target_modules="all-linear", task_type="CAUSAL_LM"),
        **({"reward_funcs": length} if is_grpo else {}),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(str(out)) if job["resume"] else None)
    if trainer.state.global_step == trainer.args.max_steps:
        trainer.save_model(str(out))
    if is_grpo:
        (out / "tokens.json").write_text(json.dumps([line.get("num_tokens") for line in trainer.state.log_history]))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
