"""trl as a peer: one plain script, driven by a JSON file, for the benchmark and the gauntlet. It imports no ftlaunch.

The file has `model`, `data` (JSON lines), `out`, `arguments` for trl's config, and optionally `eval` (JSON lines),
`dtype`, `task` (`grpo`) and `resume`. Steps go to `OUT/steps.jsonl`.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Steps(TrainerCallback):  # type: ignore[misc]
    def __init__(self, file: Path) -> None:
        self._file, self._tokens = file, 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.time()

    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            tokens, self._tokens = logs["num_tokens"] - self._tokens, logs["num_tokens"]
            line = {
                "step": state.global_step,
                "time": time.time(),
                "seconds": time.time() - self._began,
                "tokens": tokens,
            }
            with self._file.open("a") as file:
                file.write(json.dumps(line) + "\n")


def length(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [min(len(text), 50) / max(len(text), 50) for text in (each[0]["content"] for each in completions)]


def main(job: dict[str, Any]) -> None:
    out = Path(job["out"])
    out.mkdir(exist_ok=True)
    set_seed(0)
    is_grpo = job.get("task") == "grpo"
    arguments = {"output_dir": str(out), "use_cpu": not torch.cuda.is_available(), "logging_steps": 1, "report_to": []}
    if "dtype" in job:
        arguments["model_init_kwargs"] = {"dtype": job["dtype"]}
    data = {name: load_dataset("json", data_files=job[name], split="train") for name in ("data", "eval") if name in job}
    trainer = (trl.GRPOTrainer if is_grpo else trl.SFTTrainer)(
        model=job["model"],
        args=(trl.GRPOConfig if is_grpo else trl.SFTConfig)(**arguments | job["arguments"]),
        train_dataset=data["data"],
        eval_dataset=data.get("eval"),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Steps(out / "steps.jsonl")],
        **({"reward_funcs": length} if is_grpo else {}),
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(str(out)) if job.get("resume") else None)
    if trainer.state.global_step == trainer.args.max_steps:
        trainer.save_model(str(out / "model"))
    if "eval" in data:
        (out / "eval.json").write_text(json.dumps(trainer.evaluate()))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
